import copy
import errno
import gc
import os
import pickle
import time
import warnings
import zlib
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import trainbus as tb
from plugins.distributed.sharded import (
    FULLY,
    Model,
    adamw,
    joined,
    plain,
    refusal,
    rows,
    split,
    whole,
)
from ranks import Ranks
from support import run_python, write
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import FSDP, Lockstep
from trainbus_distributed._fsdp_units import choose
from trainbus_optim import ClipGradients, WeightAverage
from trainbus_tools.command import main

BATCHES = split([2] * 8, torch.float64)
WINDOWS = [joined(BATCHES[at : at + 2]) for at in range(0, 8, 2)]


def fit(model, rank, *plugins, **options):
    tb.Trainer([FULLY(**options), *plugins], max_epochs=1).fit(model, BATCHES[rank::2])
    return whole(model)


def test_the_default_units_are_the_large_blocks_without_tied_weights():
    def block():
        return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))

    with torch.device("meta"):
        stack = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(128, 2, batch_first=True), 2, enable_nested_tensor=False
        )
        model = nn.Sequential(
            nn.Embedding(999, 128), stack, block(), nn.Linear(4, 4), nn.Linear(128, 999)
        )
    model[4].weight = model[0].weight
    assert choose(model, None) == [*stack.layers, model[2]]


def test_with_no_unit_the_model_is_sharded_whole_and_callable_afterwards(pair):
    class Callable(Model):
        def forward(self, x):
            return self.head(self.body(x)) * self.gain

        def predict_step(self, batch):
            return self(batch[0])

    def train(rank):
        model = Callable()
        tb.Trainer([FSDP()], max_epochs=1).fit(model, BATCHES[:7][rank::2])
        with torch.no_grad():
            return whole(model), model(BATCHES[0][0])

    results, expected = pair(train), plain(Callable(), [*WINDOWS[:3], BATCHES[6]])
    FULLY.assert_close([weights for weights, _ in results], expected)
    torch.testing.assert_close(results[1][1], expected(BATCHES[0][0]), rtol=0, atol=1e-8)


def test_activation_checkpointing_runs_units_again_and_changes_nothing_else(pair):
    def train(rank, on):
        model, calls = Model(middle=lambda: nn.Sequential(nn.BatchNorm1d(7), nn.Dropout())), []
        model.body[2].register_forward_pre_hook(lambda *_: calls.append(1))
        with warnings.catch_warnings(action="ignore"):
            weights = fit(model, rank, wrap=lambda m: m is model.body, activation_checkpointing=on)
        return (weights, dict(model.named_buffers())), len(calls)

    for (kept, once), (again, twice) in pair(lambda r: [train(r, False), train(r, True)]):
        torch.testing.assert_close(again, kept, rtol=0, atol=0)
        assert (once, twice) == (4, 8)


def test_a_model_on_the_meta_device_gets_the_weights_of_its_seed(pair):
    def train(rank):
        with torch.device("meta"):
            model = Model(torch.float32)
        torch.manual_seed(rank)
        trainer = tb.Trainer(
            [FULLY(init=lambda m: nn.init.ones_(m.gain) if m is model else None)], max_epochs=1
        )
        trainer.fit(model, split([2] * 4, torch.float32)[rank::2])
        return whole(model)

    expected = plain(Model(torch.float32), split([4, 4], torch.float32))
    FULLY.assert_close(pair(train), expected, 1e-6)


@pytest.mark.parametrize("adapter", [False, True])
def test_all_ranks_can_generate_in_a_hook_and_after_the_fit(pair, adapter):
    prompts = torch.tensor([[[3, 4]], [[9, 5]]])

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
        lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return get_peft_model(model, lora) if adapter else model

    def generate(model, rank):
        return model.generate(input_ids=prompts[rank], max_new_tokens=4, min_new_tokens=4).tolist()

    def evaluate(rank):
        model, trainer, found = build(), tb.Trainer([FSDP(timeout=30)]), []
        trainer.provide("validation_step")(lambda: None)
        trainer.on("evaluation_end")(lambda: found.append(generate(model, rank)))
        trainer.validate(model, [0, 1])
        return [*found, generate(model, rank)]

    assert pair(evaluate) == [[generate(build().eval(), rank)] * 2 for rank in (0, 1)]


