"""What is DeepSpeed's own. The table in the manual is tested with the other strategies'."""

import argparse
import functools
import json
import math
import warnings
import zlib
from unittest import mock

import pytest
import torch
from torch import nn

import trainbus as tb
from plugins.distributed.sharded import (
    STAGES,
    Model,
    adamw,
    each,
    joined,
    plain,
    refusal,
    split,
    whole,
)
from support import run_python, write
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_deepspeed import DeepSpeed
from trainbus_deepspeed._engine import import_deepspeed
from trainbus_distributed import DDP
from trainbus_optim import ClipGradients, SkipNonFinite, WeightAverage
from trainbus_precision import Precision

BATCHES = split([2] * 12, torch.float32)
FIRST, SECOND, THIRD = STAGES


def model32(**options):
    return Model(torch.float32, **options)


def windows(size):
    return [joined(BATCHES[at : at + size]) for at in range(0, 12, size)]


def fit(model, rank, *plugins, epochs=1):
    trainer = tb.Trainer(plugins, max_epochs=epochs)
    trainer.fit(model, BATCHES[rank::2])
    return trainer


@each(*STAGES)
def test_the_engine_steps_on_every_batch_and_the_counters_once_a_window(pair, kind):
    def train(rank):
        progress = fit(model32(), rank, plugin := kind(), Accumulate(4)).progress
        engine = plugin.engine
        return (
            engine.micro_steps,
            engine.global_steps,
            progress.step,
            progress.optimizer_step.completed,
        )

    assert pair(train) == [(6, 2, 2, 2)] * 2


@each(SECOND, THIRD)
def test_a_config_file_may_bring_the_optimizer_the_factor_and_clipping(pair, kind, tmp_path):
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.05,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "eps": 0.1, "torch_adam": True}},
        "zero_optimization": {"stage": kind.stage},
    }
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config), encoding="utf-8-sig")

    def train(rank):
        holder = nn.ModuleDict({"inner": model32()})
        trainer = tb.Trainer([DeepSpeed(config=path)], max_epochs=1)
        trainer.provide("training_step")(lambda batch: holder.inner.loss(batch))
        trainer.fit(holder, BATCHES[rank::2])
        return whole(holder.inner)

    clip = functools.partial(nn.utils.clip_grad_norm_, max_norm=0.05)
    kind.assert_close(pair(train), plain(model32(), windows(4), clip))


