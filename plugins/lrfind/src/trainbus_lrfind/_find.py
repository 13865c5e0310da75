"""`lr_find`, which runs a sweep on a fork of the trainer."""

import copy
import inspect
import math
import warnings
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from trainbus import options
from trainbus_lrfind import _rates
from trainbus_lrfind._result import MODE, Sweep
from trainbus_lrfind._sweeper import Sweeper

FIELD_NAME = options.Rule(
    lambda value: isinstance(value, str) or options.flag().accepts(value),
    "the name of the model's field for the rate, or True or False",
)


def lr_find(
    trainer: tb.Trainer,
    model: nn.Module,
    train: Iterable[Any],
    *,
    optimizers: object = None,
    min_lr: float = 1e-8,
    max_lr: float = 1.0,
    steps: int = 100,
    mode: str = "exponential",
    early_stop_threshold: float | None = 4.0,
    update_attr: bool | str = False,
) -> Sweep | None:
    """Train for `steps` updates at rising rates, put everything back, and return the curve.

    Args:
        trainer: Its plugins that shape training take part. Under `fast_dev_run` the sweep is
            skipped, and the result is None.
        model: The model.
        train: The training data, which is cycled if it is short.
        optimizers: As in `fit`.
        min_lr: The first rate.
        max_lr: The last rate.
        steps: The number of rates.
        mode: "exponential" or "linear".
        early_stop_threshold: Stop once the loss is above its best by this many times its descent,
            or is not finite. None never stops.
        update_attr: True writes the suggestion to `lr` or `learning_rate`, on the model or its
            `hparams`. A string names another field.
    """
    lrs = rates(min_lr, max_lr, steps, mode, early_stop_threshold)
    fields = _rates.fields_of(model, FIELD_NAME.check(update_attr, "update_attr", of="lr_find"))
    source = getattr(train, "dataset", train)
    # An object that only wraps an iterator is no better than that iterator.
    if isinstance(train, Iterator) or any(
        map(inspect.isgenerator, getattr(source, "__dict__", {}).values())
    ):
        raise tb.ConfigurationError(
            f"The data is a one-shot {type(source).__name__}, which cannot be rewound, so the "
            "sweep would use up its batches. Pass a list, a DataLoader, or an object whose "
            "`__iter__` starts afresh."
        )
    if trainer.fast_dev_run:
        warnings.warn("The learning-rate sweep is skipped under fast_dev_run.", stacklevel=2)
        return None
    window = trainer.hook.window_size(trainer.progress.epoch)
    sweeper = Sweeper(lrs, early_stop_threshold, window, _rates.read(fields))
    trial = trainer.fork(
        [sweeper], max_steps=steps, limit_train_batches=trainer.limit_train_batches
    )
    trial.hook.join_ranks()  # It chooses this rank's device, whose random state is kept below.
    shared = [p for name, p in trial.plugins.items() if p is trainer.plugins.get(name)]
    stateful = [plugin for plugin in shared if hasattr(plugin, "state_dict")]
    data, parts = _own_loader(train)
    with trial.remember(model, [optimizers], *stateful, *parts, weights=True, deep=True):
        try:
            trial.fit(model, data, optimizers=optimizers)
        except FloatingPointError:  # A plugin that skips non-finite updates has given up.
            sweeper.ended = "non-finite"
    curve = sweeper.curve
    sweep = Sweep(lrs[: len(curve.raw)], curve.smoothed, curve.raw, mode, sweeper.ended)
    if trial.rank == 0:
        _report_ending(trainer, sweep, steps)
    if update_attr:
        _rates.write(fields, sweep.suggestion())
    return sweep


def _own_loader(loader: Any) -> tuple[Any, list[object]]:
    """Return a loader with the same batches, and the objects that reading it may change."""
    parts = [getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")]
    if not isinstance(loader, DataLoader):
        return loader, [part for part in (*parts, loader) if part is not None]
    own = copy.copy(loader)  # It starts its own workers, and has its own position in the data.
    own._iterator = None  # noqa: SLF001
    drawing = SimpleNamespace(generator=loader.generator, collate_fn=loader.collate_fn)
    return own, [drawing, *(part for part in parts if part is not None)]


def rates(
    min_lr: float, max_lr: float, steps: int, mode: str, threshold: float | None
) -> list[float]:
    """Check a sweep's options, and return its rates."""
    MODE.check(mode, "mode")
    options.number(above=0, optional=True).check(threshold, "early_stop_threshold")
    numbers = all(map(options.number(least=0, below=math.inf).accepts, (min_lr, max_lr)))
    if not numbers or min_lr >= max_lr or (mode == "exponential" and not min_lr):
        raise tb.ConfigurationError(
            f"min_lr={min_lr!r} and max_lr={max_lr!r} make no range. Give 0 < min_lr < max_lr."
        )
    if not options.count(least=2).accepts(steps):
        raise tb.ConfigurationError(f"steps={steps!r} makes no sweep. Give a count, 2 or more.")
    shares = [step / (steps - 1) for step in range(1, steps - 1)]
    if mode == "linear":
        return [min_lr, *(min_lr + (max_lr - min_lr) * share for share in shares), max_lr]
    return [min_lr, *(min_lr * (max_lr / min_lr) ** share for share in shares), max_lr]


def _report_ending(trainer: tb.Trainer, sweep: Sweep, steps: int) -> None:
    if sweep.ended == "still falling":
        warnings.warn(
            f"The loss was still falling at max_lr={sweep.lrs[-1]:g}, so the suggestion may be too "
            "low. Sweep again with a higher max_lr.",
            stacklevel=3,
        )
    elif sweep.ended != "complete" and sweep.lrs:
        why = {"diverged": "the loss diverged", "non-finite": "the loss is not finite"}
        trainer.notify(
            f"The sweep stopped after {len(sweep.lrs)} of {steps} steps, at the rate "
            f"{sweep.lrs[-1]:.3g}: {why.get(sweep.ended, 'a stop was asked for')}."
        )
