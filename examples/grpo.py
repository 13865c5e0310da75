"""Group relative policy optimization (Shao et al., 2024), with a reward for short answers.

Each update learns from the answers that it has just drawn, so it needs no ratio and no clipping.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

import trainbus as tb
from trainbus_batching import SharePrefixes
from trainbus_huggingface import HuggingFace, log_probs, pretrained

ANSWERS, LONGEST = 8, 24
THINGS = ["the sea", "a cat", "rain", "the moon", "bread", "a train", "music", "snow"]


def drawn(model: Any, tokenizer: Any, question: str) -> dict[str, torch.Tensor]:
    """Return a batch of answers to one question, in which only the answers have labels."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    unfiltered = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    ids = model.generate(
        **prompt.to(model.device),
        **unfiltered,
        num_return_sequences=ANSWERS,
        max_new_tokens=LONGEST,
    )
    is_answer = torch.arange(ids.shape[1], device=ids.device) >= prompt.input_ids.shape[1]
    ends = (ids == tokenizer.eos_token_id) & is_answer
    mask = ends.cumsum(1) - ends.long() == 0
    labels = ids.where(mask & is_answer, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    tb.seed_everything(options.seed)
    model = pretrained(options.model, lora={"r": 8}, dtype="float32")
    tokenizer, history = AutoTokenizer.from_pretrained(options.model), []
    plugins = [HuggingFace(lr=options.lr, schedule="constant"), SharePrefixes()]
    trainer = tb.Trainer(plugins, max_steps=options.steps)

    @trainer.provide("training_step")
    def step(batch: str) -> torch.Tensor:
        rows = drawn(model, tokenizer, batch)
        lengths = (rows["labels"] != -100).sum(1).float()
        rewards = -lengths
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        history.append(lengths.mean().item())
        trainer.log("length", history[-1], prog_bar=True)
        return -(log_probs(model, rows).sum(1) * advantages).sum() / lengths.sum()

    trainer.fit(model, [f"What colour is {thing}?" for thing in THINGS])
    first, last = (sum(part) / len(part) for part in (history[:4], history[-4:]))
    print(f"tokens in an answer: {first:.1f} at first, {last:.1f} at the end")


if __name__ == "__main__":
    main()