@each(*STAGES)
@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_the_configs_half_precision_trains_and_an_overflow_is_a_skip(pair, kind, half):
    class Half(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss([part.to(self.gain.dtype) for part in batch])
            if half == "fp16" and (self.trainer.rank, batch_idx) == (1, 1):
                loss.register_hook(lambda gradient: gradient * math.inf)
            return loss

    def train(rank):
        options = {"initial_scale_power": 8} if half == "fp16" else {}
        plugin, model = kind({half: {"enabled": True, **options}}), Half(torch.float32)
        # DeepSpeed refuses fp16 on a CPU without instructions for it, where it is only slow.
        accelerator = import_deepspeed(torch.device("cpu")).accelerator.get_accelerator()
        with mock.patch.object(accelerator, "is_fp16_supported", return_value=True):
            progress = fit(model, rank, plugin, Accumulate(2)).progress
        assert progress.optimizer_step.skipped == (half == "fp16")
        return {name: value.float() for name, value in whole(model).items()}

    expected = plain(model32(), windows(4)[half == "fp16" :])
    kind.assert_close(pair(train), expected, 1e-3 if half == "fp16" else 1e-2)


@each(*STAGES)
def test_a_gradient_that_is_not_finite_fails_the_run(pair, kind):
    def train(rank):
        trainer = tb.Trainer([kind()], max_epochs=1)
        trainer.on("before_backward")(
            lambda loss: loss.register_hook(lambda g: g * math.nan) and None
        )
        with pytest.raises(FloatingPointError, match="step 0 is not finite"):
            trainer.fit(model := model32(), BATCHES[rank::2])
        return whole(model)

    kind.assert_close(pair(train), model32())


@pytest.mark.deepspeed
def test_what_cannot_work_is_refused_before_the_first_batch(pair):
    class Noise:
        def transform_gradients(self):
            raise AssertionError

    def two(parameters):
        first, *others = parameters
        return [adamw([first]), adamw(others)]

    def refusals(rank):
        cases = {
            "one accumulation factor": (model32(), SECOND(), Accumulate({0: 1, 1: 2})),
            "in one place": (model32(), SECOND({"gradient_accumulation_steps": 2}), Accumulate(3)),
            "2-norm only": (model32(), SECOND(), ClipGradients(value=1)),
            "scales the loss": (model32(), SECOND(), Precision("fp16")),
            "'skip-non-finite' works on": (model32(), SECOND(), SkipNonFinite()),
            "'Noise' works on": (model32(), SECOND(), Noise()),
            "'weight-average' needs": (model32(), THIRD(), WeightAverage()),
            "float64": (Model(), SECOND()),
            "one optimizer": (model32(configure=two), SECOND()),
            "untested": (model32(configure=torch.optim.Adafactor), SECOND()),
            "both to the trainer": (model32(), SECOND({"optimizer": {"type": "Adam"}})),
            "both provide": (model32(), SECOND(), DDP()),
        }
        with mock.patch.object(Model, "loss", None):
            said = {
                k: refusal(fit, m, rank, *plugins, epochs=2) for k, (m, *plugins) in cases.items()
            }
        return {cause: text for cause, text in said.items() if cause not in text}

    assert pair(refusals) == [{}, {}]


@pytest.mark.deepspeed
def test_states_that_the_engine_cannot_take_are_refused(groups, tmp_path):
    def save(rank):
        fit(model32(), rank, DDP(), Checkpoint(tmp_path / "ddp"))
        trainer = fit(model := model32(), rank, SECOND(), Checkpoint(tmp_path / "deep"))
        state, trainer.max_epochs = trainer.state_dict(), 2
        trainer.fit(model, BATCHES[rank::2])
        return [
            refusal(fit, model32(), rank, SECOND(), Checkpoint(tmp_path / "ddp", resume=True)),
            refusal(fit, model32(), rank, DDP(), Checkpoint(tmp_path / "deep", resume=True)),
            refusal(trainer.load_state_dict, state),
            refusal(fit, model, rank, SECOND()),
        ]

    def resume(rank):
        warnings.filterwarnings("ignore", "The checkpoint is from 2 ranks")
        return refusal(fit, model32(), rank, SECOND(), Checkpoint(tmp_path / "deep", resume=True))

    for foreign, without, in_memory, taken in groups[2](save):
        assert "not saved under 'deepspeed'" in foreign
        assert "'deepspeed', which is not active" in without
        assert "master weights" in in_memory
        assert "another trainer's" in taken
    assert all("for 2 ranks" in text for text in groups[3](resume))


@pytest.mark.deepspeed
def test_a_resume_refuses_shards_that_hold_an_object(pair, tmp_path):
    pair(lambda rank: fit(model32(), rank, SECOND(), Checkpoint(tmp_path)) and None)
    (file,) = tmp_path.glob("*.ckpt")
    annex = (contents := torch.load(file))["annex"]
    name = next(name for name in annex["files"] if "optim_states" in name)
    torch.save({"object": argparse.Namespace()}, shard := tmp_path / annex["folder"] / name)
    annex["files"][name] = zlib.crc32(shard.read_bytes())
    torch.save(contents, file)

    def resume(rank):
        return refusal(fit, model32(), rank, SECOND(), Checkpoint(tmp_path, resume=True))

    assert all("loading it could run code" in text for text in pair(resume))


@pytest.mark.deepspeed
def test_what_would_differ_silently_is_said(pair):
    def train(rank):
        model = model32()
        trainer = tb.Trainer([FIRST()], max_epochs=2)
        trainer.on("before_optimizer_step")(lambda: None)
        trainer.on("epoch_end")(lambda: model.head.requires_grad_(False) and None)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert "head.weight was frozen" in refusal(trainer.fit, model, BATCHES[rank::2])
        return [str(w.message) for w in caught if w.category is UserWarning]

    (no_grad,), others = pair(train)
    assert ("no `.grad`" in no_grad, others) == (True, [])


@each(*STAGES)
@pytest.mark.parametrize("used_for", [0, 2])
def test_an_unused_layer_is_refused_before_it_moves_and_the_run_is_saved(
    pair, kind, used_for, tmp_path
):
    class Sparing(Model):
        def __init__(self):
            super().__init__(torch.float32)
            self.spare = nn.Linear(4, 1)

        def training_step(self, batch):
            used = self.trainer.progress.step < used_for
            return self.loss(batch) + (self.spare(batch[0]).mean() if used else 0)

    def train(rank):
        def fit(model, steps, *plugins, **options):
            trainer = tb.Trainer([kind(**options), *plugins], max_steps=steps)
            trainer.fit(model, BATCHES[rank::2])
            return trainer.progress.step

        message = refusal(fit, model := Sparing(), 3, Checkpoint(tmp_path))
        if used_for:
            fit(expected := Sparing(), used_for)
        torch.testing.assert_close(whole(model), whole(expected if used_for else Sparing()))
        return message, fit(Sparing(), 3, allow_unused=True)

    for message, steps in pair(train):
        assert (f"spare.weight has no gradient at step {used_for}" in message, steps) == (True, 3)
    assert [int(path.stem[5:]) for path in tmp_path.glob("*.ckpt")] == [used_for] * bool(used_for)


@pytest.mark.deepspeed
def test_a_plain_script_launches_its_ranks_and_shards_a_transformer(tmp_path):
    script = """
        import copy, torch, trainbus as tb
        from torch import nn
        from trainbus_deepspeed import DeepSpeed

        torch.manual_seed(0)
        layers = (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2))
        net, x = nn.Sequential(*layers, nn.Linear(8, 1)), torch.randn(12, 3, 8)
        twin = copy.deepcopy(net)
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
        for batch in x.split(4):
            optimizer.zero_grad()
            twin(batch).square().mean().backward()
            optimizer.step()

        config = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
        plugin = DeepSpeed(processes=2, stage=3, config=config)
        trainer = tb.Trainer([plugin], max_epochs=1, device="cpu")
        trainer.provide("training_step")(lambda batch: net(batch).square().mean())
        loader = torch.utils.data.DataLoader(x, 2)
        trainer.fit(net, loader, optimizers=torch.optim.SGD(net.parameters(), lr=0.1))
        torch.testing.assert_close(torch.cat(trainer.predict(net, loader)), twin(x))
        print("equal on rank", trainer.rank)
    """
    done = run_python(write(tmp_path / "train.py", script), timeout=600)
    assert done.stdout.count("equal on rank") == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stage": 0}, "use DDP"),
        ({"stage": "2"}, "Give 1, 2 or 3"),
        ({"stage": 1, "config": {"zero_optimization": {"stage": 2}}}, "contradicts"),
        ({"config": {"bf16": {"enabled": "auto"}}}, "bf16.enabled"),
        ({"config": {"tensor_parallel": {}}}, "tensor_parallel"),
        ({"config": "no-such.json"}, "cannot be read"),
        ({"config": __file__}, "cannot be read"),
    ],
)
def test_bad_options_are_refused(options, cause):
    assert cause in refusal(DeepSpeed, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_as_editors_save_it_but_not_with_a_key_twice(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text('{\r\n"zero_optimization": {"stage": 3}}', encoding=encoding)
    assert DeepSpeed(config=path).config == {"zero_optimization": {"stage": 3}}
    path.write_text('{"zero_optimization": {"stage": 3, "stage": 1}}', encoding=encoding)
    assert "'stage' twice" in refusal(DeepSpeed, config=path)


def test_without_the_package_the_error_names_the_extra(pair):
    def train(rank):
        with mock.patch.dict("sys.modules", deepspeed=None), mock.patch.dict("os.environ"):
            return refusal(fit, model32(), rank, DeepSpeed())

    assert all(".[deepspeed]" in text for text in pair(train))


@torch.no_grad()
def clamp(model):
    for parameter in model.parameters():
        parameter.clamp_(-0.2, 0.2)


@each(*STAGES)
def test_a_change_to_the_weights_between_steps_is_kept(pair, kind):
    def train(rank):
        trainer, model = tb.Trainer([kind()], max_steps=3), model32()

        @trainer.on("step_end")
        def constrain():
            gathered = import_deepspeed(trainer.device).zero.GatheredParameters
            with gathered(list(model.parameters()), modifier_rank=0):
                clamp(model)

        trainer.fit(model, BATCHES[rank::2])
        return whole(model)

    model = model32()
    kind.assert_close(pair(train), plain(model, windows(2)[:3], after_step=lambda: clamp(model)))


@pytest.mark.deepspeed
def test_changes_that_the_engine_would_lose_are_refused(pair, tmp_path):
    class Half(Model):
        def training_step(self, batch):
            return self.loss([part.to(self.gain.dtype) for part in batch])

    def changed(rank, plugin, model, change):
        trainer = tb.Trainer([plugin], max_steps=2)
        trainer.on("step_end")(lambda: change(trainer))
        return refusal(trainer.fit, model, BATCHES[rank::2])

    def regroup(trainer):
        trainer.optimizers[0].add_param_group({"params": [trainer.model.gain]})

    def refusals(rank):
        half, partial = {"bf16": {"enabled": True}}, model32(configure=lambda p: adamw([*p][1:]))
        for epochs in (1, 2):  # neither a resume nor an average is such a change
            saving = Checkpoint(tmp_path, resume=True)
            fit(Half(torch.float32), rank, SECOND(half), WeightAverage(), saving, epochs=epochs)
        fit(model := model32(), rank, THIRD())
        return (
            changed(rank, SECOND(half), Half(torch.float32), lambda trainer: clamp(trainer.model)),
            changed(rank, SECOND(), partial, regroup),
            refusal(load_weights, model, tmp_path),
        )

    for edited, regrouped, loaded in pair(refusals):
        assert "changed outside the optimizer" in edited
        assert "group was added" in regrouped
        assert "Build a new model" in loaded


@each(SECOND, THIRD)
def test_a_change_to_the_master_weights_is_kept_too(pair, kind):
    def train(rank):
        model = model32(configure=functools.partial(torch.optim.SGD, lr=0.0))
        trainer = tb.Trainer([kind()], max_steps=2)

        @trainer.on("epoch_start")
        def assign():
            utils = import_deepspeed(trainer.device).utils
            utils.safe_set_full_fp32_param(model.body[0].weight, torch.full((7, 4), 3.0))

        trainer.fit(model, BATCHES[rank::2])
        return whole(model)["body.0.weight"].unique().item()

    assert pair(train) == [3, 3]
