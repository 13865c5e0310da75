"""One model's DeepSpeed engine, driven a window at a time."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus_deepspeed._config import Config, half_precision


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    if device.index is not None:  # DeepSpeed takes it for the index, and SLURM may hide the rest.
        os.environ["LOCAL_RANK"] = str(device.index)
    try:
        return importlib.import_module("deepspeed")
    except ImportError as error:
        raise tb.ConfigurationError(
            f"DeepSpeed cannot be imported ({error}). Install the extra `deepspeed`, as in "
            '`pip install ".[deepspeed]"` in a clone of trainbus.'
        ) from error


class _Root(nn.Module):
    """DeepSpeed is given this module as its model. The forward pass is a whole step."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, step: Callable[[], Any]) -> Any:
        # A cast that is kept from an earlier call would pass its gradient on too late.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return step()
        finally:
            torch.set_autocast_cache_enabled(cached)


class Engine:
    """DeepSpeed cannot rescale or discard what it has accumulated, so both happen in its step.

    There it hands the optimizer a shard of the gradient, which `_factor` turns into the true one.
    """

    def __init__(self, trainer: tb.Trainer, config: Config, optimizer: Optimizer | None) -> None:
        self._deepspeed, self.model = import_deepspeed(trainer.device), trainer.model
        root, trainable = _Root(self.model), [p for p in self.model.parameters() if p.requires_grad]
        self._trainable = set(trainable)
        try:
            with trainer.preserve_random(), self._buffers_kept():
                self.inner: Any = self._deepspeed.initialize(
                    model=root, optimizer=optimizer, model_parameters=trainable, config=config
                )[0]
        except (AssertionError, ValueError) as error:
            raise tb.ConfigurationError(f"DeepSpeed refuses this set-up: {error}") from error
        self.sharded = config["zero_optimization"]["stage"] == 3
        for parameter in self.model.parameters(recurse=False) if self.sharded else ():
            self._deepspeed.zero.register_external_parameter(root, parameter)
        self.optimizer: Optimizer = self.inner.basic_optimizer
        self.optimizer.register_step_pre_hook(self._apply_factor)
        self._clip: float = config["gradient_clipping"]
        self._factor = 1.0
        self.pending = self._reduced = self._running = False
        self._groups = len(self.optimizer.param_groups)
        self._half = half_precision(config)
        self._rank = trainer.rank
        self.note_weights()
        self._used: set[int] = set()
        for parameter in trainable:
            parameter.register_hook(functools.partial(self._note_use, id(parameter)))

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if self._running:
            return step(*arguments)
        self._running = True
        try:
            # The engine's own `forward` is bypassed, because it would switch autocast off.
            return self.inner.module(functools.partial(step, *arguments))
        finally:
            self._running = False

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self.inner.set_gradient_accumulation_boundary(last)
        self.pending, self._reduced = True, last
        self.inner.backward(loss / self._factor, scale_wrt_gas=False)

    def rescale(self, factor: float) -> None:
        self._factor *= factor

    def step_inside_window(self) -> None:
        """Make the step that DeepSpeed expects after every batch. No weight changes."""
        self.inner.set_gradient_accumulation_boundary(False)
        self.inner.step()

    def step(self) -> bool:
        """End the window, and return whether the gradient was finite and applied."""
        if not self._reduced:
            raise tb.ConfigurationError(
                "No rank had a loss for the window's last batch, and 'deepspeed' reduces the "
                'gradients in that backward pass. Return {"loss": loss, "loss_weight": 0} to skip.'
            )
        self.inner.optimizer.clip_grad = self._clip / self._factor
        try:
            self._refresh_master_weights()
            self.inner.step()
            self.note_weights()
        finally:
            self._factor, self.pending, self._reduced = 1.0, False, False
        return bool(self.inner.was_step_applied())

    def discard(self) -> None:
        """End the window with no update. DeepSpeed clears its gradients only by stepping."""
        if not self.pending:
            return
        optimizer: Any = self.optimizer
        step, schedule = optimizer.step, self.inner.lr_scheduler
        optimizer.step, self.inner.lr_scheduler = lambda *_, **__: None, None
        try:
            self.step()
        finally:
            optimizer.step, self.inner.lr_scheduler = step, schedule

    def note_weights(self) -> None:
        """Record that the model's weights now equal DeepSpeed's master copy."""
        self._last_checksums = self._checksums()

    def groups_changed(self) -> bool:
        return len(self.optimizer.param_groups) != self._groups

    def unused_parameter(self) -> str | None:
        """Return a trainable parameter that has had no gradient since the last call."""
        used, self._used = self._used, set()
        if len(used) == len(self._trainable):
            return None
        named = self.model.named_parameters()
        return next(str(name) for name, p in named if p in self._trainable and id(p) not in used)

    def newly_frozen_or_unfrozen(self) -> str | None:
        """Return a parameter that was frozen or unfrozen after DeepSpeed laid out its buffers."""
        named = self.model.named_parameters()
        return next((str(n) for n, p in named if p.requires_grad != (p in self._trainable)), None)

    def whole_weights(self, rank: int) -> dict[str, Any]:
        """Gather the weights into rank 0's host memory, one at a time. Every rank must call it."""
        state: dict[str, Any] = self.model.state_dict(keep_vars=True)
        copies = {}
        for parameter in self.model.parameters():
            with self._deepspeed.zero.GatheredParameters(parameter, enabled=self.sharded):
                copies[parameter] = None if rank else parameter.detach().to("cpu", copy=True)
        state.update({k: copies[v] for k, v in state.items() if isinstance(v, nn.Parameter)})
        return state

    @contextlib.contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        """Keep this rank's buffers, which DeepSpeed would replace with those of rank 0."""
        own = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        yield
        for name, buffer in self.model.named_buffers():
            buffer.data.copy_(own[name])

    def _refresh_master_weights(self) -> None:
        """Copy any outside change of the weights to the master copy, or the step would undo it."""
        if torch.equal(self._last_checksums, self._checksums()):
            return
        if self._half:
            raise tb.ConfigurationError(
                f"The model's weights were changed outside the optimizer. Under {self._half}, "
                "'deepspeed' would undo that from its float32 copy. Load weights before the first "
                "`fit`, or use `deepspeed.utils.safe_set_full_fp32_param`."
            )
        self.inner.optimizer.refresh_fp32_params()

    def _checksums(self) -> Tensor:
        """Sum the weights' bits as integers, so that no change is lost to rounding."""
        sums = [_as_integers(part.detach()).sum() for part in self._watched_weights()]
        return torch.stack(sums) if sums else torch.empty(0)

    def _watched_weights(self) -> list[Tensor]:
        zero = self.inner.optimizer
        if self.sharded:
            # A part on NVMe is None, and cannot be watched. One in float32 may be its own master.
            parts = zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat
            return [
                p for p, master in zip(*parts, strict=True) if p is not None and p is not master
            ]
        if self._half:  # Every rank must find the change, since it is an error.
            return list(self._trainable)
        # Each rank has a master copy of only its own part.
        return [parts[self._rank] for parts in zero.parallel_partitioned_bit16_groups]

    def _note_use(self, parameter: int, _gradient: Tensor) -> None:
        self._used.add(parameter)

    def _apply_factor(self, optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups if self._factor != 1 else ():
            for partition in group["params"]:
                if partition.grad is not None:
                    partition.grad.mul_(self._factor)


def _as_integers(tensor: Tensor) -> Tensor:
    """Prefer int64, because `sum` first makes an int64 copy of any narrower type."""
    size = tensor.element_size()
    in_whole_words = tensor.numel() * size % 8 == tensor.storage_offset() * size % 8 == 0
    if in_whole_words and tensor.numel() and tensor.is_contiguous():
        return tensor.view(-1).view(torch.int64)
    return tensor.view(torch.int16 if size == 2 else torch.int32)
