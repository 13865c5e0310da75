"""Situations from public bug reports against other trainers."""

import json

import pytest
import torch
import transformers as hf

import trainbus as tb
from plugins.huggingface import talk
from plugins.huggingface.talk import chat
from trainbus_checkpoint import Checkpoint, export
from trainbus_huggingface import Chats, HuggingFace, Samples, pretrained

WORDS = talk.tokenizer()
ROWS = [{"messages": chat("a", "b")}]
TOOL = {"type": "function", "function": {"name": "zebra", "arguments": {}}}


def text_of(row, words):
    return words.decode(Chats([row], words).train.dataset[0]["input_ids"])


@pytest.mark.parametrize(
    ("answer", "row", "named"),
    [
        ({"reasoning_content": "zebra"}, {}, "`reasoning_content` of message 2"),
        ({"thinking": "zebra"}, {}, "`thinking` of message 2"),
        ({"function_call": TOOL["function"]}, {}, "call of a tool in message 2"),
        ({}, {"tools": [TOOL]}, "row's `tools`"),
    ],
)
def test_what_the_template_would_drop_is_refused(answer, row, named):
    question, reply = chat("a", "b")
    with pytest.raises(tb.ConfigurationError, match=f"leaves out the {named}"):
        Chats([{"messages": [question, reply | answer], **row}], WORDS)


def test_text_from_a_template_gets_no_second_first_or_last_token():
    words = talk.tokenizer(bos_token="<s>", add_bos_token=True)
    assert text_of({"text": "a"}, words) == "<s>a<|end|>"
    assert text_of({"text": "<s>a<|end|>\n"}, words) == "<s>a<|end|>\n"


def test_a_templates_date_does_not_follow_the_clock():
    words = talk.tokenizer("{{ strftime_now('%d %b %Y') }}" + talk.CHATML)
    assert text_of(ROWS[0], words).startswith("01 Jan 2025<|start|>")


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_an_end_token_that_a_frozen_head_cannot_tell_from_others_is_refused(saved, tmp_path):
    model = pretrained(talk.save_model(tmp_path / "first"))
    model.lm_head.weight.data[260:] = model.lm_head.weight.data[WORDS.eos_token_id]
    model.save_pretrained(tmp_path)
    model = pretrained(tmp_path, lora={"r": 2, "modules_to_save": saved})
    trainer, data = tb.Trainer([HuggingFace()], max_steps=1), Chats(ROWS, WORDS).train
    if saved:
        assert trainer.fit(model, data)["loss"] > 0
    else:
        with pytest.raises(tb.ConfigurationError, match=r"could not learn to stop.* from 4 other"):
            trainer.fit(model, data)


def test_a_classifiers_head_trains_whole_beside_its_adapter(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, **sizes)).save_pretrained(
        tmp_path
    )
    model = pretrained(tmp_path, lora={"r": 2})
    trained = [k for k, p in model.named_parameters() if "classifier" in k and p.requires_grad]
    assert [name.partition("classifier.")[2] for name in trained] == [
        "modules_to_save.default.weight",
        "modules_to_save.default.bias",
    ]


def test_a_merge_keeps_what_trained_in_float32_beside_the_adapter(tmp_path):
    base = talk.save_model(tmp_path / "base", dtype=torch.bfloat16)
    model = pretrained(base, lora={"r": 2, "modules_to_save": ["model.norm"]})
    tb.Trainer([HuggingFace(), Checkpoint(tmp_path)], max_steps=2).fit(
        model, Chats(ROWS, base).train
    )
    export(tmp_path, tmp_path / "out", format="huggingface", merge=True)
    trained = model.get_base_model().model.norm.modules_to_save.default.weight
    assert not torch.equal(trained, trained.bfloat16().float())
    assert torch.equal(pretrained(tmp_path / "out").model.norm.weight, trained)


def test_an_export_has_the_bases_settings_for_images(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    hf.ViTForImageClassification(hf.ViTConfig(**sizes)).save_pretrained(base := tmp_path / "base")
    (base / "preprocessor_config.json").write_text(settings := json.dumps({"size": 16}))
    data = [{"pixel_values": torch.rand(2, 3, 16, 16), "labels": torch.tensor([0, 1])}]
    tb.Trainer([HuggingFace(), Checkpoint(tmp_path)], max_steps=1).fit(pretrained(base), data)
    export(tmp_path, tmp_path / "out", format="huggingface")
    assert (tmp_path / "out/preprocessor_config.json").read_text() == settings


def test_samples_are_greedy_whatever_the_model_asks_for(tmp_path):
    model = pretrained(talk.save_model(tmp_path))
    model.generation_config.update(no_repeat_ngram_size=2, num_beams=3, min_length=50)
    data = Chats([{"messages": chat("a", "bbbb")}], tmp_path).train
    tb.Trainer([HuggingFace(lr=2e-2)], max_steps=60).fit(model, data)
    found = tb.Trainer([HuggingFace(), Samples(max_new_tokens=8)]).validate(model, data)
    assert found["val_exact_match"] == 1
