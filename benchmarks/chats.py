"""Reading a file of chats: `Chats` beside TRL's preparation, each in a process of its own."""

import argparse
import json
import multiprocessing
import os
import random
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the of a sea captain asks why boats never sail on Mondays and what comes next".split()  # noqa: SIM905


def write(path: Path, rows: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            turns = [
                {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(5, 40)))}
                for role in ("user", "assistant") * draw.randint(1, 2)
            ]
            print(json.dumps({"messages": turns}), file=file)


def allocated() -> float:
    """The system may drop the pages of a mapped file at any time, so they do not count."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(engine: str, path: Path) -> tuple[float, float]:
    import datasets  # noqa: PLC0415 (it reads the cache's folder when it is imported)
    import transformers as hf  # noqa: PLC0415
    import trl  # noqa: PLC0415

    from trainbus_huggingface import Chats  # noqa: PLC0415

    datasets.disable_progress_bars()
    hf.logging.set_verbosity_error()
    tokenizer, peer = hf.AutoTokenizer.from_pretrained(NAME), trl.SFTTrainer
    model: Any = hf.AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=0)
    seen = [allocated()]

    def watch() -> None:
        while True:
            time.sleep(0.05)
            seen.append(allocated())

    threading.Thread(target=watch, daemon=True).start()
    began = time.process_time()
    if engine == "trl":
        rows = datasets.load_dataset("json", data_files=str(path), split="train")
        config = trl.SFTConfig(str(path.parent), assistant_only_loss=True, use_cpu=True, bf16=False)
        loader = peer(model, config, None, rows, None, tokenizer).get_train_dataloader()
    else:
        loader = Chats(path, tokenizer, val=0.1).train
    next(iter(loader))
    return time.process_time() - began, max(*seen, allocated()) - seen[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 1_000_000])
    parser.add_argument("--engines", nargs="+", default=["trl", "chats", "chats again"])
    options = parser.parse_args()
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"HF_DATASETS_CACHE": folder, "TOKENIZERS_PARALLELISM": "false"}
            write(path := Path(folder, "chats.jsonl"), rows)
            for engine in options.engines:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, rise = pool.apply(measure, (engine, path))
                print(f"{rows:,} rows, {engine}: {seconds:.1f} s, {rise:,.0f} MiB more", flush=True)


if __name__ == "__main__":
    main()
