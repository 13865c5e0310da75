"""The `accumulate` plugin."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

import trainbus as tb
from trainbus import inspection, options
from trainbus.loaders import fullness


def _by_epoch(given: int | Mapping[int, int]) -> Mapping[int, int]:
    schedule = dict(given) if isinstance(given, Mapping) else {0: given}
    if not schedule:
        raise tb.ConfigurationError("Accumulate({}) would do nothing. Give {epoch: factor} items.")
    for epoch, factor in schedule.items():
        if not options.count().accepts(epoch):
            raise tb.ConfigurationError(
                f"Accumulate got the epoch {epoch!r}. An epoch is a whole number, 0 or more."
            )
        if not options.count(least=1).accepts(factor):
            raise tb.ConfigurationError(
                f"Accumulate got the factor {factor!r}. A factor is a whole number, 1 or more."
            )
    return {0: 1} | {int(epoch): int(schedule[epoch]) for epoch in sorted(schedule)}


@attrs.frozen(eq=False)
class Accumulate:
    """Makes each update from several batches.

    Args:
        factor: The number of batches for each update, or `{epoch: factor}`. With a mapping, the
            factor is 1 until the first epoch named, and each factor holds until the next.
    """

    name: ClassVar[str] = "accumulate"

    factor: Mapping[int, int] = attrs.field(converter=_by_epoch)

    _shares: dict[int, float] = attrs.field(factory=dict, init=False, repr=False)

    @property
    def recorded_options(self) -> dict[str, object]:
        """A run's record shows a constant factor as a number."""
        return {"factor": self.factor[0]} if len(self.factor) == 1 else {}

    @tb.provides
    def window_size(self, epoch: int) -> int:
        return self.factor[max(start for start in self.factor if start <= epoch)]

    def batch_start(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> None:
        self._shares[batch_idx] = fullness(trainer.loaders["train"][None], batch, batch_idx)

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def batch_weight(self, batch_idx: int) -> float:
        return self._shares.get(batch_idx, 1.0)

    def window_end(self) -> None:
        self._shares.clear()

    def setup(self, trainer: tb.Trainer, model: Any, stage: str) -> None:
        last = 1 if trainer.fast_dev_run else trainer.max_epochs
        factors = {n for epoch, n in self.factor.items() if last is None or epoch < last}
        if stage != "fit" or factors <= {1}:
            return
        if not inspection.is_automatic(model):
            raise tb.ConfigurationError(
                "'accumulate' needs automatic optimization, but the model steps its own "
                "optimizers. Remove Accumulate, and call `step` on every n-th batch."
            )
        for name, plugin in trainer.plugins.items():
            if len(factors) > 1 and tb.Traits.of(plugin).needs_fixed_window:
                raise tb.ConfigurationError(
                    f"{name!r} needs one accumulation factor for the whole run, but 'accumulate' "
                    f"has the schedule {self.factor}. Use a single number, as in Accumulate(4)."
                )
        providers = map(trainer.provider, ("optimizer_step", "optimizer_zero_grad"))
        own = [f"`{each.hook}`" for each in providers if each and each.plugin == "model"]
        if own and not trainer.is_fork:
            warnings.warn(
                f"Under accumulation the model's {' and '.join(own)} will not run on every batch, "
                "only once a window. Check any logic there that counts on `batch_idx`.",
                stacklevel=2,
            )
