"""The `regroup` plugin."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

import trainbus as tb
from trainbus import options
from trainbus_batching._cutter import Cut, Cutter, Planner
from trainbus_batching._micro_batch import MicroBatch
from trainbus_batching._padding import Padding
from trainbus_batching._plan import estimate_pass_cost, mixable, plan, uneven_batch

_MASK = options.Rule(callable, "a function that returns a batch's mask of tokens", optional=True)
_COST = options.number(least=0, below=float("inf"), optional=True)
_TOKENS = options.count(least=1, optional=True)


class Regroup(Cutter):
    """Sorts a window's rows by length, and runs them in passes with little padding.

    Args:
        mask: Takes a batch, and returns a tensor of rows by tokens that is 0 in the padding; for
            an encoder and a decoder, a pair of them. By default "attention_mask" and "labels" say.
        around: A module, or its name in the model, inside whose call to cut the rows. The step
            then sees whole batches, so its loss may couple rows.
        max_tokens: With `around`, the most tokens whose activations are held at once. The other
            passes are computed again in the backward pass. By default all are held.
        pass_cost: How many tokens of padding one more pass must save. By default it is estimated
            from the model's size and the kind of device.
        check: Whether to try a few rows both cut and whole, and to refuse a model or a loss for
            which that changes the update. Evaluation is always checked.
        evaluation: Whether to regroup the batches of validation, testing and prediction too.
    """

    name: ClassVar[str] = "regroup"
    traits = tb.Traits(unique=True, state_optional=True, state_per_rank=True)

    def __init__(
        self,
        mask: Callable[[Any], Any] | None = None,
        *,
        around: nn.Module | str | None = None,
        max_tokens: int | None = None,
        pass_cost: float | None = None,
        check: bool = True,
        evaluation: bool = True,
    ) -> None:
        super().__init__(around)
        self.max_tokens: int | None = _TOKENS.check(max_tokens, "max_tokens", of="Regroup")
        if around is None:
            vars(self)["cut_window"] = self._provide_cut
        if around is None and max_tokens is not None:
            raise tb.ConfigurationError(
                "Regroup's `max_tokens` needs `around`. Without that, add `MicroBatch(rows)`."
            )
        self.mask: Callable[[Any], Any] | None = _MASK.check(mask, "mask", of="Regroup")
        self.pass_cost: float | None = _COST.check(pass_cost, "pass_cost", of="Regroup")
        self.check: bool = options.flag().check(check, "check", of="Regroup")
        self.evaluation: bool = options.flag().check(evaluation, "evaluation", of="Regroup")
        self._padding = Padding(mask)
        self._limit: MicroBatch | None = None
        self._has_cut: bool | None = None

    def fork(self) -> "Regroup":
        return Regroup(
            self.mask,
            around=self.around,
            max_tokens=self.max_tokens,
            pass_cost=self.pass_cost,
            check=self.check,
            evaluation=self.evaluation,
        )

    def state_dict(self) -> dict[str, Any]:
        return self._padding.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._padding.load_state_dict(state)

    def start_over(self) -> None:
        self._padding = Padding(self.mask)

    def setup(self, trainer: tb.Trainer) -> None:
        super().setup(trainer)
        limits = (plugin for plugin in trainer.plugins.values() if isinstance(plugin, MicroBatch))
        self._limit, self._has_cut = next(limits, None), None
        if self._limit is not None and self._limit._module(trainer) is not self._module(trainer):  # noqa: SLF001
            raise tb.ConfigurationError("Give Regroup and MicroBatch the same `around`.")

    @tb.provides
    def _provide_cut(self, trainer: tb.Trainer, batches: Sequence[Any]) -> list[tb.Pass] | None:
        return self._cut_window(trainer, batches)

    def fit_end(self, trainer: tb.Trainer) -> None:
        super().fit_end(trainer)
        if self._has_cut is False and not self._stays_whole:
            trainer.notify("Regroup left every window as it was: none had enough padding.")

    def _new_planner(self, trainer: tb.Trainer, *, training: bool) -> Planner:
        padding = self._padding if training else Padding(self.mask)
        cost = self.pass_cost
        if cost is None:
            module = self._module(trainer)
            cost = estimate_pass_cost(trainer.model if module is None else module, trainer.device)

        def planner(batches: Sequence[Any], on_host: Sequence[Any]) -> list[Cut]:
            window, cuts = padding.measure(batches, on_host), []
            for positions in mixable(window, uneven_batch(trainer) if training else None):
                group = [window[position] for position in positions]
                cuts.append(
                    Cut(positions, group, plan(group, cost, self._most_rows(), self.max_tokens))
                )
            if training:
                self._has_cut = self._has_cut or any(one.pieces for one in cuts)
            return cuts

        return planner

    def _most_rows(self) -> int | None:
        return None if self._limit is None else self._limit.size

    def _most_tokens(self) -> int | None:
        return self.max_tokens

    def _may_retry(self) -> bool:
        return self._limit is not None and self._limit.rows == "auto"
