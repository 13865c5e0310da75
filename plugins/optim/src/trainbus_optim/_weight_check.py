"""Finding weights that training has made NaN or infinite, which the losses need not show."""

from torch import Tensor

import trainbus as tb
from trainbus.inspection import parameters_of
from trainbus.weights import FiniteCheck


class WeightCheck:
    """Watches the parameters that are trained, and at the end the buffers too."""

    def __init__(self, trainer: tb.Trainer) -> None:
        self._check = FiniteCheck()
        self._check.accept(_trained(trainer), trainer.model)
        self.finite_at = trainer.progress.step
        """The step at which the weights were last seen to be finite."""
        self._checked_at: tuple[int, int] | None = None

    def fault(self, trainer: tb.Trainer, *, buffers: bool = False) -> str | None:
        """Describe the first weight that is not finite on this rank. It waits for the device."""
        step = trainer.progress.step
        place = step, trainer.progress.batches.completed
        # Nothing may have run since the last check, as when a fit ends with its epoch.
        weights = {} if place == self._checked_at else _trained(trainer)
        for name in self._check.spoilt(weights, trainer.model if buffers else None):
            if name not in weights:
                return f"The buffer {name} is not finite at the fit's end, as a bad batch leaves it"
            return (
                f"The parameter {name} turned NaN or infinite between steps {self.finite_at} and "
                f"{step}. A finite loss can have a gradient that is not, as the square root or "
                "the norm of zero has"
            )
        self.finite_at, self._checked_at = step, place
        return None


def _trained(trainer: tb.Trainer) -> dict[str, Tensor]:
    names: dict[Tensor, str] = {p: name for name, p in trainer.model.named_parameters()}
    held = parameters_of(trainer.optimizers)
    outside = {p: f"{at} of shape {tuple(p.shape)}" for at, p in enumerate(held) if p not in names}
    return {names.get(p) or outside[p]: p for p in (*(p for p in names if p.requires_grad), *held)}
