"""The `huggingface` plugin."""

import copy
import inspect
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus import options
from trainbus.inspection import plugins_with, uncompiled
from trainbus_huggingface import _description, _recipe
from trainbus_huggingface._models import base_of, head_of
from trainbus_huggingface._tasks import CAUSAL, Task, task_of

Batch = Mapping[str, Any]

_STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step"}
_PREFIXES = {"validate": "val", "test": "test"}
_RECIPE = ("lr", "weight_decay", "warmup", "schedule")


def _are_metrics(given: Any) -> bool:
    return hasattr(given, "items") and all(
        isinstance(name, str) and name not in ("loss", "perplexity") and hasattr(metric, "compute")
        for name, metric in given.items()
    )


_TOKENIZER = options.Rule(
    lambda given: hasattr(given, "save_pretrained"), "a tokenizer or a processor", optional=True
)
_METRICS = options.Rule(
    _are_metrics, 'a dict of torchmetrics objects, none named "loss" or "perplexity"', optional=True
)
_WEIGHT = options.Rule(callable, "a function of the batch", optional=True)
_WARMUP = options.Rule(
    lambda given: (
        options.number(least=0, below=math.inf).accepts(given)
        and (given < 1 or given == int(given))
    ),
    "a whole number of updates, or a share of them below 1",
)


@attrs.define(eq=False)
class _Run:
    """What the plugin has learned about the model of the latest run."""

    model: weakref.ref[nn.Module]
    task: Task | None
    arguments: dict[str, Any]
    """These go to the model beside the batch."""
    own_steps: set[str]
    """The stages whose step no one else provides."""
    window: list[tuple[Tensor, Any]] = attrs.Factory(list)
    """Each finished batch's summed loss and its weight."""


