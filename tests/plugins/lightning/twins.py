"""Running one script under Lightning's trainer and under ours, and comparing all it sees."""

import contextlib
import functools
import inspect
import re
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.core import hooks

import trainbus_lightning

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def _public(kind):
    return [n for n, f in vars(kind).items() if callable(f) and not n.startswith("_")]


_LOADERS = [f"{stage}_dataloader" for stage in ("train", "val", "test", "predict")]
_STEPS = [f"{stage}_step" for stage in ("training", "validation", "test", "predict")]
_OPTIONAL = {*_LOADERS, *_STEPS, "on_validation_model_train", "on_test_model_train"}
_DATA = [*_public(hooks.DataHooks), "state_dict", "load_state_dict"]
_MODULE = [
    *(name for name in _public(hooks.ModelHooks) if name != "configure_sharded_model"),
    *_public(hooks.DataHooks),
    *_public(hooks.CheckpointHooks),
    *_STEPS,
    *("configure_callbacks", "configure_optimizers", "configure_gradient_clipping", "backward"),
    *("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step", "clip_gradients"),
]


def describe(value):
    if isinstance(value, torch.Tensor):
        return (
            value.detach().tolist() if value.numel() == 1 else value.detach().double().sum().item()
        )
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if isinstance(value, dict) and "state_dict" not in value:
        return {key: describe(item) for key, item in value.items()}
    if callable(value):
        return "callable"
    return value if isinstance(value, (int, float, str, type(None))) else type(value).__name__


class Notebook(pl.loggers.Logger):
    name, version = "notebook", 0

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "at step": step})

    def log_hyperparams(self, params):
        self.rows.append(dict(params))


class Run:
    """One side of a comparison. `spy` says whether the module's hooks are all overridden."""

    def __init__(self, kind, spy=True):
        self.kind, self.spy = kind, spy
        self.calls, self.metrics, self.rows, self.models = [], [], [], []
        self.folder = Path("theirs" if kind is pl.Trainer else "ours").absolute()
        self._trainer = None

    def trainer(self, callbacks=(), **flags):
        spy = pl.Callback()
        self._watch(spy, "callback", _public(pl.Callback), skip=2)
        defaults = {"logger": Notebook(self.rows), "log_every_n_steps": 2, "max_epochs": 2}
        defaults |= {"default_root_dir": self.folder}
        if any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks):
            defaults["enable_checkpointing"] = True
        self._trainer = self.kind(callbacks=[spy, *callbacks], **QUIET | defaults | flags)
        return self._trainer

    def model(self, kind, *arguments, **options):
        self.models.append(model := kind(*arguments, **options))
        if self.spy:
            self._watch(model, "module", _MODULE)
        return model

    def data(self, datamodule):
        self._watch(datamodule, "data", _DATA)
        return datamodule

    def _watch(self, owner, who, names, skip=0):
        for name in names:
            method = getattr(owner, name)
            if name not in _OPTIONAL or not method.__module__.startswith("lightning"):
                watched = functools.partial(self._call, f"{who}.{name}", method, skip)
                setattr(owner, name, _as_function(watched, method))

    def _call(self, name, method, skip, *arguments, **options):
        trainer = self._trainer
        place = trainer.state.stage, trainer.current_epoch, trainer.global_step
        self.calls.append((name, *place, describe(arguments[skip:]), describe(options)))
        if name.startswith("callback") and name.endswith("_end"):
            self.metrics.append({f"{name} in {place[0]}": 0, **describe(trainer.callback_metrics)})
        return method(*arguments, **options)


def _as_function(call, like):
    def function(*arguments, **options):
        return call(*arguments, **options)

    function.__signature__ = inspect.signature(like)
    return function


@contextlib.contextmanager
def quiet(run=None):
    """Ignore Lightning's advice about workers and the like, unless `run` is one of ours."""
    with warnings.catch_warnings():
        if run is None:
            warnings.filterwarnings("ignore", module="lightning")
        elif run.kind is pl.Trainer:
            warnings.simplefilter("ignore")
        yield


def both(script, spy=True):
    """Return Lightning's run of `script(run)`, and ours."""
    runs = Run(pl.Trainer, spy), Run(trainbus_lightning.Trainer, spy)
    for run in runs:
        pl.seed_everything(7, verbose=False)
        with quiet(run):
            run.result = script(run)
        run.next_draw = torch.rand(()).item()
    return runs


def assert_close(ours, theirs):
    """Compare lists of dicts. Lightning adds its means up in float32, and trainbus in float64."""
    for mine, wanted in zip(ours, theirs, strict=False):
        assert mine == pytest.approx(wanted, rel=1e-5, abs=1e-7)
    assert len(ours) == len(theirs)


def assert_same_weights(ours, theirs):
    assert ours.models
    for mine, wanted in zip(ours.models, theirs.models, strict=True):
        torch.testing.assert_close(mine.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def assert_same_calls(ours, theirs):
    for at, (mine, wanted) in enumerate(zip(ours.calls, theirs.calls, strict=False)):
        if mine[0] == wanted[0] == "module.lr_scheduler_step":  # its metric is a mean
            assert mine[:4] == wanted[:4]
            assert (mine[4][1] or 0) == pytest.approx(wanted[4][1] or 0, rel=1e-5)
        else:
            assert mine == wanted, f"call {at} is {mine}, and in Lightning {wanted}"
    assert len(ours.calls) == len(theirs.calls)


def compare(script, spy=True, metrics_except="^$"):
    """Hold the hooks, the weights, the logged values and the random stream to Lightning's."""
    theirs, ours = both(script, spy)
    assert_same_calls(ours, theirs)
    assert_same_weights(ours, theirs)
    assert_close(ours.rows, theirs.rows)
    shown = (
        [found for found in run.metrics if not re.search(metrics_except, next(iter(found)))]
        for run in (ours, theirs)
    )
    assert_close(*shown)
    assert ours.next_draw == theirs.next_draw
    return theirs, ours


def trainer(**flags):
    return trainbus_lightning.Trainer(**QUIET | flags)
