"""What `from_pretrained` makes of an export."""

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
