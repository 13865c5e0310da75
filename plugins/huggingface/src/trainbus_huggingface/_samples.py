"""The `samples` plugin."""

import copy
import heapq
import itertools
import json
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import trainbus as tb
from trainbus import files, options
from trainbus.inspection import is_sharded, printable
from trainbus.storage import Location, locate, run_folder, unused_name
from trainbus_huggingface._models import base_of
from trainbus_huggingface._plugin import HuggingFace
from trainbus_huggingface._tasks import IGNORED

Row = tuple[int, list[int], list[int]]
"""A checksum, a prompt and its answer."""

_PREFIXES = {"validate": "val", "test": "test"}
# A model's own settings may ask for beams, penalties or a least length.
_GREEDY = {
    "do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "length_penalty": 1.0,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "min_length": 0,
    "early_stopping": False,
}  # fmt: skip


def _chrf(answers: list[str], references: list[str]) -> Any:
    from torchmetrics.functional.text import chrf_score  # noqa: PLC0415 (it is slow to import)

    return chrf_score(answers, [[text] for text in references], n_word_order=0)


def _exact_match(answers: list[str], references: list[str]) -> float:
    return sum(map(str.__eq__, answers, references)) / len(answers)


_NAMED = {"chrf": _chrf, "exact_match": _exact_match}
_METRICS = options.Rule(
    lambda given: (
        all(isinstance(name, str) and callable(metric) for name, metric in given.items())
        if hasattr(given, "items")
        else isinstance(given, (list, tuple)) and all(name in tuple(_NAMED) for name in given)
    ),
    f"a list of some of {list(_NAMED)}, or a dict of functions or torchmetrics objects",
)
_SETTINGS = options.Rule(lambda given: isinstance(given, dict), "a dict", optional=True)


