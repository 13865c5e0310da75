"""The `optuna` plugin."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

import trainbus as tb
from trainbus import options
from trainbus.inspection import is_at_limit

_TRIAL = options.Rule(
    lambda trial: hasattr(trial, "report") and hasattr(trial, "should_prune"),
    "the trial that the objective was called with",
    optional=True,
)


@attrs.define(eq=False)
class Optuna:
    """Reports each epoch value of `monitor` to a trial, and ends the fit if the study prunes it.

    The fit then stops as it does at a limit, with its last checkpoint saved, and raises
    `optuna.TrialPruned` on every rank. The trial's parameters count as the run's hyperparameters.

    Args:
        trial: The trial. On ranks other than 0 it is None, or a `TorchDistributedTrial`.
        monitor: The metric's name. Its values are reported as the steps 0, 1, 2 and so on, so that
            trials with different batch sizes are compared after as many epochs.
        mode: Whether "min" or "max" is better. By default the metric's `higher_is_better` or its
            name says, or else the study's direction. A study with the other direction is refused.
    """

    name: ClassVar[str] = "optuna"
    traits = tb.Traits(unique=True, state_optional=True)

    trial: Any = attrs.field(validator=_TRIAL)
    monitor: str = attrs.field(validator=options.text())
    mode: str | None = attrs.field(
        default=None, kw_only=True, validator=options.choice("min", "max", None)
    )

    _parameters: dict[str, Any] = attrs.field(factory=dict, init=False, repr=False)
    _reports: int = attrs.field(default=0, init=False, repr=False)
    _fitting: bool = attrs.field(default=False, init=False, repr=False)
    _validated: bool = attrs.field(default=False, init=False, repr=False)
    _verdict: str | None = attrs.field(default=None, init=False, repr=False)

    def fork(self) -> None:
        """Take no part in trial runs, such as the learning-rate finder's."""

    def start_over(self) -> None:
        self._reports = 0

    def state_dict(self) -> dict[str, Any]:
        return {"reports": self._reports}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reports = state["reports"]

    def setup(self, trainer: tb.Trainer) -> None:
        if trainer.broadcast(self.trial is None):
            raise tb.ConfigurationError("'optuna' has no trial on rank 0. Give it one there.")
        self._check_direction(trainer, None)
        self._read_parameters()

    @tb.hookimpl(optionalhook=True)
    def extra_hyperparameters(self) -> dict[str, Any]:
        return self._parameters

    @tb.hookimpl(tryfirst=True)
    def fit_start(self) -> None:
        self._read_parameters()  # `configure_optimizers` may have suggested more.
        self._fitting, self._validated, self._verdict = True, False, None

    def teardown(self) -> None:
        self._fitting = False

    def evaluation_end(self) -> None:
        self._validated = True

    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows if self._fitting and self._verdict is None else ():
            # Every rank gets an epoch's row, and at the same moment.
            if row["scope"] == "epoch" and self.monitor in row["values"]:
                self._check_direction(trainer, row.get("higher_is_better", {}).get(self.monitor))
                self._report(trainer, row["values"][self.monitor])

    def step_done(self, trainer: tb.Trainer, epoch_done: bool) -> None:
        if (
            epoch_done
            and not (self._reports or trainer.interrupted)
            and (self._validated or not trainer.loaders["validate"])
        ):
            raise self._never_logged(trainer)

    @tb.hookimpl(trylast=True)
    def fit_end(self, trainer: tb.Trainer) -> None:
        if trainer.progress.step and not self._reports and is_at_limit(trainer):
            raise self._never_logged(trainer)
        if self._verdict is not None:
            raise importlib.import_module("optuna").TrialPruned(self._verdict)

    def _read_parameters(self) -> None:
        """Every rank does this, because for a `TorchDistributedTrial` it is a collective."""
        self._parameters = dict(getattr(self.trial, "params", {}))

    def _check_direction(self, trainer: tb.Trainer, higher_is_better: bool | None) -> None:
        """A study minimizes unless told otherwise, and would then prune the best accuracies."""
        mode = self.mode or options.usual_mode(self.monitor, higher_is_better)
        # A `TorchDistributedTrial` keeps rank 0's trial under a private name.
        study = getattr(getattr(self.trial, "_delegate", self.trial), "study", None)
        direction = trainer.broadcast(study and study.directions[0].name.lower())
        if mode and direction and not direction.startswith(mode):
            raise tb.ConfigurationError(
                f"The study {direction}s, but a {'higher' if mode == 'max' else 'lower'} "
                f"{self.monitor!r} is better, so the best trials would be pruned. Create it with "
                f'direction="{mode}imize", or give Optuna mode="{direction[:3]}" if that is meant.'
            )

    def _never_logged(self, trainer: tb.Trainer) -> tb.ConfigurationError:
        if trainer.metrics and self.monitor not in trainer.metrics:
            return options.not_logged(self.monitor, trainer.metrics, of="Optuna")
        return tb.ConfigurationError(
            f"Optuna monitors {self.monitor!r}, which has no epoch value. Log it in validation or "
            "with on_epoch=True."
        )

    def _report(self, trainer: tb.Trainer, value: float) -> None:
        prune = False
        if self.trial is not None:
            self.trial.report(value, self._reports)
            prune = self.trial.should_prune()
        self._reports += 1
        if trainer.broadcast(prune):
            self._verdict = f"{self.monitor} was {value:.6g} at step {trainer.progress.step}."
            trainer.notify(f"The trial is pruned: {self._verdict}")
            trainer.stop()
