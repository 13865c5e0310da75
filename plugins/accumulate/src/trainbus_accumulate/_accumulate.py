"""The `accumulate` plugin."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar

import attrs

import trainbus as tb


def _whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _by_epoch(given: int | Mapping[int, int]) -> Mapping[int, int]:
    schedule = dict(given) if isinstance(given, Mapping) else {0: given}
    if not schedule:
        raise tb.ConfigurationError("Accumulate({}) would do nothing. Give {epoch: factor} items.")
    for epoch, factor in schedule.items():
        if not _whole(epoch, 0):
            raise tb.ConfigurationError(
                f"Accumulate got the epoch {epoch!r}. An epoch is a whole number, 0 or more."
            )
        if not _whole(factor, 1):
            raise tb.ConfigurationError(
                f"Accumulate got the factor {factor!r}. A factor is a whole number, 1 or more."
            )
    return {0: 1} | {int(epoch): int(schedule[epoch]) for epoch in sorted(schedule)}


@attrs.frozen(eq=False)
class Accumulate:
    """Makes each update from several batches.

    Args:
        factor: Batches for each update, or `{epoch: factor}`. The factor is then 1 until the
            first epoch named, and each holds until the next.
    """

    name: ClassVar[str] = "accumulate"

    factor: Mapping[int, int] = attrs.field(converter=_by_epoch)

    @tb.provides
    def window_size(self, epoch: int) -> int:
        for start in reversed(tuple(self.factor)):
            if start <= epoch:
                return self.factor[start]
        return 1

    def setup(self, trainer: tb.Trainer, model: Any, stage: str) -> None:
        last = 1 if trainer.fast_dev_run else trainer.max_epochs
        factors = {n for epoch, n in self.factor.items() if last is None or epoch < last}
        if stage != "fit" or factors <= {1}:
            return
        if not getattr(model, "automatic_optimization", True):
            raise tb.ConfigurationError(
                "'accumulate' needs automatic optimization, but the model steps its own "
                "optimizers. Remove Accumulate, and call `step` on every n-th batch."
            )
        for name, plugin in trainer.plugins.items():
            if len(factors) > 1 and getattr(plugin, "needs_fixed_window", False):
                raise tb.ConfigurationError(
                    f"{name!r} needs one accumulation factor for the whole run, but 'accumulate' "
                    f"has the schedule {self.factor}. Use a single number, as in Accumulate(4)."
                )
        providers = map(trainer.provider, ("optimizer_step", "optimizer_zero_grad"))
        own = [f"`{link.hook}`" for link in providers if link and link.plugin == "model"]
        if own and not trainer.is_fork:
            warnings.warn(
                f"Under accumulation the model's {' and '.join(own)} will not run on every batch, "
                "only once a window. Check any logic there that counts on `batch_idx`.",
                stacklevel=2,
            )
