"""The plan of a small training run."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from trainbus._api.trainer import Trainer
from trainbus._bus.discovery import AVAILABLE, Catalogue
from trainbus._errors import ConfigurationError


def _check_choice(what: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ConfigurationError(f"{what}={value!r} is not allowed. Use one of {choices}.")


def _brief(self: Any) -> str:
    """Leave out the defaults, so that a failure's run is short enough to read and to paste."""
    usual = vars(type(self)())
    given = (f"{name}={value!r}" for name, value in vars(self).items() if value != usual[name])
    return f"{type(self).__name__}({', '.join(given)})"


@dataclasses.dataclass(frozen=True)
class Batch:
    """One batch of a `Run`.

    Args:
        rows: How many samples it has.
        weight: The step's "loss_weight". With None, the step returns a bare loss.
        fate: Whether the step trains, returns None, or gives an infinite gradient.
    """

    rows: int = 4
    weight: float | None = None
    fate: Literal["trains", "skipped", "overflows"] = "trains"

    def __post_init__(self) -> None:
        _check_choice("fate", self.fate, ("trains", "skipped", "overflows"))

    __repr__ = _brief


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """What `TinyModel(run)` and `run.trainer()` are built from.

    Args:
        batches: An epoch's batches.
        sized: Whether the data has a `len`.
        epochs: The trainer's `max_epochs`.
        accumulate: The schedule of the `accumulate` plugin, or none.
        optimizers: One to three of "sgd", "adam" and "lbfgs", which share out the parameters.
        separate: Whether each optimizer has its own loss, through `optimizer_idx`.
        manual: Whether the model steps its own optimizers.
        guard: The plugin that skips an overflow: `skip-non-finite`, or `precision` with fp16.
        clip: Whether `clip-gradients` is active, with a norm of 2.
        limit: The trainer's `limit_train_batches`.
        max_steps: The trainer's.
        validate_every: The trainer's.
    """

    batches: tuple[Batch, ...] = (Batch(),) * 5
    sized: bool = True
    epochs: int = 3
    accumulate: Mapping[int, int] = dataclasses.field(default_factory=dict)
    optimizers: tuple[Literal["sgd", "adam", "lbfgs"], ...] = ("sgd",)
    separate: bool = False
    manual: bool = False
    guard: Literal["skip", "fp16"] | None = None
    clip: bool = False
    limit: int | None = None
    max_steps: int | None = None
    validate_every: int | None = None

    def __post_init__(self) -> None:
        _check_choice("guard", self.guard, (None, "skip", "fp16"))
        _check_choice("len(optimizers)", len(self.optimizers), (1, 2, 3))
        for kind in self.optimizers:
            _check_choice("optimizer", kind, ("sgd", "adam", "lbfgs"))

    __repr__ = _brief

    def trainer(self, plugins: Iterable[object] = ()) -> Trainer:
        """Return a CPU trainer with the run's limits and plugins, then `plugins`.

        Nothing autoloads. One of `plugins` replaces the run's own of that name.
        """
        given = list(plugins)
        names = [p if isinstance(p, str) else getattr(p, "name", None) for p in given]
        # Another precision may not skip overflows.
        run = (
            dataclasses.replace(self, guard=self.guard and "skip") if "precision" in names else self
        )
        return build_trainer(self, [*(p for p in companions(run) if p.name not in names), *given])


def companions(run: Run) -> list[Any]:
    """Return the plugins that the run asks for."""
    catalogue = Catalogue()
    load = catalogue.load
    plugins = [load("optim")()]
    if "metrics" in catalogue.names(AVAILABLE):
        plugins.append(load("metrics")())
    if run.accumulate:
        plugins.append(load("accumulate")(run.accumulate))
    if run.guard == "skip":
        plugins.append(load("skip-non-finite")())
    if run.guard == "fp16":
        plugins.append(load("precision")("fp16", init_scale=2.0**20))
    if run.clip:
        plugins.append(load("clip-gradients")(norm=2.0))
    return plugins


def build_trainer(run: Run, plugins: Iterable[object]) -> Trainer:
    return Trainer(
        plugins,
        max_epochs=run.epochs,
        max_steps=run.max_steps,
        limit_train_batches=run.limit,
        validate_every=run.validate_every,
        device="cpu",
        autoload=False,
    )
