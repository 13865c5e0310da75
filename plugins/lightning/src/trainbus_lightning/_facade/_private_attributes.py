"""Stand-ins for the attributes of Lightning's loops and connectors that other code uses.

Each key of the tables is an attribute's path from the trainer.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from trainbus_lightning._bridge import _counters
from trainbus_lightning._bridge._without_backward import WithoutBackward
from trainbus_lightning._checkpoints import _contents, _slurm
from trainbus_lightning._data._loading import load, load_training
from trainbus_lightning._errors import unsupported
from trainbus_lightning._facade import _attaching
from trainbus_lightning._logs._log import log_from_callback
from trainbus_lightning._partial_api import PartialAPI
from trainbus_lightning._session import Session

_Read = Callable[[Session], Any]
_Write = Callable[[Session, Any], None]

_attribute = operator.attrgetter
_EPOCH_LOOP = "fit_loop.epoch_loop"
_AUTOMATIC_STEPS = f"{_EPOCH_LOOP}.automatic_optimization.optim_progress.optimizer.step.total"
_MANUAL_STEPS = f"{_EPOCH_LOOP}.manual_optimization.optim_step_progress.total"
# These loops evaluate. Each has the kind of run that it belongs to, and the prefix of its data.
_EVALUATIONS = {
    f"{_EPOCH_LOOP}.val_loop": ("fit", "val"),
    "validate_loop": ("validate", "val"),
    "test_loop": ("test", "test"),
    "predict_loop": ("predict", "predict"),
}


def _method(function: Callable[..., Any]) -> _Read:
    return lambda session: functools.partial(function, session)


def _progress(path: str, state: _Read) -> dict[str, _Read]:
    """Return the entries of one of Lightning's progress objects, given its `state_dict`."""

    def count(side: str, phase: str, session: Session) -> Any:
        return state(session)[side][phase]

    entries: dict[str, _Read] = {f"{path}.state_dict": _method(state)}
    for side in ("total", "current"):
        entries |= {
            f"{path}.{side}.{p}": functools.partial(count, side, p) for p in _counters.PHASES
        }
    return entries


def _data(path: str, prefix: str) -> dict[str, _Read]:
    return {
        f"{path}._combined_loader": lambda s: s.sources[prefix].combined,
        f"{path}._data_source.is_defined": lambda s: lambda: s.sources[prefix].defined,
        f"{path}._data_source.is_module": lambda s: lambda: s.sources[prefix].given is None,
        f"{path}._data_source.dataloader": lambda s: lambda: s.sources[prefix].request(s.calls),
    }


def _evaluation(path: str, fn: str, prefix: str) -> dict[str, _Read]:
    return {
        **_data(path, prefix),
        **_progress(f"{path}.batch_progress", lambda s: s.evaluated[fn].state()),
        f"{path}.batch_progress.is_last_batch": lambda s: s.evaluated[fn].is_last_batch,
        f"{path}.setup_data": _method(lambda s: load(s, s.sources[prefix])),
        f"{path}.max_batches": lambda s: s.sources[prefix].counts,
        f"{path}.num_dataloaders": lambda s: len(s.sources[prefix].parts),
        f"{path}.inference_mode": lambda s: s.settings.inference_mode and fn != "fit",
    }


def _loop_state(session: Session) -> dict[str, Any]:
    state: dict[str, Any] = _contents.loops(session)["fit_loop"]
    return state


def _steps(automatic: bool) -> _Read:
    return lambda session: session.counters.global_step * (session.automatic == automatic)


_READ: Mapping[str, _Read] = {
    **_data("fit_loop", "train"),
    **_progress("fit_loop.epoch_progress", lambda s: _counters.epoch_progress(s.counters)),
    **_progress(f"{_EPOCH_LOOP}.batch_progress", lambda s: _counters.batch_progress(s.counters)),
    **{k: v for path, kind in _EVALUATIONS.items() for k, v in _evaluation(path, *kind).items()},
    "fit_loop.batch_idx": _attribute("counters.batch_idx"),
    "fit_loop.total_batch_idx": lambda session: session.counters.batches - 1,
    "fit_loop.max_batches": _attribute("trainer.num_training_batches"),
    "fit_loop.restarting": _attribute("run.restarting"),
    "fit_loop.setup_data": _method(load_training),
    "fit_loop.state_dict": _method(_loop_state),
    "fit_loop.load_state_dict": _method(_contents.restore_loop),
    "fit_loop.epoch_progress.reset": _method(lambda session: _set_counter("epoch", session, 0)),
    "fit_loop._should_accumulate": lambda session: lambda: not session.closes_window(),
    "fit_loop._skip_backward": _attribute("run.skips_backward"),
    f"{_EPOCH_LOOP}.batch_idx": _attribute("counters.batch_idx"),
    f"{_EPOCH_LOOP}.total_batch_idx": lambda session: session.counters.batches - 1,
    f"{_EPOCH_LOOP}.global_step": _attribute("counters.global_step"),
    f"{_EPOCH_LOOP}.restarting": _attribute("run.restarting"),
    f"{_EPOCH_LOOP}._batches_that_stepped": _attribute("counters.windows"),
    f"{_EPOCH_LOOP}._should_accumulate": lambda session: lambda: not session.closes_window(),
    f"{_EPOCH_LOOP}._should_check_val_epoch": _attribute("validates_this_epoch"),
    f"{_EPOCH_LOOP}.batch_progress.is_last_batch": _attribute("counters.is_last_batch"),
    f"{_EPOCH_LOOP}.val_loop._has_run": _attribute("counters.validated"),
    f"{_EPOCH_LOOP}.automatic_optimization.optim_progress.optimizer_steps": _steps(True),
    f"{_AUTOMATIC_STEPS}.completed": _steps(True),
    f"{_MANUAL_STEPS}.completed": _steps(False),
    "predict_loop.predictions": _attribute("run.predictions.outputs"),
    "predict_loop.return_predictions": _attribute("run.predictions.returned"),
    "predict_loop.current_batch_indices": _attribute("run.predictions.current_indices"),
    "predict_loop.epoch_batch_indices": _attribute("run.predictions.indices"),
    "_logger_connector.callback_metrics": _attribute("trainer.callback_metrics"),
    "_logger_connector.logged_metrics": _attribute("trainer.logged_metrics"),
    "_logger_connector.progress_bar_metrics": _attribute("trainer.progress_bar_metrics"),
    "_logger_connector.should_update_logs": lambda session: session.logs_this_step(),
    "_logger_connector.log_metrics": _method(log_from_callback),
    "_logger_connector.should_reset_tensors": lambda _: lambda _hook: False,
    "_accelerator_connector.is_distributed": lambda session: bool(session.hardware.plugin),
    "_accelerator_connector._parallel_devices": _attribute("hardware.devices"),
    "_accelerator_connector.strategy": _attribute("strategy"),
    "_accelerator_connector.use_distributed_sampler": _attribute(
        "settings.use_distributed_sampler"
    ),
    "_checkpoint_connector.dump_checkpoint": _method(_contents.dump),
    "_checkpoint_connector.restore": _method(_contents.restore),
    "_checkpoint_connector.hpc_save_path": lambda _: _slurm.next_checkpoint,
    "_checkpoint_connector._ckpt_path": _attribute("trainer.ckpt_path"),
    "_data_connector.attach_data": _method(_attaching.attach_data),
    "_data_connector.attach_dataloaders": _method(_attaching.attach_data),
    "_data_connector.attach_datamodule": _method(
        lambda session, model, datamodule: _attaching.attach_data(
            session, model, datamodule=datamodule
        )
    ),
    "_data_connector.prepare_data": _method(_attaching.prepare_data),
    "_data_connector._datahook_selector.get_instance": _attribute("batch_hook_owner"),
}


