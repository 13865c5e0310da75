"""Checking what `configure_optimizers` returns, and stepping schedulers as Lightning does."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import trainbus as tb
from trainbus.inspection import is_automatic
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._library import overrides
from trainbus_lightning._session import Optimizers, Session

_OPTIMIZER_KEYS = ("optimizer", "lr_scheduler", "monitor")
_SCHEDULER_KEYS = (
    "scheduler", "name", "interval", "frequency", "reduce_on_plateau", "monitor", "strict",
)  # fmt: skip


class _NoOptimizer(torch.optim.Optimizer):
    """Runs the closure, for a module that has nothing to train."""

    def __init__(self) -> None:
        super().__init__([torch.nn.Parameter(torch.zeros(()), requires_grad=False)], {})

    def step(self, closure: Any = None) -> Any:
        return closure and closure()


def configure(session: Session) -> None:
    module = session.module
    given = session.calls.module("configure_optimizers")
    raw, entries = _split(_NoOptimizer() if given is None else given)
    if is_automatic(module) and len(raw) > 1:
        raise refusal(
            f"`configure_optimizers` gave {len(raw)} optimizers, which a LightningModule must step "
            "itself. Set `self.automatic_optimization = False`, and use `self.optimizers()`.",
            RuntimeError,
        )
    config = session.library.get("utilities.types.LRSchedulerConfig")
    configs = [config(**_checked(entry, module, raw)) for entry in entries]
    session.progress.optimizers = Optimizers(raw, wrapped(session, raw), configs)


def wrapped(session: Session, optimizers: Sequence[Any]) -> list[Any]:
    wrap = session.library.get("core.optimizer.LightningOptimizer")._to_lightning_optimizer  # noqa: SLF001
    return [wrap(optimizer, session.strategy) for optimizer in optimizers]


def check_replaceable(session: Session) -> None:
    """Refuse new optimizers if the running loop could not be started again with them."""
    if session.engine.stage is None or not session.fitting:
        return
    if session.plugins or session.hardware.plugin == "deepspeed" or session.run.sweeping:
        raise unsupported(
            "Replacing the optimizers during a fit with trainbus's plugins, DeepSpeed or a finder",
            "Call `fit` again, or change the optimizer's `param_groups`.",
        )
    if not session.between_epochs():
        raise unsupported(
            "Replacing the optimizers in the middle of an epoch",
            "Do it in `on_train_epoch_start` or `on_train_epoch_end`.",
        )


def _is_optimizer(item: object) -> bool:
    return all(hasattr(item, name) for name in ("step", "zero_grad", "param_groups"))


def _split(given: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return the optimizers, and a mapping for each scheduler."""
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    entries = []
    if len(items) == 2 and isinstance(items[0], (list, tuple)):
        items, schedulers = list(items[0]), items[1]
        several = isinstance(schedulers, (list, tuple))
        entries = [_entry(entry) for entry in (schedulers if several else [schedulers])]
    optimizers = []
    for item in items:
        if isinstance(item, Mapping):
            _check_keys(item, _OPTIMIZER_KEYS)
            if item.get("lr_scheduler") is not None:
                entries.append({"monitor": item.get("monitor")} | _entry(item["lr_scheduler"]))
        optimizers.append(item["optimizer"] if isinstance(item, Mapping) else item)
    if not optimizers or not all(map(_is_optimizer, optimizers)):
        raise refusal(
            f"`configure_optimizers` returned {given!r:.200}. Return an optimizer, a list of them, "
            '`([optimizers], [schedulers])`, one or more `{"optimizer": ..., "lr_scheduler": ...}`,'
            " or None."
        )
    return optimizers, entries


def _entry(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {"scheduler": given}
    _check_keys(given, _SCHEDULER_KEYS)
    return {key: value for key, value in given.items() if key in _SCHEDULER_KEYS}


def _check_keys(given: Mapping[str, Any], known: Sequence[str]) -> None:
    if known[0] not in given:
        raise refusal(
            f"`configure_optimizers` returned a dict with the keys {list(given)}. It needs "
            f"{known[0]!r}."
        )
    if unknown := [key for key in given if key not in known]:
        warnings.warn(
            f"`configure_optimizers` returned the keys {unknown} beside {known[0]!r}. As in "
            f"Lightning, only {list(known)} have an effect there.",
            RuntimeWarning,
            stacklevel=2,
        )


def _checked(entry: dict[str, Any], module: Any, optimizers: Sequence[Any]) -> dict[str, Any]:
    scheduler = entry["scheduler"]
    name = type(scheduler).__name__
    if not any(getattr(scheduler, "optimizer", None) is optimizer for optimizer in optimizers):
        raise refusal(
            f"{name} is no scheduler of an optimizer that `configure_optimizers` returned."
        )
    if not all(hasattr(scheduler, method) for method in ("state_dict", "load_state_dict")):
        raise refusal(
            f"{name} could not be saved. Give it `state_dict` and `load_state_dict`.", TypeError
        )
    if not is_automatic(module):
        return entry
    plateau = entry.setdefault("reduce_on_plateau", isinstance(scheduler, ReduceLROnPlateau))
    tb.Schedule(scheduler, 0, entry.get("interval", "epoch"), entry.get("frequency", 1), "")
    if plateau and entry.get("monitor") is None:
        raise refusal(
            f'{name} needs a metric to watch. Give {{"scheduler": ..., "monitor": "val_loss"}}.'
        )
    if not isinstance(scheduler, LRScheduler) and not overrides(module, "lr_scheduler_step"):
        raise refusal(
            f"{name} is not one of torch's schedulers. Override `lr_scheduler_step` to step it."
        )
    return entry


def step_schedulers(session: Session, interval: str, *, plateau: bool) -> None:
    """Step the due schedulers: those that watch a metric if `plateau`, or else the others."""
    if session.run.sweeping or not session.automatic:
        return
    counters = session.counters
    count = (counters.batch_idx if interval == "step" else counters.epoch) + 1
    for config in session.optimizers.configs:
        due = config.interval == interval and not count % config.frequency
        if not due or bool(config.reduce_on_plateau) != plateau:
            continue
        metrics = session.metrics.read().callback if plateau else {}
        if plateau and config.monitor not in metrics:
            found = (
                f"{type(config.scheduler).__name__} monitors {config.monitor!r}, which has not "
                f"been logged. The metrics are: {sorted(metrics) or 'none'}."
            )
            if config.strict:
                raise refusal(f'{found} Log it, or pass "strict": False.')
            warnings.warn(f"{found} It is not stepped.", RuntimeWarning, stacklevel=2)
        else:
            session.calls.module("lr_scheduler_step", config.scheduler, metrics.get(config.monitor))
