"""The `checkpoint` plugin."""

import contextlib
import os
import signal
import warnings
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs
from torch import nn

import trainbus as tb
from trainbus import options
from trainbus.inspection import is_at_limit, plugins_with, trains_by_steps
from trainbus.storage import URL, Location, locate
from trainbus.weights import FiniteCheck
from trainbus_checkpoint import (
    _dtensors,
    _files,
    _packing,
    _rebuilding,
    _restoring,
    _run_folder,
    _slurm,
    _stages,
    hookspecs,
)
from trainbus_checkpoint._frozen import BaseWeights
from trainbus_checkpoint._keeping import Keeper, new_keeper
from trainbus_checkpoint._saver import Saver
from trainbus_checkpoint._signals import Signals, exit_error
from trainbus_checkpoint._timer import Timer
from trainbus_checkpoint._weights import find, load_weights

_RESUME = options.Rule(
    lambda given: isinstance(given, (str, os.PathLike, URL)), "True, False, a path or a URL"
)
_MONITOR = options.Rule(lambda name: isinstance(name, str), "a metric's name", optional=True)
_MODE = options.choice("min", "max", None)
_COUNT = options.count(least=1, optional=True)
_DEFAULT_SECONDS = 1800.0
_SECONDS = options.number(above=0, optional=True)


def _path(given: str | os.PathLike[str] | Location) -> Location:
    return locate(given, "directory", of="Checkpoint").absolute()


def _source(given: Any) -> bool | Location:
    if options.flag().accepts(given):
        return bool(given)
    return locate(_RESUME.check(given, "resume", of="Checkpoint"), "resume").absolute()


@attrs.define(eq=False)
class _Fit:
    """What the plugin holds during one fit."""

    saver: Saver
    keeper: Keeper
    held: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)
    signals: Signals = attrs.Factory(Signals)
    limits: list[float | None] = attrs.Factory(list)  # They are those that the fit began with.
    finished: bool = False
    timer: Timer | None = None
    replaced: list[Location] = attrs.Factory(list)  # The first save removes these old files.
    measured: tuple[int, float] | None = None  # This is the monitor's latest step and value.
    new_score: bool = False
    validated: bool = False
    just_validated: bool = False
    outdated: bool = False  # Without one more save, `load_weights` would not find the best.
    refusal: str | None = None  # This says why the latest save was not made.
    step: int = 0
    first_place: tuple[int, ...] = ()
    saved_place: tuple[int, ...] = ()  # A save there would add nothing.
    best: Location | None = None  # The model gets this file's weights when the fit is over.