@attrs.define(eq=False)
class Samples:
    """Generates answers for some rows of each validation and test, and scores them.

    Args:
        rows: How many rows of each loader get an answer. They are the same ones each time.
        metrics: "chrf" and "exact_match" in a list, or a dict of torchmetrics objects or functions
            of the answers and the references. Each is logged as `val_NAME` or `test_NAME`.
        max_new_tokens: The longest answer.
        batch_size: How many answers are generated at once.
        settings: More arguments for `generate`, such as `num_beams`. By default it is greedy.
        directory: Where the samples go. By default it is `samples` in the run's folder.
    """

    name: ClassVar[str] = "samples"
    traits = tb.Traits(unique=True)

    rows: int = attrs.field(default=8, validator=options.count(least=1))
    metrics: Any = attrs.field(default=("chrf", "exact_match"), kw_only=True, validator=_METRICS)
    max_new_tokens: int = attrs.field(default=128, kw_only=True, validator=options.count(least=1))
    batch_size: int = attrs.field(default=8, kw_only=True, validator=options.count(least=1))
    settings: dict[str, Any] | None = attrs.field(default=None, kw_only=True, validator=_SETTINGS)
    directory: Any = attrs.field(
        default=None, kw_only=True, validator=options.path(optional=True, urls=True)
    )

    _in_fit: bool = attrs.field(init=False, default=False, repr=False)
    _on_host: Any = attrs.field(init=False, default=None, repr=False)
    _chosen: dict[str | None, list[Row]] = attrs.field(init=False, factory=dict, repr=False)

    def fork(self) -> None:
        """A trial run generates nothing."""

    def setup(self, trainer: tb.Trainer, model: nn.Module) -> None:
        _steps(trainer)
        if not (base := base_of(model)).can_generate() or base.main_input_name != "input_ids":
            raise tb.ConfigurationError(
                f"'samples' needs a model that generates text from text, and not a "
                f"{type(base).__name__}. Remove the plugin."
            )
        known = type(base.generation_config)().to_dict()
        if "max_new_tokens" in (self.settings or {}):
            raise tb.ConfigurationError("Give 'samples' `max_new_tokens` outside its `settings`.")
        for key in (self.settings or {}).keys() - known:
            raise tb.ConfigurationError(f"transformers has no setting {key!r} for generation.")
        self._in_fit = False

    def fit_start(self, trainer: tb.Trainer, model: nn.Module) -> None:
        self._in_fit = True
        _tokenizer(trainer)
        if trainer.batches("validate") == 0:
            warnings.warn(
                "'samples' generates nothing in a fit with no validation data.", stacklevel=2
            )
        if not self.settings:
            return
        try:
            with trainer.remember():  # Bad settings must not wait for the first validation.
                self._generate(trainer, model, [[1]], 1)
        except ValueError as error:
            raise tb.ConfigurationError(f"`generate` refuses the `settings`: {error}") from error

    def evaluation_start(self) -> None:
        self._chosen = {}

    def transfer_batch(self, batch: Any) -> None:
        self._on_host = batch

    def eval_batch_start(self, trainer: tb.Trainer, model: nn.Module, loader_name: Any) -> None:
        """Keep the rows with the least checksums, which no order and no rank's share changes."""
        if trainer.stage in _PREFIXES:
            found = _rows_in(self._on_host, base_of(model).config)
            earlier = self._chosen.get(loader_name, [])
            self._chosen[loader_name] = heapq.nsmallest(self.rows, [*earlier, *found])

    def evaluation_end(self, trainer: tb.Trainer, model: nn.Module, stage: str) -> None:
        own, self._chosen, self._on_host = self._chosen, {}, None
        ranks = trainer.all_gather(own) if stage in _PREFIXES else []
        for loader in dict.fromkeys(itertools.chain(*ranks)):
            offered = (row for rank in ranks for row in rank.get(loader, ()))
            if rows := heapq.nsmallest(self.rows, offered):
                prefix = f"{loader}/" * (loader is not None) + _PREFIXES[stage]
                self._answer(trainer, model, prefix, rows)

    def _answer(self, trainer: tb.Trainer, model: nn.Module, prefix: str, rows: list[Row]) -> None:
        tokenizer, config = _tokenizer(trainer), base_of(model).config
        limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**30

        def room(row: Row) -> int:
            used = 1 if config.is_encoder_decoder else len(row[1])
            return max(1, min(self.max_new_tokens, limit - used))

        rows.sort(key=lambda row: len(row[1]))
        alike = [(new, [row[1] for row in own]) for new, own in itertools.groupby(rows, room)]
        size = self.batch_size
        work = [(own[at : at + size], new) for new, own in alike for at in range(0, len(own), size)]
        # Every rank must make each call of a sharded model.
        together = any(is_sharded(p) or hasattr(p, "ds_id") for p in model.parameters())
        made = {
            at: self._generate(trainer, model, *batch)
            for at, batch in enumerate(work)
            if together or at % trainer.world_size == trainer.rank
        }
        made = {at: part for rank in trainer.all_gather(made) for at, part in rank.items()}
        answers, references = (
            [text.strip() for text in tokenizer.batch_decode(each, skip_special_tokens=True)]
            for each in ([ids for at in sorted(made) for ids in made[at]], [r[2] for r in rows])
        )
        for name, metric in self._metrics().items():
            # A torchmetrics object that is called gives the value of that call alone.
            scorer = copy.deepcopy(metric) if isinstance(metric, nn.Module) else metric
            trainer.log(f"{prefix}_{name}", scorer(answers, references), prog_bar=True)
        if trainer.rank == 0 and not trainer.fast_dev_run:
            texts = zip(
                tokenizer.batch_decode([r[1] for r in rows]), references, answers, strict=True
            )
            samples = [{"prompt": p, "reference": r, "answer": a} for p, r, a in texts]
            self._publish(trainer, prefix, samples)

    def _metrics(self) -> Mapping[str, Callable[..., Any]]:
        named = hasattr(self.metrics, "items")
        return dict(self.metrics.items()) if named else {key: _NAMED[key] for key in self.metrics}

    def _generate(
        self, trainer: tb.Trainer, model: Any, prompts: list[list[int]], new: int
    ) -> list[Any]:
        base, rows = base_of(model), list(map(torch.tensor, prompts))
        causal, pad = not base.config.is_encoder_decoder, _tokenizer(trainer).pad_token_id or 0
        side = "left" if causal else "right"
        ids = pad_sequence(rows, True, pad, side)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side)
        start = ids.shape[1] if causal else 1
        settings = {
            **_GREEDY, "max_length": None, "use_cache": True, "pad_token_id": pad,
            **(self.settings or {}), "num_return_sequences": 1, "return_dict_in_generate": False,
            "max_new_tokens": new, "tokenizer": _tokenizer(trainer),
        }  # fmt: skip
        with trainer.preserve_random():  # Sampled answers are the same on any number of ranks.
            torch.manual_seed(0)
            found = model.generate(
                input_ids=ids.to(trainer.device), attention_mask=mask.to(trainer.device), **settings
            )
        ends = torch.tensor(settings.get("eos_token_id", base.generation_config.eos_token_id) or [])
        answers = found[:, start:].cpu()
        return [row[torch.isin(row, ends).cumsum(0) == 0].tolist() for row in answers]

    def _publish(self, trainer: tb.Trainer, name: str, samples: Sequence[dict[str, str]]) -> None:
        step, folder = trainer.progress.step, self._folder(trainer)
        texts = ["\n".join(f"{key}: {text}" for key, text in each.items()) for each in samples]
        if folder is not None:
            stem = re.sub(r"[^\w-]", "_", name) + f"-step-{step:08}" * self._in_fit
            file = folder / f"{stem}.jsonl"
            # Outside a fit, no step tells one model's samples from another's.
            with files.replacing(
                unused_name(file) if file.exists() and not self._in_fit else file
            ) as opened:
                opened.writelines(
                    f"{json.dumps(s, ensure_ascii=False)}\n".encode() for s in samples
                )
        hook: Any = trainer.hook
        if hasattr(hook, "media_ready") and trainer.listeners("media_ready"):
            hook.media_ready(f"{name}_samples", "\n\n".join(texts), step)
        elif folder is None:
            trainer.notify("\n".join(map(printable, texts[0].splitlines())))

    def _folder(self, trainer: tb.Trainer) -> Location | None:
        if self.directory is not None:
            return locate(self.directory, "directory")
        return None if (folder := run_folder(trainer)) is None else folder / "samples"


