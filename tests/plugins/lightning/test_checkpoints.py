"""Checkpoints and log files, written by one trainer and read by the other."""

import csv
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchdata.stateful_dataloader import StatefulDataLoader

import trainbus as tb
import trainbus_lightning
from plugins.lightning.subjects import (
    GAN,
    Classifier,
    Plain,
    Points,
    halving,
    loader,
    points,
    scheduled,
    variant,
)
from plugins.lightning.twins import QUIET, assert_close, both, compare, trainer
from support import assert_same_weights

KINDS = (pl.Trainer, trainbus_lightning.Trainer)
pytestmark = [
    pytest.mark.filterwarnings("ignore:Checkpoint directory"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore:'set_vital'"),
]


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, {}),
        ({"monitor": "val_loss", "mode": "max", "save_top_k": 2, "save_last": True}, {}),
        ({"monitor": "norm", "filename": "{epoch}-{norm:.2f}", "save_weights_only": True}, {}),
        ({"every_n_train_steps": 4, "save_top_k": -1}, {}),
        ({"monitor": "val_loss", "save_last": "link"}, {"val_check_interval": 2}),
    ],
    ids=str,
)
def test_model_checkpoint_keeps_the_same_files(options, flags):
    def script(run):
        saver = ModelCheckpoint(run.folder, **options)
        fit = run.trainer([saver], max_epochs=3, **flags)
        fit.fit(run.model(Classifier), data := run.data(Points()))
        best = fit.test(ckpt_path="best", datamodule=data)
        return files(run.folder), Path(saver.best_model_path).name, best

    theirs, ours = compare(script)
    assert ours.result[:2] == theirs.result[:2]
    assert_close(ours.result[2], theirs.result[2])
    for name in ours.result[0]:
        mine, wanted = (torch.load(run.folder / name) for run in (ours, theirs))
        assert bool(mine.pop("trainbus_random", None)) == bool(mine["global_step"] % 6)
        assert mine.keys() == wanted.keys()
        for key in mine.keys() - {"loops", "callbacks", "state_dict", "optimizer_states"}:
            assert mine[key] == wanted[key]
        torch.testing.assert_close(mine["state_dict"], wanted["state_dict"], rtol=0, atol=0)


def test_load_from_checkpoint_opens_our_file():
    class Marking(Plain):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mark"] = self.global_step

        def on_load_checkpoint(self, checkpoint):
            self.mark = checkpoint["mark"]

    fit, model = trainer(max_epochs=1, enable_checkpointing=True), Marking(lr=0.03)
    fit.fit(model, Points(batch_size=8))
    loaded = Marking.load_from_checkpoint(path := fit.checkpoint_callback.best_model_path)
    assert (loaded.hparams.lr, loaded.mark) == (0.03, 3)
    assert Points.load_from_checkpoint(path).hparams.batch_size == 8
    assert_same_weights(loaded, model)


@pytest.mark.parametrize("writer", KINDS, ids=["written by Lightning", "written by us"])
@pytest.mark.parametrize("kind", [scheduled(halving), GAN], ids=["automatic", "manual"])
@pytest.mark.filterwarnings("ignore:There is validation data but no")
def test_both_trainers_resume_alike_from_an_epochs_end(writer, kind):
    def callbacks():
        saver = ModelCheckpoint("saved", save_last=True, enable_version_counter=False)
        return [saver, EarlyStopping("loss" if kind is not GAN else "critic", patience=9)]

    flags = QUIET | {"enable_checkpointing": True}
    writer(callbacks=callbacks(), max_epochs=2, **flags).fit(kind(), Points())
    Path("saved/last.ckpt").rename("start.ckpt")

    def script(run):
        fit = run.trainer(callbacks(), max_epochs=4)
        fit.fit(run.model(kind), data := run.data(Points()), ckpt_path="start.ckpt")
        return fit.global_step, fit.current_epoch, data.setups

    theirs, ours = compare(script)
    assert ours.result == theirs.result == (36 if kind is GAN else 24, 4, 1)


