"""Half precision, metrics, adapters and packed rows, against what a plain loop gives."""

import copy
import math
import warnings

import peft
import pytest
import torch
import torchmetrics
import transformers as hf
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.huggingface import tiny, zoo
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, export
from trainbus_distributed import DDP, FSDP
from trainbus_huggingface import HuggingFace
from trainbus_lrfind import lr_find

DATA = tiny.batches("causal", 7)


def in_bf16(folder, part="all"):
    if not (folder / "base").exists():
        tiny.build("causal").bfloat16().save_pretrained(folder / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "base")
    if part == "some":
        model.transformer.h[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("part", ["all", "some"])
def test_a_bf16_file_learns_as_float32_does_computes_in_bf16_and_exports_as_bf16(part, tmp_path):
    def moved(model, *plugins, **options):
        start = tiny.flat(model).float()
        trainer = tb.Trainer([HuggingFace(lr=2e-5, **options), *plugins], max_epochs=10)
        trainer.fit(model, DATA)
        return (tiny.flat(model) - start).norm().item()

    model, types = in_bf16(tmp_path, part), set()
    model.lm_head.register_forward_hook(lambda _, __, logits: types.add(logits.dtype))
    found = moved(model, Checkpoint(tmp_path / "run", frozen=False))
    assert found == pytest.approx(moved(in_bf16(tmp_path, part).float()), rel=0.02)
    assert moved(in_bf16(tmp_path, part), float32_weights=False) < found / 2
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    model.generate(DATA[0]["input_ids"][:1, :2], max_new_tokens=1)
    assert types == {torch.bfloat16}
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    assert {t.dtype for t in load_file(tmp_path / "out/model.safetensors").values()} == types
    opened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(tiny.flat(opened), tiny.flat(model).bfloat16())


def test_it_resumes_exactly_and_a_sweep_before_it_changes_nothing(tmp_path):
    def train(folder, epochs, sweep=False):
        model, plugin = in_bf16(tmp_path, "some"), HuggingFace(lr=1e-3, schedule="constant")
        saving = Checkpoint(tmp_path / folder, frozen=False, resume=True)
        trainer = tb.Trainer([plugin, saving], max_epochs=epochs)
        if sweep:
            with warnings.catch_warnings(action="ignore"):
                lr_find(trainer, model, DATA, steps=10)
            torch.testing.assert_close(
                model.state_dict(), in_bf16(tmp_path).state_dict(), rtol=0, atol=0
            )
        trainer.fit(model, DATA)
        return tiny.flat(model)

    train("a", 1)
    assert torch.equal(whole := train("b", 2), train("a", 2))
    assert torch.equal(whole, train("c", 2, sweep=True))


@pytest.mark.parametrize("part", ["all", "some"])
def test_so_it_is_under_fsdp_also_after_a_validation(pair, part, tmp_path):
    def train(rank, *plugins):
        model = in_bf16(tmp_path, part)
        trainer = tb.Trainer([HuggingFace(lr=2e-5), *plugins], max_epochs=5)
        trainer.validate(model, DATA)
        trainer.fit(model, DATA)
        return tiny.flat(model)

    start = tiny.flat(in_bf16(tmp_path)).float()
    expected = train(0, Accumulate(2))
    for found in pair(lambda rank: train(rank, FSDP(timeout=60))):
        assert tiny.distance(found, expected, start) < 0.2


def test_so_it_is_for_a_head_that_trains_beside_an_adapter(tmp_path):
    tiny.build("sequence").bert.bfloat16().save_pretrained(tmp_path / "base")
    base = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model, data = (
        tiny.with_lora(base, "SEQ_CLS", target_modules=["query"]),
        tiny.batches("sequence", 7),
    )
    tb.Trainer([HuggingFace(lr=0.1), Checkpoint(tmp_path / "run", frozen=False)], max_epochs=1).fit(
        model, data
    )
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    opened = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        tmp_path / "out", num_labels=3
    )
    torch.testing.assert_close(
        opened(**data[0]).logits, model.eval()(**data[0]).logits, rtol=0, atol=0.02
    )


def test_with_your_own_optimizer_the_lost_updates_are_pointed_out_once(tmp_path):
    model, trainer = in_bf16(tmp_path), tb.Trainer(["huggingface"], max_epochs=1)
    with pytest.warns(UserWarning, match="bfloat16, which rounds small updates away"):
        trainer.fit(model, DATA, optimizers=tiny.sgd(model))
    trainer.max_epochs = 2
    trainer.fit(model, DATA)
    assert model.dtype is torch.bfloat16


