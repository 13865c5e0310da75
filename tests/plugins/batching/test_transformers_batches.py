"""`"regroup"`, with no arguments, on transformers' collators and small models of its own."""

import copy
import random

import pytest
import tokenizers
import torch
import transformers as hf

import trainbus as tb
from plugins.batching.text import Watch
from support import assert_same_weights
from trainbus_accumulate import Accumulate

WORDS = {"a": 0, "[PAD]": 1, **{letter: at for at, letter in enumerate("bcdefg", 2)}}
SMALL = {"vocab_size": 8, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
ENCODER = SMALL | {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 8, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT = SMALL | {"n_embd": 8, "n_layer": 1, "n_head": 2}
GPT |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
T5 = SMALL | {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 1}
# By job: the model, its collator, and the labels for a row's tokens.
JOBS = {
    "classify": (
        lambda: hf.RobertaForSequenceClassification(
            hf.RobertaConfig(**ENCODER, max_position_embeddings=999)
        ),
        lambda tokenizer, model: hf.DataCollatorWithPadding(tokenizer),
        lambda tokens: {"label": tokens[0] % 2},
    ),
    "classify by the last token": (
        lambda: hf.GPT2ForSequenceClassification(hf.GPT2Config(**GPT)),
        lambda tokenizer, model: hf.DataCollatorWithPadding(tokenizer),
        lambda tokens: {"label": tokens[0] % 2},
    ),
    "tag": (
        lambda: hf.BertForTokenClassification(
            hf.BertConfig(**ENCODER, max_position_embeddings=999)
        ),
        lambda tokenizer, model: hf.DataCollatorForTokenClassification(tokenizer),
        lambda tokens: {"labels": [token % 2 for token in tokens]},
    ),
    "continue": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT)),
        lambda tokenizer, model: hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        lambda tokens: {},
    ),
    "translate": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)),
        lambda tokenizer, model: hf.DataCollatorForSeq2Seq(tokenizer, model),
        lambda tokens: {"labels": tokens[: tokens[0]]},
    ),
}


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list of numpy")
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_training_and_prediction_are_those_of_the_collators_batches(job):
    build, collator, label = JOBS[job]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, "a"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    expected = copy.deepcopy(model := build())
    collate, draw = collator(tokenizer, model), random.Random(0)

    def row(length):
        tokens = [draw.randrange(2, 8) for _ in range(length)]
        return {"input_ids": tokens, "attention_mask": [1] * length, **label(tokens)}

    batches = [
        collate([row(draw.randint(2, 9)) for _ in range(3)] + [row(40 + at)]) for at in range(4)
    ]
    assert isinstance(batches[0], hf.BatchEncoding)

    def step(model, batch):
        assert isinstance(batch, hf.BatchEncoding)
        labels = batch["labels"][:, 1:] if job == "continue" else batch["labels"]
        return {"loss": model(**batch).loss, "loss_weight": (labels != -100).sum()}

    trainer = tb.Trainer(["regroup", Accumulate(2), watch := Watch()], max_epochs=1)
    trainer.plugins["regroup"].pass_cost = 10  # For so small a model, no cut would pay.
    trainer.provide("training_step")(step)
    trainer.provide("predict_step")(lambda model, batch: model(**batch).logits)
    trainer.fit(model, batches, optimizers=torch.optim.SGD(model.parameters(), 0.1))
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for window in (batches[:2], batches[2:]):
        outputs = [step(expected, batch) for batch in window]
        total = sum(output["loss_weight"] for output in outputs)
        optimizer.zero_grad()
        sum(output["loss"] * output["loss_weight"] / total for output in outputs).backward()
        optimizer.step()
    assert_same_weights(model, expected, 1e-5)
    assert sum(rows * width for rows, width in watch.shapes) < 0.5 * 16 * 40
    for logits, batch in zip(trainer.predict(model, batches), batches, strict=True):
        real = batch["labels"] != -100
        torch.testing.assert_close(logits[real], expected(**batch).logits[real], rtol=0, atol=1e-4)
    assert not watch.notices
