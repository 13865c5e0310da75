"""The evaluation loop, shared by validation, testing and prediction."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainbus._data import Loaders, empty
from trainbus._transfer import move

if TYPE_CHECKING:
    from trainbus._trainer import Trainer

STEPS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}


def evaluate(trainer: "Trainer", stage: str, loaders: Loaders) -> list[list[Any]]:
    """Run `stage` over each loader. For "predict", return each loader's outputs."""
    hook, model, outer = trainer.hook, trainer.model, trainer.stage
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, trainer, "stage", outer)
        trainer.stage = stage
        stack.enter_context(hook.isolate_random() or contextlib.nullcontext())
        for context in (*hook.evaluation_context(), *hook.evaluation_weights()):
            stack.enter_context(context)
        stack.enter_context(_eval_mode(model))
        stack.enter_context(torch.set_grad_enabled(getattr(model, "evaluate_with_grad", False)))
        hook.evaluation_start(stage)
        outputs = [
            _run_loader(trainer, stage, loader, index, name)
            for index, (name, loader) in enumerate(loaders.items())
        ]
        hook.evaluation_end(stage)
    return outputs


def batch_limit(trainer: "Trainer", stage: str) -> int | None:
    limit = {"train": trainer.limit_train_batches, "validate": trainer.limit_val_batches}.get(stage)
    if quick := int(trainer.fast_dev_run):
        return quick if limit is None else min(quick, limit)
    return limit


def _run_loader(
    trainer: "Trainer", stage: str, loader: Iterable[Any], index: int, name: str | None
) -> list[Any]:
    hook, limit = trainer.hook, batch_limit(trainer, stage)
    outputs, batch_idx = [], -1
    for batch_idx, fetched in enumerate(itertools.islice(loader, limit)):
        trainer.progress.eval_batch_idx = batch_idx
        batch = hook.transfer_batch(fetched, batch_idx)
        hook.eval_batch_start(batch, batch_idx, index, name)
        result = getattr(hook, STEPS[stage])(batch, batch_idx, index, name)
        output = (
            result if isinstance(result, Mapping) else {} if result is None else {"output": result}
        )
        hook.eval_batch_end(batch, batch_idx, index, name, output)
        if stage == "predict":
            outputs.append(move(result, torch.device("cpu")))  # or they would fill the device
    hook.eval_loader_end(index, name)
    if not any(trainer.all_gather(batch_idx >= 0)):
        raise empty(loader, f"{stage} loader" if name is None else f"{stage} loader {name!r}")
    return hook.gather_predictions(outputs, loader) if stage == "predict" else outputs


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