@attrs.define(eq=False)
class Checkpoint:
    """Saves the whole training, and resumes from it.

    It saves at each epoch's end, or as `every_steps` and `every_seconds` say. With no epoch's end
    in sight, it saves after each validation. It also saves when the fit ends, on a signal, when a
    log, a loader or a validation fails, and when `monitor` reaches one of its best values.

    Args:
        directory: The run's folder, as a path or as a URL such as `s3://bucket/run`.
        every_steps: Save after every so many updates.
        every_seconds: Save once this long has passed since the last save. By default that is 30
            minutes, and `math.inf` turns it off.
        monitor: The metric that ranks checkpoints. Without it the newest are the best.
        mode: Whether "min" or "max" is better. By default the metric's `higher_is_better` or its
            name says. If neither does, the run is saved and ends with an error.
        keep: How many of the best to keep, besides the latest. None keeps all.
        resume: True continues from the directory's newest whole checkpoint, if there is one. A
            path or a URL names a checkpoint or a folder to continue from, which must exist. A
            file that is named is never removed.
        overwrite: Whether a new run may replace the checkpoints that the directory holds.
        background: Whether to write in a thread, so that training waits only for a copy.
        replay_workers: Whether to replay a loader whose workers draw random numbers. False is
            quicker, but their augmentation then differs for the rest of the epoch.
        new_schedule: Whether the script's rates, options and schedules replace the saved ones
            where they differ. The optimizers keep their moments.
        new_data: Whether the training data may be other data than the saved run's.
        requeue: Whether to have SLURM run the job again after a save on SIGUSR1 or a `TimeLimit`.
        frozen: False leaves out the frozen parameters that training has never changed. Loading
            then needs a model with the same values for them, and refuses any other.
        load_best: Whether the model gets the best checkpoint's weights when the fit ends.
    """

    name: ClassVar[str] = "checkpoint"
    folder_rank: ClassVar[int] = 1
    hookspecs: ClassVar[object] = hookspecs
    traits = tb.Traits(unique="Keep one: it holds the latest checkpoint beside the best.")

    directory: Location = attrs.field(converter=_path)
    every_steps: int | None = attrs.field(default=None, kw_only=True, validator=_COUNT)
    every_seconds: float | None = attrs.field(default=None, kw_only=True, validator=_SECONDS)
    monitor: str | None = attrs.field(default=None, kw_only=True, validator=_MONITOR)
    mode: str | None = attrs.field(default=None, kw_only=True, validator=_MODE)
    keep: int | None = attrs.field(default=2, kw_only=True, validator=_COUNT)
    resume: bool | Location = attrs.field(default=False, kw_only=True, converter=_source)
    overwrite: bool = attrs.field(default=False, kw_only=True, validator=options.flag())
    background: bool = attrs.field(default=False, kw_only=True, validator=options.flag())
    replay_workers: bool = attrs.field(default=True, kw_only=True, validator=options.flag())
    new_schedule: bool = attrs.field(default=True, kw_only=True, validator=options.flag())
    new_data: bool = attrs.field(default=False, kw_only=True, validator=options.flag())
    requeue: bool = attrs.field(default=False, kw_only=True, validator=options.flag())
    frozen: bool = attrs.field(default=True, kw_only=True, validator=options.flag())
    load_best: bool = attrs.field(default=False, kw_only=True, validator=options.flag())

    _base: BaseWeights | None = attrs.field(default=None, init=False, repr=False)
    _fit: _Fit | None = attrs.field(default=None, init=False, repr=False)
    # While the trainer has this very progress object, the folder belongs to its run.
    _progress: object = attrs.field(default=None, init=False, repr=False)
    _data: object = attrs.field(default=None, init=False, repr=False)  # It is the last fit's.
    _over: bool = attrs.field(default=False, init=False, repr=False)  # That run's fit finished.
    _keeper: Keeper | None = attrs.field(default=None, init=False, repr=False)  # The last fit's.
    _kept: dict[str, Location] = attrs.field(factory=dict, init=False, repr=False)
    _finite: FiniteCheck = attrs.field(factory=FiniteCheck, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        options.warn_if_backwards(self.monitor, self.mode, of="Checkpoint")
        if self.requeue and self.resume is not True:
            raise tb.ConfigurationError(
                "With requeue=True the same script runs again, and must carry on. Give resume=True."
            )
        if self.load_best and self.monitor is None:
            raise tb.ConfigurationError(
                'With load_best=True a metric must say which is best. Give monitor="val_loss".'
            )

    def fork(self) -> None:
        """Take no part in trial runs."""

    def load_weights(self, model: nn.Module) -> Location:
        """Give `model` the weights of the directory's best checkpoint, and return its path."""
        return load_weights(model, self.directory)

    def model_arguments(self) -> dict[str, Any]:
        """Return the model's arguments that the best checkpoint records, as `load_model` would use.

        Objects and credentials are not among them.
        """
        return _rebuilding.saved_arguments(find(self.directory, best=True)[1])

    @tb.hookimpl(optionalhook=True)
    def output_locations(self) -> dict[str, Location]:
        return self._kept

    def setup(self, trainer: tb.Trainer, stage: str) -> None:
        if stage == "fit" and trainer.provider("trainer_state") is None:
            trainer.state_dict()  # Its error says what to install.

    def restore(self, trainer: tb.Trainer) -> None:
        if trainer.fast_dev_run or trainer.run_state.passed_over:
            return
        same_run = self._progress is trainer.progress
        fit, stages = self._begin(trainer, same_run=same_run), self._finished_stages(trainer)
        path, contents = self._choose(trainer, fit, same_run=same_run)
        if not same_run:
            self._base = None if self.frozen else BaseWeights(trainer)
            self._finite = FiniteCheck()
            self._finite.accept(dict(trainer.model.named_parameters()), trainer.model)
        if path is not None:
            contents = contents or _files.read(path, check_shards=False)
            fit.best = _stages.resume(trainer, stages, path, contents, self._options())
            self._finite.accept(dict(trainer.model.named_parameters()), trainer.model)
        elif not same_run:
            stages.clear()
        earlier, self._data = self._data, trainer.run_state.training.cursor.source
        keeping = {"every": self.keep is None, "other_data": self._data is not earlier}
        _stages.keep_end(trainer, stages, self.directory, path, **keeping)
        if trainer.run_state.passed_over:
            return
        if trainer.rank == 0:
            self._scan_folder(trainer, fit, path, contents, same_run=same_run)
        fit.keeper = trainer.broadcast(fit.keeper)
        if contents is not None:
            turned = contents["monitor"] == self.monitor and contents["mode"] != fit.keeper.mode
            fit.outdated = turned or bool(fit.keeper.elsewhere)
        if not fit.replaced:
            self._progress = trainer.progress

    def _begin(self, trainer: tb.Trainer, *, same_run: bool) -> _Fit:
        for name in (
            plugins_with(trainer, "holds_weights") if self.load_best or not self.frozen else ()
        ):
            raise tb.ConfigurationError(
                f"{name!r} saves and holds the weights itself, so 'checkpoint' cannot have "
                "frozen=False or load_best=True. Leave them out, or use FSDP."
            )
        self._over &= not (same_run or self._finished_stages(trainer))
        if self._over and self.resume is True and _run_folder.listing(self.directory):
            raise tb.ConfigurationError(
                f"A fit with another model starts over, but {self.directory} holds the finished "
                "run of the earlier model. Give each model a `Checkpoint` with a folder of its own."
            )
        background = bool(self.background) and not _dtensors.sharded_in(trainer.model)
        if self.background and not background:
            trainer.notify("The ranks write a sharded checkpoint together, so training waits.")
        keeper = new_keeper(self.directory, self.monitor, self.keep, self.mode)
        if same_run and (earlier := self._keeper) and earlier.monitor == self.monitor:
            keeper.mode, keeper.named = self.mode or earlier.mode, earlier.named
        self._fit = _Fit(Saver(background=background), keeper, limits=_stages.limits_of(trainer))
        return self._fit

    def _choose(
        self, trainer: tb.Trainer, fit: _Fit, *, same_run: bool
    ) -> tuple[Location | None, dict[str, Any] | None]:
        """Lock the folder, and return the file to resume from. Only rank 0 gets its contents."""
        path, contents, failure = None, None, None
        if trainer.rank == 0:
            try:
                fit.saver.lock = fit.held.enter_context(_run_folder.locked(self.directory))
                if not same_run:
                    path, contents = _restoring.choose(
                        trainer, self.directory, self.resume, overwrite=self.overwrite
                    )
            except (tb.ConfigurationError, OSError) as error:
                failure = error
        path, failure_text = trainer.broadcast((path, failure and str(failure)))
        if failure_text:
            raise failure or tb.ConfigurationError(failure_text)
        return path, contents

    def _finished_stages(self, trainer: tb.Trainer) -> list[_stages.Stage]:
        return _stages.finished_by(trainer.model, self.directory)

    def fit_start(self, trainer: tb.Trainer) -> None:
        if fit := self._fit:
            fit.step = trainer.progress.step
            fit.first_place = fit.saved_place = _place(trainer)
            fit.timer = Timer(self.every_seconds or _DEFAULT_SECONDS)
            fit.held.enter_context(fit.signals.handled(trainer))

    def metrics_ready(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            fit, name = self._fit, self.monitor
            if fit and name and name in row["values"] and row["scope"] != "partial":
                fit.measured = row["step"], row["values"][name]
                fit.new_score |= row["scope"] == "epoch"
                if not fit.keeper.settled:
                    declared, fit.keeper.mode = row.get("higher_is_better", {}).get(name), None
                    fit.keeper.mode = options.required_mode(name, declared, of="Checkpoint")
                    fit.keeper.settled = True

    @tb.hookimpl(wrapper=True)
    def should_validate(self, trainer: tb.Trainer, last: bool) -> Generator[None, bool, bool]:
        """Have the last weights scored, or earlier ones would count as better."""
        wanted = yield
        return wanted or bool(last and self._fit and self.monitor and _finished(trainer))

    def evaluation_end(self) -> None:
        if self._fit:
            self._fit.validated = self._fit.just_validated = True

    def save_point(self, trainer: tb.Trainer, epoch_done: bool, stopping: bool) -> None:
        if (fit := self._fit) is None:
            return
        fit.saver.finish(wait=False)
        if fit.just_validated:
            fit.just_validated, epoch_done = False, epoch_done or trains_by_steps(trainer)
        if self._is_due(trainer, fit, epoch_done) or stopping:
            self._save(trainer, fit, final=stopping and _finished(trainer))
        if stopping:
            self._exit_if_signalled(trainer, fit)
        if (
            epoch_done
            and not trainer.progress.unfinished
            and (fit.validated or not trainer.loaders["validate"])
        ):
            self._check_monitor(trainer)

    @tb.hookimpl(wrapper=True, optionalhook=True)
    def after_rewind(self, trainer: tb.Trainer) -> Generator[None, Any, Any]:
        """Save what the listeners have left, and only then move the abandoned steps' files."""
        results = yield
        if fit := self._fit:
            fit.step, fit.measured, fit.new_score = trainer.progress.step, None, False
            fit.keeper.forget_after(fit.step)
            self._save(trainer, fit)
            fit.saver.finish()
            if trainer.rank == 0 and not fit.replaced:
                self._set_later_aside(trainer)
        return results

    def rescue_point(self, trainer: tb.Trainer) -> None:
        if (fit := self._fit) is None:
            return
        # A run that fails before its first save is not worth another run's checkpoints.
        wanted = trainer.broadcast(not fit.replaced) or any(trainer.all_gather(trainer.interrupted))
        if wanted and any(trainer.all_gather(_place(trainer) != fit.saved_place)):
            self._save(trainer, fit)
        self._exit_if_signalled(trainer, fit)

    def fit_end(self, trainer: tb.Trainer) -> None:
        if fit := self._fit:
            self._exit_if_signalled(trainer, fit)
            self._requeue_if_out_of_time(trainer, fit)
            progress = trainer.progress
            if is_at_limit(trainer) and not progress.unfinished:
                self._check_monitor(trainer)
            if fit.outdated:
                self._save(trainer, fit, final=_finished(trainer))
            _raise_if_refused(fit)
            if self.load_best:
                self._choose_best(trainer, fit)
            fit.saver.finish()  # If the last write fails, `teardown` should hear of a failure.
            fit.finished = _finished(trainer)

    @tb.hookimpl(trylast=True)  # An optimizer's eval mode must not change the best weights.
    def teardown(self, trainer: tb.Trainer, model: Any, error: BaseException | None) -> None:
        fit, self._fit, self._kept = self._fit, None, {}
        if fit is not None:
            self._keeper = fit.keeper
            self._over |= fit.finished
            if fit.finished and error is None:
                best = fit.keeper.ranked()[0] if fit.best else None
                self._finished_stages(trainer).append(_stages.ending(trainer, fit.limits, best))
            with fit.held:
                fit.saver.close()
                if not isinstance(error, OSError):  # That may have been the last save's.
                    self._kept = fit.keeper.locations()
                if fit.best is not None and error is None:
                    load_weights(model, fit.best)

    def _choose_best(self, trainer: tb.Trainer, fit: _Fit) -> None:
        fit.saver.finish()
        trainer.barrier()  # The other ranks read the file that rank 0 may still be writing.
        if ranked := fit.keeper.ranked():
            fit.best = fit.keeper.path(ranked[0])
            trainer.notify(
                f"The model gets the weights of step {ranked[0]}, where {self.monitor} was "
                f"{fit.keeper.scores[ranked[0]]:.6g}."
            )
        else:
            warnings.warn(
                f"No checkpoint has a finite {self.monitor}, so the model keeps its last weights.",
                stacklevel=2,
            )

    def _options(self) -> dict[str, bool]:
        names = "replay_workers", "new_schedule", "new_data"
        return {name: getattr(self, name) for name in names} | {"takes_shards": True}

    def _scan_folder(
        self,
        trainer: tb.Trainer,
        fit: _Fit,
        path: Location | None,
        contents: Mapping[str, Any] | None,
        *,
        same_run: bool,
    ) -> None:
        keeper = fit.keeper
        ours = same_run or (path is not None and path.resolve().parent == self.directory.resolve())
        if ours:
            self._set_later_aside(trainer)
            keeper.scores = _restoring.scores_in(self.directory, self.monitor)
        else:
            fit.replaced = list(_run_folder.listing(self.directory).values())
        if path is None or contents is None:
            return
        if ours and path == self.resume:
            keeper.named.add(trainer.progress.step)
        source = path.resolve() if isinstance(path, Path) else path  # It may be a link.
        keeper.carry_on_from(source, contents, ours=ours)
        if (loss := keeper.lost_best(source, contents)) and self.load_best:
            warnings.warn(loss, stacklevel=2)
        elif loss:
            trainer.notify(loss)

    def _set_later_aside(self, trainer: tb.Trainer) -> None:
        files = _run_folder.listing(self.directory)
        if later := [path for step, path in files.items() if step > trainer.progress.step]:
            aside = _run_folder.set_aside(self.directory, later)
            trainer.notify(
                f"The checkpoints after step {trainer.progress.step} are now in {aside}."
            )

    def _is_due(self, trainer: tb.Trainer, fit: _Fit, epoch_done: bool) -> bool:
        step, every = trainer.progress.step, self.every_steps
        stepped, fit.step = step != fit.step, step
        due = epoch_done and every is None and self.every_seconds is None
        due |= every is not None and stepped and step % every == 0
        due |= fit.timer is not None and fit.timer.is_due(trainer)
        if fit.new_score and fit.measured:
            fit.new_score = False
            due |= fit.keeper.is_among_best(step, fit.measured[1])
        return due

    def _save(self, trainer: tb.Trainer, fit: _Fit, *, final: bool = False) -> None:
        fit.saver.finish()  # Only one copy is then in memory, and an earlier error comes first.
        step = trainer.progress.step
        ranks = trainer.all_gather(
            self._finite.spoilt(dict(trainer.model.named_parameters()), trainer.model)
        )
        fit.refusal = None
        if non_finite := max(ranks, key=len):
            fit.refusal = (
                f"No checkpoint was saved at step {step}: {min(non_finite)} is not finite. The "
                "earlier ones are kept."
            )
            warnings.warn(fit.refusal, stacklevel=2)
            return
        path = _run_folder.path_for(self.directory, step)
        contents = _packing.pack(trainer, path, self._base, copy=fit.saver.background, final=final)
        keeper = self._ranking(trainer, fit, path)
        if trainer.rank == 0:
            before, score = fit.keeper, keeper.scores[step]
            contents |= {"monitor": self.monitor, "mode": keeper.mode, "score": score}
            contents |= {"kept": keeper.record(), "limits": fit.limits}
            contents["stages"] = list(self._finished_stages(trainer))
            contents["hyperparameters"] = _rebuilding.packed_arguments(trainer.model)
            obsolete = before.scores.keys() - keeper.scores.keys() - before.elsewhere.keys()
            copied = (before.elsewhere.keys() & keeper.scores.keys()) - {step}
            copies = {before.path(other): keeper.path(other) for other in copied}
            fit.saver.save(path, contents, [*map(keeper.path, obsolete), *fit.replaced], copies)
        fit.keeper, fit.replaced = keeper, []
        self._progress, fit.saved_place = trainer.progress, _place(trainer)
        fit.outdated = False
        if fit.timer:
            fit.timer.restart()

    def _ranking(self, trainer: tb.Trainer, fit: _Fit, path: Location) -> Keeper:
        """Return, on every rank, what rank 0 will keep once it has saved `path`."""
        keeper, step, kept = fit.keeper, trainer.progress.step, None
        if trainer.rank == 0:
            try:
                gone = keeper.gone()
            except OSError as error:
                raise _files.write_error(path, error) from error
            if gone:
                trainer.notify(f"Someone has removed the checkpoints of the steps {gone}.")
                keeper.scores = {k: v for k, v in keeper.scores.items() if k not in gone}
            # A value that was measured at an earlier step says nothing about these weights.
            measured = fit.measured and fit.measured[0] == step
            score = fit.measured[1] if fit.measured and measured else keeper.scores.get(step)
            kept = keeper.with_saved(step, score)
        agreed: Keeper = trainer.broadcast(kept)
        return agreed

    def _exit_if_signalled(self, trainer: tb.Trainer, fit: _Fit) -> None:
        if number := max(trainer.all_gather(fit.signals.received)):
            # SIGTERM is also what `scancel` sends, and a cancelled job must stay cancelled.
            self._exit(trainer, fit, number, requeue=number not in (signal.SIGTERM, signal.SIGINT))

    def _requeue_if_out_of_time(self, trainer: tb.Trainer, fit: _Fit) -> None:
        if not (self.requeue and _slurm.job_id()):
            return
        unfinished = trainer.progress.unfinished or not is_at_limit(trainer)
        if any(trainer.all_gather(trainer.interrupted)) and unfinished:
            if not any(trainer.all_gather(_place(trainer) != fit.first_place)):
                raise tb.ConfigurationError(
                    "The job's time ran out before it got any further, so it is not requeued. "
                    "Give it more time."
                )
            self._exit(trainer, fit, signal.SIGUSR1, requeue=True)

    def _exit(self, trainer: tb.Trainer, fit: _Fit, number: int, *, requeue: bool) -> None:
        fit.saver.finish()
        _raise_if_refused(fit)
        if requeue and self.requeue and trainer.rank == 0 and (job := _slurm.job_id()):
            trainer.notify(f"Requeueing the job {job}.")
            _slurm.requeue(job)
        trainer.barrier()  # A rank that exits gets the others killed, so wait for the file.
        raise exit_error(number)

    def _check_monitor(self, trainer: tb.Trainer) -> None:
        if (
            self.monitor
            and trainer.progress.step
            and not trainer.broadcast(self.monitor in trainer.metrics)
        ):
            raise options.not_logged(self.monitor, trainer.metrics, of="Checkpoint")


def _raise_if_refused(fit: _Fit) -> None:
    if fit.refusal:
        raise FloatingPointError(
            f"{fit.refusal} The model is of no use as it is. Lower the learning rate or check the "
            "data, and resume."
        )


def _place(trainer: tb.Trainer) -> tuple[int, ...]:
    return trainer.progress.step, trainer.progress.epoch, trainer.progress.batch_idx


def _finished(trainer: tb.Trainer) -> bool:
    """Return whether a fit that is stopping is over, and not to be carried on by another job."""
    cut = trainer.progress.unfinished or (trainer.interrupted and not is_at_limit(trainer))
    return not any(trainer.all_gather(bool(cut)))
