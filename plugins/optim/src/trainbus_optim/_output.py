"""Reading what `training_step` returned."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import trainbus as tb

_ALLOWED = (
    'It may return a scalar loss tensor with a graph, a mapping with such a "loss" (and perhaps a '
    '"loss_weight"), or None to skip the batch.'
)


def read_output(result: object) -> tuple[Tensor | None, float | Tensor, dict[str, Any]]:
    """Return the loss (None for a skipped batch), its weight, and the output for listeners.

    The weight is a tensor only if reading it would wait for a device.
    """
    weight: float | Tensor = 1.0
    if isinstance(result, Tensor):
        loss, output = result, {"loss": result}
    elif result is None:
        return None, 0.0, {}
    elif not isinstance(result, Mapping):
        raise _refusal(f"a {type(result).__name__}")
    elif "loss" not in result:
        raise _refusal(f'a mapping without "loss" (its keys are {list(result)})')
    elif result["loss"] is None:
        return None, 0.0, {key: value for key, value in result.items() if key != "loss"}
    else:
        loss, output = result["loss"], dict(result)
        if not isinstance(loss, Tensor):
            raise _refusal(f'a {type(loss).__name__} as its "loss"')
        if "loss_weight" in result:
            given = result["loss_weight"]
            unread = _is_on_a_device(given) and loss.requires_grad
            weight = given.detach().reshape(()) if unread else checked_weight(given)
    if loss.ndim and loss.numel() != 1:
        raise _refusal(f"a loss of shape {tuple(loss.shape)}, which needs a mean or a sum")
    if not loss.requires_grad and weight:
        raise _refusal("a loss with no graph: it is detached, or no parameter requires a gradient")
    return loss, weight, output


def copied(output: Mapping[str, Any]) -> dict[str, Any]:
    """Return an output that survives the next step, which may fill the same buffers again."""
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in output.items()}


def _is_on_a_device(given: object) -> bool:
    return isinstance(given, Tensor) and not given.is_cpu and given.numel() == 1


def checked_weight(given: Any, source: str = "`training_step`") -> float:
    try:
        weight = float(given.detach() if isinstance(given, Tensor) else given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if isinstance(given, (str, bytes)) or not 0 <= weight < math.inf:
        raise tb.ConfigurationError(
            f'{source} returned the "loss_weight" {given!r}. It must be one finite number, '
            "0 or more: how many samples or tokens the loss is the mean of."
        )
    return weight


def _refusal(found: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(f"`training_step` returned {found}. {_ALLOWED}")
