"""What `from_pretrained` makes of an export."""

import contextlib
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import trainbus as tb
from plugins.huggingface import tiny
from trainbus_checkpoint import Checkpoint, export
from trainbus_distributed import FSDP
from trainbus_huggingface import HuggingFace
from trainbus_tools.command import main


def train(model, kind, folder, *plugins, tokenizer=None, epochs=1):
    saving = Checkpoint(folder, frozen=False, resume=True)
    plugin = HuggingFace(tokenizer, lr=0.01, schedule="constant")
    tb.Trainer([plugin, saving, *plugins], max_epochs=epochs).fit(model, tiny.batches(kind, 4, 8))
    return model


def pretrained(kind, folder):
    (model := tiny.build(kind)).save_pretrained(folder)
    return type(model).from_pretrained(folder)


def logits(model, kind):
    return model.eval()(**tiny.batches(kind, 4, 4)[0]).logits


@pytest.mark.parametrize("kind", ["causal", "seq2seq", "sequence"])
def test_the_command_writes_a_model_and_its_tokenizer(kind, tmp_path):
    model = train(tiny.build(kind), kind, tmp_path / "run", tokenizer=tiny.tokenizer())
    out = tmp_path / "out"
    assert main(["export", str(tmp_path / "run"), str(out), "--format", "huggingface"]) == 0
    loaded, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(tiny.flat(loaded), tiny.flat(model))
    assert torch.equal(logits(loaded, kind), logits(model, kind))
    assert hf.AutoConfig.from_pretrained(out).architectures == [type(model).__name__]
    assert hf.AutoTokenizer.from_pretrained(out)("a c").input_ids == [2, 4]


def test_a_peft_run_gives_the_adapter_that_peft_would_save(tmp_path):
    model = train(tiny.with_lora(pretrained("causal", tmp_path / "base")), "lora", tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        load_file(tmp_path / f / "adapter_model.safetensors") for f in ("out", "theirs")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    (tmp_path / "out/ordinary").touch()
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(logits(loaded, "lora"), logits(model, "lora"))


def test_an_unseeded_classifiers_new_head_is_kept_so_it_resumes_and_exports(tmp_path):
    tiny.build("sequence").bert.save_pretrained(tmp_path / "base")

    def build():
        auto = hf.AutoModelForSequenceClassification
        base = auto.from_pretrained(tmp_path / "base", num_labels=3)
        return tiny.with_lora(base, "SEQ_CLS", target_modules=["query"])

    train(build(), "sequence", tmp_path / "run")
    torch.manual_seed(5)
    model = train(build(), "sequence", tmp_path / "run", epochs=2)
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    auto = peft.AutoPeftModelForSequenceClassification
    loaded = auto.from_pretrained(tmp_path / "out", num_labels=3)
    assert torch.equal(logits(loaded, "sequence"), logits(model, "sequence"))


def test_an_adapter_without_a_task_type_takes_the_new_head_along(tmp_path):
    tiny.build("sequence").bert.save_pretrained(tmp_path / "base")
    base = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = train(
        tiny.with_lora(base, None, target_modules=["query"]), "sequence", tmp_path / "run"
    )
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    loaded = peft.AutoPeftModel.from_pretrained(tmp_path / "out", num_labels=3)
    assert torch.equal(logits(loaded, "sequence"), logits(model, "sequence"))


def test_frozen_weights_come_from_the_pretrained_model_if_it_is_unchanged(tmp_path):
    model = pretrained("causal", tmp_path / "base")
    model.transformer.h[0].requires_grad_(False)
    train(model, "causal", tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    assert torch.equal(tiny.flat(type(model).from_pretrained(tmp_path / "out")), tiny.flat(model))
    tiny.build("causal", seed=1).save_pretrained(tmp_path / "base")
    with pytest.raises(tb.ConfigurationError, match="has other values"):
        export(tmp_path / "run", tmp_path / "other", format="huggingface")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "out", "run"]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_sharded_run_resumes_and_exports(lora, pair, tmp_path):
    pretrained("causal", tmp_path / "base")

    def run(rank):
        def fit(folder, epochs):
            torch.manual_seed(0)
            model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
            model = tiny.with_lora(model) if lora else model
            return tiny.flat(train(model, "causal", tmp_path / folder, FSDP(), epochs=epochs))

        return fit("whole", 2), fit("run", 1), fit("run", 2)

    whole, _, resumed = pair(run)[0]
    assert torch.equal(resumed, whole)
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    auto = peft.AutoPeftModelForCausalLM if lora else hf.AutoModelForCausalLM
    assert torch.equal(tiny.flat(auto.from_pretrained(tmp_path / "out")), whole)
    if not lora:
        assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")


def test_a_learned_prompt_trains_with_a_given_weight_and_its_export_says_what_to_do(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny.build("causal"), config)
    plugin = HuggingFace(loss_weight=lambda batch: batch["attention_mask"].sum())
    tb.Trainer([plugin, Checkpoint(tmp_path)], max_steps=1).fit(model, tiny.batches("causal", 4))
    with pytest.raises(tb.ConfigurationError, match=r"cannot be exported.*load_weights"):
        export(tmp_path, tmp_path / "out", format="huggingface")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=20, num_hidden_layers=1, initializer_range=0.3, **sizes)
    return hf.LlamaForCausalLM(config)


