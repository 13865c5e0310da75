"""Direct preference optimization (Rafailov et al., 2023), on sums with a short answer preferred."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import trainbus as tb
from trainbus_batching import SharePrefixes
from trainbus_huggingface import Chats, HuggingFace, log_probs, pretrained

BETA = 0.1


def sums(count: int) -> list[dict[str, Any]]:
    return [
        {
            "prompt": [{"role": "user", "content": f"What is {n} + {n % 7}?"}],
            "chosen": [{"role": "assistant", "content": f"{n + n % 7}"}],
            "rejected": [{"role": "assistant", "content": f"The sum is {n + n % 7}."}],
        }
        for n in range(count)
    ]


def loader(pairs: Sequence[dict[str, Any]], name: str) -> DataLoader[Any]:
    """In a batch, each chosen answer is followed by the rejected one."""
    sides = ("chosen", "rejected")
    rows = [{"prompt": pair["prompt"], "completion": pair[s]} for pair in pairs for s in sides]
    chats = Chats(rows, name, shuffle=False, batch_size=8)
    if chats.too_long:
        raise SystemExit("A pair has lost a row that is too long. Remove the pair.")
    return chats.train


def train(name: str, model: Any, pairs: Sequence[dict[str, Any]], lr: float) -> dict[str, float]:
    reference = pretrained(name, dtype="float32").eval()
    trainer = tb.Trainer([HuggingFace(lr=lr), SharePrefixes(reference)], max_epochs=1)
    reference.to(trainer.device)

    @trainer.provide("training_step")
    def step(batch: Any) -> torch.Tensor:
        with torch.no_grad():
            before = log_probs(reference, batch).sum(1)
        chosen, rejected = (log_probs(model, batch).sum(1) - before).view(-1, 2).T
        trainer.log("margin", BETA * (chosen - rejected).mean(), prog_bar=True)
        return -F.logsigmoid(BETA * (chosen - rejected)).mean()

    return trainer.fit(model, loader(pairs, name))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=48)
    options = parser.parse_args(arguments)
    tb.seed_everything(0)
    model = pretrained(options.model, lora={"r": 8}, dtype="float32")
    margin = train(options.model, model, sums(options.pairs), 5e-4)["margin"]
    print(f"reward margin on the last new pairs: {margin:.2f}")


if __name__ == "__main__":
    main()