@pytest.mark.filterwarnings("ignore:The checkpoint holds the state of")
@pytest.mark.parametrize("after_validation", [True, False])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": 9, "max_steps": 15}], ids=str)
def test_a_resume_at_an_epochs_last_batch_draws_the_order_that_lightning_does(
    after_validation, limit
):
    saver = ModelCheckpoint("saved", save_on_train_epoch_end=not after_validation)
    flags = QUIET | {"enable_checkpointing": True}
    pl.Trainer(callbacks=[saver], max_epochs=1, **flags).fit(Plain(), Points())

    def script(run):
        run.trainer(**limit).fit(run.model(Plain), Points(), ckpt_path=saver.best_model_path)

    if after_validation:
        compare(script)
    else:  # Lightning may end the saved epoch a second time
        theirs, ours = both(script)
        assert_same_weights(ours.models[0], theirs.models[0])


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_train_steps": 4},
        {"every_n_train_steps": 3},
        {"save_on_train_epoch_end": False},
        {},
    ],
    ids=str,
)
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 15}], ids=str)
def test_a_trainer_cannot_tell_whose_checkpoint_it_resumes(options, limit):
    kind = scheduled(halving)

    def write(run):
        saver = ModelCheckpoint(run.folder, **options)
        run.trainer([saver], max_steps=8 if options else 9).fit(kind(), loader(), loader(4))
        return saver.best_model_path

    paths = [run.result for run in both(write)]
    ours = torch.load(paths[1])
    ours.pop("trainbus_random", None)  # Only with this would the epoch go on as it would have.
    torch.save(ours, paths[1])

    def resume(run, path):
        run.trainer(**limit).fit(run.model(kind), loader(), loader(4), ckpt_path=path)

    with pytest.warns(UserWarning, match="holds the state of"):
        first, second = (both(lambda run, p=path: resume(run, p), spy=False) for path in paths)
    for one, other in zip(first, second, strict=True):
        assert one.calls == other.calls
        assert_close(one.rows, other.rows)