@attrs.define(eq=False)
class HuggingFace:
    """Trains and evaluates a transformers or peft model on batches of its keyword arguments.

    It provides the four steps and `configure_optimizers`. Any of your own takes their place.

    Args:
        tokenizer: A tokenizer or a processor, for checkpoints to keep and exports to include.
        metrics: torchmetrics objects by name. Each gets the logits and labels that count, and is
            logged as `val_NAME` or `test_NAME`.
        loss_weight: A function that returns how many terms a batch's loss is the mean of. It is
            needed only for a model whose loss the plugin does not know.
        lr: AdamW's peak rate.
        weight_decay: AdamW's decay, which spares biases and norms.
        warmup: For how many updates the rate rises from 0. Below 1 it is a share of all updates.
        schedule: What the rate does then: a "linear" or "cosine" fall to 0, or stay "constant".
        activation_checkpointing: Whether the model's blocks run again in the backward pass, in
            place of keeping their activations. It is also known as gradient checkpointing.
    """

    name: ClassVar[str] = "huggingface"
    traits = tb.Traits(unique=True, state_optional=True, skips_alike=True)

    tokenizer: Any = attrs.field(default=None, validator=_TOKENIZER, repr=False)
    metrics: Any = attrs.field(default=None, kw_only=True, validator=_METRICS)
    loss_weight: Callable[[Batch], Any] | None = attrs.field(
        default=None, kw_only=True, validator=_WEIGHT
    )
    lr: float = attrs.field(default=5e-5, kw_only=True, validator=options.number(above=0))
    weight_decay: float = attrs.field(default=0.0, kw_only=True, validator=options.number(least=0))
    warmup: float = attrs.field(default=0, kw_only=True, validator=_WARMUP)
    schedule: str = attrs.field(
        default="linear", kw_only=True, validator=options.choice(*_recipe.SCHEDULES)
    )
    activation_checkpointing: bool = attrs.field(
        default=False, kw_only=True, validator=options.flag()
    )

    _run: _Run = attrs.field(init=False, default=None, repr=False)
    _prepared: weakref.WeakSet[nn.Module] = attrs.field(
        init=False, factory=weakref.WeakSet, repr=False
    )
    _means: dict[str, Any] = attrs.field(init=False, factory=dict, repr=False)
    _tokenizer_files: dict[str, Tensor] = attrs.field(init=False, factory=dict, repr=False)

    def fork(self) -> "HuggingFace":
        """What a trial run prepares is undone with it, so the fit must not count on that."""
        scratch = attrs.evolve(self, metrics=copy.deepcopy(self.metrics))
        scratch._prepared = weakref.WeakSet(self._prepared)  # noqa: SLF001
        return scratch

    def setup(self, trainer: tb.Trainer, model: nn.Module, stage: str, optimizers: object) -> None:
        base, task = base_of(model), task_of(model)
        own = {each for each, hook in _STEPS.items() if self._provides(trainer, hook)}
        if task is None and self.loss_weight is None and stage in own:
            raise _unknown_loss(base)
        if self.metrics and not own & _PREFIXES.keys():
            raise tb.ConfigurationError(
                "HuggingFace(metrics=...) would do nothing, since you provide the evaluation "
                "steps. Update and log the metrics there."
            )
        for name in plugins_with(trainer, "weighs_loss") if stage == "fit" and stage in own else ():
            raise tb.ConfigurationError(
                f"'huggingface' and {name!r} would both weigh each batch. Remove LossWeight. To "
                "count in your own way, give its function as `HuggingFace(loss_weight=...)`."
            )
        if stage == "fit" and not trainer.is_fork:
            self._check_recipe_is_used(trainer, optimizers)
        if task is CAUSAL and base.loss_type is None:
            base.loss_type = "ForCausalLM"  # transformers would choose it too, with a warning.
        # A cache of keys and values serves only generation.
        caches = "use_cache" in inspect.signature(type(base).forward).parameters
        arguments = {"use_cache": False} if caches else {}
        self._run = _Run(weakref.ref(uncompiled(model)), task, arguments, own)

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        base = base_of(model)
        if trainer.stage != "train" or base in self._prepared:
            return
        # peft leaves a pretrained model in eval mode, without dropout or gradient checkpointing.
        model.train()
        if self.activation_checkpointing:
            if not base.supports_gradient_checkpointing:
                raise tb.ConfigurationError(
                    f"{type(base).__name__} has no activation checkpointing. Leave the option out."
                )
            base.activation_checkpointing_enable()
        self._prepared.add(base)

    @tb.provides(default=True)
    def configure_optimizers(self, trainer: tb.Trainer, model: nn.Module) -> object:
        optimizer = _recipe.adamw(model, self.lr, self.weight_decay)
        scheduler = _recipe.scheduler(optimizer, self.schedule, self.warmup, trainer.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "interval": "step"}

    # These methods are the steps.

    @tb.provides(default=True)
    def training_step(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        return self._loss(self._forward(model, batch), batch)

    @tb.provides(default=True)
    def validation_step(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        output = self._forward(model, batch)
        return self._loss(output, batch) | ({"logits": output["logits"]} if self.metrics else {})

    test_step = validation_step

    @tb.provides(default=True)
    def predict_step(self, model: nn.Module, batch: Batch) -> Any:
        output = self._forward(model, batch)
        return output.get("logits", output)

    # These methods log. They are not called for a replay, or for a pass that only stands in.

    def batch_end(self, output: Mapping[str, Any]) -> None:
        if "fit" in self._run.own_steps and "loss" in output:
            self._run.window.append(_summed(output))

    def window_end(self, trainer: tb.Trainer) -> None:
        if window := self._run.window:
            totals, weights = zip(*window, strict=True)
            window.clear()
            trainer.log("loss", sum(totals) / sum(weights), prog_bar=True)

    def eval_batch_end(self, trainer: tb.Trainer, batch: Batch, output: Mapping[str, Any]) -> None:
        from trainbus_huggingface import _means  # noqa: PLC0415 (torchmetrics is slow to import)

        task, stage = self._run.task, trainer.stage or ""
        if stage not in self._run.own_steps:
            return
        kinds: dict[str, Any] = {"loss": _means.MeanLoss}
        if task is not None and task.language and self.loss_weight is None:
            kinds["perplexity"] = _means.Perplexity
        for name, kind in kinds.items():
            if name not in self._means:
                with output["loss"].device as device:  # Moving it there would wait.
                    self._means[name] = kind(device)
            _update_and_log(trainer, name, self._means[name], _summed(output))
        if self.metrics:
            logits = output["logits"]
            pairs = (logits, batch["labels"]) if task is None else task.pairs(logits, batch)
            for name, metric in self.metrics.items() if len(pairs[1]) else ():
                _update_and_log(trainer, name, metric, pairs)

    # These methods serve checkpoints.

    def state_dict(self) -> dict[str, Any]:
        if self._run is None or (model := self._run.model()) is None:
            return {}
        if self.tokenizer is not None and not self._tokenizer_files:
            self._tokenizer_files = _description.pack_files(self.tokenizer.save_pretrained)
        return {"model": _description.describe(model), "tokenizer": self._tokenizer_files}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The state is for exports. A tokenizer that only the first run was given is kept."""
        if self.tokenizer is None:
            self._tokenizer_files = dict(state.get("tokenizer", {}))

    @tb.hookimpl(optionalhook=True)
    def weights_to_keep(self, model: nn.Module) -> list[str]:
        """Name the adapter, and a classifier's head, which `from_pretrained` draws at random."""
        names = list(_description.describe(model).get("adapter", {}).values())
        if self._run.task is not None and not self._run.task.language:
            names += head_of(model)
        return names

    def _forward(self, model: nn.Module, batch: Batch) -> Any:
        if not isinstance(batch, Mapping):
            raise tb.ConfigurationError(
                f"'huggingface' takes batches that are dicts of the model's arguments, but got a "
                f"{type(batch).__name__}. Give the DataLoader one of transformers' collators."
            )
        given = [value for key, value in batch.items() if key in ("input_ids", "labels")]
        if not all(isinstance(value, Tensor) for value in given):
            raise tb.ConfigurationError(
                "The batch's input_ids and labels must be tensors. Put the data set in a "
                "DataLoader whose `collate_fn` is one of transformers' collators."
            )
        return model(**{**self._run.arguments, **batch, "return_dict": True})

    def _loss(self, output: Any, batch: Batch) -> dict[str, Any]:
        if output.get("loss") is None:
            raise tb.ConfigurationError(
                f"The model returned no loss for a batch with the keys {list(batch)}. Add "
                '"labels". For a classifier, name the data\'s column "label". For a causal model, '
                "use `DataCollatorForLanguageModeling(tokenizer, mlm=False)`."
            )
        if self.loss_weight is not None:
            return {"loss": output["loss"], "loss_weight": self.loss_weight(batch)}
        if self._run.task is None:
            raise _unknown_loss(base_of(self._run.model()))  # type: ignore[arg-type]
        return {"loss": output["loss"], "loss_weight": self._run.task.count(batch)}

    def _provides(self, trainer: tb.Trainer, hook: str) -> bool:
        provider = trainer.provider(hook)
        return provider is not None and provider.plugin == self.name

    def _check_recipe_is_used(self, trainer: tb.Trainer, optimizers: object) -> None:
        fields = attrs.fields_dict(HuggingFace)
        given = [name for name in _RECIPE if getattr(self, name) != fields[name].default]
        if given and not (optimizers is None and self._provides(trainer, "configure_optimizers")):
            raise tb.ConfigurationError(
                f"HuggingFace({given[0]}=...) would do nothing, since you build the optimizer "
                "yourself. Remove the option, or your optimizer."
            )


def _summed(output: Mapping[str, Any]) -> tuple[Tensor, Any]:
    """Return a batch's summed loss and its weight. A mean over no labels is NaN, and adds 0."""
    loss, weight = output["loss"].detach().float().reshape(()), output["loss_weight"]
    if isinstance(weight, Tensor):
        return torch.where(weight > 0, loss * weight, 0), weight
    return loss * weight if weight else torch.zeros_like(loss), weight


def _update_and_log(trainer: tb.Trainer, name: str, metric: Any, values: tuple[Any, Any]) -> None:
    if metric.device != values[0].device:
        metric.to(values[0].device)
    metric.update(*values)
    trainer.log(f"{_PREFIXES[trainer.stage or '']}_{name}", metric, prog_bar=True)


def _unknown_loss(base: nn.Module) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"'huggingface' does not know what the loss of this {type(base).__name__} is a mean of, "
        "so it cannot weigh the batches. Give a function that counts the terms, as in "
        '`HuggingFace(loss_weight=lambda batch: len(batch["labels"]))`, or provide the steps.'
    )