def _steps(trainer: tb.Trainer) -> HuggingFace:
    for plugin in trainer.plugins.values():
        if isinstance(plugin, HuggingFace):
            return plugin
    raise tb.ConfigurationError("'samples' needs the 'huggingface' plugin. Add it.")


def _tokenizer(trainer: tb.Trainer) -> Any:
    if (found := _steps(trainer).tokenizer_in_use) is None:
        raise tb.ConfigurationError("'samples' needs a tokenizer. Pass HuggingFace(tokenizer).")
    return getattr(found, "tokenizer", found)  # A processor holds one.


def _rows_in(batch: Any, config: Any) -> Iterator[Row]:
    """A causal row's answer is its last run of labels. If that is all of it, it is half of it."""
    names = set(batch) if isinstance(batch, Mapping) else set()
    if not names >= {"input_ids", "labels"} or any("pixel" in name for name in names):
        raise tb.ConfigurationError(
            '\'samples\' needs batches of text alone, with "input_ids" and "labels". Remove it.'
        )
    ids: Tensor = batch["input_ids"].cpu()
    masks = batch.get("attention_mask", torch.ones_like(ids)).cpu().bool()
    for row, mask, labels in zip(ids, masks, batch["labels"].cpu(), strict=True):
        if config.is_encoder_decoder:
            prompt, answer = row[mask].tolist(), labels[labels != IGNORED].tolist()
        else:
            tokens, counted = row[mask].tolist(), (labels[mask] != IGNORED).tolist()
            stop = len(counted) - counted[::-1].index(True) if any(counted) else 0
            start = max((at + 1 for at in range(stop) if not counted[at]), default=0)
            if tokens[:start] in ([], [getattr(config, "bos_token_id", None)]):
                start = stop // 2
            prompt, answer = tokens[:start], tokens[start:stop]
        if prompt and answer:
            yield zlib.crc32(str((prompt, answer)).encode()), prompt, answer
