"""The `resume` plugin."""

import contextlib
import functools
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus.inspection import is_at_limit
from trainbus_resume import (
    _holders,
    _next_fit,
    _own_schedulers,
    _rank_state,
    _replaced,
    _rewind,
    _setup_record,
    _snapshot,
    hookspecs,
)
from trainbus_resume._cudnn import keep_dropout_of
from trainbus_resume._cursor import ResumingCursor
from trainbus_resume._format import upgraded
from trainbus_resume._rescue import Rescue
from trainbus_resume._search import all_generators
from trainbus_resume._snapshot import Baseline, Loading

State = Mapping[str, Any]
Wrapper = Generator[None, Any, Any]

_BETWEEN_WINDOWS = ("fit_start", "window_end", "step_end", "step_done", "save_point")


class Resume:
    """Does the work of `trainer.state_dict`, `load_state_dict` and `rewind`.

    It is active as soon as it is installed, even with `autoload=False`. `Checkpoint` needs it.
    """

    name: ClassVar[str] = "resume"
    hookspecs: ClassVar[object] = hookspecs
    traits = tb.Traits(unique=True, order_free=True, essential=True)

    def __init__(self) -> None:
        self._baseline = Baseline()
        self._new_optimizers = self._given = self._begun = False
        self._planned: Mapping[str, Any] = {}
        self._last: _next_fit.Ending | None = None
        self._waiting: Loading | None = None  # There was no model yet to load this state into.
        self._offered: Loading | None = None  # The next fit may bring another model for this one.
        self._rescue: Rescue | None = None

    def fork(self) -> "Resume":
        return Resume()

    # These methods take note of how a run begins.

    def start_over(self) -> None:
        self._baseline, self._waiting, self._last = Baseline(), self._offered, None

    def setup(self, trainer: tb.Trainer, model: nn.Module, stage: str, optimizers: object) -> None:
        if trainer.device.type == "cuda":
            keep_dropout_of(model)
        if stage == "fit":
            self._offered = None
            self._given, self._begun = optimizers is not None, False
            self._new_optimizers = self._given or not trainer.optimizers
            if isinstance(cursor := trainer.run_state.training.cursor, ResumingCursor):
                cursor.trainer = weakref.ref(trainer)

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def prepare_model(self, trainer: tb.Trainer) -> Wrapper:
        result = yield
        if trainer.stage != "train" and self._waiting is not None:
            _snapshot.load_for_evaluation(trainer, self._waiting.state)
        return result

    @tb.provides(default=True)
    def data_cursor(self, trainer: tb.Trainer, model: nn.Module) -> ResumingCursor:
        if not self._baseline.switches:
            self._baseline = Baseline.of(model)
        return ResumingCursor(trainer, self._baseline)

    def hidden_generators(self, owners: Mapping[str, object]) -> Mapping[str, object]:
        return all_generators(owners)

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def restore(self, trainer: tb.Trainer) -> Wrapper:
        baseline = self._baseline
        if self._given and not trainer.is_fork:
            _own_schedulers.refuse_unsaved(trainer)
        if self._new_optimizers:
            baseline.note_setup(trainer, asked=not self._given)
        elif self._last is not None and not trainer.is_fork:
            _next_fit.carry_on(trainer, baseline, self._last)
            baseline.setup = {**baseline.setup, **_setup_record.record_settings(trainer)}
        baseline.attributes.begin(_holders.of_model(trainer, trainer.model))
        baseline.changed_switches(trainer.model)
        _snapshot.cursor_of(trainer).begin()
        if self._waiting is not None:
            self._load(trainer, self._waiting)
        result = yield
        self._begun, self._planned = True, _next_fit.scheduled_length(trainer)
        return result

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def tune(self, trainer: tb.Trainer) -> Wrapper:
        result = yield
        if is_at_limit(trainer) or trainer.run_state.stop_requested:
            self._refuse_news(trainer)
        self._baseline.news = ""
        return result

    def _refuse_news(self, trainer: tb.Trainer) -> None:
        news, self._baseline.news = self._baseline.news, ""
        if news := next(filter(None, trainer.all_gather(news)), ""):
            raise tb.ConfigurationError(
                f"The saved run is finished, so this fit would give that run's result, but {news}. "
                "For a new run, use another folder. To train on, raise the limit, which counts "
                "from the run's start."
            )

    def optimizers_replaced(self, trainer: tb.Trainer, asked: bool) -> None:
        settings = {key: self._baseline.setup[key] for key in ("settings", "windows")}
        self._baseline.note_setup(trainer, asked=asked)
        replaced = _replaced.marker(trainer, asked=asked)
        self._baseline.setup = {**self._baseline.setup, **settings, "replaced": replaced}
        self._planned = _next_fit.scheduled_length(trainer)

    @tb.hookimpl(trylast=True)
    def teardown(self, trainer: tb.Trainer) -> None:
        """What changes from here to the next fit is the script's doing, and not the training's."""
        if self._begun and not trainer.is_fork:
            self._baseline.attributes.note_changes(_holders.of_model(trainer, trainer.model))
            _snapshot.cursor_of(trainer).note_changes()
            self._last = _next_fit.Ending.of(trainer, self._planned)
        self._begun = False

    # These methods take and load a state.

    @tb.provides(default=True)
    def trainer_state(self, trainer: tb.Trainer) -> dict[str, Any]:
        if self._waiting is not None:
            return dict(self._waiting.state)
        return _snapshot.take(trainer, self._baseline)

    @tb.provides(default=True)
    def load_trainer_state(
        self, trainer: tb.Trainer, state: State, options: Mapping[str, bool], source: str | None
    ) -> None:
        loading = Loading(upgraded(state), **options)
        if trainer.window is not None:
            raise tb.ConfigurationError("A state cannot be loaded inside a window. Use `rewind`.")
        if not trainer.run_state.looping:
            self._load(trainer, loading)
            return
        at_once, step = source in _BETWEEN_WINDOWS, trainer.progress.step
        if at_once:
            self._load(trainer, loading)

        def finish() -> None:
            if not at_once:
                self._load(trainer, loading)
            if state["progress"]["step"] != step:
                hookspecs.of(trainer).after_rewind(True)

        trainer.run_state.request = finish

    @tb.provides(default=True)
    def load_stage(
        self, trainer: tb.Trainer, state: State, options: Mapping[str, bool], passed_over: bool
    ) -> None:
        loading = Loading(upgraded(state), **options)
        if not passed_over:
            _snapshot.load_next_stage(trainer, self._baseline, loading)
            return
        # A logger must stay where the latest state will put it.
        active = _snapshot.stateful(trainer).items()
        plugins = {name: p for name, p in active if not tb.Traits.of(p).state_optional}
        _snapshot.load(trainer, self._baseline, loading, plugins)
        self._baseline.news = self._baseline.news_of_training
        self._refuse_news(trainer)
        _snapshot.cursor_of(trainer).stay()

    @tb.provides(default=True)
    def rewind_trainer(self, trainer: tb.Trainer, state: State, repeat_data: bool) -> None:
        state = upgraded(state)
        _rewind.check_rewind(trainer, state)
        going_back = functools.partial(_rewind.rewind, trainer, self._baseline, state, repeat_data)
        trainer.run_state.request = going_back

    def _load(self, trainer: tb.Trainer, loading: Loading) -> None:
        if trainer.run_state.training.model is None or not trainer.optimizers:
            self._waiting = loading
            return
        _snapshot.load(trainer, self._baseline, loading)
        self._last = None if trainer.stage is None else self._last
        self._waiting, self._offered = None, loading if trainer.stage is None else None

    @tb.provides(default=True)
    def optimizer_state(self, optimizer: Optimizer) -> State:
        return optimizer.state_dict()

    @tb.provides(default=True)
    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        groups = optimizer.param_groups
        optimizer.load_state_dict(state)
        if isinstance(groups, list):
            groups[:] = optimizer.param_groups  # A wrapped optimizer may still hold the old list.

    @tb.provides(default=True)
    def own_state_part(self, trainer: tb.Trainer, state: State) -> State:
        return _rank_state.own_part(trainer, state)

    @tb.provides(default=True)
    def state_for_rank(self, trainer: tb.Trainer, state: State, others: Sequence[State]) -> State:
        return _rank_state.for_this_rank(trainer, state, others)

    # These methods begin a fit at its loaded place, and keep its state whole if it ends early.

    @contextlib.contextmanager
    def loop_context(self, trainer: tb.Trainer) -> Iterator[None]:
        run, cursor = trainer.run_state, _snapshot.cursor_of(trainer)
        earlier, rescuing = (
            run.request,
            any(trainer.all_gather(bool(trainer.listeners("rescue_point")))),
        )

        def begin() -> bool:
            if earlier is not None:
                earlier()
            if run.progress.unfinished not in (None, "epoch_start"):
                return _finish_cut_step(trainer, cursor)
            over = is_at_limit(trainer) or any(trainer.all_gather(run.stop_requested))
            if over and not all(trainer.all_gather(cursor.has_an_epoch_to_end())):
                cursor.stay()
            elif any(trainer.all_gather(cursor.loaded is not None)):
                cursor.go_to_loaded_place(may_stop=True)
                if any(trainer.all_gather(cursor.gave_up)):
                    trainer.interrupt()
            return False

        run.request = begin
        self._rescue = cursor.rescue = Rescue(trainer) if rescuing else None
        try:
            with self._rescue.standing_by() if self._rescue else contextlib.nullcontext():
                yield
        finally:
            self._rescue = cursor.rescue = None

    @tb.hookimpl(wrapper=True)
    def validate_in_fit(self, occasion: str) -> Wrapper:
        with self._rescue.validating(occasion) if self._rescue else contextlib.nullcontext():
            return (yield)

    def evaluation_batches(self, batches: Iterator[Any]) -> Iterator[Any] | None:
        return self._rescue.batches(batches) if self._rescue else None

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def eval_loader_end(self) -> Wrapper:
        result = yield
        if self._rescue:
            self._rescue.after_loader()
        return result


def _finish_cut_step(trainer: tb.Trainer, cursor: ResumingCursor) -> bool:
    """Do again what was cut short after a window, up to the point at which it would be saved."""
    progress, hook = trainer.progress, trainer.hook
    cursor.go_to_loaded_place()
    occasion, progress.unfinished = progress.unfinished, None
    if occasion in ("update", "skip"):  # A validation at an epoch's end comes round by itself.
        if trainer.run_state.training.val and trainer.limit_val_batches != 0:
            hook.validate_in_fit(occasion)
        hook.step_end(occasion == "update")
    hook.step_done(epoch_done=False)
    trainer.barrier()  # A request to stop reaches the other ranks with a message.
    return True
