"""A Lightning project with any flags, callbacks and plugins resumes as if it had not stopped."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning.pytorch import callbacks

from plugins.lightning import subjects
from plugins.lightning.twins import QUIET, Notebook
from support import Killed
from trainbus_batching import MicroBatch
from trainbus_checkpoint import Checkpoint
from trainbus_lightning import Trainer
from trainbus_optim import WeightAverage

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def plateau(optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)


MODULES = {
    "plain": subjects.Plain,
    "classifier": subjects.Classifier,
    "halving": subjects.scheduled(subjects.halving),
    "plateau": subjects.scheduled(plateau, monitor="val_loss"),
}
CALLBACKS = {
    "stop": lambda: callbacks.EarlyStopping("val_loss", patience=1, min_delta=10),
    "patient": lambda: callbacks.EarlyStopping(
        "loss_epoch", patience=9, check_on_train_epoch_end=True
    ),
    "best": lambda: callbacks.ModelCheckpoint(
        "best", monitor="val_loss", enable_version_counter=False
    ),
    "steps": lambda: callbacks.ModelCheckpoint(
        "steps", every_n_train_steps=3, save_top_k=-1, enable_version_counter=False
    ),
    "rate": lambda: callbacks.LearningRateMonitor("step"),
}
PLUGINS = {"average": lambda: WeightAverage(0.5), "micro-batch": lambda: MicroBatch(3)}
FLAGS = st.fixed_dictionaries(
    {"log_every_n_steps": st.integers(1, 3), "num_sanity_val_steps": st.sampled_from([0, 2])},
    optional={
        "accumulate_grad_batches": st.sampled_from([2, 4]),
        "val_check_interval": st.sampled_from([2, 0.5]),
        "limit_train_batches": st.just(5),
        "gradient_clip_val": st.just(0.1),
        "max_steps": st.sampled_from([7, 12]),
        "reload_dataloaders_every_n_epochs": st.integers(1, 2),
    },
)
PLACES = [
    "on_train_epoch_start", "on_train_batch_start", "on_after_backward", "on_train_batch_end",
    "on_validation_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end",
]  # fmt: skip


def outcome(folder, module, flags, own, plugins, every, kill=None):
    """Run the script until it ends, and once more, as a job that is started again would."""
    rows, calls = [], itertools.count(1)
    killer = pl.Callback()
    if kill:
        setattr(killer, kill[0], lambda *_: _raise() if next(calls) == kill[1] else None)
    with contextlib.chdir(folder):
        for _ in range(3 if kill else 1):
            torch.manual_seed(0)
            listed = [PLUGINS[name]() for name in plugins]
            listed.append(Checkpoint("run", every_steps=every, resume=True))
            saves = {"enable_checkpointing": bool({"best", "steps"} & {*own})}
            trainer = Trainer(
                callbacks=[killer, *(CALLBACKS[name]() for name in own)],
                plugins=listed,
                **QUIET | {"max_epochs": 3} | flags | saves | {"logger": Notebook(rows)},
            )
            with contextlib.suppress(Killed):
                trainer.fit(model := MODULES[module](), subjects.Points())
            killer = pl.Callback()
        files = {
            os.fspath(path): torch.load(path)["state_dict"]
            for name in ("best", "steps")
            for path in Path(name).glob("*.ckpt")
        }
    # The steps between a checkpoint and the kill are logged twice, and must have the same values.
    logged = {
        (name, row["at step"], value)
        for row in rows
        for name, value in row.items()
        if "at step" in row
    }
    last = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return (model.state_dict(), files), (trainer.global_step, trainer.current_epoch, logged, last)


def _raise():
    raise Killed


@settings(max_examples=settings().max_examples // 4)
@example(
    module="plain",
    flags={"accumulate_grad_batches": 4, "limit_train_batches": 5},
    own=["steps"],
    plugins=[],
    every=2,
    kill=("on_train_epoch_start", 2),
)
@example(
    module="classifier",
    flags={"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 0.5},
    own=["stop"],
    plugins=[],
    every=1,
    kill=("on_train_epoch_end", 1),
)
@example(
    module="classifier",
    flags={"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 2, "log_every_n_steps": 1},
    own=[],
    plugins=[],
    every=1,
    kill=("on_validation_end", 5),
)
@example(
    module="classifier",
    flags={"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5, "log_every_n_steps": 1},
    own=[],
    plugins=[],
    every=3,
    kill=("on_train_batch_end", 23),
)
@given(
    module=st.sampled_from(sorted(MODULES)),
    flags=FLAGS,
    own=st.lists(st.sampled_from(sorted(CALLBACKS)), unique=True, max_size=3),
    plugins=st.lists(st.sampled_from(sorted(PLUGINS)), unique=True),
    every=st.integers(1, 3),
    kill=st.tuples(st.sampled_from(PLACES), st.integers(1, 3) | st.integers(1, 14)),
)
def test_the_weights_logs_and_files_are_the_uninterrupted_run_s(
    module, flags, own, plugins, every, kill
):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        expected = outcome(first, module, flags, own, plugins, every)
        found = outcome(second, module, flags, own, plugins, every, kill)
    assert found[1] == expected[1]
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
