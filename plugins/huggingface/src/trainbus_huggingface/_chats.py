"""`Chats`: from a file of conversations to loaders."""

# ruff: noqa: PLC0415 (the libraries are extras)

import copy
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import trainbus as tb
from trainbus import options
from trainbus_huggingface import _labelling, _sources
from trainbus_huggingface._models import base_of
from trainbus_huggingface._pretrained import tokenizer_beside, tokenizer_named
from trainbus_huggingface._tasks import IGNORED, task_of

_NO_LIMIT = 10**7  # A tokenizer with no limit gives a huge number.
_SOURCE = options.Rule(
    lambda given: (
        isinstance(given, (os.PathLike, Iterable)) and not isinstance(given, (Mapping, Iterator))
    ),
    "a file, a list of files or of rows, or one split of a data set",
)
_VAL = options.Rule(
    lambda given: _SOURCE.accepts(given) or options.number(above=0, below=1).accepts(given),
    f"a share between 0 and 1, or {_SOURCE.wanted}",
    optional=True,
)
_TOKENIZER = options.Rule(
    lambda given: isinstance(given, (str, os.PathLike)) or getattr(given, "is_fast", False),
    "a model's name, a folder, or a tokenizer that is built on the `tokenizers` library",
)
_TEMPLATE = options.Rule(
    lambda given: isinstance(given, (str, os.PathLike)), "a template or its file", optional=True
)