def test_a_precision_policy_casts_the_modules_inputs_and_outputs_and_not_the_targets(pair):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    data = split([2] * 2, torch.float32)

    def train(rank):
        net, ours = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)), []
        theirs = fully_shard(copy.deepcopy(net), mp_policy=policy)
        trainer = tb.Trainer([FSDP(timeout=30, mp_policy=policy)], max_epochs=1)
        trainer.provide("training_step")(lambda batch: (net(batch[0]) - batch[1]).square().mean())
        trainer.provide("configure_optimizers")(lambda: adamw(net.parameters()))
        trainer.on("batch_end")(lambda output: ours.append(output["loss"]))
        trainer.fit(net, data)
        return ours[0], (theirs(data[rank][0]) - data[rank][1]).square().mean().detach()

    for ours, theirs in pair(train):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("averaged", [False, True])
def test_a_resume_holds_no_more_shards_than_training(pair, averaged, tmp_path):
    def train(rank, steps):
        net, held = nn.Linear(64, 64, bias=False), []
        plugins = [FSDP(), Checkpoint(tmp_path, resume=True), *[WeightAverage()] * averaged]
        trainer = tb.Trainer(plugins, max_steps=steps)
        trainer.provide("training_step")(lambda batch: net(batch).square().mean())

        def count(*_):
            gc.collect()
            shards = [each for each in gc.get_objects() if type(each) is DTensor]
            held.append(len({s.to_local().data_ptr() for s in shards if s.shape == (64, 64)}))

        @trainer.provide("configure_optimizers")
        def configure():
            optimizer = adamw(net.parameters())
            optimizer.register_load_state_dict_post_hook(count)
            optimizer.register_step_post_hook(count)
            return optimizer

        trainer.fit(net, [torch.ones(2, 64)] * 8)
        return max(held)

    assert pair(lambda rank: [train(rank, 2), train(rank, 3)]) == [[4 + averaged] * 2] * 2


def test_hybrid_sharding_on_four_ranks_trains_evaluates_and_resumes_as_one_process(tmp_path):
    def train(rank):
        for epochs in (1, 2):
            model, plugins = Model(), [Accumulate(2), ClipGradients(norm=0.3)]
            plugins += [FULLY(mesh=(2, 2)), Checkpoint(tmp_path, resume=True)]
            data = DataLoader(rows(35, torch.float64), 2)
            metrics = tb.Trainer(plugins, max_epochs=epochs).fit(model, data, BATCHES[:5])
        return whole(model), metrics["val_loss"], model.body[2].weight.to_local().shape[0]

    ranks = Ranks(4)
    try:
        weights, losses, held = zip(*ranks(train), strict=True)
    finally:
        ranks.close()
    windows = [*DataLoader(rows(35, torch.float64), 16)] * 2
    expected = plain(Model(), windows, lambda p: nn.utils.clip_grad_norm_(p, 0.3))
    FULLY.assert_close(weights, expected)
    assert losses == pytest.approx([expected.loss(joined(BATCHES[:5])).item()] * 4)
    assert held == (3, 2, 3, 2)


def test_what_cannot_work_is_refused_on_every_rank(pair):
    class Stale(Model):
        def __init__(self):
            super().__init__()
            self.optimizer = adamw(self.parameters())

        def configure_optimizers(self):
            return self.optimizer

    def refusals(rank):
        model, scalar = Model(), Model()
        scalar.gain = nn.Parameter(torch.tensor(1.0))
        with torch.device("meta"):
            empty = Model()
        trainer = tb.Trainer([FULLY()], max_epochs=1)
        return [
            refusal(trainer.fit, model, BATCHES, optimizers=adamw(model.parameters())),
            refusal(fit, model, rank, mesh=(2, 2)),
            refusal(fit, model, rank, wrap=nn.Conv2d),
            refusal(fit, model, rank, wrap=None, activation_checkpointing=True),
            refusal(fit, scalar, rank),
            refusal(fit, empty, rank),
            refusal(tb.Trainer([Lockstep()], max_epochs=1).fit, model, BATCHES),
            warnings.filterwarnings("ignore", "No optimizer holds") or refusal(fit, Stale(), rank),
        ]

    causes = ["would train nothing", "needs 4 ranks", "matches no", "has none by default"]
    causes += [
        "gain, which has no dimension",
        "gain is on the meta",
        "no engine",
        "has not sharded",
    ]
    for said in pair(refusals):
        assert [cause for cause, text in zip(causes, said, strict=True) if cause not in text] == []


@pytest.mark.parametrize(
    "options", [{"wrap": "Linear"}, {"wrap": []}, {"mesh": 2}, {"mesh": (0, 2)}, {"offload": True}]
)
def test_bad_options_are_refused(options):
    assert next(iter(options)) in refusal(FSDP, **options)


