"""The `huggingface` plugin."""

import copy
import math
import time
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus import options
from trainbus.inspection import is_sharded, parameters_of, plugins_with, uncompiled
from trainbus.shortcuts import host_copy, note_host_copies
from trainbus_huggingface import _adapters, _float32, _head, _packing, _recipe
from trainbus_huggingface._chats import Collate
from trainbus_huggingface._models import base_of, usual_arguments
from trainbus_huggingface._pretrained import tokenizer_beside
from trainbus_huggingface._saving import Saving, add_end_token
from trainbus_huggingface._tasks import Batch, Task, has_own_loss, task_of

Wrapper = Generator[None, Any, Any]

_STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step"}
_PREFIXES = {"validate": "val", "test": "test"}
_RECIPE = ("lr", "weight_decay", "warmup", "schedule", "decay")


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
    """It says which logit belongs to which label."""
    knows_loss: bool
    """Whether `task` also says what the loss is a mean of."""
    arguments: dict[str, Any]
    """These go to the model beside the batch."""
    own_steps: set[str]
    """The stages whose step no one else provides."""
    window: list[tuple[Tensor, Any]] = attrs.Factory(list)
    """Each finished batch's summed loss and its weight."""
    rows: int = 1
    """For a loss that is a sum, these are the rows of the running update, on all ranks."""
    tokens: int = 0
    """The running update's tokens on this rank, without the padding."""
    since: float = attrs.Factory(time.perf_counter)
    packing: _packing.Check = attrs.Factory(_packing.Check)


