"""The gradient noise scale (McCandlish et al., 2018): the batch size past which more is wasted."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus.inspection import gradients_of, is_sharded, parameters_of


class NoiseScale:
    """Logs "noise_scale", in batches, for each update that several equal batches have made."""

    before = ("clip-gradients",)

    def __init__(self, decay: float = 0.9) -> None:
        self.decay = decay
        self.start_over()

    def start_over(self) -> None:
        self.noise, self.signal = 0.0, 0.0

    def fit_start(self, trainer: tb.Trainer) -> None:
        if len(trainer.optimizers) > 1 or any(map(is_sharded, parameters_of(trainer.optimizers))):
            raise tb.ConfigurationError("NoiseScale needs one optimizer, and whole gradients.")
        self._small: list[float] = []

    def before_backward(self, trainer: tb.Trainer) -> None:
        # A tensor's hook sees this batch's gradient before it is accumulated, or averaged by DDP.
        self._squares: list[Tensor] = []
        trained = (p for p in parameters_of(trainer.optimizers) if p.requires_grad)
        self._hooks = [p.register_hook(lambda g: self._squares.append(_square(g))) for p in trained]

    def after_backward(self, trainer: tb.Trainer) -> None:
        for hook in self._hooks:
            hook.remove()
        if not trainer.updates.replaying:
            self._small.append(float(sum(self._squares)) / trainer.updates.gradient_factor() ** 2)

    def transform_gradients(self, trainer: tb.Trainer, optimizers: Sequence[Optimizer]) -> None:
        if not trainer.updates.replaying:
            self._large = float(sum(map(_square, gradients_of(optimizers))))

    def window_end(self, trainer: tb.Trainer, applied: bool) -> None:
        squares = [square for rank in trainer.all_gather(self._small) for square in rank]
        self._small, count = [], len(squares)
        if applied and count > 1:
            noise = (sum(squares) - count * self._large) / (count - 1)
            self.noise = self.decay * self.noise + noise
            self.signal = self.decay * self.signal + self._large - noise / count
            trainer.log("noise_scale", self.noise / (self.signal or 1e-30))

    def fork(self) -> None:
        """Stay out of scratch runs."""

    def state_dict(self) -> dict[str, float]:
        return {"noise": self.noise, "signal": self.signal}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.noise, self.signal = state["noise"], state["signal"]


def _square(gradient: Tensor) -> Tensor:
    return gradient.float().square().sum()
