"""`strategy="fsdp"` and `"deepspeed"` in two processes.

Lightning runs neither on the CPU, so the expected values come from its DDP.
"""

import os
import signal
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

import trainbus as tb
from plugins.lightning import twins
from plugins.lightning.launching import in_ranks
from plugins.lightning.subjects import Plain, halving, loader, variant
from support import assert_same_weights
from trainbus_lightning import Trainer

deepspeed, slow = pytest.mark.deepspeed, pytest.mark.slow


def configure_optimizers(self):
    optimizer = torch.optim.AdamW(self.parameters(), 0.05)
    return [optimizer], [halving(optimizer)]


def strategy_of(name):
    if name == "FSDPStrategy":
        layers = {torch.nn.Linear}
        return pl.strategies.FSDPStrategy(
            auto_wrap_policy=layers, activation_checkpointing_policy=layers
        )
    return pl.strategies.DeepSpeedStrategy(stage=1) if name == "DeepSpeedStrategy" else name


@pytest.mark.parametrize(
    "strategy",
    [
        *(pytest.param(name, marks=slow) for name in ("fsdp", "FSDPStrategy")),
        *(
            pytest.param(name, marks=deepspeed)
            for name in ("deepspeed", "deepspeed_stage_3", "DeepSpeedStrategy")
        ),
    ],
)
def test_a_sharded_fit_its_resume_and_its_test_give_the_results_of_lightnings_ddp(pair, strategy):
    def fit(kind, name, folder, epochs, **options):
        torch.manual_seed(0)
        saver = ModelCheckpoint(folder, "{epoch}", save_last=True, enable_version_counter=False)
        flags = {"max_epochs": epochs, "accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
        flags |= twins.QUIET | {"enable_checkpointing": True, "enable_model_summary": True}
        run = kind(strategy=strategy_of(name), devices=2, callbacks=[saver], **flags)
        model = variant(configure_optimizers=configure_optimizers)(dropout=0)
        run.fit(model, loader(32), loader(9), **options)
        return run

    def compare(rank):
        with twins.quiet():
            fit(pl.Trainer, "ddp", "theirs", 3)
            fit(Trainer, strategy, "ours", 1)
            resumed = fit(Trainer, strategy, "ours", 3, ckpt_path="last")
        ours, theirs = (
            Plain.load_from_checkpoint(f"{who}/epoch=2.ckpt") for who in ("ours", "theirs")
        )
        assert_same_weights(ours, theirs, 1e-5)
        assert resumed.global_step == 6
        # Nine samples give the ranks two batches and one, and other weights are loaded first.
        other = twins.trainer()
        other.strategy.connect(torch.manual_seed(1) and Plain(dropout=0))
        other.save_checkpoint(f"other-{rank}.ckpt")
        resumed.strategy.barrier()
        flags = {"ckpt_path": "other-0.ckpt", "verbose": False}
        [found] = resumed.test(resumed.lightning_module, loader(9), **flags)
        [wanted] = other.test(other.lightning_module, loader(9), verbose=False)
        assert found == pytest.approx(wanted)
        return sorted(path.name for path in Path("ours").iterdir())

    files = ["epoch=2.ckpt", "last.ckpt"]
    files += [f"{name}.shards" for name in files if "deepspeed" in strategy.lower()]
    assert in_ranks(pair, compare) == [sorted(files)] * 2


@deepspeed
def test_deepspeed_refuses_a_hook_that_it_would_pass_over_and_another_optimizers_state(pair):
    def run(rank):
        (plain := twins.trainer(max_steps=1)).fit(Plain(), loader())
        plain.save_checkpoint(path := f"plain-{rank}.ckpt")
        fit = twins.trainer(strategy="deepspeed", devices=2, max_epochs=2)
        with pytest.raises(tb.ConfigurationError, match="`optimizer_zero_grad` under DeepSpeed"):
            fit.fit(variant(optimizer_zero_grad=print)(), loader())
        with pytest.raises(tb.ConfigurationError, match="saved without DeepSpeed"):
            fit.fit(Plain(), loader(), ckpt_path=path)

    in_ranks(pair, run)


def test_a_requeue_signal_to_one_rank_makes_both_save_and_one_requeue(pair):
    def on_after_backward(self):
        if (self.global_rank, self.global_step) == (1, 1):
            signal.raise_signal(signal.SIGUSR1)

    def run(rank):
        with (
            mock.patch.dict(os.environ, SLURM_JOB_ID="41"),
            mock.patch("subprocess.run") as scontrol,
            twins.quiet(),
        ):
            slurm = SLURMEnvironment()
            fit = twins.trainer(strategy="ddp", devices=2, max_epochs=1, plugins=[slurm])
            fit.fit(variant(on_after_backward=on_after_backward)(), loader())
        return [call.args[0] for call in scontrol.mock_calls], torch.load("hpc_ckpt_1.ckpt")[
            "global_step"
        ]

    assert in_ranks(pair, run) == [([["scontrol", "requeue", "41"]], 2), ([], 2)]
