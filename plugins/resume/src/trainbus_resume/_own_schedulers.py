"""Refusing a scheduler that the script steps itself, and that no checkpoint would hold."""

import gc
import weakref

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

import trainbus as tb
from trainbus_resume import _holders
from trainbus_resume._saved import saved_objects

# torch's mark stays on an optimizer, also in a later fit that no longer uses the scheduler.
_explained = weakref.WeakSet[Optimizer]()


def refuse_unsaved(trainer: tb.Trainer) -> None:
    _explained.update(trainer.optimizers[s.optimizer_idx] for s in trainer.schedulers)
    others = [optimizer for optimizer in trainer.optimizers if optimizer not in _explained]
    saves = trainer.listeners("save_point")
    # The script may have made a scheduler since the last fit, so the search is not remembered.
    unmarked = _under_a_plateau() if others and saves else []
    marked = [
        o for o in others if o in unmarked or hasattr(vars(o).get("step"), "_wrapped_by_lr_sched")
    ]
    if not marked:
        return
    owners = [
        *saved_objects(trainer),
        *(p for p in trainer.plugins.values() if hasattr(p, "state_dict")),
    ]
    known = [
        *(holder for holder, _ in _holders.of_model(trainer, trainer.model).values()),
        *owners,
        *(value for owner in owners for value in getattr(owner, "__dict__", {}).values()),
    ]
    _explained.update(s.optimizer for value in known for s in _holders.schedulers_in(value))
    if saves and not all(o in _explained for o in marked):
        raise tb.ConfigurationError(
            "An optimizer has a scheduler that the trainer was not given, so a resume would start "
            "its schedule again. To have it stepped, pass `optimizers=([optimizer], [scheduler])`. "
            "If you step it yourself, add `trainbus_resume.Saved(scheduler=scheduler)`."
        )


def _under_a_plateau() -> list[object]:
    """This scheduler leaves no mark on its optimizer. But each instance refers to its class."""
    kinds = [ReduceLROnPlateau]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [vars(each).get("optimizer") for each in gc.get_referrers(*kinds) if type(each) in kinds]