def with_more_tokens(folder):
    model = hf.LlamaForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(tiny.VOCABULARY, mean_resizing=False)
    return model


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=3, **sizes))


def deberta():
    return hf.DebertaV2Model(hf.DebertaV2Config(**tiny.BERT, pooler_hidden_size=8))


def edited(model):
    model.model.norm.weight.data.mul_(2)
    return model


PICTURES = [
    {"pixel_values": 3 + torch.arange(768.0).sin().view(4, 3, 8, 8), "labels": torch.arange(4) % 3}
] * 2
# Each has the base model, how a script loads it, what only the run does to it, and the adapter.
ADAPTED = {
    "added tokens": (llama, with_more_tokens, None, {"trainable_token_indices": [20, 21, 22, 23]}),
    "new pooler": (
        deberta,
        lambda folder: hf.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3),
        None,
        {"task_type": "SEQ_CLS"},
    ),
    "batchnorm": (
        resnet,
        hf.ResNetForImageClassification.from_pretrained,
        None,
        {"target_modules": ["convolution"]},
    ),
    "edited weight": (llama, with_more_tokens, edited, {}),
    "changed base": (llama, with_more_tokens, None, {"init_lora_weights": "olora"}),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("case", ADAPTED)
def test_an_adapter_takes_along_all_that_loading_the_base_would_not_give(case, frozen, tmp_path):
    build, load, change, options = ADAPTED[case]
    build().save_pretrained(tmp_path / "base")
    base = load(tmp_path / "base")
    model = peft.get_peft_model(change(base) if change else base, peft.LoraConfig(r=2, **options))
    kind = "sequence" if case == "new pooler" else "causal"
    data = PICTURES if case == "batchnorm" else tiny.batches(kind, 4, 8)
    plugins = [HuggingFace(lr=0.01), Checkpoint(tmp_path / "run", frozen=frozen)]
    tb.Trainer(plugins, max_epochs=1).fit(model, data)
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    opened = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "out")
    assert torch.equal(opened.eval()(**data[0]).logits, model.eval()(**data[0]).logits)
    unchanged = [k for k in load_file(tmp_path / "out/adapter_model.safetensors") if "mlp" in k]
    assert unchanged == []


def test_an_export_that_would_open_as_another_model_is_refused_by_name(tmp_path):
    model = tiny.build("causal")
    train(model, "causal", tmp_path / "run")
    forgetful = mock.patch.object(
        type(model), "_keys_to_ignore_on_save", ["transformer.ln_f.weight"]
    )
    with forgetful, pytest.raises(tb.ConfigurationError, match=r"run's transformer\.ln_f\.weight"):
        export(tmp_path / "run", tmp_path / "out", format="huggingface")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", ["gone", "changed"])
def test_an_adapter_whose_base_is_not_the_runs_is_refused(change, tmp_path):
    train(tiny.with_lora(pretrained("causal", tmp_path / "base")), "lora", tmp_path / "run")
    shutil.rmtree(tmp_path / "base")
    if change == "changed":
        tiny.build("causal", seed=1).save_pretrained(tmp_path / "base")
    with pytest.raises(tb.ConfigurationError, match=r"cannot be loaded|has other values"):
        export(tmp_path / "run", tmp_path / "out", format="huggingface")


def test_an_adapter_from_add_adapter_on_a_relative_path_exports_from_elsewhere(tmp_path):
    with contextlib.chdir(tmp_path):
        llama().save_pretrained("base")
        model = hf.LlamaForCausalLM.from_pretrained("base")
        model.add_adapter(peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        data = [{"input_ids": (ids := torch.arange(12).view(2, 6)), "labels": ids}] * 2
        tb.Trainer([HuggingFace(lr=0.1), Checkpoint("run", frozen=False)], max_epochs=1).fit(
            model, data
        )
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    for auto in (hf.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        assert torch.equal(
            auto.from_pretrained(tmp_path / "out")(ids).logits, model.eval()(ids).logits
        )


@pytest.mark.parametrize("adapter", [False, True])
def test_generation_keeps_its_settings_and_stops_at_a_new_end_token(adapter, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.7}')
    model, tokenizer = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base"), tiny.tokenizer()
    model = tiny.with_lora(model, target_modules="all-linear") if adapter else model
    tokenizer.eos_token = "e"
    ids = torch.tensor([[3, 4, 5, tokenizer.eos_token_id]])
    plugins = [HuggingFace(tokenizer, lr=0.05), Checkpoint(tmp_path / "run")]
    tb.Trainer(plugins, max_epochs=1).fit(model, [{"input_ids": ids, "labels": ids}] * 60)
    with pytest.warns(UserWarning, match="new end token") if adapter else contextlib.nullcontext():
        export(tmp_path / "run", tmp_path / "out", format="huggingface")
    opened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    if adapter:
        opened.generation_config = hf.GenerationConfig.from_pretrained(tmp_path / "out")
    assert opened.generate(ids[:, :1], max_new_tokens=9).tolist() == ids.tolist()
    assert (opened.generation_config.eos_token_id, opened.generation_config.temperature) == (
        [6, 2],
        0.7,
    )