@pytest.mark.parametrize(("writer", "step"), [(KINDS[0], 2), (KINDS[0], 3), (KINDS[1], 5)])
@pytest.mark.parametrize("stateful", [False, True], ids=["skipping", "stateful loader"])
def test_a_resume_in_mid_epoch_ends_as_the_whole_run_did(writer, step, stateful):
    kind = scheduled(halving)
    flags = QUIET | {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": True}

    def fit(trainer_kind, **options):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        data = StatefulDataLoader(points(), batch_size=4) if stateful else loader()
        trainer_kind(callbacks=[saver], **flags).fit(model := kind(dropout=0), data, **options)
        return model

    whole = fit(writer)
    resumed = fit(trainbus_lightning.Trainer, ckpt_path=f"saved/step={step}.ckpt")
    assert_same_weights(resumed, whole)
    assert (resumed.global_step, resumed.current_epoch) == (6, 2)


def test_a_higher_max_steps_takes_up_the_epoch_that_was_cut_short():
    def fit(steps, **options):
        torch.manual_seed(0)
        saver = ModelCheckpoint("saved", save_last=True)
        run = trainer(max_steps=steps, callbacks=[saver], enable_checkpointing=True)
        run.fit(model := scheduled(halving)(dropout=0), loader(), **options)
        return model

    fit(8)
    assert_same_weights(fit(15, ckpt_path="last"), fit(15))


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    (fit := trainer(max_steps=1)).fit(Plain(), loader())
    fit.save_checkpoint(path := Path("saved/one.ckpt"))
    before = path.read_bytes()

    def refuse(_, file):
        file.write(b"half")
        raise PermissionError

    monkeypatch.setattr(torch, "save", refuse)
    with pytest.raises(PermissionError):
        fit.save_checkpoint(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("step", [2, 9])
@pytest.mark.parametrize("own", [False, True], ids=["global stream", "own generator"])
def test_a_shuffled_epoch_goes_on_from_our_file_as_it_would_have(step, own):
    def fit(kind=trainbus_lightning.Trainer, **options):
        torch.manual_seed(0)
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        data = loader(shuffle=True, generator=torch.Generator().manual_seed(1) if own else None)
        flags = QUIET | {"max_epochs": 3, "enable_checkpointing": True}
        kind(callbacks=[saver], **flags).fit(model := Plain(), data, **options)
        return model

    whole = fit()
    assert_same_weights(fit(ckpt_path=f"saved/step={step}.ckpt"), whole)
    assert fit(pl.Trainer, ckpt_path=f"saved/step={step}.ckpt").global_step == 18


def test_weights_that_are_not_finite_replace_no_checkpoint():
    def training_step(self, batch):
        return self.loss(batch) * (float("nan") if self.current_epoch == 2 else 1)

    fit = trainer(max_epochs=4, enable_checkpointing=True)
    with pytest.raises(FloatingPointError, match=r"is not finite, so .* is not written"):
        fit.fit(variant(training_step=training_step)(), loader())
    (kept,) = Path().rglob("*.ckpt")
    assert kept.name == "epoch=1-step=12.ckpt"


def test_checkpoints_that_cannot_be_used():
    (fit := trainer(max_epochs=3)).fit(Plain(), loader(4))
    fit.save_checkpoint("weights.ckpt", weights_only=True)
    fit.save_checkpoint("whole.ckpt")
    torch.save(Plain().state_dict(), "plain.pt")
    faults = {
        "weights.ckpt": "weights only",
        "whole.ckpt": "beyond max_epochs=1",
        "plain.pt": "not a Lightning checkpoint",
        "best": "needs a ModelCheckpoint",
        "hpc": "found no hpc_ckpt",
    }
    for path, message in faults.items():
        with pytest.raises(tb.ConfigurationError, match=message):
            trainer(max_epochs=1).fit(Plain(), loader(), ckpt_path=path)
    fit.ckpt_path = "absent.ckpt"
    with pytest.raises(FileNotFoundError):
        fit.test(Plain(), loader())
    with pytest.raises(tb.ConfigurationError, match="would be untrained"):
        trainer().test(Plain(), loader(), ckpt_path="last")
    with pytest.warns(UserWarning, match="found no checkpoint"):
        trainer(max_steps=1).fit(Plain(), loader(), ckpt_path="last")


def test_a_monitor_that_is_never_logged_is_an_error():
    fit = trainer(
        callbacks=[ModelCheckpoint(monitor="typo")], enable_checkpointing=True, max_epochs=1
    )
    with pytest.raises(Exception, match="typo"):
        fit.fit(Plain(), loader(), loader(4))


def test_the_csv_logger_writes_the_same_file():
    def script(run):
        logger = pl.loggers.CSVLogger(run.folder)
        run.trainer(logger=logger).fit(run.model(Classifier), Points())
        with Path(logger.log_dir, "metrics.csv").open() as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
        return rows, Path(logger.log_dir, "hparams.yaml").read_text()

    theirs, ours = compare(script, spy=False)
    assert_close(ours.result[0], theirs.result[0])
    assert ours.result[1] == theirs.result[1]


def test_with_no_flags_it_logs_to_tensorboard_and_saves_beside_it():
    def script(run):
        kind = variant(on_train_end=lambda m: m.logger.experiment.add_scalar("own", 1.0, 5))
        fit = run.kind(max_epochs=2, default_root_dir=run.folder, log_every_n_steps=3)
        fit.fit(kind(), loader(), loader(4))
        events = EventAccumulator(fit.log_dir).Reload()
        tags = sorted(events.Tags()["scalars"])
        return files(run.folder), [{(t, e.step): e.value for e in events.Scalars(t)} for t in tags]

    theirs, ours = both(script)
    assert ours.result[0] == theirs.result[0] != []
    assert_close(ours.result[1], theirs.result[1])