@attrs.frozen(eq=False)
class Collate:
    """Pads on the right. The `huggingface` plugin reads here how the rows were made."""

    tokenizer: Any = attrs.field(repr=False)
    end_token: int | None
    encoder_decoder: bool
    longest: int

    def check_fits(self, model: nn.Module) -> None:
        """A model that sees the whole row would learn to copy its answer."""
        base, task, own = base_of(model), task_of(model), tokenizer_beside(model)
        limit = getattr(base.config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
        if base.config.is_encoder_decoder != self.encoder_decoder:
            fix = f"Pass Chats(encoder_decoder={not self.encoder_decoder})"
        elif task is not None and not (task.shifted or self.encoder_decoder):
            fix = "Use a causal model or an encoder-decoder"
        elif len(self.tokenizer) > base.config.get_text_config().vocab_size:
            fix = "The tokenizer has more tokens. Use the model's, or resize its embeddings"
        elif own is not None and not own.get_vocab().items() <= self.tokenizer.get_vocab().items():
            fix = f"Their tokenizer is not the model's. Give them {own.name_or_path}"
        elif self.longest > limit > 0:
            fix = f"A row has {self.longest:,} tokens. Pass Chats(max_length={limit})"
        else:
            return
        raise tb.ConfigurationError(f"These Chats do not fit a {type(base).__name__}. {fix}.")

    def check_can_stop(self, model: nn.Module) -> None:
        """A base model's unused tokens may share one row of its head, and so one probability."""
        end = self.tokenizer.eos_token_id if self.end_token is None else self.end_token
        base = base_of(model)
        layers = nn.ModuleList([base.get_input_embeddings(), head := base.get_output_embeddings()])
        weight = getattr(head, "weight", None)
        if end is None or type(weight) is not nn.Parameter or weight.is_meta or weight.ndim != 2:
            return
        if any(parameter.requires_grad for parameter in layers.parameters()):
            return
        row = weight[end].float()
        gaps = torch.cat([(rows.float() - row).norm(dim=1) for rows in weight.split(4096)])
        if (twins := int((gaps <= 0.01 * row.norm()).sum()) - 1) > 0:
            raise tb.ConfigurationError(
                f"The model could not learn to stop: its frozen head cannot tell the end token "
                f"{self.tokenizer.decode([end])!r} from {twins:,} other tokens. Train the head "
                "too, as with `modules_to_save: [lm_head]` in `lora`, or start from a chat model."
            )

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
        pad = self.tokenizer.pad_token_id or 0
        return {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }


class Chats:
    """Loaders of conversations or texts, in which only the answers have labels.

    A row has `messages`, or a `prompt` and a `completion`, or a `text`. The loaders are the
    attributes `train` and `val`, and `too_long` counts the rows that were left out.

    Args:
        train: A file or a list of files, a list of rows, or a data set of the `datasets` library.
        tokenizer: A model's name, a folder, or a tokenizer.
        val: The same as `train`, or the share of `train` to hold out, such as 0.1.
        batch_size: The rows of a batch.
        max_length: The most tokens of a row. A longer chat is left out, with a warning, and a
            longer text is cut into several rows. By default it is the tokenizer's limit.
        template: A chat template, or a `.jinja` file, to use in place of the tokenizer's.
        encoder_decoder: Whether the prompt goes to an encoder, as for T5.
        shuffle: Whether each epoch has another order.
    """

    def __init__(
        self,
        train: Any,
        tokenizer: Any,
        val: Any = None,
        *,
        batch_size: int = 8,
        max_length: int | None = None,
        template: str | os.PathLike[str] | None = None,
        encoder_decoder: bool = False,
        shuffle: bool = True,
    ) -> None:
        _SOURCE.check(train, "train", of="Chats")
        _VAL.check(val, "val", of="Chats")
        options.count(least=1).check(batch_size, "batch_size", of="Chats")
        options.count(least=2, optional=True).check(max_length, "max_length", of="Chats")
        options.flag().check(encoder_decoder, "encoder_decoder", of="Chats")
        options.flag().check(shuffle, "shuffle", of="Chats")
        self.tokenizer = _tokenizer(tokenizer, template)
        self.too_long = 0
        self._longest = max_length or min(self.tokenizer.model_max_length, _NO_LIMIT)
        self._labeller = _labelling.Labeller(self.tokenizer, encoder_decoder=encoder_decoder)
        self._encoder_decoder = encoder_decoder

        rows, held_out = self._table(train, "train"), None
        if _SOURCE.accepts(val):
            held_out = self._table(val, "val")
        elif val is not None:
            rows, held_out = rows.split(val)
        end = self._labeller.end_token if rows.column("is_chat").any() else None

        def loader(part: _Part, *, shuffle: bool) -> DataLoader[Any]:
            collate = Collate(
                self.tokenizer, end, encoder_decoder, int(part.column("length").max())
            )
            tokens = part.table.select_columns(["input_ids", "labels"])
            chosen = tokens.select(part.places, keep_in_memory=True)
            return DataLoader(chosen, batch_size, shuffle, collate_fn=collate)

        self.train = loader(rows, shuffle=shuffle)
        self.val = None if held_out is None else loader(held_out, shuffle=False)

    def _table(self, source: Any, name: str) -> "_Part":
        """Return the rows' tokens. `datasets` keeps them on disk, for other ranks and starts."""
        import datasets

        fingerprint, count = self._digest(), 0
        for row in _sources.rows_in(source, name):
            count += 1
            fingerprint.update(ascii(row).encode())
        if not count:
            raise tb.ConfigurationError(f"Chats finds no row in `{name}`.")
        tokens = datasets.List(datasets.Value("int32"))
        kinds = {"row": "int32", "is_chat": "bool", "length": "int32", "place": "string"}
        features = {key: datasets.Value(kind) for key, kind in kinds.items()}
        try:
            table = datasets.Dataset.from_generator(
                lambda: self._records(source, name),
                datasets.Features({"input_ids": tokens, "labels": tokens, **features}),
                fingerprint=fingerprint.hexdigest()[:32],
            )
        except datasets.exceptions.DatasetGenerationError as error:
            raise (error.__cause__ or error) from None
        whole = _Part(table, np.arange(len(table)))
        if not (long := whole.column("length") > self._longest).any():
            return whole
        self.too_long += int(long.sum())
        report = (
            f"{long.sum():,} of the {count:,} rows of `{name}`, which have more than "
            f"{self._longest:,} tokens. The first is {table[int(long.argmax())]['place']}. Raise "
            "`max_length`, if the model allows it, or shorten them."
        )
        if long.all():
            raise tb.ConfigurationError(f"Chats would leave out {report}")
        warnings.warn(f"Chats leaves out {report}", stacklevel=3)
        return _Part(table, np.flatnonzero(~long))

    def _digest(self) -> Any:
        """Begin a hash of all that decides the tokens, this package's own code included."""
        import transformers

        own = self.tokenizer
        own("")  # A call clears what earlier ones have set for truncation and padding.
        parts = [own.backend_tokenizer.to_str(), own.chat_template, own.special_tokens_map]
        parts += [self._longest, self._encoder_decoder, transformers.__version__]
        parts += [getattr(own, key, None) for key in ("tgt_lang", "split_special_tokens")]
        parts += [Path(file).read_bytes() for file in (__file__, _labelling.__file__)]
        return hashlib.sha256(ascii(parts).encode())

    def _records(self, source: Any, name: str) -> Iterator[dict[str, Any]]:
        for at, (place, row) in enumerate(_sources.rows_in(source, name)):
            try:
                ids, labels = self._labeller(row)
            except (AttributeError, TypeError, ValueError) as error:
                raise _sources.bad_row(place, error) from None
            is_chat = any(isinstance(row.get(key), list) for key in ("messages", "completion"))
            record: dict[str, Any] = {
                "row": at,
                "is_chat": is_chat,
                "length": max(len(ids), len(labels)),
                "place": "",
            }
            if record["length"] <= self._longest:
                yield record | {"input_ids": ids, "labels": labels}
            elif is_chat or row.get("completion") is not None:
                yield record | {"input_ids": [], "labels": [], "place": place}
            else:  # Nothing predicts a piece's first token, so the piece before has it too.
                for start in range(0, len(ids) - 1, self._longest - 1):
                    piece = ids[start : start + self._longest]
                    yield record | {"input_ids": piece, "labels": piece, "length": len(piece)}


def _tokenizer(given: Any, template: str | os.PathLike[str] | None) -> Any:
    _TOKENIZER.check(given, "tokenizer", of="Chats")
    _TEMPLATE.check(template, "template", of="Chats")
    tokenizer = tokenizer_named(given) if isinstance(given, (str, os.PathLike)) else given
    _TOKENIZER.check(tokenizer, "tokenizer", of="Chats")
    if template is None:
        return tokenizer
    if "{" not in str(template):
        if not (file := Path(template).expanduser()).is_file():
            raise tb.ConfigurationError(f"Chats finds no file {file} for its `template`.")
        template = file.read_text("utf-8-sig")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


@attrs.frozen(eq=False)
class _Part:
    """Some rows of a table. A column of a `select`ed table would take 600 bytes for each row."""

    table: Any
    places: Any

    def column(self, name: str) -> Any:
        return self.table.data.column(name).to_numpy()[self.places]

    def split(self, share: float) -> tuple["_Part", "_Part"]:
        """A text's pieces stay together. numpy's `RandomState` draws the same in every release."""
        rows = np.unique(numbers := self.column("row"))
        if len(rows) < 2:
            raise tb.ConfigurationError("Chats cannot hold out a share of one row. Remove `val`.")
        count = min(max(1, round(share * len(rows))), len(rows) - 1)
        held = np.isin(numbers, np.random.RandomState(0).permutation(rows)[:count])
        return _Part(self.table, self.places[~held]), _Part(self.table, self.places[held])
