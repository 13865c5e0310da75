"""Accumulation on a real language model. Downloads distilgpt2 on first use."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainbus as tb
from trainbus_accumulate import Accumulate

NAME = "distilbert/distilgpt2"
TEXTS = [
    "It rained.",
    "Nobody came.",
    "The ferry left an hour late, and before it cleared the harbour wall the fog had closed in.",
    "She counted the jars twice, wrote the number on the door, and went back up to the kitchen.",
    "Prices rose again in March.",
    "A good map leaves out nearly everything, which is what makes it possible to read one at all.",
    "Turn left.",
    "The committee will meet on Thursday to discuss the roof.",
]


@pytest.mark.slow
def test_four_batches_of_two_give_the_gradient_of_one_batch_of_eight():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)

    def encode(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        return batch

    def gradient():
        return torch.cat([p.grad.flatten() for p in model.parameters()]).double()

    model(**encode(TEXTS)).loss.backward()
    expected = gradient()

    def error(weighted):
        trainer = tb.Trainer([Accumulate(4)], max_steps=1)

        @trainer.provide("training_step")
        def step(batch):
            tokens = batch["attention_mask"][:, 1:].sum()
            return {"loss": model(**batch).loss, "loss_weight": tokens if weighted else 1}

        data = [encode(TEXTS[start : start + 2]) for start in range(0, 8, 2)]
        trainer.fit(model, data, optimizers=torch.optim.SGD(model.parameters(), lr=0.0))
        return ((gradient() - expected).norm() / expected.norm()).item()

    weighted, unweighted = error(True), error(False)
    print(f"relative gradient error: {weighted:.1e} with token weights, {unweighted:.2f} without")
    assert weighted < 1e-5
    assert unweighted > 0.1