def test_loss_weight_weighs_your_own_step():
    model, start = tiny.build("causal"), tiny.flat(tiny.build("causal"))
    plugin = HuggingFace(loss_weight=lambda batch: batch["attention_mask"][:, 1:].sum())
    trainer = tb.Trainer([plugin, Accumulate(3)], max_epochs=1)
    trainer.provide("training_step")(lambda batch: model(**batch).loss)
    trainer.fit(model, tiny.batches("causal", 2), optimizers=tiny.sgd(model))
    assert tiny.distance(tiny.flat(model), tiny.flat(tiny.plain_loop("causal", 6)[0]), start) < 1e-5


def test_the_logged_loss_is_that_of_all_ranks_rows(pair):
    def train(rank):
        model, logged = tiny.build("causal"), []
        trainer = tb.Trainer(["huggingface", DDP(timeout=60)], max_epochs=1)
        trainer.on("step_end")(lambda: logged.append(trainer.metrics["loss"]))
        data = DataLoader(tiny.rows("causal", 13), 2, collate_fn=tiny.collate)
        trainer.fit(model, data, optimizers=tiny.sgd(model))
        return logged

    assert pair(train) == [pytest.approx(tiny.plain_loop("causal", 4, 13)[1], rel=1e-5)] * 2


def test_a_summed_ctc_loss_is_the_sum_over_all_ranks_batches(pair):
    def build():
        model = zoo.build("Wav2Vec2ForCTC", "CTC")
        return model, zoo.batch_for(model, "CTC")

    def train(rank):
        (model, batch), plugins = build(), ["huggingface", DDP(timeout=60), Accumulate(2)]
        parts = [{key: value[rows] for key, value in batch.items()} for rows in zoo.PARTS]
        tb.Trainer(plugins, max_epochs=1).fit(model, parts, optimizers=tiny.sgd(model))
        return tiny.flat(model)

    (model, batch), start = build(), tiny.flat(build()[0])
    model(**batch).loss.backward()
    tiny.sgd(model).step()
    assert model.config.ctc_loss_reduction == "sum"
    assert all(tiny.distance(found, tiny.flat(model), start) < 1e-4 for found in pair(train))


def test_perplexity_leaves_out_a_balancing_loss():
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = zoo.build("MixtralForCausalLM", "CAUSAL_LM", **options).eval()
    batch = zoo.batch_for(model, "CAUSAL_LM")
    output, found = model(**batch), tb.Trainer(["huggingface"]).validate(model, [batch])
    tokens = F.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:]).item()
    assert (found["val_loss"], found["val_perplexity"]) == pytest.approx(
        (output.loss.item(), math.exp(tokens))
    )
    assert found["val_loss"] > tokens + 0.5


