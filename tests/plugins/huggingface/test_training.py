"""The plugin beside transformers' Trainer and the plain loop."""

import ctypes
import math
import re
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader
from torchmetrics import Accuracy, MeanSquaredError

import trainbus as tb
from plugins.huggingface import tiny
from trainbus.testing import check_resume
from trainbus_accumulate import Accumulate
from trainbus_batching import Regroup
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP, FSDP
from trainbus_huggingface import HuggingFace, _tasks
from trainbus_optim import ClipGradients
from trainbus_precision import Precision

TRAINER_KINDS = ["causal", "lora", "masked", "seq2seq", "sequence", "token"]


def their_trainer(kind, folder, size, *, name_the_loss=True, **options):
    model = tiny.build(kind)
    if name_the_loss and kind in ("causal", "lora"):
        # GPT-2's class has no `loss_type`, so the Trainer would count each row's first label too.
        (model.get_base_model() if kind == "lora" else model).loss_type = "ForCausalLM"
    arguments = hf.TrainingArguments(
        folder, per_device_train_batch_size=size, num_train_epochs=2, use_cpu=True,
        save_strategy="no", report_to=[], disable_tqdm=True, train_sampling_strategy="sequential",
        dataloader_pin_memory=False, **options,
    )  # fmt: skip
    hf.Trainer(model, arguments, tiny.collate, tiny.rows(kind)).train()
    return tiny.flat(model)