@attrs.define(eq=False)
class HuggingFace:
    """Trains and evaluates a transformers or peft model on batches of its keyword arguments.

    It provides the four steps and `configure_optimizers`. Any of your own takes their place.

    Args:
        tokenizer: A tokenizer or a processor, for checkpoints to keep and exports to include.
            By default it is that of `Chats` or of `pretrained`.
        metrics: torchmetrics objects by name. Each gets the logits and labels that count, and is
            logged as `val_NAME` or `test_NAME`.
        loss_weight: A function that returns how many terms a batch's loss is the mean of. It is
            needed for a model whose loss the plugin does not know, and weighs your own step too.
        lr: AdamW's peak rate.
        weight_decay: AdamW's decay, which spares biases and norms.
        warmup: For how many updates the rate rises from 0. Below 1 it is a share of all updates.
        schedule: What the rate does then: a "linear" or "cosine" fall to 0, or stay "constant".
            With "wsd" it stays, and then falls linearly.
        decay: Under "wsd", for how many of the last updates it falls. Below 1 it is a share.
        activation_checkpointing: Whether the model's blocks run again in the backward pass, in
            place of keeping their activations. It is also known as gradient checkpointing.
        float32_weights: Whether AdamW trains a half-precision model's weights in float32, so that
            no update is rounded away. The model still computes in bfloat16.
        labelled_only: Whether a language model's head runs only where there are labels, and in
            chunks. That is done only for a model on which it is exact.
    """

    name: ClassVar[str] = "huggingface"
    # A strategy's wrapper of the step must see the weight, so this plugin's is inside it.
    after = ("trait:joins_ranks", "trait:autocasts")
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
    decay: float = attrs.field(default=0.2, kw_only=True, validator=_WARMUP)
    activation_checkpointing: bool = attrs.field(
        default=False, kw_only=True, validator=options.flag()
    )
    float32_weights: bool = attrs.field(default=True, kw_only=True, validator=options.flag())
    labelled_only: bool = attrs.field(default=True, kw_only=True, validator=options.flag())

    _run: _Run = attrs.field(init=False, default=None, repr=False)
    _prepared: weakref.WeakSet[nn.Module] = attrs.field(
        init=False, factory=weakref.WeakSet, repr=False
    )
    _means: dict[str, Any] = attrs.field(init=False, factory=dict, repr=False)
    _saving: Saving = attrs.field(init=False, factory=Saving, repr=False)
    _allocation: _adapters.Allocation | None = attrs.field(init=False, default=None, repr=False)
    _found: Any = attrs.field(init=False, default=None, repr=False)
    _has_warned: bool = attrs.field(init=False, default=False, repr=False)

    def fork(self) -> "HuggingFace":
        """What a trial run prepares is undone with it, so the fit must not count on that."""
        scratch = attrs.evolve(self, metrics=copy.deepcopy(self.metrics))
        scratch._prepared = weakref.WeakSet(self._prepared)  # noqa: SLF001
        return scratch

    def setup(self, trainer: tb.Trainer, model: nn.Module, stage: str, optimizers: object) -> None:
        base, task = base_of(model), task_of(model)
        if (
            0
            < getattr(base.config, "rescale_every", 0)
            < getattr(base.config, "num_hidden_layers", 0)
        ):
            raise tb.ConfigurationError(
                f"{type(base).__name__} divides its weights in eval mode, so a checkpoint after a "
                "validation would hold another model. Load it with rescale_every=0."
            )
        own = {each for each, hook in _STEPS.items() if self._provides(trainer, hook)}
        knows_loss = task is not None and not has_own_loss(model)
        if not knows_loss and self.loss_weight is None and stage in own:
            raise _unknown_loss(base)
        if self.metrics and not own & _PREFIXES.keys():
            raise tb.ConfigurationError(
                "HuggingFace(metrics=...) would do nothing, since you provide the evaluation "
                "steps. Update and log the metrics there."
            )
        weighs = stage == "fit" and (stage in own or self.loss_weight is not None)
        for name in plugins_with(trainer, "weighs_loss") if weighs else ():
            raise tb.ConfigurationError(
                f"'huggingface' and {name!r} would both weigh each batch. Remove LossWeight. To "
                "count in your own way, give its function as `HuggingFace(loss_weight=...)`."
            )
        if stage == "fit" and not trainer.is_fork:
            self._check_recipe_is_used(trainer, optimizers)
            self._saving.begin(model)
            self._allocation = _adapters.Allocation.of(uncompiled(model))
        if task is not None and task.shifted and base.loss_type is None:
            base.loss_type = "ForCausalLM"  # transformers would choose it too, with a warning.
        if self._run is None or self._run.model() is not uncompiled(model):
            self._found = None
        self._run = _Run(
            weakref.ref(uncompiled(model)), task, knows_loss, usual_arguments(model), own
        )

    @property
    def tokenizer_in_use(self) -> Any:
        """The option's tokenizer, or else that of `Chats`, or else that of `pretrained`."""
        return self._found if self.tokenizer is None else self.tokenizer

    @tb.hookimpl(tryfirst=True)
    def prepare_loader(
        self, trainer: tb.Trainer, model: nn.Module, loader: Any, stage: str
    ) -> None:
        if isinstance(chats := getattr(loader, "collate_fn", None), Collate):
            chats.check_fits(model)
            if stage == "train":
                chats.check_can_stop(model)
            self._found = chats.tokenizer
            add_end_token(model, chats.end_token)
        elif self.tokenizer_in_use is None:
            self._found = tokenizer_beside(model)
        if not trainer.is_fork:
            texts = getattr(self.tokenizer_in_use, "tokenizer", self.tokenizer_in_use)
            add_end_token(model, getattr(texts, "eos_token_id", None))  # A processor holds one.

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        base = base_of(model)
        # FSDP fixes the types in its first pass, which may be a validation before the fit.
        if self._provides(trainer, "configure_optimizers") and any(
            map(is_sharded, base.parameters())
        ):
            self._widen(trainer, model)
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
        self._widen(trainer, model)
        optimizer = _recipe.adamw(model, self.lr, self.weight_decay)
        scheduler = _recipe.scheduler(
            optimizer, self.schedule, self.warmup, self.decay, trainer.total_steps
        )
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "interval": "step"}

    def fit_start(self, trainer: tb.Trainer) -> None:
        if self._allocation is not None:
            self._allocation.check(trainer)
        silent = trainer.rank or trainer.is_fork or plugins_with(trainer, "holds_weights")
        if self.float32_weights and not (silent or self._has_warned):
            self._has_warned = True
            _float32.warn_of_lost_updates(parameters_of(trainer.optimizers))

    @tb.hookimpl(wrapper=True)
    def should_run_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> Wrapper:
        """Look at the batches while they are on the host. Ranks with none are here too."""
        runs, run = (yield), self._run
        if runs and "fit" in run.own_steps:
            if run.task is not None and run.task.summed:
                run.rows = trainer.reduce(sum(len(batch["labels"]) for batch in batches), "sum")
            run.packing.look(trainer, batches, self._forward)
            run.tokens = sum(map(_tokens_in, batches))
        return runs

    @tb.hookimpl(wrapper=True)
    def transfer_batch(self, trainer: tb.Trainer, batch: Any) -> Wrapper:
        if trainer.stage in self._run.own_steps:  # That is never "train".
            self._run.packing.look(trainer, [batch], self._forward)
        moved, provider = (yield), trainer.provider("transfer_batch")
        if trainer.device.type != "cpu" and provider is not None and provider.plugin == "core":
            note_host_copies(moved, batch)
        return moved

    def after_optimizer_step(self, trainer: tb.Trainer, optimizer_idx: int, applied: bool) -> None:
        if self._allocation is not None and applied and not optimizer_idx:
            self._allocation.step(trainer.progress.step)

    # These methods are the steps.

    @tb.provides(default=True)
    def training_step(self, trainer: tb.Trainer, model: nn.Module, batch: Batch) -> dict[str, Any]:
        if (found := self._labelled(model, batch)) is None:
            return self._loss(self._forward(model, batch), batch, self._run.rows)
        scale = None
        if plugins_with(trainer, "scales_loss"):
            scale = trainer.hook.scale_loss(torch.ones((), device=trainer.device))
        return self._loss({"loss": found.loss(scale)}, batch)

    @tb.hookimpl(specname="training_step", wrapper=True)
    def weigh_any_step(self, model: nn.Module, batch: Any) -> Wrapper:
        _adapters.check_prefix(model)
        result = yield
        output = {"loss": result} if isinstance(result, Tensor) else result
        if self.loss_weight is None or "fit" in self._run.own_steps or output is None:
            return result
        if "loss_weight" in output:
            raise tb.ConfigurationError(
                '`training_step` returned a "loss_weight", and HuggingFace(loss_weight=...) gives '
                "one too. Keep one."
            )
        return {**output, "loss_weight": self.loss_weight(batch)}

    @tb.provides(default=True)
    def validation_step(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        from trainbus_huggingface import _scores  # noqa: PLC0415 (torchmetrics is slow to import)

        if not self.metrics and (found := self._labelled(model, batch)) is not None:
            loss, entropies = found.losses()
            by_row = found.spread(entropies, found.task.targets(batch)).sum(1)
            return self._loss({"loss": loss}, batch) | {"token_losses": by_row}
        output, task = self._forward(model, batch), self._run.task
        result = self._loss(output, batch)
        if task is not None and task.language:
            result["token_losses"] = _scores.token_losses(*task.aligned(output, batch))
        kept = [key for key in output if key.endswith("logits") and self.metrics]
        return result | {key: output[key] for key in kept if isinstance(output[key], Tensor)}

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
        if "fit" not in self._run.own_steps:
            return
        run = self._run
        own = [(*map(sum, zip(*run.window, strict=True)), run.tokens)] if run.window else []
        run.window.clear()
        if ranks := [sums for rank in trainer.all_gather(own) for sums in rank]:
            total, weight, tokens = map(sum, zip(*ranks, strict=True))
            trainer.log("loss", total / weight, prog_bar=True)
            if tokens:
                trainer.log("tokens_per_second", tokens / (time.perf_counter() - run.since))

    def step_end(self) -> None:
        """A validation comes before this, and is not timed."""
        self._run.since = time.perf_counter()

    epoch_start = step_end

    def eval_batch_end(self, trainer: tb.Trainer, batch: Batch, output: Mapping[str, Any]) -> None:
        from trainbus_huggingface import _scores  # noqa: PLC0415 (torchmetrics is slow to import)

        task = self._run.task
        if trainer.stage not in self._run.own_steps:
            return
        sums: dict[str, Any] = {"loss": (_scores.MeanLoss, _summed(output))}
        if task is not None and task.language:
            sums["perplexity"] = (
                _scores.Perplexity,
                (output["token_losses"].sum(), task.count(_from_host(batch))),
            )
        for name, (kind, values) in sums.items():
            if name not in self._means:
                with output["loss"].device as device:  # Moving it there would wait.
                    self._means[name] = kind(device)
            _update_and_log(trainer, name, self._means[name], values)
        if self.metrics:
            pairs = task.pairs(output, batch) if task else (output["logits"], batch["labels"])
            for name, metric in self.metrics.items() if len(pairs[1]) else ():
                _update_and_log(trainer, name, metric, _scores.as_wanted(metric, *pairs))

    # These methods serve checkpoints.

    def state_dict(self) -> dict[str, Any]:
        if self._run is None or (model := self._run.model()) is None:
            return {}
        allocation = self._allocation and self._allocation.state_dict()
        return self._saving.state_of(model, self.tokenizer_in_use) | {"allocation": allocation}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state and self._run is not None and (model := self._run.model()) is not None:
            self._saving.load(model, self.tokenizer_in_use, state)
        if self._allocation is not None and state.get("allocation"):
            self._allocation.load_state_dict(state["allocation"])

    @tb.hookimpl(optionalhook=True)
    def weights_to_keep(self, trainer: tb.Trainer, model: nn.Module) -> list[str]:
        return self._saving.frozen_to_keep(trainer, model)

    def _widen(self, trainer: tb.Trainer, model: nn.Module) -> None:
        if self.float32_weights and not plugins_with(trainer, "holds_weights"):
            _float32.widen(model)

    def _labelled(self, model: nn.Module, batch: Batch) -> _head.Labelled | None:
        return _head.labelled(model, self._inputs(batch)) if self.labelled_only else None

    def _forward(self, model: nn.Module, batch: Batch) -> Any:
        return model(**self._inputs(batch))

    def _inputs(self, batch: Batch) -> dict[str, Any]:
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
        return {**self._run.arguments, **batch, "return_dict": True}

    def _loss(self, output: Any, batch: Batch, rows: int = 1) -> dict[str, Any]:
        if output.get("loss") is None:
            raise tb.ConfigurationError(
                f"The model returned no loss for a batch with the keys {list(batch)}. Add "
                '"labels". For a classifier, name the data\'s column "label". For a causal model, '
                "use `DataCollatorForLanguageModeling(tokenizer, mlm=False)`."
            )
        if self.loss_weight is not None:
            return {"loss": output["loss"], "loss_weight": self.loss_weight(batch)}
        if (task := self._run.task) is None or not self._run.knows_loss:
            raise _unknown_loss(base_of(self._run.model()))  # type: ignore[arg-type]
        loss, count = output["loss"], task.count(_from_host(batch))
        # The weighted mean of these is the sum over the update, or in evaluation a row's mean.
        return {"loss": loss * (rows / count) if task.summed else loss, "loss_weight": count}

    def _provides(self, trainer: tb.Trainer, hook: str) -> bool:
        provider = trainer.provider(hook)
        return provider is not None and provider.plugin == self.name

    def _check_recipe_is_used(self, trainer: tb.Trainer, optimizers: object) -> None:
        fields = attrs.fields_dict(HuggingFace)
        given = [name for name in _RECIPE if getattr(self, name) != fields[name].default]
        if "decay" in given and self.schedule != "wsd":
            raise tb.ConfigurationError('HuggingFace(decay=...) needs schedule="wsd".')
        if given and not (optimizers is None and self._provides(trainer, "configure_optimizers")):
            raise tb.ConfigurationError(
                f"HuggingFace({given[0]}=...) would do nothing, since you build the optimizer "
                "yourself. Remove the option, or your optimizer."
            )


def _tokens_in(batch: Any) -> int:
    """A mask that is on a device already is not read."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor):
        return 0
    mask = batch.get("attention_mask")
    known = isinstance(mask, Tensor) and mask.is_cpu and mask.shape == ids.shape
    return int(mask.count_nonzero()) if known else ids.numel()


def _summed(output: Mapping[str, Any]) -> tuple[Tensor, Any]:
    """Return a batch's summed loss and its weight. A mean over no labels is NaN, and adds 0."""
    loss, weight = output["loss"].detach().float().reshape(()), output["loss_weight"]
    if isinstance(weight, Tensor) and not weight.is_cpu:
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


def _from_host(batch: Batch) -> Batch:
    """A weight that is counted on the device costs a wait, and a mask on every gradient."""
    if torch.compiler.is_compiling():
        return batch
    copies = {name: host_copy(field) for name, field in batch.items() if isinstance(field, Tensor)}
    return {**batch, **{name: own for name, own in copies.items() if own is not None}}
