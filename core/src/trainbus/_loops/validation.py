"""Validation during a fit: when it runs, and the signs that it is not doing what was meant."""

import warnings

from trainbus._bus.bus import Bus
from trainbus._loops import preflight
from trainbus._state.run_state import RunState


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

    def __init__(self, state: RunState, bus: Bus) -> None:
        self._state, self._bus = state, bus
        self._first_step = state.progress.step
        self._has_run = False

    def after_window(self, applied: bool) -> None:
        self._run_if_due("update" if applied else "skip", applied, False, False)

    def at_an_end(self, *, epoch_done: bool, last: bool) -> None:
        if not self._state.progress.validated:
            self._run_if_due("validation", False, epoch_done, last)

    def _run_if_due(self, occasion: str, applied: bool, epoch_done: bool, last: bool) -> None:
        state, hook = self._state, self._bus.hook
        if prepare_validation(state, self._bus) and hook.should_validate(applied, epoch_done, last):
            hook.validate_in_fit(occasion)
            self._has_run = True

    def warn_if_unused(self) -> None:
        state, every = self._state, self._state.limits.validate_every
        wanted = state.training.val and state.limits.limit_val_batches != 0
        earlier = self._first_step >= (every or 1)  # An earlier part of the run may have validated.
        # A plugin that decides when to validate, such as Lightning's, has rules of its own.
        decider = getattr(self._bus.provider("should_validate"), "plugin", None)
        if any(plugin.name == decider and plugin.kind == "plugin" for plugin in self._bus.plugins):
            return
        unused = not (self._has_run or earlier or state.progress.validated)
        if wanted and unused and state.progress.step > self._first_step:
            cause = "`should_validate` never asked for it"
            if every and every > state.progress.step:
                cause = f"validate_every={every} is more than that. Lower it, or leave it out"
            warnings.warn(
                f"The validation data was never used in {state.progress.step} steps: {cause}.",
                stacklevel=5,
            )