@pytest.mark.parametrize("kind", TRAINER_KINDS)
def test_the_recipe_gives_the_weights_of_transformers_trainer(kind, tmp_path):
    # Its accumulation is exact only for causal models, so the others go without.
    factor = 2 if kind in ("causal", "lora") else 1
    expected = their_trainer(
        kind, tmp_path, 4 // factor, gradient_accumulation_steps=factor, learning_rate=3e-4,
        weight_decay=5.0, warmup_steps=0.2, lr_scheduler_type="cosine",
    )  # fmt: skip
    plugin = HuggingFace(lr=3e-4, weight_decay=5.0, warmup=0.2, schedule="cosine")
    model = tiny.build(kind)
    start = tiny.flat(model)
    trainer = tb.Trainer([plugin, Accumulate(factor), ClipGradients(norm=1.0)], max_epochs=2)
    trainer.fit(model, tiny.batches(kind, 4 // factor))
    error, moved = (
        ((w - expected).norm() / expected.norm()).item() for w in (tiny.flat(model), start)
    )
    print(f"{kind}: relative difference {error:.1e}, after a change of {moved:.1e}")
    assert error < 1e-5
    assert moved > 3e-4


def test_the_trainers_own_accumulation_is_inexact_for_a_token_classifier(tmp_path):
    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    large = their_trainer("token", tmp_path, 4, **options)
    small = their_trainer("token", tmp_path, 2, gradient_accumulation_steps=2, **options)
    assert tiny.distance(small, large, tiny.flat(tiny.build("token"))) > 0.01


def test_the_trainer_divides_gpt2s_loss_by_too_many_labels(tmp_path):
    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    right = their_trainer("causal", tmp_path, 7, **options)
    found = their_trainer("causal", tmp_path, 7, name_the_loss=False, **options)
    assert tiny.distance(found, right, tiny.flat(tiny.build("causal"))) > 0.01


@pytest.mark.parametrize("kind", ["causal", "lora", "masked", "seq2seq", "sequence", "token"])
def test_regrouping_changes_neither_the_weights_nor_the_metrics(kind, tmp_path, capsys):
    model, sizes = tiny.build(kind), set()
    start = tiny.flat(model)
    model.register_forward_pre_hook(
        lambda _, __, batch: sizes.add(len(batch["input_ids"])), with_kwargs=True
    )
    saving = Checkpoint(tmp_path, frozen=False, resume=True)
    trainer = tb.Trainer(["huggingface", Regroup(pass_cost=4), Accumulate(2), saving], max_epochs=1)
    data = [hf.BatchEncoding(batch) for batch in tiny.batches(kind, 7)]
    metrics = trainer.fit(model, data, data, optimizers=tiny.sgd(model))
    expected, losses = tiny.plain_loop(kind, 14)
    assert sizes - {7}
    assert "Regroup le" not in capsys.readouterr().err
    assert tiny.distance(tiny.flat(model), tiny.flat(expected), start) < 1e-5
    assert metrics["loss"] == pytest.approx(losses[0], rel=1e-5)
    loss = expected(**tiny.batches(kind, 14)[0]).loss.item()
    assert metrics["val_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("kind", tiny.MODELS)
def test_accumulation_and_the_logged_loss_equal_the_large_batchs(kind):
    model, logged = tiny.build(kind), []
    start = tiny.flat(model)
    trainer = tb.Trainer(["huggingface", Accumulate(3)], max_epochs=1)
    trainer.on("step_end")(lambda trainer: logged.append(trainer.metrics["loss"]))
    metrics = trainer.fit(
        model, tiny.batches(kind, 2), tiny.batches(kind, 3), optimizers=tiny.sgd(model)
    )
    expected, losses = tiny.plain_loop(kind, 6)
    assert tiny.distance(tiny.flat(model), tiny.flat(expected), start) < 1e-5
    assert logged == pytest.approx(losses, rel=1e-5)
    loss = expected(**tiny.batches(kind, 14)[0]).loss.item()
    assert metrics["val_loss"] == pytest.approx(loss, rel=1e-5)
    language = kind not in ("sequence", "token", "regression")
    assert metrics.get("val_perplexity") == (
        pytest.approx(math.exp(loss), 1e-5) if language else None
    )


def test_the_tables_of_losses_agree_with_transformers_source():
    """Every causal class that counts as shifted must leave the loss to `ForCausalLMLoss`."""
    names = hf.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    found = {}
    for file in Path(hf.__file__).parent.glob("models/*/modeling_*.py"):
        for source in file.read_text("utf-8").split("\nclass ")[1:]:
            if (name := source.partition("(")[0]) in names:
                found[name] = source.rpartition("def forward")[2]
    assert len(found) > 100
    for name, forward in found.items():
        task = _tasks.task_of_class(name, encoder_decoder=False)
        shifts_itself = re.search(r"labels\[[^\]]*1:|shift_labels=", forward)
        if task is not None:
            assert not shifts_itself, name
            assert task.shifted == ("self.loss_function" in forward), name


@pytest.mark.parametrize("kind", ["causal", "token", "sequence", "regression"])
def test_a_metric_gets_the_logits_and_labels_that_count(kind):
    model, whole = tiny.build(kind), tiny.batches(kind, 14)[0]
    logits, labels = model(**whole).logits.detach(), whole["labels"]
    if kind == "regression":
        metric, expected = MeanSquaredError(), (logits[:, 0] - labels).square().mean()
    else:
        if kind == "causal":
            logits, labels = logits[:, :-1], labels[:, 1:]
        metric = Accuracy("multiclass", num_classes=logits.shape[-1])
        expected = (logits.argmax(-1) == labels).sum() / (labels != -100).sum()
    trainer = tb.Trainer([HuggingFace(metrics={"score": metric})])
    found = trainer.test(model, {"other": tiny.batches(kind, 2, 4), "all": tiny.batches(kind, 4)})
    assert found["all/test_score"] == pytest.approx(expected.item())
    assert found["all/test_loss"] == pytest.approx(model(**whole).loss.item(), rel=1e-5)


def test_a_batch_without_labels_to_count_adds_nothing():
    data, model = tiny.batches("masked", 2, 4), tiny.build("masked")
    data.insert(0, {**data[0], "labels": torch.full_like(data[0]["labels"], -100)})
    start = tiny.flat(model)
    trainer = tb.Trainer(["huggingface", Accumulate(3)], max_epochs=1)
    metrics = trainer.fit(model, data, data, optimizers=tiny.sgd(model))
    expected, losses = tiny.plain_loop("masked", 4, 4)
    assert tiny.distance(tiny.flat(model), tiny.flat(expected), start) < 1e-5
    assert metrics["loss"] == pytest.approx(losses[0])
    assert math.isfinite(metrics["val_perplexity"])


def test_an_unknown_loss_asks_for_its_weight_and_then_uses_it():
    class Own(hf.GPT2LMHeadModel):
        def forward(self, **batch):
            return super().forward(**batch)

    model, data = tiny.build("causal"), tiny.batches("causal", 2)
    model.__class__, start = Own, tiny.flat(model)
    with pytest.raises(tb.ConfigurationError, match=r"Own is a mean of.*loss_weight=lambda"):
        tb.Trainer(["huggingface"], max_epochs=1).fit(model, data)
    plugin = HuggingFace(loss_weight=lambda batch: batch["attention_mask"][:, 1:].sum())
    tb.Trainer([plugin, Accumulate(3)], max_epochs=1).fit(model, data, optimizers=tiny.sgd(model))
    assert tiny.distance(tiny.flat(model), tiny.flat(tiny.plain_loop("causal", 6)[0]), start) < 1e-5


def test_a_users_own_steps_win_and_the_plugin_logs_nothing_for_them():
    model, data = tiny.build("causal"), tiny.batches("causal", 7)
    trainer = tb.Trainer(["huggingface"], max_epochs=1)
    trainer.provide("training_step")(lambda batch: model(**batch).loss * 0)
    trainer.provide("validation_step")(lambda: trainer.log("val_loss", 7.0))
    assert trainer.fit(model, data, data) == {"val_loss": 7.0}
    assert torch.equal(tiny.flat(model), tiny.flat(tiny.build("causal")))
    expected = model.eval()(**data[0]).logits.detach()
    torch.testing.assert_close(trainer.predict(model, data)[0], expected)


@pytest.mark.parametrize(
    ("plugin", "change", "message"),
    [
        ({}, {"model": torch.nn.Linear(1, 1)}, "needs a transformers or peft model"),
        ({}, {"train": [(1, 2)]}, "dicts of the model's arguments"),
        ({}, {"train": [{"input_ids": [1, 2]}]}, "must be tensors"),
        ({}, {"train": [{"input_ids": torch.ones(1, 2).long()}]}, 'no loss.*Add "labels"'),
        ({}, {"train": iter([])}, "no length.*max_steps"),
        ({"lr": 0.1}, {"optimizers": torch.optim.SGD([torch.ones(1)])}, r"lr=.*do nothing"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix(plugin, change, message):
    given = {"model": tiny.build("causal"), "train": tiny.batches("causal", 7)} | change
    with pytest.raises(tb.ConfigurationError, match=message):
        tb.Trainer([HuggingFace(**plugin)], max_epochs=1).fit(**given)


def test_activation_checkpointing_reruns_the_blocks_of_a_pretrained_model_under_lora():
    torch.manual_seed(0)
    base, calls = tiny.gpt2().eval(), []
    base.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    model = tiny.with_lora(base)
    trainer = tb.Trainer(
        [HuggingFace(activation_checkpointing=True, labelled_only=False)], max_epochs=1
    )
    trainer.fit(model, tiny.batches("lora", 7), optimizers=tiny.sgd(model))
    assert len(calls) == 4
    assert torch.equal(tiny.flat(model), tiny.flat(tiny.plain_loop("lora", 7)[0]))


def test_bf16_equals_the_plain_loop_under_autocast():
    model, expected = tiny.build("causal"), tiny.build("causal")
    data, optimizer = tiny.batches("causal", 7), tiny.sgd(expected)
    trainer = tb.Trainer(["huggingface", Precision("bf16")], max_epochs=1)
    trainer.fit(model, data, data, optimizers=tiny.sgd(model))
    for batch in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = expected(**batch).loss
        loss.backward()
        optimizer.step()
    assert torch.equal(tiny.flat(model), tiny.flat(expected))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_data_set_with_a_collator_equals_the_plain_loop(streamed):
    rows = [{"input_ids": row["input_ids"].tolist()} for row in tiny.rows("causal")]
    data = datasets.Dataset.from_list(rows)
    collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    loader = DataLoader(data.to_iterable_dataset() if streamed else data, 2, collate_fn=collator)
    model = tiny.build("causal")
    start, trainer = tiny.flat(model), tb.Trainer(["huggingface", Accumulate(3)], max_epochs=1)
    trainer.fit(model, loader, optimizers=tiny.sgd(model))
    assert tiny.distance(tiny.flat(model), tiny.flat(tiny.plain_loop("causal", 6)[0]), start) < 1e-5


@pytest.mark.slow
def test_a_run_with_dropout_and_the_recipe_resumes_exactly():
    def build():
        model = tiny.with_lora(tiny.gpt2(dropout=0.2))
        plugins = [HuggingFace(lr=0.01, warmup=2), Accumulate(2)]
        data = tiny.batches("lora", 2, 8)
        return tb.Trainer(plugins, max_epochs=2, device="cpu"), model, data, data[:1]

    check_resume(build)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "kind"), [(DDP, "lora"), (FSDP, "causal"), (FSDP, "lora")])
def test_ranks_equal_one_process(strategy, kind, pair):
    def run(rank):
        model = tiny.build(kind)
        plugins = ["huggingface", "sanity-check", strategy(timeout=60), Accumulate(2)]
        trainer = tb.Trainer(plugins, max_epochs=1)
        trainer.provide("configure_optimizers")(lambda model: tiny.sgd(model))
        val = DataLoader(tiny.rows(kind, 5), 2, collate_fn=tiny.collate)
        metrics = trainer.fit(model, DataLoader(tiny.rows(kind), 1, collate_fn=tiny.collate), val)
        units = [type(m).__name__ for m in model.modules() if type(m).__name__.startswith("FSDP")]
        return (
            tiny.flat(model),
            metrics,
            units,
            model.lm_head.weight is model.transformer.wte.weight,
        )

    expected = tiny.plain_loop(kind, 4)[0]
    loss = expected(**tiny.batches(kind, 5, 5)[0]).loss.item()
    for weights, metrics, units, tied in pair(run):
        assert tiny.distance(weights, tiny.flat(expected), tiny.flat(tiny.build(kind))) < 1e-5
        assert metrics["val_perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
        assert units == (["FSDPGPT2Block"] * 2 if strategy is FSDP else [])
        assert tied


@pytest.mark.slow
def test_a_pretrained_model_is_sharded_without_ever_being_whole_in_a_ranks_memory(pair, tmp_path):
    config = hf.GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=512, n_layer=12, n_head=2)
    config.bos_token_id = config.eos_token_id = 1
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def run(rank):
        def held():
            return 1024 * int(
                re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
            )

        def predict(model):
            trainer = tb.Trainer(["huggingface", FSDP(timeout=60)])
            trainer.on("prepare_model")(lambda: samples.append(held()))
            trainer.predict(model, tiny.batches("causal", 1, 1))

        # The allocator is told to give freed blocks back at once, so that only live ones count.
        ctypes.CDLL(None).mallopt(-3, 2**16)
        samples = []
        predict(tiny.build("causal"))  # This imports all that the run needs.
        samples, before = [], held()
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        for block in model.transformer.h:  # This is called as each block is about to be sharded.
            block.to = lambda device: samples.append(held())
        predict(model)
        return len(samples), max(samples) - before

    for count, peak in pair(run):
        share = peak / (tmp_path / "model.safetensors").stat().st_size
        print(f"peak private memory: {share:.2f} of the model")
        assert count == 13
        assert share < 0.75
