"""Fine-tune MiniLM to find the end of a saying from its start, among 1,024 in each batch.

The loss compares every row with every other, so accumulation cannot give that batch. Here the
encoder runs 32 rows at a time, and the update is the whole batch's.
"""

import argparse
import os
import random
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import trainbus as tb
from trainbus_batching import MicroBatch, Regroup

DATA = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME).train()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden, mask = self.bert(input_ids, attention_mask)[0], attention_mask[..., None]
        return F.normalize((hidden * mask).sum(1) / mask.sum(1))


class Matcher(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()

    def scores(self, batch: Any) -> tuple[Tensor, Tensor]:
        starts, ends = (self.encoder(**side) for side in batch)
        return 20 * starts @ ends.T, torch.arange(len(starts), device=starts.device)

    def training_step(self, batch: Any) -> Tensor:
        return F.cross_entropy(*self.scores(batch))

    def validation_step(self, batch: Any) -> None:
        scores, right = self.scores(batch)
        self.log("val_loss", F.cross_entropy(scores, right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5)


def read() -> list[tuple[str, str]]:
    files = [(DATA / name).read_text("utf-8") for name in ("people", "science", "wisdom", "work")]
    sayings = sorted({tuple(saying.split()) for file in files for saying in file.split("\n%\n")})
    random.Random(0).shuffle(sayings)
    halves = ((words, len(words) // 2) for words in sayings if len(words) >= 8)
    return [(" ".join(words[:half]), " ".join(words[half:])) for words, half in halves]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--rows", type=int, default=32, help="the most rows in memory at once")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args(arguments)
    tb.seed_everything(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    cut = {"truncation": True, "max_length": 32, "return_token_type_ids": False}

    def collate(pairs: list[tuple[str, str]]) -> Any:
        sides = zip(*pairs, strict=True)
        return [tokenizer(list(side), padding=True, return_tensors="pt", **cut) for side in sides]

    pairs: Any = read()
    data = DataLoader(pairs[128:], options.batch_size, True, collate_fn=collate, drop_last=True)
    model, held_out = Matcher(), [collate(pairs[:128])]
    plugins = [Regroup(around="encoder"), MicroBatch(options.rows, around="encoder")]
    trainer = tb.Trainer(plugins, max_steps=options.steps)
    before = trainer.validate(model, held_out)["val_loss"]
    trainer.fit(model, data)
    print(f"held-out loss: {before:.3f} to {trainer.validate(model, held_out)['val_loss']:.3f}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.1f} MiB")


if __name__ == "__main__":
    main()
