"""Language jobs whose rows begin alike, their losses, and their arithmetic."""

import contextlib
import copy
import random
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
import transformers as hf
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = dict[str, Any]
Batch = dict[str, Tensor]
Score = Callable[[Any, Batch], Tensor]


@attrs.frozen
class Shape:
    """An update has `prompts` x `answers` rows. Lengths are log-normal around these medians."""

    system: int
    prompt: int
    answer: int
    prompts: int = 16
    answers: int = 1
    batch_size: int = 4
    loss: str = "tokens"
    model: str = "two layers"
    sigma: float = 0.5
    times: int = 1
    """A factor for the rows of an update, and for those of each engine's pass."""
    bf16: bool = False


SHAPES = {
    "few-shot": Shape(256, 32, 32),
    "whole": Shape(256, 32, 32, prompts=8, batch_size=2, model="whole"),
    "grpo": Shape(0, 192, 64, prompts=2, answers=8, loss="grpo"),
    "dpo": Shape(0, 192, 48, prompts=4, answers=2, loss="dpo"),
    "system": Shape(96, 48, 64),
    "chat": Shape(24, 64, 96),
    "dense": Shape(0, 0, 96, sigma=0),
    "masked": Shape(0, 0, 64, batch_size=8, loss="masked", model="distilbert", sigma=0),
    "head": Shape(0, 0, 256, prompts=4, model="152,000 words", sigma=0),
    "long": Shape(2560, 320, 320, prompts=8, batch_size=2),
    "many": Shape(256, 32, 32, prompts=160),
    "many-dpo": Shape(0, 192, 48, prompts=40, answers=2, loss="dpo"),
    "tiny": Shape(24, 8, 8, model="tiny"),
}


def model_for(kind: str) -> Any:
    torch.manual_seed(0)
    if kind == "distilbert":
        name = "distilbert/distilbert-base-uncased"
        return hf.AutoModelForMaskedLM.from_pretrained(name, dropout=0, attention_dropout=0)
    if kind in ("whole", "two layers"):
        layers = 30 if kind == "whole" else 2
        model = hf.AutoModelForCausalLM.from_pretrained(
            NAME, num_hidden_layers=layers, dtype="float32"
        )
        model.resize_token_embeddings(49152 * layers // 30 // 64 * 64)  # The head keeps its share.
        return model
    width, inner, layers, keys, words = {
        "152,000 words": (128, 384, 1, 2, 151936),
        "tiny": (64, 192, 2, 1, 512),
        "random": (896, 4864, 24, 2, 151936),  # These are the sizes of Qwen2.5-0.5B.
    }[kind]
    config = hf.AutoConfig.for_model(
        "qwen2", vocab_size=words, hidden_size=width, intermediate_size=inner,
        num_hidden_layers=layers, num_attention_heads=width // 64,
        num_key_value_heads=keys, tie_word_embeddings=True,
    )  # fmt: skip
    return hf.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


class Job:
    def __init__(self, shape: Shape, updates: int, device: torch.device, seed: int) -> None:
        self.shape, self.device, self._random = shape, device, random.Random(seed)
        with device if device.type == "cuda" else contextlib.nullcontext():  # It draws faster.
            self.model = model_for(shape.model).to(device).train()
        self.model.config.use_cache = False
        system = self._text(shape.system, 0)
        prompts = shape.prompts * shape.times
        self.windows = [
            [
                self._row(prompt)
                for prompt in [system + self._text(shape.prompt) for _ in range(prompts)]
                for _ in range(shape.answers)
            ]
            for _ in range(updates)
        ]

    def _text(self, median: int, sigma: float | None = None) -> list[int]:
        spread = self._random.lognormvariate(0, self.shape.sigma if sigma is None else sigma)
        words = range(3, self.model.config.vocab_size)
        return self._random.choices(words, k=round(median * min(3, spread)))

    def _row(self, prompt: list[int]) -> Row:
        answer = labels = self._text(self.shape.answer)
        if self.shape.loss == "masked":
            labels = [word if self._random.random() < 0.15 else -100 for word in answer]
        row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + labels}
        return row | ({"advantages": self._random.gauss()} if self.shape.loss == "grpo" else {})

    def twin(self) -> Any:
        """Return other modules around the same parameters, for one engine to change."""
        return copy.deepcopy(self.model, {id(p): p for p in self.model.parameters()})

    def batches(self, rows: Sequence[Row]) -> list[Batch]:
        size = self.shape.batch_size * self.shape.times
        return [collate(rows[at : at + size]) for at in range(0, len(rows), size)]

    def weight(self, batch: Batch) -> Any:
        labels = batch["labels"][:, self.shape.loss != "masked" :]
        return len(labels) if self.shape.loss == "dpo" else (labels != -100).sum()

    def loss(self, model: Any, reference: Any, batch: Batch, score: Score) -> Any:
        if self.shape.loss == "grpo":  # It is on policy and has no KL term, as in TRL by default.
            return -(score(model, batch).sum(1) * batch["advantages"]).sum() / self.weight(batch)
        if self.shape.loss == "dpo":
            with torch.no_grad():
                base = score(reference, batch).sum(1)
            chosen, rejected = (score(model, batch).sum(1) - base).view(-1, 2).T
            return -F.logsigmoid(0.1 * (chosen - rejected)).mean()
        return model(**batch).loss

    def limit(self, windows: Sequence[Sequence[Row]]) -> float:
        """Return the multiply-adds that the update needs, over the plain loop's."""
        config = self.model.config
        head = config.vocab_size * config.hidden_size
        body = self.model.num_parameters(exclude_embeddings=True)
        pair = 2 * config.hidden_size * config.num_hidden_layers
        plain = needed = 0.0
        for rows in windows:
            for count, width in (batch["input_ids"].shape for batch in self.batches(rows)):
                plain += count * width * (body + head + pair * width / 2)
            trie: dict[int, Any] = {}
            for row in rows:
                needed, node = needed + head * sum(word >= 0 for word in row["labels"]), trie
                for depth, word in enumerate(row["input_ids"]):
                    needed += 0 if word in node else body + pair * depth
                    node = node.setdefault(word, {})
        return needed / plain


def collate(rows: Sequence[Row]) -> Batch:
    ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
    batch = {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=2),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }
    if "advantages" in rows[0]:
        batch["advantages"] = torch.tensor([row["advantages"] for row in rows])
    return batch


def from_all_logits(model: Any, batch: Batch) -> Tensor:
    """Return each label's log-probability in the usual way."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    flat = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -flat.view_as(targets)
