"""Two processes, beside Lightning's own DDP in the same two."""

import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, SubsetRandomSampler

import trainbus as tb
from plugins.lightning import twins
from plugins.lightning.launching import in_ranks
from plugins.lightning.subjects import GAN, Classifier, Plain, Points, loader, variant
from support import run_python, write

TWO = {"strategy": "ddp", "devices": 2}


def test_a_classifier_goes_as_under_lightnings_ddp(pair):
    class Synced(Classifier):
        def log(self, *arguments, **options):
            super().log(*arguments, **options | {"sync_dist": True})

        def on_train_start(self):
            assert self.all_gather(torch.tensor(self.global_rank)).tolist() == [0, 1]
            assert (self.trainer.world_size, self.global_rank) == (2, dist.get_rank())

    class Even(Points):
        def val_dataloader(self):
            return loader(16, seed=2)

    def script(run):
        saver = ModelCheckpoint(run.folder, monitor="val_loss")
        callbacks = [saver, EarlyStopping("val_loss", 10.0, patience=1)]
        fit = run.trainer(callbacks, max_epochs=4, gradient_clip_val=0.5, **TWO)
        fit.fit(model := run.model(Synced), run.data(Even(batch_size=2)))
        predictions = torch.cat(fit.predict(model, loader(7), ckpt_path="best"))
        return Path(saver.best_model_path).name, predictions.tolist()

    def compare(rank):
        theirs, ours = twins.compare(script)
        assert ours.result == theirs.result
        return len(ours.result[1]), ours.models[0].current_epoch

    assert in_ranks(pair, compare) == [(4, 2), (3, 2)]


@pytest.mark.parametrize(("kind", "factor"), [(GAN, 1), (Plain, 3)], ids=["manual", "accumulating"])
def test_the_weights_are_those_of_lightnings_ddp(pair, kind, factor):
    def script(run):
        strategy = pl.strategies.DDPStrategy(find_unused_parameters=True)
        fit = run.trainer(strategy=strategy, devices=2, accumulate_grad_batches=factor)
        fit.fit(run.model(kind), loader(23, batch_size=2))

    def compare(rank):
        theirs, ours = twins.both(script)
        twins.assert_same_calls(ours, theirs)
        twins.assert_same_weights(ours, theirs)
        return [parameter.tolist() for parameter in ours.models[0].parameters()]

    first, second = in_ranks(pair, compare)
    assert first == second


def test_a_sampler_of_the_users_own_is_shared_out_as_in_lightning(pair):
    def script(run):
        sampler = SubsetRandomSampler(range(0, 24, 2), torch.Generator().manual_seed(1))
        run.trainer(**TWO).fit(run.model(Plain), loader(batch_size=2, sampler=sampler))

    def compare(rank):
        theirs, ours = twins.both(script, spy=False)
        twins.assert_same_weights(ours, theirs)
        return ours.models[0].global_step

    assert in_ranks(pair, compare) == [6, 6]


@pytest.mark.parametrize("values", [[10.0, 0.0, 0.0, 0.0, 0.0], [2.0]])
def test_evaluation_is_not_padded(pair, values):
    def test_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True, on_step=True, on_epoch=True)

    def run(rank):
        return twins.trainer(**TWO).test(variant(test_step=test_step)(), DataLoader(values, 2))

    assert in_ranks(pair, run) == [[{"mean_epoch": 2.0}]] * 2


def test_what_uneven_ranks_cannot_do_is_an_error_on_both(pair):
    def run(rank):
        gathering = variant(test_step=lambda m, batch: m.all_gather(batch[0]))
        for rows, message in ((9, "different numbers of them"), (7, "needs one shape")):
            with pytest.raises(tb.ConfigurationError, match=message):
                twins.trainer(**TWO).test(gathering(), loader(rows))
        own = twins.trainer(max_epochs=1, use_distributed_sampler=False, **TWO)
        with pytest.raises(tb.ConfigurationError, match=r"\[2, 3\] training batches"):
            own.fit(Plain(), loader(8 + 4 * rank))
        return True

    assert in_ranks(pair, run) == [True, True]


@pytest.mark.slow
def test_a_script_starts_its_own_ranks_and_one_of_them_writes():
    script = write(
        Path("train.py"),
        """
        from plugins.lightning.subjects import Plain, loader
        from trainbus_lightning import Trainer

        trainer, model = Trainer(accelerator="cpu", devices=2, max_epochs=1), Plain()
        trainer.fit(model, loader(), loader(6))
        saved = Plain.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        assert saved.net[0].weight.equal(model.net[0].weight)
        print(f"rank {trainer.global_rank} of {trainer.world_size}", end=";")
        """,
    )
    done = run_python(script, env={"PYTHONPATH": str(Path(__file__).parents[2])}, timeout=120)
    assert sorted(re.findall(r"rank \d+ of \d+", done.stdout)) == ["rank 0 of 2", "rank 1 of 2"]
    written = sorted(path.name[:6] for path in Path("lightning_logs").rglob("*"))
    assert written == ["checkp", "epoch=", "events", "hparam", "versio"]
