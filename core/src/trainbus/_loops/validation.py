"""Validation during a fit: when it runs, and the signs that it is not doing what was meant."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trainbus._bus.bus import Bus
from trainbus._loops import preflight
from trainbus._loops.evaluate import evaluate
from trainbus._loops.rescue import Rescue
from trainbus._state.run_state import RunState
from trainbus.inspection import local_shard, uncompiled

_MOST_VALUES = 4096  # Of a larger buffer only so many values are compared.


def prepare_validation(state: RunState, bus: Bus) -> bool:
    """Return whether the fit validates. Its loaders are prepared the first time that it does."""
    training = state.training
    if not training.val_sources or state.limits.limit_val_batches == 0:
        return False
    if not training.val:
        preflight.require_provider(state, bus, "validation_step")
        preflight.check_not_empty(state, training.val_sources, "validation")
        training.val = {
            name: bus.hook.prepare_loader(source, "validate")
            for name, source in training.val_sources.items()
        }
        state.loaders = {**state.loaders, "validate": training.val}
    return True


class Validation:
    """The validations of one fit."""

    def __init__(self, state: RunState, bus: Bus, rescue: Rescue) -> None:
        self._state, self._bus = state, bus
        self._rescue = rescue if rescue.wanted else None
        self._first_step = state.progress.step
        self._has_run = False
        self._warned_of_buffers = False

    def at_epoch_end(self) -> None:
        if not self._state.progress.validated:
            self.run_if_due(False, epoch_done=True)

    def run_if_due(self, applied: bool, *, epoch_done: bool) -> None:
        state, bus = self._state, self._bus
        if prepare_validation(state, bus) and bus.hook.should_validate(applied, epoch_done):
            self._run("validation" if epoch_done else "update" if applied else "skip")

    def run_unfinished(self) -> None:
        """Do again what was cut short after a window, up to `step_end`."""
        progress = self._state.progress
        unfinished, progress.unfinished = progress.unfinished, None
        if unfinished in ("update", "skip"):  # One at an epoch's end comes round by itself.
            if prepare_validation(self._state, self._bus):
                self._run(unfinished)
            self._bus.hook.step_end(unfinished == "update")

    def _run(self, unfinished: str) -> None:
        state, rescue = self._state, self._rescue
        with rescue.validating(unfinished) if rescue else contextlib.nullcontext():
            loaders = state.training.val
            evaluate(state, self._bus, "validate", loaders, self._watching_buffers, rescue)
        state.progress.validated = self._has_run = True

    def warn_if_unused(self) -> None:
        state, every = self._state, self._state.limits.validate_every
        wanted = state.training.val and state.limits.limit_val_batches != 0
        earlier = self._first_step >= (every or 1)  # An earlier part of the run may have validated.
        # A plugin that decides when to validate, such as Lightning's, has rules of its own.
        decider = getattr(self._bus.provider("should_validate"), "plugin", None)
        if any(plugin.name == decider and plugin.kind == "plugin" for plugin in self._bus.plugins):
            return
        if wanted and not self._has_run and not earlier and state.progress.step > self._first_step:
            cause = "`should_validate` never asked for it"
            if every and every > state.progress.step:
                cause = f"validate_every={every} is more than that. Lower it, or leave it out"
            warnings.warn(
                f"The validation data was never used in {state.progress.step} steps: {cause}.",
                stacklevel=5,
            )

    @contextlib.contextmanager
    def _watching_buffers(self) -> Iterator[None]:
        before = {} if self._warned_of_buffers else _buffer_bytes(self._state.model)
        yield
        after = _buffer_bytes(self._state.model) if before else {}
        if changed := _changed(before, after):
            self._warned_of_buffers = True
            warnings.warn(
                f"Validation changed {len(changed)} of the model's buffers, so training now "
                f"depends on the validation data: {', '.join(changed[:4])}. Update them only if "
                "`self.training`; switch quantization's observers off in `evaluation_start` and "
                "on in `evaluation_end`. Register a mere cache with `persistent=False`.",
                stacklevel=2,
            )


def _buffer_bytes(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the bytes of each buffer that a checkpoint would hold."""
    found = {}
    for prefix, module in uncompiled(model).named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            saved = name.rpartition(".")[2] not in vars(module)["_non_persistent_buffers_set"]
            if not saved or nn.parameter.is_lazy(buffer):
                continue
            values = local_shard(buffer)
            if (
                type(values) is Tensor
                and values.layout is torch.strided
                and not values.is_quantized
            ):
                values = values.detach().flatten()[:: values.numel() // _MOST_VALUES | 1]
                copied = torch.empty(len(values), dtype=values.dtype, device=values.device)
                found[name] = copied.copy_(values).view(torch.uint8)
    return found


def _changed(before: dict[str, Tensor], after: dict[str, Tensor]) -> list[str]:
    pairs = {name: (old, after[name]) for name, old in before.items() if name in after}
    alike = all(old.shape == new.shape and old.device == new.device for old, new in pairs.values())
    if pairs and alike and len({old.device for old, _ in pairs.values()}) == 1:
        olds, news = zip(*pairs.values(), strict=True)
        if torch.equal(torch.cat(olds), torch.cat(news)):  # This waits for the device only once.
            return []
    return [name for name, (old, new) in pairs.items() if not torch.equal(old.cpu(), new.cpu())]
