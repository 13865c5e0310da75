"""A model that trains in milliseconds, and the same way each time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR

from trainbus._api.module import Module
from trainbus_tools.testing._run import Run

Pair = tuple[Tensor, Tensor]

_OPTIMIZERS: dict[str, tuple[type[Optimizer], dict[str, Any]]] = {
    "sgd": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.5}),
    "adam": (torch.optim.Adam, {"lr": 0.05, "eps": 1e-4}),
    "lbfgs": (torch.optim.LBFGS, {"lr": 0.2, "max_iter": 2, "max_eval": 9, "history_size": 1}),
}


class TinyModel(Module):
    """A regression from three features to one, in float64, which trains as `run` says.

    It has three linear layers, fixed first weights, and a step scheduler for each optimizer. With
    the `metrics` plugin it logs `loss_step`, `loss_epoch`, `val_loss` and `test_loss`.
    """

    def __init__(self, run: Run | None = None) -> None:
        super().__init__()
        self.run = run = run or Run()
        self.automatic_optimization = not run.manual
        # On the meta device a layer draws no random numbers.
        self.layers = nn.ModuleList(nn.Linear(3, 1, bias=False, device="meta") for _ in range(3))
        for number, layer in enumerate(self.layers, 1):
            layer.weight = nn.Parameter(torch.full((1, 3), number / 4, dtype=torch.float64))
        if run.separate and not run.manual:
            vars(self)["training_step"] = self._separate_step

    def data(self, rank: int = 0) -> Iterable[Pair]:
        """Return the run's batches, each `(x, y)`. Each rank has other samples."""
        planned = enumerate(self.run.batches, 1000 * rank)
        batches = [samples(index, batch.rows) for index, batch in planned]
        return batches if self.run.sized else _Unsized(batches)

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = (layer(x).squeeze(-1) for layer in self.layers)
        prediction: Tensor = first + second.tanh() + third / 2
        return prediction

    def loss(self, batch: Pair) -> Tensor:
        """Return the batch's loss, with no logging: for a plain loop to compare with."""
        x, y = batch
        # The ridge keeps the problem well conditioned, so that LBFGS does not magnify rounding.
        ridge = sum(parameter.square().sum() for parameter in self.parameters()) / 2
        loss: Tensor = (self(x) - y).square().mean() / 8 + ridge
        return loss

    def training_step(self, batch: Pair, batch_idx: int) -> object:
        plan = self.run.batches[batch_idx % len(self.run.batches)]
        if plan.fate == "skipped":
            return None

        def logged_loss() -> Tensor:
            loss = self.loss(batch)
            self._report("loss", loss, on_step=True, on_epoch=True)
            if plan.fate == "overflows":
                loss.register_hook(lambda gradient: gradient * math.inf)
            return loss

        if self.run.manual:
            return [self._update(one, logged_loss) for one in self.trainer.updates.handles][-1]
        loss = logged_loss()
        return loss if plan.weight is None else {"loss": loss, "loss_weight": plan.weight}

    def validation_step(self, batch: Pair) -> None:
        self._report("val_loss", self.loss(batch))

    def test_step(self, batch: Pair) -> None:
        self._report("test_loss", self.loss(batch))

    def predict_step(self, batch: Pair) -> Any:
        return self(batch[0])

    def configure_optimizers(self) -> object:
        optimizers, schedulers = configure(self.run, list(self.parameters()))
        return optimizers, [{"scheduler": one, "interval": "step"} for one in schedulers]

    def _separate_step(self, batch: Pair, batch_idx: int, optimizer_idx: int) -> object:  # noqa: ARG002
        return TinyModel.training_step(self, batch, batch_idx)

    def _update(self, optimizer: Any, compute: Callable[[], Tensor]) -> Any:
        def closure() -> Tensor:
            loss = compute()
            optimizer.zero_grad()
            self.manual_backward(loss)
            return loss

        return optimizer.step(closure)

    def _report(self, name: str, loss: Tensor, **options: Any) -> None:
        if "metrics" in self.trainer.plugins:
            self.log(name, loss, **options)


@attrs.frozen(eq=False)
class _Unsized:
    batches: list[Pair]

    def __iter__(self) -> Iterator[Pair]:
        yield from self.batches


def samples(seed: int, rows: int) -> Pair:
    values = torch.randn(
        rows, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    return values[:, :3], values[:, 3]


def configure(
    run: Run, parameters: Sequence[Tensor], adapt: Callable[[Any], Any] = lambda kind: kind
) -> tuple[list[Optimizer], list[ExponentialLR]]:
    """Return the run's optimizers and schedulers. `adapt` may replace an optimizer's class."""
    optimizers = []
    for at, name in enumerate(run.optimizers):
        kind, options = _OPTIMIZERS[name]
        optimizers.append(adapt(kind)(parameters[at :: len(run.optimizers)], **options))
        if name == "lbfgs":
            # Curvature taken across two windows is noise. It sends the plain loop itself far off,
            # where rounding errors grow without bound and no comparison means anything.
            optimizers[-1].register_step_pre_hook(lambda optimizer, *_: optimizer.state.clear())
    return optimizers, [ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
