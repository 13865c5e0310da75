"""The evaluation loop, shared by validation, testing and prediction."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from trainbus._bus.bus import Bus
from trainbus._state.loaders import Loaders, empty, kept
from trainbus._state.run_state import RunState
from trainbus._state.transfer import move
from trainbus._undo.buffers import Holders, StepWrites

STEPS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_CPU = torch.device("cpu")

Which = tuple[int, str | None]
"""A loader's index and its name."""
ByHook = Callable[..., object]
"""It emits the hook that it is given, with the arguments that follow."""


def evaluate(state: RunState, bus: Bus, stage: str, loaders: Loaders) -> list[list[Any]]:
    """Run `stage` over each loader. For "predict", return each loader's outputs."""
    with _evaluating(state, bus, stage), _grad_mode(state.model):
        bus.hook.evaluation_start(stage)
        undone = stage == "validate" and not any(
            p.traits.keeps_validation_writes for p in bus.plugins
        )
        writes = StepWrites(Holders(state.model)() if undone else [])
        try:
            outputs = [
                _run_loader(state, bus, stage, loader, (index, name), writes.by_hook)
                for index, (name, loader) in enumerate(loaders.items())
            ]
            writes.by_last_hook(bus.hook.evaluation_end, stage)
        finally:
            writes.undo()
    return outputs


def stream(state: RunState, bus: Bus, loaders: Loaders) -> Generator[Any, None, None]:
    """Yield this rank's predictions with their loaders' names. The caller keeps its grad mode."""
    hook, model, closed = bus.hook, state.model, False
    with _evaluating(state, bus, "predict"):
        with _grad_mode(model):
            hook.evaluation_start("predict")
        for index, (name, loader) in enumerate(loaders.items()):
            batch_idx = -1
            batches = itertools.islice(loader, 0 if closed else state.limits.batches("predict"))
            try:
                for batch_idx, fetched in enumerate(batches):
                    with _grad_mode(model):
                        result = _run_batch(
                            state, bus, "predict", fetched, batch_idx, (index, name)
                        )
                    result = move(result, _CPU)
                    yield name, result
            except GeneratorExit:  # The caller has seen enough, which is no error.
                closed = True
            with _grad_mode(model):
                hook.eval_loader_end(index, name)
            _check_any_ran(bus, "predict", loader, name, ran=batch_idx >= 0 or closed)
        with _grad_mode(model):
            hook.evaluation_end("predict")


@contextlib.contextmanager
def _evaluating(state: RunState, bus: Bus, stage: str) -> Iterator[None]:
    hook = bus.hook
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, state, "stage", state.stage)
        state.stage = stage
        stack.enter_context(hook.isolate_random() or contextlib.nullcontext())
        for context in (*hook.evaluation_context(), *hook.evaluation_weights()):
            stack.enter_context(context)
        stack.enter_context(_eval_mode(state.model))
        yield


def _grad_mode(model: nn.Module) -> AbstractContextManager[None]:
    return torch.set_grad_enabled(getattr(model, "evaluate_with_grad", False))


def _run_loader(
    state: RunState, bus: Bus, stage: str, loader: Iterable[Any], which: Which, by_hook: ByHook
) -> list[Any]:
    def opened_late() -> Iterator[Any]:
        yield from itertools.islice(loader, state.limits.batches(stage))

    outputs, batch_idx = [], -1
    for batch_idx, fetched in enumerate(bus.hook.evaluation_batches(opened_late())):
        result = _run_batch(state, bus, stage, fetched, batch_idx, which, by_hook)
        if stage == "predict":
            outputs.append(kept(move(result, _CPU), loader))  # Not on the device.
    by_hook(bus.hook.eval_loader_end, *which)
    _check_any_ran(bus, stage, loader, which[1], ran=batch_idx >= 0)
    return bus.hook.gather_predictions(outputs, loader) if stage == "predict" else outputs


def _run_batch(
    state: RunState,
    bus: Bus,
    stage: str,
    fetched: Any,
    batch_idx: int,
    which: Which,
    by_hook: ByHook = operator.call,
) -> Any:
    hook = bus.hook
    state.progress.eval_batch_idx = batch_idx
    own = bus.active.transfer_batch
    batch = hook.transfer_batch(fetched, batch_idx) if own else move(fetched, state.device)
    by_hook(hook.eval_batch_start, batch, batch_idx, *which)
    result = getattr(hook, STEPS[stage])(batch, batch_idx, *which)
    by_hook(hook.eval_batch_end, batch, batch_idx, *which, _as_output(result))
    return result


def _check_any_ran(bus: Bus, stage: str, loader: object, name: str | None, *, ran: bool) -> None:
    if not any(bus.hook.rank_group().all_gather(ran)):
        raise empty(loader, f"{stage} loader" if name is None else f"{stage} loader {name!r}")


def _as_output(result: object) -> Mapping[str, Any]:
    if result is None:
        return {}
    mapping = type(result) is not torch.Tensor and isinstance(result, Mapping)  # That is slow.
    return result if mapping else {"output": result}  # type: ignore[return-value]


@contextlib.contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]
    try:
        model.eval()
        yield
    finally:
        # Parents come first, and `train` is called because modules override it to do real work.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def start_training(model: nn.Module) -> None:
    """Put a model that is wholly in eval mode in train mode, except for its frozen parts."""
    if any(module.training for module in model.modules()):
        return
    model.train()
    for module in itertools.islice(model.modules(), 1, None):
        trainable = [parameter.requires_grad for parameter in module.parameters()]
        if module.training and trainable and not any(trainable):
            module.eval()
