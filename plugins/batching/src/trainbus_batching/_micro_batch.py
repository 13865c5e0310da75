"""The `micro-batch` plugin."""

# ruff: noqa: SLF001 (as in _cutter.py)

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch

import trainbus as tb
from trainbus import options
from trainbus_batching._cutter import Cut, Cutter, Planner, cutters
from trainbus_batching._fields import count_rows
from trainbus_batching._rows import Rows, even_pieces
from trainbus_batching._trial import is_out_of_memory

_ROWS = options.Rule(
    lambda rows: options.count(least=1).accepts(rows) or options.choice("auto").accepts(rows),
    'a whole number, 1 or more, or "auto"',
)
# transformers has had the first two names, and timm has the third.
_SWITCHES = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "set_grad_checkpointing",
)


class MicroBatch(Cutter):
    """Runs each batch in passes that fit in memory. The update is the whole batch's.

    Args:
        rows: The most rows that a pass may have. "auto" starts with whole batches, and halves the
            passes and runs the window again whenever memory runs out. If one row does not fit, it
            turns on the model's activation checkpointing.
        around: A module, or its name in the model, inside whose call to cut the rows. The step
            then sees whole batches, so its loss may couple rows.
        check: Whether to try a few rows both cut and whole, and to refuse a model or a loss for
            which that changes the update. Evaluation is always checked.
        evaluation: Whether to cut the batches of validation, testing and prediction too.
    """

    name: ClassVar[str] = "micro-batch"
    traits = tb.Traits(unique=True, state_optional=True)
    _changes_widths = False

    def __init__(
        self,
        rows: int | Literal["auto"] = "auto",
        *,
        around: torch.nn.Module | str | None = None,
        check: bool = True,
        evaluation: bool = True,
    ) -> None:
        super().__init__(around)
        self.rows: int | Literal["auto"] = _ROWS.check(rows, "rows", of="MicroBatch")
        self.check: bool = options.flag().check(check, "check", of="MicroBatch")
        self.evaluation: bool = options.flag().check(evaluation, "evaluation", of="MicroBatch")
        self.size: int | None = None if rows == "auto" else int(rows)
        """The most rows that a pass may have now. It is None until "auto" has run out of memory."""
        self._failed = self._recomputes = self._switched = False
        if around is None:
            vars(self)["cut_window"] = self._provide_cut
        if rows == "auto":  # Providing this hook costs time, and rules out several ranks.
            vars(self)["retry_window"] = self._retry_window

    def fork(self) -> "MicroBatch":
        forked = MicroBatch(
            self.rows, around=self.around, check=self.check, evaluation=self.evaluation
        )
        forked.load_state_dict(self.state_dict())
        return forked

    def state_dict(self) -> dict[str, Any]:
        return {"found": self.size if self.rows == "auto" else None, "recomputes": self._recomputes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.rows == "auto":
            self.size, self._recomputes = state["found"], state.get("recomputes", False)

    def start_over(self) -> None:
        self.load_state_dict({"found": None})

    def setup(self, trainer: tb.Trainer) -> None:
        super().setup(trainer)
        self._switched = False
        if trainer.stage != "train":
            return
        if self.rows == "auto" and trainer.world_size > 1:
            raise tb.ConfigurationError(
                'MicroBatch("auto") cannot run on several ranks: one that ran out of memory would '
                "leave the others waiting. Give a number, as in MicroBatch(8). A short run of "
                '"auto" in one process finds it.'
            )
        provider = trainer.provider("cut_window")
        if provider is not None and not isinstance(trainer.plugins.get(provider.plugin), Cutter):
            raise tb.ConfigurationError(
                f"{provider.plugin!r} provides `cut_window`, so 'micro-batch' could not limit the "
                "passes. Remove one of the two."
            )

    def before_attempt(self, trainer: tb.Trainer) -> None:
        if self._recomputes and not self._switched:
            self._switched = True
            for switch in _checkpointing_switches(trainer.model):
                switch()
        if self._failed:  # The error, which held the last try's tensors, is gone by now.
            self._failed = False
            gc.collect()
            if trainer.device.type == "cuda":
                torch.cuda.empty_cache()

    @tb.provides
    def _retry_window(self, trainer: tb.Trainer, error: Exception) -> bool:
        if not is_out_of_memory(error):
            return False
        assert trainer.window is not None
        if self.around is None:
            rows = max(map(count_rows, trainer.window.batches))
        else:
            rows = max((p._inside.most_rows_seen for p in cutters(trainer) if p._inside), default=0)
        rows = min(rows, self.size or rows)
        if rows <= 1 and not self._recomputes and any(_checkpointing_switches(trainer.model)):
            self._recomputes = self._failed = True
            trainer.notify(
                f"One row does not fit at step {trainer.progress.step}. MicroBatch turns on the "
                "model's activation checkpointing, and runs the window again."
            )
            return True
        if rows <= 1:
            error.add_note(
                "trainbus: MicroBatch is down to passes of one row, and one row does not fit, or "
                "the two that its check needs. Use shorter rows, mixed precision, activation "
                "checkpointing or a smaller model."
            )
            return False
        self.size, self._failed = -(-rows // 2), True
        trainer.notify(
            f"Memory ran out at step {trainer.progress.step}. MicroBatch runs the window again, "
            f"with at most {self.size} rows a pass from now on."
        )
        return True

    def _new_planner(self, trainer: tb.Trainer, *, training: bool) -> Planner:  # noqa: ARG002
        def plan(batches: Sequence[Any], _on_host: Sequence[Any]) -> list[Cut]:
            cuts = []
            for position, rows in enumerate(map(Rows.of, batches)):
                pieces = even_pieces(len(rows), self.size)
                cuts.append(Cut([position], [rows], pieces if len(pieces) > 1 else None))
            return cuts

        return plan

    def _most_rows(self) -> int | None:
        return self.size

    def _may_retry(self) -> bool:
        return self.rows == "auto"

    def _cuts_inside(self, trainer: tb.Trainer) -> bool:
        return not any(p is not self and not p._gives_way for p in cutters(trainer))

    def _cuts_evaluation(self, trainer: tb.Trainer) -> bool:
        others = (p for p in cutters(trainer) if p is not self and not p._gives_way)
        return super()._cuts_evaluation(trainer) and not any(other.evaluation for other in others)


def _checkpointing_switches(module: torch.nn.Module) -> Iterator[Callable[[], object]]:
    """Yield what turns on activation checkpointing in the outermost modules that offer it."""
    offered = (getattr(module, name, None) for name in _SWITCHES if hasattr(type(module), name))
    switch = next(offered, None)
    if switch is not None and getattr(module, "supports_gradient_checkpointing", True):
        yield switch
    else:
        for child in module.children():
            yield from _checkpointing_switches(child)
