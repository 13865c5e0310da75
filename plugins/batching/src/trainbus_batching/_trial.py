"""Running a step on a few batches, with no randomness and with no trace, to see what it gives."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.shortcuts import Steady, gradients, watching_precision
from trainbus_batching._fields import UndecidedError, count_rows, with_tensors

ZERO = 1e-6
"""A difference below this is rounding, however small the values are."""
_COMBINE: Mapping[str, Callable[..., float]] = {"sum": sum, "min": min, "max": max}


@attrs.frozen
class Trial:
    """What a step gave for some batches."""

    results: list[Any]
    epoch_values: dict[str, float]
    """What these batches would add to the epoch's logged values and torchmetrics objects."""
    kept: list[str]
    """The attributes and variables that the step has written to."""
    tolerance: float
    """The relative error that rounding may cause, in the arithmetic that the step used."""
    written: dict[str, tuple[Tensor, Tensor]]
    """Some values of each saved buffer, before and after."""

    def differing_values(self, other: "Trial") -> list[str]:
        mine, others = self.epoch_values, other.epoch_values
        return [
            name
            for name in mine | others
            if not is_close(mine.get(name, math.inf), others.get(name, math.inf), self.tolerance)
        ]

    def differing_buffers(self, other: "Trial") -> Iterator[str]:
        for name, (before, after) in self.written.items():
            theirs = other.written.get(name, (before, after))[1]
            if before.shape == after.shape == theirs.shape:  # One that is resized is a cache.
                allowed = max(self.tolerance, 1e-3) * (after - before).norm() + ZERO * after.norm()
                if (after - theirs).norm() > allowed:
                    yield name


def run_trial(
    trainer: tb.Trainer,
    step: Callable[..., Any],
    batches: Sequence[Any],
    run: Callable[[int, Any], Any],
) -> Trial:
    """Call `run` with the position and a copy of each batch. `step` is the user's function."""
    model: nn.Module = trainer.model

    def closure() -> tuple[list[Any], dict[str, float]]:
        results, calls = [], []
        for at, batch in enumerate(batches):
            with trainer.capturing_logs() as logged:
                results.append(run(at, with_tensors(batch, Tensor.clone)))
            calls += with_sizes(logged, count_rows(batch))
        return results, _logged_values(calls, trainer.stage == "train") | _metric_states(model)

    before = _buffers(model) if trainer.stage == "train" else {}
    with (
        trainer.remember(step, deep=True) as undo,
        trainer.updates.uncounted(),
        Steady() if trainer.stage == "train" else contextlib.nullcontext(),  # type: ignore[no-untyped-call]
        watching_precision(model, trainer.device) as tolerance,
        torch.compiler.set_stance("force_eager"),  # Or the other modes would be compiled too.
    ):
        try:
            results, values = closure()
        except gradients.HiddenError as error:
            raise UndecidedError(str(error)) from None
        after = _buffers(model) if before else {}
    written = {name: (old, after[name]) for name, old in before.items() if name in after}
    # A submodule's attribute is a cache, or a metric's state, which takes any number of updates.
    kept = [name for name in undo.changed if "." not in name]
    return Trial(results, values, kept, tolerance(), written)


def with_sizes(calls: Sequence[dict[str, Any]], rows: int) -> list[dict[str, Any]]:
    """Give a pass's `log` calls its number of rows, unless they name a size of their own."""
    return [call | {"batch_size": rows} if call["batch_size"] is None else call for call in calls]


def is_close(first: float, second: float, tolerance: float) -> bool:
    both_nan = math.isnan(first) and math.isnan(second)
    return both_nan or math.isclose(first, second, rel_tol=tolerance, abs_tol=ZERO)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize it. The CPU's and MPS's allocators raise a plain RuntimeError."""
    words = ("can't allocate memory", "not enough memory", "out of memory", "std::bad_alloc")
    said = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return said or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def _logged_values(calls: Sequence[Mapping[str, Any]], training: bool) -> dict[str, float]:
    series: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for call in calls:
        by_default = not training or (call["on_step"] is not None and not call["on_step"])
        if by_default if call["on_epoch"] is None else call["on_epoch"]:
            for name, number in _numbers(call["name"], call["value"]):
                entry = number, float(call["batch_size"])
                series.setdefault((name, call["reduce_fx"]), []).append(entry)
    values = {}
    for (name, reduce_fx), entries in series.items():
        if reduce_fx in _COMBINE:
            values[name] = _COMBINE[reduce_fx](number for number, _ in entries)
        elif total := sum(size for _, size in entries):
            values[name] = sum(number * size for number, size in entries if size) / total
    return values


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(f"{name}/{key}", item)
    elif isinstance(value, Number) or (isinstance(value, Tensor) and value.numel() == 1):
        yield name, float(value)  # type: ignore[arg-type]


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return some values of each buffer that a checkpoint would hold."""
    found = {}
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False):
            saved = name.rpartition(".")[2] not in module._non_persistent_buffers_set  # noqa: SLF001
            odd = buffer.is_quantized or buffer.is_meta or buffer.layout is not torch.strided
            if saved and type(buffer) is Tensor and not (odd or buffer.is_complex()):
                some = buffer.detach().flatten()[:: 1 + buffer.numel() // 4096]
                found[name] = some.to("cpu", copy=True).double().nan_to_num(0, 0, 0)
    return found


def _metric_states(model: nn.Module) -> dict[str, float]:
    """Return a total of each torchmetrics object's state, which no order of rows can change."""
    totals = {}
    for name, module in model.named_modules():
        if hasattr(type(module), "metric_state"):
            states: Any = module.metric_state
            parts = (p for s in states.values() for p in (s if isinstance(s, list) else [s]))
            totals[name] = sum(float(p.detach().abs().sum()) for p in parts if torch.is_tensor(p))
    return totals
