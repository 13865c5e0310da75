"""Finding weights that training has made NaN or infinite, which the losses need not show."""

import math

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.inspection import local_shard, parameters_of


class WeightCheck:
    """A NaN is always a fault. An infinity is one unless the tensor began the fit with one."""

    def __init__(self, trainer: tb.Trainer) -> None:
        # These stay on the device, and are read only if an infinity turns up.
        self._at_start = {weight: _extremes(weight) for weight in _trained(trainer)}
        self.finite_at = trainer.progress.step
        """The step at which the weights were last seen to be finite."""
        self._checked_at: tuple[int, int] | None = None

    def fault(self, trainer: tb.Trainer) -> str | None:
        """Describe the first weight that is not finite on this rank. It waits for the device."""
        place = trainer.progress.step, trainer.progress.batches.completed
        if place == self._checked_at:
            return None  # Nothing has run since, as when a fit ends with its epoch.
        now = {weight: _extremes(weight) for weight in _trained(trainer)}
        found = [extremes.to(trainer.device) for extremes in now.values()]
        for weight, pair in zip(now, torch.stack(found).tolist() if now else (), strict=True):
            if all(map(math.isfinite, pair)):
                continue
            start = self._at_start.get(weight)
            if start is None or any(map(math.isnan, pair)) or start.isfinite().all():
                return self._describe(trainer, weight)
        self.finite_at, self._checked_at = trainer.progress.step, place
        return None

    def _describe(self, trainer: tb.Trainer, weight: Tensor) -> str:
        names = {parameter: name for name, parameter in trainer.model.named_parameters()}
        name = names.get(weight, f"of shape {tuple(weight.shape)}")
        return (
            f"The parameter {name} turned NaN or infinite between steps {self.finite_at} and "
            f"{trainer.progress.step}. A finite loss can have a gradient that is not, as the "
            "square root or the norm of zero has"
        )


def _trained(trainer: tb.Trainer) -> list[Tensor]:
    own = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    weights = dict.fromkeys([*own, *parameters_of(trainer.optimizers)])
    return [w for w in weights if not (nn.parameter.is_lazy(w) or w.is_meta)]


def _extremes(weight: Tensor) -> Tensor:
    """Return two float32 numbers that are finite if the least and the greatest value are."""
    values = local_shard(weight.detach())
    if values.layout is not torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not (values.numel() and values.is_floating_point()):
        return torch.zeros(2, device=values.device)
    extremes = torch.stack(torch.aminmax(values.float() if values.element_size() == 1 else values))
    if extremes.dtype is torch.float64:  # It may be finite, and yet too large for a float32.
        extremes = extremes * 1e-300
    return extremes.float()
