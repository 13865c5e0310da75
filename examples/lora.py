"""Fine-tune distilgpt2 with LoRA on short sayings, export the adapter, and generate from it.

Run it again after an interruption or a kill, and it carries on.
"""

import argparse
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import trainbus as tb
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, export
from trainbus_huggingface import HuggingFace

DATA = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
NAME = "distilbert/distilgpt2"


def read() -> list[str]:
    files = [(DATA / name).read_text("utf-8") for name in ("people", "science", "wisdom", "work")]
    sayings = sorted({" ".join(saying.split()) for file in files for saying in file.split("\n%\n")})
    random.Random(0).shuffle(sayings)
    return [saying for saying in sayings if 0 < len(saying) <= 120]


def train(run: Path, steps: int, held_out: int) -> None:
    tb.seed_everything(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows: Any = [tokenizer(f"Saying: {saying}\n") for saying in read()]
    data = DataLoader(rows[held_out:], 4, shuffle=True, collate_fn=collate)
    val = DataLoader(rows[:held_out], 4, collate_fn=collate)

    lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora)
    plugins = [
        HuggingFace(tokenizer, lr=3e-3, warmup=0.1),
        Accumulate(2),
        Checkpoint(run, every_steps=steps // 4 or 1, frozen=False, resume=True),
    ]
    trainer = tb.Trainer(plugins, max_steps=steps)
    before = trainer.validate(model, val)["val_perplexity"]
    after = trainer.fit(model, data, val)["val_perplexity"]
    print(f"held-out perplexity: {before:.1f} before, {after:.1f} after")


def generate(adapter: Path) -> str:
    """Continue a prompt with nothing but the exported folder."""
    tokenizer: Any = AutoTokenizer.from_pretrained(adapter)
    model = AutoPeftModelForCausalLM.from_pretrained(adapter)
    prompt, line_end = tokenizer("Saying: A wise", return_tensors="pt"), tokenizer("\n").input_ids
    tokens = model.generate(
        **prompt, max_new_tokens=20, eos_token_id=line_end, pad_token_id=tokenizer.pad_token_id
    )
    return str(tokenizer.decode(tokens[0])).strip()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="runs/lora", help="for all that it writes")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=40, help="sayings to validate on")
    options = parser.parse_args(arguments)
    if not (DATA / "wisdom").is_file():
        parser.error(f"no {DATA / 'wisdom'}. Install Debian's fortunes, or set FORTUNES.")

    run, adapter = options.folder / "checkpoints", options.folder / f"adapter-{options.steps}"
    if not adapter.exists():
        train(run, options.steps, options.held_out)
        export(run, adapter, format="huggingface")
    print(generate(adapter))


if __name__ == "__main__":
    main()
