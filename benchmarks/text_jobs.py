"""Fine-tuning jobs on text of mixed length. Dropout is off, so that weights can be compared."""

import os
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

TOPICS = ("people", "science", "wisdom", "work")
MOST_TOKENS = 128
Row = dict[str, Any]


@attrs.frozen
class Job:
    model: nn.Module
    rows: list[Row]
    collate: Callable[[list[Row]], Any]
    by_tokens: bool = False

    def weight(self, batch: Mapping[str, Tensor]) -> Any:
        labels = batch["labels"]
        return (labels[:, 1:] != -100).sum() if self.by_tokens else len(labels)


def fortunes() -> list[tuple[str, int]]:
    """Return Debian's fortunes on four topics, shuffled, each with its topic."""
    folder = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. Install Debian's fortunes, or set FORTUNES.")
    texts = [
        (" ".join(text.split()), label)
        for label, topic in enumerate(TOPICS)
        for text in (folder / topic).read_text("latin-1").split("\n%\n")
        if len(text.split()) > 1
    ]
    random.Random(0).shuffle(texts)
    return texts


def pretrained(name: str, count: int, *, causal: bool = False, width: int | None = None) -> Job:
    """Classify the fortunes by topic, or continue them. With `width`, all have that many tokens."""
    import transformers as hf  # noqa: PLC0415 (the synthetic job runs without it)

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    tokenizer, config = hf.AutoTokenizer.from_pretrained(name), hf.AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key, p in vars(config).items() if "drop" in key and p})
    rows = []
    for text, label in fortunes():
        row = dict(tokenizer(text, truncation=True, max_length=width or MOST_TOKENS))
        if len(row["input_ids"]) >= (width or 0):
            rows.append(row if causal else row | {"label": label})
        if len(rows) == count:
            break
    torch.manual_seed(0)
    if causal:
        tokenizer.pad_token = tokenizer.eos_token
        model = hf.AutoModelForCausalLM.from_pretrained(name, config=config)
        return Job(model, rows, hf.DataCollatorForLanguageModeling(tokenizer, mlm=False), True)
    config.num_labels = len(TOPICS)
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, config=config)
    return Job(model, rows, hf.DataCollatorWithPadding(tokenizer))


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(30_000, width), nn.Embedding(MOST_TOKENS, width)
        layer = nn.TransformerEncoderLayer(
            width, width // 32, 4 * width, 0.0, "gelu", batch_first=True
        )
        self.layers = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, len(TOPICS))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Row:
        hidden = self.words(input_ids) + self.places.weight[: input_ids.shape[1]]
        hidden = self.layers(hidden, src_key_padding_mask=attention_mask == 0)
        return {"loss": F.cross_entropy(self.head(hidden[:, 0]), labels)}


def synthetic(count: int, width: int = 768, layers: int = 12) -> Job:
    """Return a job that needs no download: random weights, and lengths much like the fortunes'."""
    draw = random.Random(0)
    lengths = (min(MOST_TOKENS, 2 + int(draw.lognormvariate(3.2, 0.7))) for _ in range(count))
    torch.manual_seed(0)
    rows = [{"input_ids": torch.randint(1, 30_000, (n,)), "label": n % 4} for n in lengths]

    def collate(some: list[Row]) -> Row:
        tokens = pad_sequence([row["input_ids"] for row in some], batch_first=True)
        labels = torch.tensor([row["label"] for row in some])
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}

    return Job(Encoder(width, layers), rows, collate)
