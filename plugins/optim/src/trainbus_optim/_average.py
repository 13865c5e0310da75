"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import attrs
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainbus as tb
from trainbus import options
from trainbus.inspection import is_sharded
from trainbus_optim._modes import kept, overwrite


@attrs.define(eq=False)
class WeightAverage:
    """Averages the weights after each update, and evaluates with the average.

    Training goes on from the model's own weights. `copy_to` makes the average permanent.

    Args:
        decay: The share of the old average that each update keeps.
        start_step: How many updates pass before averaging begins.
        buffers: Whether to average floating-point buffers too, such as BatchNorm's statistics.
        name: The name under which the state is saved.
    """

    after = ("optim",)  # The average replaces whatever an optimizer's eval mode put in place.
    traits = tb.Traits(unique="Both supply the weights to evaluate. Keep one.")

    decay: float = attrs.field(default=0.999, validator=options.number(least=0, below=1))
    start_step: int = attrs.field(default=0, kw_only=True, validator=options.count())
    buffers: bool = attrs.field(default=False, kw_only=True, validator=options.flag())
    name: str = attrs.field(default="weight-average", kw_only=True, validator=options.text())

    _model: nn.Module | None = attrs.field(default=None, init=False, repr=False)
    _average: AveragedModel | None = attrs.field(default=None, init=False, repr=False)
    _loaded: Mapping[str, Any] | None = attrs.field(default=None, init=False, repr=False)

    def fork(self) -> None:
        """Stay out: the average has no bearing on training."""

    def start_over(self) -> None:
        self._model = self._average = self._loaded = None

    def fit_start(self, model: nn.Module) -> None:
        if self._loaded is None and not self._is_ours(model):
            self.start_over()
        self._model = model

    def window_end(self, trainer: tb.Trainer, model: nn.Module, applied: bool) -> None:
        if applied and trainer.progress.step > self.start_step:
            self._built(model).update_parameters(self._stand_in(model))

    def evaluation_weights(self, model: nn.Module) -> AbstractContextManager[None] | None:
        started = self._loaded is not None or (self._average is not None and self._is_ours(model))
        return self._swapped(model) if started else None

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the model's weights with the average."""
        if self._average is None and self._loaded is None:
            raise tb.ConfigurationError("There is no average yet. Call `copy_to` after training.")
        overwrite(self._tensors(model), list(self._built(model).module.parameters()))

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return dict(self._loaded)
        return {} if self._average is None else self._average.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average, self._loaded = None, state or None

    @contextlib.contextmanager
    def _swapped(self, model: nn.Module) -> Iterator[None]:
        with kept(self._tensors(model)):
            self.copy_to(model)
            yield

    def _is_ours(self, model: nn.Module) -> bool:
        # By parameters, since a compiled model is another object.
        ours = () if self._model is None else self._model.parameters()
        return list(map(id, model.parameters())) == list(map(id, ours))

    def _tensors(self, model: nn.Module) -> list[Tensor]:
        buffers = [b for b in model.buffers() if b.is_floating_point()] if self.buffers else []
        return [*model.parameters(), *buffers]

    def _stand_in(self, model: nn.Module) -> nn.ParameterList:
        """Return a module of just the tensors, since a whole model may not survive `deepcopy`."""
        return nn.ParameterList(nn.Parameter(t.detach(), False) for t in self._tensors(model))

    def _built(self, model: nn.Module) -> AveragedModel:
        if self._average is None:
            blend = get_ema_multi_avg_fn(self.decay)
            self._average = AveragedModel(self._stand_in(model), multi_avg_fn=blend)
            if self._loaded is not None:
                live = self._average.state_dict()
                self._average.load_state_dict(
                    {key: _sharded_like(live.get(key), v) for key, v in self._loaded.items()}
                )
                self._model, self._loaded = model, None
        return self._average


def _sharded_like(live: Any, saved: Any) -> Any:
    if not is_sharded(live) or is_sharded(saved):
        return saved
    from torch.distributed.tensor import distribute_tensor  # noqa: PLC0415 (slow)

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)