def _set_counter(name: str, session: Session, value: Any) -> None:
    if session.engine.stage is not None:
        raise unsupported(
            "Changing the loop's counters while it runs",
            "Do it before `fit`, or in `on_fit_start`.",
        )
    setattr(session.counters, name, operator.index(value))


_set_epoch = functools.partial(_set_counter, "epoch")
_set_step = functools.partial(_set_counter, "global_step")


def _expire(prefix: str, session: Session, value: Any) -> None:
    if value is not None:
        raise unsupported("Assigning a `_combined_loader`", "Assign None, to have it loaded again.")
    session.sources[prefix].expire()


def _skip_backward(session: Session, value: Any) -> None:
    if value and WithoutBackward.name not in session.engine.plugins:
        raise unsupported(
            "`fit_loop._skip_backward` outside StochasticWeightAveraging",
            "Return None from `training_step`.",
        )
    session.run.skips_backward = bool(value)


def _set_max_batches(session: Session, value: Any) -> None:
    # StochasticWeightAveraging adds one for a while. More than the loader has changes nothing.
    if value < sum(session.sources["train"].counts):
        raise unsupported("Lowering `fit_loop.max_batches`", "Set `limit_train_batches`.")
    session.sources["train"].total = value


_WRITE: Mapping[str, _Write] = {
    **{path: _set_epoch for path in _READ if "epoch_progress.total." in path},
    **{path: _set_epoch for path in _READ if "epoch_progress.current." in path},
    **{f"{p}._combined_loader": functools.partial(_expire, k[1]) for p, k in _EVALUATIONS.items()},
    "fit_loop._combined_loader": functools.partial(_expire, "train"),
    "fit_loop._skip_backward": _skip_backward,
    "fit_loop.max_batches": _set_max_batches,
    f"{_EPOCH_LOOP}._batches_that_stepped": functools.partial(_set_counter, "windows"),
    f"{_AUTOMATIC_STEPS}.completed": _set_step,
    f"{_MANUAL_STEPS}.completed": lambda s, step: setattr(s.counters, "global_step", int(step)),
    "_logger_connector._current_fx": lambda _session, _hook: (
        None
    ),  # Only Lightning's `log` sets it.
}
# These are the trainer's attributes of the same last name, and can be assigned.
_FLAGS = frozenset({
    "fit_loop.max_epochs", "fit_loop.min_epochs", "fit_loop.max_steps", "fit_loop.min_steps",
    "fit_loop.epoch_loop.max_steps", "fit_loop.epoch_loop.min_steps",
})  # fmt: skip
_OBJECTS = frozenset(path[:at] for path in _READ for at, sign in enumerate(path) if sign == ".")


class PrivateObject(PartialAPI):
    """Stands in for the object at one path, and refuses any attribute that the tables lack."""

    _session: Session
    _own_path: str

    def __init__(self, session: Session, path: str) -> None:
        vars(self).update(_session=session, _own_path=path)

    def __getattr__(self, name: str) -> Any:
        path = f"{vars(self).get('_own_path')}.{name}"
        if path in _READ:
            return _READ[path](self._session)
        if path in _OBJECTS:
            return vars(self).setdefault(name, PrivateObject(self._session, path))
        return getattr(self._session.trainer, name) if path in _FLAGS else self._refuse(path)

    def __setattr__(self, name: str, value: Any) -> None:
        path = f"{self._own_path}.{name}"
        if path in _FLAGS:
            setattr(self._session.trainer, name, value)
        elif path in _WRITE:
            _WRITE[path](self._session, value)
        else:
            self._refuse(f"{path} = ...")
