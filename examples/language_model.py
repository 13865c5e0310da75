"""Fine-tune distilgpt2 on short sayings. Run it again after an interruption, and it carries on."""

import argparse
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainbus as tb
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_optim import ClipGradients

DATA = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))

Batch = tuple[dict[str, Tensor], int]


class LanguageModel(tb.Module):
    def __init__(self, name: str, steps: int) -> None:
        super().__init__()
        self.net, self.steps = AutoModelForCausalLM.from_pretrained(name), steps
        self.net.train()  # transformers loads a model in eval mode, without dropout.

    def forward(self, batch: Batch) -> tuple[Tensor, int]:
        """Return the mean loss, and the number of tokens that it is the mean of."""
        inputs, tokens = batch
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        return self.net(**inputs, labels=labels).loss, tokens

    def training_step(self, batch: Batch) -> dict[str, Any]:
        loss, tokens = self(batch)
        self.log("loss", loss, batch_size=tokens, prog_bar=True)
        return {"loss": loss, "loss_weight": tokens}

    def validation_step(self, batch: Batch) -> None:
        loss, tokens = self(batch)
        self.log("val_loss", loss, batch_size=tokens, prog_bar=True)

    def configure_optimizers(self) -> object:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)
        warm_up = self.steps // 10 + 1
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 1 - step / self.steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}


def read() -> list[str]:
    files = [(DATA / name).read_text("utf-8") for name in ("people", "science", "wisdom", "work")]
    sayings = sorted({" ".join(saying.split()) for file in files for saying in file.split("\n%\n")})
    random.Random(0).shuffle(sayings)
    return [saying for saying in sayings if 0 < len(saying) <= 160]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/language-model", help="for checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held-out", type=int, default=100, help="sayings to validate on")
    options = parser.parse_args(arguments)
    if not (DATA / "wisdom").is_file():
        parser.error(f"no {DATA / 'wisdom'}. Install Debian's fortunes, or set FORTUNES.")

    tb.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    end = tokenizer.pad_token = tokenizer.eos_token

    def encode(texts: list[str]) -> Batch:
        """Count the tokens here on the host, where reading the count waits for no device."""
        marked = [f"{end}{text}{end}" for text in texts]
        inputs = tokenizer(marked, padding=True, return_tensors="pt")
        return dict(inputs), int(inputs["attention_mask"][:, 1:].sum())

    sayings: Any = read()
    train = DataLoader(sayings[options.held_out :], 4, shuffle=True, collate_fn=encode)
    held_out = DataLoader(sayings[: options.held_out], 4, collate_fn=encode)

    model = LanguageModel(options.model, options.steps)
    checkpoint = Checkpoint(options.folder, every_steps=options.steps // 2 or 1, resume=True)
    trainer = tb.Trainer(
        [Accumulate(4), ClipGradients(norm=1.0), checkpoint], max_steps=options.steps
    )
    before = trainer.validate(model, held_out)["val_loss"]
    after = trainer.fit(model, train, held_out)["val_loss"]
    print(f"held-out loss a token: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
