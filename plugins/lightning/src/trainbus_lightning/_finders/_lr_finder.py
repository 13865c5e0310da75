"""The search of Lightning's LearningRateFinder, carried out by trainbus's finder."""

import warnings
from typing import Any

import attrs

import trainbus as tb
from trainbus_lightning._bridge import _optimizers
from trainbus_lightning._data._loading import TrainingView, load_training
from trainbus_lightning._errors import refusal
from trainbus_lightning._session import Session
from trainbus_lrfind import lr_find


@attrs.frozen
class Curve:
    """`lr_find` returns this curve of the loss against the learning rate."""

    _sweep: Any

    @property
    def results(self) -> dict[str, list[float]]:
        """The rates are under "lr", and the smoothed losses are under "loss"."""
        return {"lr": self._sweep.lrs, "loss": self._sweep.losses}

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """Return a rate to train with, or None if the curve has too few points."""
        try:
            return float(self._sweep.suggestion(skip_begin=skip_begin, skip_end=skip_end))
        except tb.ConfigurationError as error:
            warnings.warn(str(error), stacklevel=2)
            return None

    def plot(self, suggest: bool = False, show: bool = False) -> Any:
        """Return a matplotlib figure of the loss against the rate."""
        return self._sweep.plot(suggest=suggest, show=show)


def search(session: Session, settings: dict[str, Any]) -> Curve | None:
    """Sweep the rate. Unless `update_attr` is off, training goes on at the suggested one."""
    module, parsing = session.module, "utilities.parsing.lightning_"
    has, put = (session.library.get(parsing + name) for name in ("hasattr", "setattr"))
    names = [settings["_attr_name"]] if settings["_attr_name"] else ["lr", "learning_rate"]
    field = next((name for name in names if has(module, name)), None)
    if settings["_update_attr"] and field is None:
        raise refusal(
            f"`lr_find` has nowhere to write the rate: neither the module nor its `hparams` has "
            f"{' or '.join(map(repr, names))}. Give `attr_name`, or pass update_attr=False.",
            AttributeError,
        )
    with session.engine.preserve_random():
        load_training(session, reopen=True)
        sweep = lr_find(
            session.engine,
            module,
            TrainingView(session, session.sources["train"]),
            optimizers=session.optimizers.raw,
            min_lr=settings["_min_lr"],
            max_lr=settings["_max_lr"],
            steps=settings["_num_training_steps"],
            mode=settings["_mode"],
            early_stop_threshold=settings["_early_stop_threshold"],
        )
    if sweep is None:
        return None
    curve = Curve(sweep)
    if settings["_update_attr"] and (rate := curve.suggestion()) is not None:
        put(module, field, rate)
        if session.engine.stage is not None:  # The optimizer has a state to keep by now.
            for group in session.optimizers.raw[0].param_groups:
                group["lr"] = rate
        elif not settings["_early_exit"]:
            _optimizers.configure(session)
    return curve
