"""What `Regroup` and `MicroBatch` share: cutting windows and evaluation batches, with checks."""

# ruff: noqa: SLF001 (the cutters of one trainer work together, through names that users never see)

import abc
import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import attrs
import numpy as np
import torch

import trainbus as tb
from trainbus import inspection, options
from trainbus_batching._around import Around, Limit
from trainbus_batching._check import Check, in_lockstep
from trainbus_batching._embeddings import large_embeddings, sparse_additions
from trainbus_batching._evaluation import Evaluation
from trainbus_batching._fields import CutError, LoggedValueError, UndecidedError, rebuilt
from trainbus_batching._rows import Piece, Rows, cut
from trainbus_batching._sample import trimmed_axes
from trainbus_batching._trial import is_out_of_memory

Wrapper = Generator[None, Any, Any]

AROUND = options.Rule(
    lambda given: isinstance(given, (torch.nn.Module, str)),
    "a module of the model, or its name",
    optional=True,
)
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

    _gives_way: ClassVar[bool] = False
    """Whether it only improves on other plugins' plans, and alone cuts only where that is exact."""

    _changes_widths: ClassVar[bool] = True

    check: bool
    evaluation: bool
    around: torch.nn.Module | str | None

    def __init__(self, around: torch.nn.Module | str | None) -> None:
        self.around = AROUND.check(around, "around", of=type(self).__name__)
        self._inside: Around | None = None
        self._stays_whole = False
        self._all: list[Cutter] = []
        self._planner: Planner | None = None
        self._check: Check | None = None
        self._whole: Check | None = None
        self._embeddings: list[torch.nn.Embedding] = []
        self._own_steps: dict[str, Callable[..., Any]] = {}
        self._evaluations: dict[str, Evaluation] = {}
        self._installed = contextlib.ExitStack()

    @property
    def recorded_options(self) -> dict[str, object]:
        """A run's record shows a module by its class."""
        is_module = isinstance(self.around, torch.nn.Module)
        return {"around": type(self.around).__name__} if is_module else {}

    @abc.abstractmethod
    def _new_planner(self, trainer: tb.Trainer, *, training: bool) -> Planner:
        """Return a planner for one loader."""

    @abc.abstractmethod
    def _most_rows(self) -> int | None:
        """Return the most rows that a pass may have now."""

    @abc.abstractmethod
    def _may_retry(self) -> bool:
        """Return whether a window may be cut smaller and run again."""

    def _most_tokens(self) -> int | None:
        """Return the most tokens whose activations a module's passes may hold at once."""
        return None

    def _cuts_inside(self, trainer: tb.Trainer) -> bool:  # noqa: ARG002
        return self.around is not None

    def _module(self, trainer: tb.Trainer) -> torch.nn.Module | None:
        if not isinstance(self.around, str):
            return self.around
        modules = {inspection.plain_name(name): m for name, m in trainer.model.named_modules()}
        if self.around not in modules:
            raise tb.ConfigurationError(
                f"The model has no module {self.around!r} for `around`. At the top it has "
                f"{[name for name in modules if name and '.' not in name]}."
            )
        found: torch.nn.Module = modules[self.around]
        return found

    def _new_inside(self, trainer: tb.Trainer) -> Around:
        module, who = self._module(trainer), type(self).__name__
        assert module is not None
        if in_lockstep(trainer):
            raise tb.ConfigurationError(
                f"{who}(around=...) cannot run where every forward pass is a collective, as under "
                "FSDP. Use DDP or ZeRO."
            )

        def limit() -> Limit:
            return Limit(self._most_rows(), self._most_tokens())

        new_planner = functools.partial(self._planner_of_one, trainer)
        return Around(trainer, who, module, new_planner, limit, check=self.check)

    def _planner_of_one(self, trainer: tb.Trainer) -> Callable[..., tuple[Rows, Any]]:
        """Return a function that takes a batch, and its copy on the host if there is one."""
        planner = self._new_planner(trainer, training=False)

        def plan(batch: Any, *on_host: Any) -> tuple[Rows, Sequence[Piece] | None]:
            (one,) = planner([batch], on_host or [batch])
            return one.group[0], one.pieces

        return plan

    def _replanned(self, trainer: tb.Trainer, planner: Planner, most: Callable[[], Any]) -> Planner:  # noqa: ARG002
        """Return a planner to use in place of another plugin's, whose most rows `most` gives."""
        return planner

    def _check_whole(self, trainer: tb.Trainer, batches: Sequence[Any]) -> None:  # noqa: B027
        """Refuse a step that this plugin changes even where nothing is cut."""

    def _plainly(self) -> AbstractContextManager[None]:
        """Return a context in which this plugin leaves the model's calls as they are."""
        return contextlib.nullcontext()

    def _cuts_evaluation(self, trainer: tb.Trainer) -> bool:
        # Where every forward pass is a collective, the ranks would have to agree on each cut.
        return self.evaluation and not in_lockstep(trainer)

    def setup(self, trainer: tb.Trainer) -> None:
        providers = filter(None, map(trainer.provider, _STEPS.values()))
        self._own_steps = {provider.hook: provider.function for provider in providers}
        cuda = torch.backends.cuda
        # cuDNN's attention makes a plan for each new shape, which takes longer than a whole pass.
        if self._changes_widths and cuda.cudnn_sdp_enabled() and cuda.mem_efficient_sdp_enabled():
            cuda.enable_cudnn_sdp(False)
            self._installed.callback(cuda.enable_cudnn_sdp, True)

    def fit_start(self, trainer: tb.Trainer) -> None:
        if _leader(trainer) is self:
            self._all = cutters(trainer)
            helper = next((each for each in self._all if each._gives_way), self)
            planner = self._new_planner(trainer, training=True)
            self._planner = helper._replanned(trainer, planner, self._most_rows)
            self._embeddings = large_embeddings(trainer)
            if self.check:
                step = self._own_steps["training_step"]
                self._check = Check(trainer, type(self).__name__, step, helper._plainly)

    def fit_end(self, trainer: tb.Trainer) -> None:
        if self._inside is not None and self._inside.was_missed():
            trainer.notify(f"{type(self).__name__} cut nothing: no step called its module.")

    def teardown(self) -> None:
        self._installed.close()
        self._inside, self._stays_whole = None, False
        self._planner, self._check, self._embeddings = None, None, []
        self._own_steps, self._evaluations, self._all = {}, {}, []

    @tb.provides(default=True)
    def _provide_cut(self, trainer: tb.Trainer, batches: Sequence[Any]) -> list[tb.Pass] | None:
        leader = _leader(trainer) if self._planner is None else self
        return None if leader is None else leader._cut_window(trainer, batches)

    def _cut_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> list[tb.Pass] | None:
        assert self._planner is not None
        assert trainer.window is not None
        for cutter in self._all:
            cutter._check_whole(trainer, batches)
        if self._stays_whole:
            return None
        unchanged = arrive_unchanged(trainer) and not trainer.listeners("transform_batch")
        try:
            cuts = self._planner(batches, trainer.window.fetched if unchanged else batches)
            if not self._check_cuts(trainer, cuts):
                cuts = [attrs.evolve(one, pieces=None) for one in cuts]
        except Exception as error:
            if self._gives_way:
                cause = f"{error!s:.200}".partition(". ")[0].rstrip(".")
                self._leave_whole(
                    trainer, f"It still shares within each. To cut them fails: {cause}"
                )
                return None
            if not isinstance(error, CutError):
                raise
            limited = self._most_rows() or self._most_tokens() or self._may_retry()
            # Speed is not worth ending a run that is under way, or one whose updates are right.
            goes_on = trainer.progress.step or isinstance(error, LoggedValueError)
            if goes_on and not (limited or in_lockstep(trainer)):
                self._leave_whole(trainer, str(error))
                return None
            raise tb.ConfigurationError(
                f"{type(self).__name__} cannot cut this training data: {error}."
            ) from None
        if not (self._may_retry() or any(one.pieces for one in cuts)):
            return None
        return [each for one in cuts for each in _passes(one)]

    def _check_cuts(self, trainer: tb.Trainer, cuts: Sequence[Cut]) -> bool:
        """Return whether the cuts may be made."""
        if self._check is None:
            return True
        # A cut that may come later is checked now, so that a refusal costs no training time.
        wanted = [one for one in cuts if one.pieces or self._may_retry()]
        trimmed = [trimmed_axes(one.group, one.pieces) if one.pieces else () for one in wanted]
        axes, group = max(
            zip(trimmed, (one.group for one in wanted), strict=True),
            key=lambda pair: (len(pair[0]), len(pair[1][0])),
            default=((), ()),
        )
        try:
            passed = self._check.window(trainer, group, frozenset(axes), self._most_rows())
            if passed and any(one.pieces for one in cuts):
                self._check.again(trainer, group, self._most_rows())
            return passed
        except UndecidedError as error:
            reason = str(error)
        except (RuntimeError, MemoryError) as error:
            if self._may_retry() or in_lockstep(trainer) or not is_out_of_memory(error):
                raise
            reason = "a few rows do not fit in memory together. Check it once on shorter rows"
        if self._most_rows() is not None or self._may_retry():
            raise CutError(f"it cannot check that its passes are exact, because {reason}")
        self._leave_whole(trainer, f"It cannot check that its passes are exact, because {reason}")
        return False

    def _leave_whole(self, trainer: tb.Trainer, reason: str) -> None:
        reason = reason[:1].upper() + reason[1:]
        trainer.notify(f"{type(self).__name__} leaves the training batches whole. {reason}.")
        self._stays_whole, self._check = True, None

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def train_empty_window(self, trainer: tb.Trainer) -> Wrapper:
        self._check_cuts(trainer, [])  # Other ranks may be asking who is ready for a check.
        return (yield)

    @tb.hookimpl(wrapper=True)
    def training_step(self, trainer: tb.Trainer) -> Wrapper:
        if any(check is not None and check.running for check in (self._check, self._whole)):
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
        if self.around is not None:
            if not (self._cuts_inside(trainer) and (self.evaluation or name == "training_step")):
                return None
            self._inside = self._inside or self._new_inside(trainer)
            return self._inside.wrap(step)
        provider = trainer.provider(name)
        has_batch = provider is not None and "batch" in provider.arguments
        if name == "training_step" or not (has_batch and self._cuts_evaluation(trainer)):
            return None

        new_planner = functools.partial(self._planner_of_one, trainer)
        own_step = self._own_steps.get(name, step)
        self._evaluations[name] = Evaluation(
            trainer, type(self).__name__, name, step, own_step, new_planner, self._most_rows
        )
        return self._evaluations[name].run

    def transfer_batch(self, trainer: tb.Trainer, batch: Any) -> None:
        evaluation = self._evaluations.get(_STEPS.get(trainer.stage or "", ""))
        if evaluation is not None and arrive_unchanged(trainer):
            evaluation.on_host = batch

    def eval_batch_start(self, trainer: tb.Trainer, loader_idx: int) -> None:
        if evaluation := self._evaluations.get(_STEPS[trainer.stage or ""]):
            evaluation.begin_batch(loader_idx)


def cutters(trainer: tb.Trainer) -> list[Cutter]:
    return [plugin for plugin in trainer.plugins.values() if isinstance(plugin, Cutter)]


def _leader(trainer: tb.Trainer) -> Cutter | None:
    """Return the plugin that cuts the windows, if it is one of these."""
    provider = trainer.provider("cut_window")
    found = provider and trainer.plugins.get(provider.plugin)
    if not isinstance(found, Cutter):
        return None
    others = (each for each in cutters(trainer) if not each._gives_way and each.around is None)
    return next(others, found) if found._gives_way else found


def arrive_unchanged(trainer: tb.Trainer) -> bool:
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
