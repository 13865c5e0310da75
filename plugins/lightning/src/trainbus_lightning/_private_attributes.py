"""Stand-ins for the attributes of Lightning's loops and connectors that other code reads."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from trainbus_lightning._loading import load_training
from trainbus_lightning._log import write_to_loggers
from trainbus_lightning._partial_api import PartialAPI
from trainbus_lightning._session import Session

_attribute = operator.attrgetter

# Each key is an attribute's path from the trainer.
_READ: Mapping[str, Callable[[Session], Any]] = {
    "fit_loop.batch_idx": _attribute("counters.batch_idx"),
    "fit_loop.total_batch_idx": lambda session: session.counters.batches - 1,
    "fit_loop.max_batches": _attribute("trainer.num_training_batches"),
    "fit_loop._should_accumulate": lambda session: lambda: not session.closes_window(),
    "fit_loop.setup_data": lambda session: functools.partial(load_training, session),
    "fit_loop.epoch_loop.batch_idx": _attribute("counters.batch_idx"),
    "fit_loop.epoch_loop.total_batch_idx": lambda session: session.counters.batches - 1,
    "fit_loop.epoch_loop.global_step": _attribute("counters.global_step"),
    "fit_loop.epoch_loop._batches_that_stepped": _attribute("counters.windows"),
    "fit_loop.epoch_loop._should_check_val_epoch": _attribute("validates_this_epoch"),
    "fit_loop.epoch_loop.batch_progress.is_last_batch": _attribute("counters.is_last_batch"),
    "fit_loop.epoch_loop.val_loop._has_run": _attribute("counters.validated"),
    "predict_loop.predictions": _attribute("predictions.outputs"),
    "predict_loop.current_batch_indices": _attribute("predictions.current_indices"),
    "predict_loop.epoch_batch_indices": _attribute("predictions.indices"),
    "_logger_connector.should_update_logs": lambda session: session.logs_this_step(),
    "_logger_connector.log_metrics": lambda session: functools.partial(write_to_loggers, session),
    "_logger_connector.should_reset_tensors": lambda _: lambda _hook: False,
    "_accelerator_connector.is_distributed": lambda session: session.trainer.world_size > 1,
    "_data_connector._datahook_selector.get_instance": _attribute("batch_hook_owner"),
}
# These are the trainer's attributes of the same last name, and can be assigned.
_FLAGS = frozenset({
    "fit_loop.max_epochs", "fit_loop.min_epochs", "fit_loop.max_steps", "fit_loop.min_steps",
    "fit_loop.epoch_loop.max_steps", "fit_loop.epoch_loop.min_steps",
})  # fmt: skip


class PrivateObject(PartialAPI):
    """Stands in for the object at one path, and refuses any attribute that the tables lack."""

    _session: Session
    _own_path: str

    def __init__(self, session: Session, path: str) -> None:
        below = [p.removeprefix(f"{path}.") for p in _READ if p.startswith(f"{path}.")]
        names = {rest.partition(".")[0] for rest in below if "." in rest}
        vars(self).update({name: PrivateObject(session, f"{path}.{name}") for name in names})
        vars(self).update(_session=session, _own_path=path)

    def __getattr__(self, name: str) -> Any:
        path = f"{vars(self).get('_own_path')}.{name}"
        if path in _READ:
            return _READ[path](self._session)
        return getattr(self._session.trainer, name) if path in _FLAGS else self._refuse(path)

    def __setattr__(self, name: str, value: Any) -> None:
        path = f"{self._own_path}.{name}"
        if path in _FLAGS:
            setattr(self._session.trainer, name, value)
        elif path != "_logger_connector._current_fx":  # Only Lightning's `log` uses this.
            self._refuse(f"{path} = ...")
