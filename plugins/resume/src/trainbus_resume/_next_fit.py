"""A fit that carries on with the last one's optimizers, under a script that has changed since."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch import Tensor
from torch.optim import LBFGS
from torch.optim.lr_scheduler import ReduceLROnPlateau

import trainbus as tb
from trainbus.inspection import parameters_of, plugins_with, uncompiled
from trainbus_resume import _renewing, _setup_record, _snapshot

_PASS_THEM = "Pass new optimizers to `fit`, or `optimizers=trainer.optimizers` to keep these."


@attrs.frozen
class Ending:
    """How a fit has left things."""

    trainable: set[int]
    planned: Mapping[str, Any]
    settings: Mapping[str, Any]

    @staticmethod
    def of(trainer: tb.Trainer, planned: Mapping[str, Any]) -> "Ending":
        trainable = {id(p) for p in trainer.model.parameters() if p.requires_grad}
        return Ending(trainable, planned, _setup_record.model_settings(trainer.model))


def scheduled_length(trainer: tb.Trainer) -> dict[str, Any]:
    return _setup_record.planned(trainer) if trainer.schedulers else {}


def carry_on(trainer: tb.Trainer, baseline: _snapshot.Baseline, last: Ending) -> None:
    """Have the optimizers built again if they no longer suit, and refuse where that fails."""
    now = Ending.of(trainer, scheduled_length(trainer))
    longer = bool(now.planned and last.planned) and now.planned != last.planned
    changed = longer or repr(now.settings) != repr(last.settings) or _unheld(trainer, last)
    if changed and baseline.asked and not plugins_with(trainer, "holds_weights"):
        _build_again(trainer, baseline)
    if unheld := _unheld(trainer, last):
        raise tb.ConfigurationError(
            f"No optimizer holds {len(unheld)} parameters that have become trainable, such as "
            f"{unheld[0]}, so they would not change. {_PASS_THEM}"
        )
    if longer and (name := _renewing.spent_schedule(trainer, last.planned)):
        raise _snapshot.spent_error(name, "Or pass new optimizers to `fit`.")


def _unheld(trainer: tb.Trainer, last: Ending) -> list[str]:
    known = last.trainable | set(map(id, parameters_of(trainer.optimizers)))
    named = uncompiled(trainer.model).named_parameters()
    return [name for name, p in named if p.requires_grad and id(p) not in known]


def _build_again(trainer: tb.Trainer, baseline: _snapshot.Baseline) -> None:
    old, schedules, setup = list(trainer.optimizers), list(trainer.schedulers), baseline.setup
    saved = _snapshot.optimizers_part(trainer) | {"setup": setup}
    added = [o.param_groups[len(built) :] for o, built in zip(old, setup["options"], strict=True)]
    forget_them = trainer.remember()  # The hook may keep what it builds in the model.
    with _frozen([p for groups in added for group in groups for p in group["params"]]):
        trainer.configure_optimizers()
    baseline.note_setup(trainer, asked=True)
    baseline.setup = {**baseline.setup, "start": setup["start"], "replaced": setup["replaced"]}
    changes = _setup_record.compare(baseline.setup, saved)
    if _snapshot.optimizers_fit(trainer, baseline, saved):
        if changes.optimizers:
            trainer.notify(f"The fit goes on with the script's values: {changes.listed()}.")
        elif not any(optimizer in old for optimizer in trainer.optimizers):
            forget_them()
            trainer.configure_optimizers(old)
            trainer.schedulers = schedules
            return
        _renewing.load(trainer, baseline.setup, saved, changes, takes_shards=True)
        return
    if len(set(trainer.all_gather(tuple(len(optimizer.state) for optimizer in old)))) > 1:
        raise tb.ConfigurationError(
            f"Other parameters train now, and each rank has only some of the moments. {_PASS_THEM}"
        )
    for before, after, groups in zip(old, trainer.optimizers, added, strict=False):
        if type(before) is type(after):
            _take_over(before, after, groups)
    for at, optimizer in enumerate(trainer.optimizers):
        _renewing.start_rates(optimizer, baseline.setup["options"][at])
    _renewing.follow_groups(trainer)
    for schedule in trainer.schedulers:
        if not isinstance(schedule.scheduler, ReduceLROnPlateau):
            _renewing.catch_up(trainer, schedule, setup, None)
    trainer.notify("The optimizers are built anew, with the moments of the parameters they had.")


def _take_over(old: Any, new: Any, added: list[dict[str, Any]]) -> None:
    held = set(parameters_of([new]))
    for group in added:
        if held.isdisjoint(group["params"]):
            new.add_param_group(dict(group))
    if not isinstance(new, LBFGS):  # Its one history is about all its parameters together.
        new.state.update({p: old.state[p] for p in parameters_of([new]) if p in old.state})


@contextlib.contextmanager
def _frozen(parameters: list[Tensor]) -> Iterator[None]:
    """The groups that training added must not become a part of the first ones."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True
