"""What `Regroup` and `MicroBatch` share: cutting windows and evaluation batches, with checks."""

import abc
from collections.abc import Callable, Generator, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
import torch

import trainbus as tb
from trainbus_batching._check import Check, in_lockstep
from trainbus_batching._embeddings import large_embeddings, sparse_additions
from trainbus_batching._evaluation import Evaluation
from trainbus_batching._fields import CutError, rebuilt
from trainbus_batching._rows import Piece, Rows, cut
from trainbus_batching._sample import trimmed_axes

Wrapper = Generator[None, Any, Any]

_STEPS = {
    "train": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


@attrs.frozen
class Cut:
    """Some batches of a window, by position, and their pieces. With None they stay as they are."""

    positions: Sequence[int]
    group: Sequence[Rows]
    pieces: Sequence[Piece] | None


Planner = Callable[[Sequence[Any], Sequence[Any]], list[Cut]]
"""It takes a window's batches, and the same batches on the host."""


class Cutter(abc.ABC):
    """A plugin that runs batches in other passes. A subclass plans them."""

    name: ClassVar[str]
    # Evaluation's passes must each go through the compiled step, and the check must be able to
    # switch autocast off.
    after = ("trait:compiles", "trait:autocasts")

    check: bool
    evaluation: bool

    def __init__(self) -> None:
        self._planner: Planner | None = None
        self._check: Check | None = None
        self._embeddings: list[torch.nn.Embedding] = []
        self._own_steps: dict[str, Callable[..., Any]] = {}
        self._evaluations: dict[str, Evaluation] = {}

    @abc.abstractmethod
    def _new_planner(self, trainer: tb.Trainer, *, training: bool) -> Planner:
        """Return a planner for one loader."""

    @abc.abstractmethod
    def _most_rows(self) -> int | None:
        """Return the most rows that a pass may have now."""

    @abc.abstractmethod
    def _may_retry(self) -> bool:
        """Return whether a window may be cut smaller and run again."""

    def _cuts_evaluation(self, trainer: tb.Trainer) -> bool:
        # Where every forward pass is a collective, the ranks would have to agree on each cut.
        return self.evaluation and not in_lockstep(trainer)

    def setup(self, trainer: tb.Trainer) -> None:
        providers = filter(None, map(trainer.provider, _STEPS.values()))
        self._own_steps = {provider.hook: provider.function for provider in providers}

    def fit_start(self, trainer: tb.Trainer) -> None:
        provider = trainer.provider("cut_window")
        if provider is not None and provider.plugin == self.name:
            self._planner = self._new_planner(trainer, training=True)
            self._embeddings = large_embeddings(trainer)
            if self.check:
                self._check = Check(trainer, type(self).__name__, self._own_steps["training_step"])

    def teardown(self) -> None:
        self._planner, self._check, self._embeddings = None, None, []
        self._own_steps, self._evaluations = {}, {}

    def _cut_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> list[tb.Pass] | None:
        assert self._planner is not None
        assert trainer.window is not None
        unchanged = _arrive_unchanged(trainer) and not trainer.listeners("transform_batch")
        try:
            cuts = self._planner(batches, trainer.window.fetched if unchanged else batches)
            self._check_cuts(trainer, cuts)
        except CutError as error:
            raise tb.ConfigurationError(
                f"{type(self).__name__} cannot cut this training data: {error}."
            ) from None
        if not (self._may_retry() or any(one.pieces for one in cuts)):
            return None
        return [each for one in cuts for each in _passes(one)]

    def _check_cuts(self, trainer: tb.Trainer, cuts: Sequence[Cut]) -> None:
        if self._check is None:
            return
        # A cut that may come later is checked now, so that a refusal costs no training time.
        wanted = [one for one in cuts if one.pieces or self._may_retry()]
        trimmed = [trimmed_axes(one.group, one.pieces) if one.pieces else () for one in wanted]
        axes, group = max(
            zip(trimmed, (one.group for one in wanted), strict=True),
            key=lambda pair: (len(pair[0]), len(pair[1][0])),
            default=((), ()),
        )
        self._check.window(trainer, group, frozenset(axes), self._most_rows())

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def train_empty_window(self, trainer: tb.Trainer) -> Wrapper:
        self._check_cuts(trainer, [])  # Other ranks may be asking who is ready for a check.
        return (yield)

    @tb.hookimpl(wrapper=True)
    def training_step(self, trainer: tb.Trainer) -> Wrapper:
        if self._check is not None and self._check.running:
            # The rounding of autocast would hide faults from the check.
            with torch.autocast(trainer.device.type, enabled=False):
                return (yield)
        window = trainer.window
        if self._embeddings and window is not None and window.passes and window.evaluating:
            with sparse_additions(self._embeddings):
                return (yield)
        return (yield)

    def wrap_step(
        self, trainer: tb.Trainer, step: Callable[..., Any], name: str
    ) -> Callable[..., Any] | None:
        provider = trainer.provider(name)
        has_batch = provider is not None and "batch" in provider.arguments
        if name == "training_step" or not (has_batch and self._cuts_evaluation(trainer)):
            return None

        def new_planner() -> Callable[[Any, Any], tuple[Rows, Sequence[Piece] | None]]:
            planner = self._new_planner(trainer, training=False)

            def plan(batch: Any, on_host: Any) -> tuple[Rows, Sequence[Piece] | None]:
                (one,) = planner([batch], [on_host])
                return one.group[0], one.pieces

            return plan

        own_step = self._own_steps.get(name, step)
        self._evaluations[name] = Evaluation(
            trainer, type(self).__name__, name, step, own_step, new_planner, self._most_rows
        )
        return self._evaluations[name].run

    def transfer_batch(self, trainer: tb.Trainer, batch: Any) -> None:
        evaluation = self._evaluations.get(_STEPS.get(trainer.stage or "", ""))
        if evaluation is not None and _arrive_unchanged(trainer):
            evaluation.on_host = batch

    def eval_batch_start(self, trainer: tb.Trainer, loader_idx: int) -> None:
        if evaluation := self._evaluations.get(_STEPS[trainer.stage or ""]):
            evaluation.begin_batch(loader_idx)


def _arrive_unchanged(trainer: tb.Trainer) -> bool:
    """Return whether the host's copy of a batch can stand for the one on an accelerator."""
    provider = trainer.provider("transfer_batch")
    return trainer.device.type != "cpu" and provider is not None and provider.plugin == "core"


def _passes(one: Cut) -> list[tb.Pass]:
    if not one.pieces:
        # These are new containers: a step may `pop` its labels, and then have to run again.
        wholes = (rebuilt(rows.batch, rows.fields) for rows in one.group)
        return [tb.Pass(batch, {at: 1.0}) for at, batch in zip(one.positions, wholes, strict=True)]
    size, passes = len(one.group[0]), []
    for piece, batch in zip(one.pieces, cut(one.group, one.pieces), strict=True):
        counts = np.bincount(np.array(piece.rows) // size).tolist()
        passes.append(
            tb.Pass(batch, {one.positions[at]: n / size for at, n in enumerate(counts) if n})
        )
    return passes
