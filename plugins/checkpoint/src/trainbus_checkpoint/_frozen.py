"""Leaving frozen parameters out of a checkpoint, and recognizing them when it is loaded."""

import copy
import hashlib
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.inspection import is_sharded
from trainbus.weights import checksums, plain_name, state_of
from trainbus_checkpoint import hookspecs


class BaseWeights:
    """Knows which parameters still hold the values that the script gave them.

    Values are compared, because nothing else shows a change that was made through `.data`. If the
    model is sharded, every rank must make the same calls.
    """

    def __init__(self, trainer: tb.Trainer) -> None:
        self._original: dict[str, str] = {}
        if trainer.progress.step:
            trainer.notify("Frozen weights are saved too, since training may have changed them.")
        else:
            self._original = _fingerprints(_parameters(trainer.model))

    def remove_from(self, weights: MutableMapping[str, Any], trainer: tb.Trainer) -> dict[str, str]:
        """Take the unchanged frozen parameters out of `weights`, and return their fingerprints."""
        kept = {name for names in hookspecs.of(trainer).weights_to_keep() for name in names}
        candidates = (weights.keys() & self._original.keys()) - kept
        frozen = {
            name: parameter
            for name, parameter in _parameters(trainer.model).items()
            if name in candidates and not parameter.requires_grad
        }
        unchanged = {k: v for k, v in _fingerprints(frozen).items() if v == self._original[k]}
        for name in unchanged:
            del weights[name]
        return unchanged


def left_out(contents: Mapping[str, Any], part: str) -> Mapping[str, str]:
    """Return the fingerprints of what a file's "state" or its "evaluated" weights leave out."""
    found: Mapping[str, str] = contents.get("frozen", {}).get(part, {})
    return found


def completed(weights: Any, missing: Mapping[str, str], model: nn.Module) -> Any:
    """Return `weights` with the model's own for those left out, if they are the run's."""
    if not missing:
        return weights
    found = _fingerprints({k: p for k, p in _parameters(model).items() if k in missing})
    if other := [name for name, fingerprint in missing.items() if found.get(name) != fingerprint]:
        raise _other_base_error(other, len(missing))
    whole, live = copy.copy(weights), state_of(model)
    whole.update({name: live[name] for name in missing})
    return whole


def _other_base_error(other: Collection[str], total: int) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"It leaves out {total} frozen parameters, and this model has other values for "
        f"{len(other)} of them, such as {min(other)}. Load the same base weights, in the same "
        "dtype. If they are drawn at random, use the run's seed."
    )


def _parameters(model: nn.Module) -> dict[str, Any]:
    """Return the parameters whose bytes can be read, under each of their names."""
    return {
        plain_name(name): p
        for name, p in model.named_parameters(remove_duplicate=False)
        if not (nn.parameter.is_lazy(p) or p.is_meta or p.is_quantized or p.is_nested)
        and p.layout is torch.strided
        and (is_sharded(p) or type(p.detach()) is Tensor)
    }


def _fingerprints(parameters: Mapping[str, Tensor]) -> dict[str, str]:
    distinct: list[Any] = list(dict.fromkeys(parameters.values()))
    wholes = (p.detach().full_tensor() if is_sharded(p) else p.detach() for p in distinct)
    found = {}
    for parameter, sums in zip(distinct, checksums(wholes), strict=True):
        text = f"{parameter.dtype} {list(parameter.shape)} {sums.tolist()}"
        found[parameter] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return {name: found[parameter] for name, parameter in parameters.items()}