def test_a_rank_that_stalls_gives_a_time_out_that_names_the_likely_cause():
    def train(rank):
        trainer = tb.Trainer([FULLY(timeout=1)], max_epochs=1)
        trainer.on("before_backward")(lambda: time.sleep(3 * rank))
        with pytest.raises((RuntimeError, TimeoutError, ConnectionError)) as raised:
            trainer.fit(Model(), BATCHES)
        return "".join(raised.value.__notes__)

    ranks = Ranks(2)
    try:
        assert "may have called different modules" in ranks(train)[0]
    finally:
        ranks.close()


@pytest.fixture
def saved(pair, tmp_path):
    return pair(lambda rank: fit(Model(), rank, Checkpoint(tmp_path, every_steps=1)))[0]


def test_a_sharded_checkpoint_exports_to_one_plain_state_dict(saved, tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 0
    assert "7 tensors, 82 values" in capsys.readouterr().out
    output = tmp_path / "weights.pt"
    assert [main(["export", str(tmp_path), str(output)]) for _ in range(2)] == [0, 1]
    torch.testing.assert_close(dict(torch.load(output)), saved, rtol=0, atol=0)


@pytest.mark.parametrize("damage", ["changed", "missing"])
def test_a_damaged_shard_is_found_and_the_checkpoint_before_is_used(saved, tmp_path, damage):
    shard = next(tmp_path.glob("step-00000004.*/tensors/__1_*"))
    if damage == "changed":
        shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    else:
        shard.unlink()
    with pytest.warns(UserWarning, match="__1_0.distcp"):
        path = load_weights(model := Model(), tmp_path)
    assert path.name == "step-00000003.ckpt"
    FULLY.assert_close([whole(model)], plain(Model(), WINDOWS[:3]))


def test_an_index_that_holds_code_is_not_run(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "step-00000004.ckpt"
    contents, index = torch.load(path), pickle.dumps(Payload())
    (tmp_path / contents["annex"]["folder"] / "tensors/.metadata").write_bytes(index)
    contents["annex"]["files"]["tensors/.metadata"] = zlib.crc32(index)
    torch.save(contents, path)
    assert "could run code" in refusal(load_weights, Model(), path)
    assert not (tmp_path / "ran").exists()


def test_a_failed_write_on_one_rank_fails_all_and_keeps_the_older_checkpoints(pair, tmp_path):
    def train(rank):
        trainer = tb.Trainer([FULLY(), Checkpoint(tmp_path, every_steps=1)], max_epochs=1)
        real = torch.save

        def save(*arguments, **options):
            if (rank, trainer.progress.step) == (1, 3) and torch.is_tensor(arguments[0]):
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*arguments, **options)

        with mock.patch("torch.save", save), pytest.raises(OSError, match="No space left"):
            trainer.fit(Model(), DataLoader(rows(16, torch.float64), 2))

    pair(train)
    assert {path.name[:13] for path in tmp_path.iterdir()} == {"step-00000001", "step-00000002"}
    load_weights(model := Model(), tmp_path)
    FULLY.assert_close([whole(model)], plain(Model(), WINDOWS[:2]))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["zero", "fsdp"])
def test_on_gpus_the_outputs_are_one_processs(name, tmp_path):
    script = f"""
        import copy, torch, trainbus as tb
        from torch import nn

        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 400), nn.Tanh(), nn.Linear(400, 400)).double()
        twin, x = copy.deepcopy(net), torch.randn(13, 4).double()
        ranks = min(2, torch.cuda.device_count())
        optimizer = torch.optim.Adam(twin.parameters())
        for batch in x.split(2 * ranks):
            optimizer.zero_grad()
            twin(batch).square().mean().backward()
            optimizer.step()

        trainer = tb.Trainer([tb.load_plugin({name!r})(processes=ranks)], max_epochs=1)
        trainer.provide("training_step")(lambda batch: net(batch).square().mean())
        trainer.provide("configure_optimizers")(lambda: torch.optim.Adam(net.parameters()))
        trainer.fit(net, loader := torch.utils.data.DataLoader(x, 2))
        outputs = torch.cat(trainer.predict(net, loader))
        torch.testing.assert_close(outputs, twin(x), rtol=0, atol=1e-8)
        print(trainer.device.type)
    """
    assert "cuda" in run_python(write(tmp_path / "train.py", script)).stdout