class Entropy(torchmetrics.MeanMetric):
    def update(self, logits, labels):
        super().update(F.cross_entropy(logits, labels, reduction="none"))


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_under_a_learned_prompt_the_weights_and_metrics_follow_the_models_own_loss(kind):
    model = peft.get_peft_model(
        tiny.build("causal"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    trainer = tb.Trainer([HuggingFace(metrics={"entropy": Entropy()})])
    found = trainer.validate(model, tiny.batches("causal", 3))
    loss = model.eval()(**tiny.batches("causal", 14)[0]).loss.item()
    expected = {"val_loss": loss, "val_entropy": loss, "val_perplexity": math.exp(loss)}
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("task", ["binary", "one logit", "multilabel", "multiclass"])
def test_classification_metrics_get_probabilities_and_whole_labels(task):
    count = {"binary": 2, "one logit": 1}.get(task, 3)
    floats = task in ("one logit", "multilabel")
    config = hf.BertConfig(
        num_labels=count, problem_type="multi_label_classification" if floats else None, **tiny.BERT
    )
    torch.manual_seed(0)
    model, rows = hf.BertForSequenceClassification(config).eval(), tiny.rows("sequence")
    model.classifier.bias.data += 0.4  # Some batches then have only logits between 0 and 1.
    for at, row in enumerate(rows):
        row["labels"] = (
            (torch.arange(count) + at).remainder(2).float() if floats else torch.tensor(at % count)
        )
    whole = tiny.collate(rows)
    logits, labels = model(**whole).logits.detach(), whole["labels"].long()
    scores = (
        logits.sigmoid() if floats else logits.softmax(1)[:, 1 if task == "binary" else slice(None)]
    )
    sizes = {"multilabel": {"num_labels": 3}, "multiclass": {"num_classes": 3}}.get(task, {})
    kinds = {"auroc": torchmetrics.AUROC, "accuracy": torchmetrics.Accuracy}
    metrics = {name: kind(task if sizes else "binary", **sizes) for name, kind in kinds.items()}
    expected = {f"val_{k}": copy.deepcopy(m)(scores, labels).item() for k, m in metrics.items()}
    found = tb.Trainer([HuggingFace(metrics=metrics)]).validate(
        model, DataLoader(rows, 1, collate_fn=tiny.collate)
    )
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_learned_prefix_with_activation_checkpointing_is_refused():
    config = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny.build("sequence"), config)
    trainer = tb.Trainer([HuggingFace(activation_checkpointing=True)], max_epochs=1)
    with pytest.raises(tb.ConfigurationError, match="activation checkpointing drops"):
        trainer.fit(model, tiny.batches("sequence", 7))


def test_adalora_allocates_as_pefts_own_loop_does_and_resumes_and_exports(tmp_path):
    tiny.build("sequence").save_pretrained(tmp_path / "base")
    data = tiny.batches("sequence", 2, 12)

    def base():
        return hf.BertForSequenceClassification.from_pretrained(tmp_path / "base")

    def build():
        torch.manual_seed(0)
        budget = {"init_r": 4, "target_r": 1, "tinit": 1, "tfinal": 2, "total_step": 6}
        config = peft.AdaLoraConfig(
            target_modules=["query", "value"], task_type="SEQ_CLS", **budget
        )
        return peft.get_peft_model(base(), config).train()

    plain = build()
    optimizer = tiny.sgd(plain)
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        plain(**batch).loss.backward()
        optimizer.step()
        plain.base_model.update_and_allocate(step)
    for steps in (2, 5, 6):
        model, plugins = build(), ["huggingface", Checkpoint(tmp_path / "run", resume=True)]
        tb.Trainer(plugins, max_steps=steps).fit(model, data, optimizers=tiny.sgd(model))
    assert torch.equal(tiny.flat(model), tiny.flat(plain))
    assert sum(p.count_nonzero() for name, p in model.named_parameters() if "lora_E" in name) == 4
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    opened = peft.PeftModel.from_pretrained(base(), tmp_path / "out")
    ids = data[0]["input_ids"]
    assert torch.equal(opened.eval()(ids).logits, model.eval()(ids).logits)


@pytest.mark.parametrize(
    "change", [{"lora_alpha": 32}, {"use_rslora": True}, {"lora_dropout": 0.1}]
)
def test_a_resume_refuses_an_adapter_whose_weights_would_mean_something_else(change, tmp_path):
    def train(epochs, **options):
        layers = {"target_modules": ["c_attn", "c_fc", "c_proj"], "fan_in_fan_out": True}
        trainer = tb.Trainer(["huggingface", Checkpoint(tmp_path, resume=True)], max_epochs=epochs)
        trainer.fit(tiny.with_lora(tiny.build("causal"), **layers, **options), DATA)
        return trainer.progress.epoch

    train(1)
    if "lora_dropout" in change:
        assert train(2, **change) == 2
    else:
        with pytest.raises(tb.ConfigurationError, match=f"saved adapter has {min(change)}="):
            train(2, **change)


def packed_and_padded():
    rows = [{"input_ids": row["input_ids"].tolist()} for row in tiny.rows("causal", 4)]
    return hf.DataCollatorWithFlattening()(rows), tiny.batches("causal", 4, 4)[0]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM"])
def test_packed_rows_give_the_padded_batchs_update(name):
    model, (packed, padded) = zoo.build(name, "CAUSAL_LM"), packed_and_padded()
    plain, start = copy.deepcopy(model), tiny.flat(model)
    tb.Trainer(["huggingface"], max_epochs=1).fit(model, [packed], optimizers=tiny.sgd(model))
    plain(**padded).loss.backward()
    tiny.sgd(plain).step()
    assert tiny.distance(tiny.flat(model), tiny.flat(plain), start) < 1e-4


@pytest.mark.parametrize("name", ["BloomForCausalLM", "Lfm2ForCausalLM", "LlamaForCausalLM"])
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_packed_rows_that_would_see_each_other_are_refused(name, stage):
    model, (packed, padded) = zoo.build(name, "CAUSAL_LM"), packed_and_padded()
    if name == "LlamaForCausalLM":  # With a mask, transformers does not look for packing.
        packed["attention_mask"] = torch.ones_like(packed["input_ids"])
    with pytest.raises(tb.ConfigurationError, match="see each other"):
        getattr(tb.Trainer(["huggingface"], max_epochs=1), stage)(model, [padded, packed])
