"""Checking that a module treats each row alone, and learning the form of what it returns."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.shortcuts import gradients
from trainbus_batching._fields import CutError, Path, fields_of, is_array, name_of, rebuilt
from trainbus_batching._outputs import Outputs, region
from trainbus_batching._rows import Piece, Rows, cut
from trainbus_batching._sample import trimmed_axes, uneven_pieces
from trainbus_batching._trial import run_trial

_ADVICE = (
    "The module must treat each row alone, ignore the padding and draw its noise from torch. Give "
    "`around` a part of it that does"
)


@attrs.frozen
class Form:
    """How the outputs of a module's passes are joined."""

    outputs: Outputs
    axes: frozenset[int]
    """The axes on which trimming has been checked."""
    echoes: Mapping[Path, Path]
    """The outputs that are inputs, with those inputs."""
    may_trim: bool
    """It is false if an output has padding, and no gradient to show whether the step reads it."""

    def joined(self, other: "Form") -> "Form":
        """Return what two checks have found together."""
        known = self.outputs.padded
        padded = {path: {**known.get(path, {}), **d} for path, d in other.outputs.padded.items()}
        may_trim = self.may_trim and other.may_trim
        return Form(Outputs(padded), self.axes | other.axes, other.echoes, may_trim)


def check_module(
    trainer: tb.Trainer,
    module: nn.Module,
    call: Callable[[Any], Any],
    small: Rows,
    axis: int | None,
    *,
    strict: bool,
) -> Form:
    """Return the form, or with `strict` raise `CutError` if a cut changes values or gradients."""
    pieces = uneven_pieces([small], axis)
    parameters = gradients.named(module, list(module.parameters()))

    def run(_at: int, batch: Any) -> tuple[Any, list[Any], Form, list[gradients.Gradients]]:
        inputs = fields_of(batch, len(small))
        sources = {id(field): path for path, field in inputs.items() if is_array(field)}
        whole = call(batch)
        parts = [call(part) for part in cut([small], pieces)]
        outputs = Outputs.learn(whole, small.widths, parts, pieces, math.inf)
        fields = fields_of(whole, len(small))
        echoes = {path: sources[id(f)] for path, f in fields.items() if id(f) in sources}
        padded = (f for path, f in fields.items() if outputs.padded[path] and path not in echoes)
        may_trim = all(isinstance(field, Tensor) and field.requires_grad for field in padded)
        joined = fields_of(outputs.join(parts, pieces, small.widths), len(small))
        losses = _projections(fields, joined) if strict else []
        found = [gradients.sampled(x, parameters, alone=trainer.world_size == 1) for x in losses]
        form = Form(outputs, trimmed_axes([small], pieces), echoes, may_trim)
        return rebuilt(whole, fields), parts, form, found

    with torch.autocast(trainer.device.type, enabled=False):
        try:
            trial = run_trial(trainer, call, [small.batch], run)
            ((whole, parts, form, found),) = trial.results
            if strict:
                Outputs.learn(whole, small.widths, parts, pieces, trial.tolerance)
        except CutError as error:
            raise CutError(f"{error}. {_ADVICE}") from None
    if found and (gap := gradients.difference(found[:1], found[1:], trial.tolerance)):
        raise CutError(f"cut into passes, {len(small)} rows give {gap}. {_ADVICE}")
    checked: Form = form
    return checked


def _projections(whole: Mapping[Path, Any], joined: Mapping[Path, Any]) -> list[Tensor]:
    """Return one arbitrary loss of each of two outputs, which leaves out what was trimmed."""
    weights = {}
    for path, field in joined.items():
        if isinstance(field, Tensor) and field.requires_grad:
            places = torch.arange(field.numel(), device=field.device).reshape(field.shape)
            weights[path] = (places * 2.4).cos() * (field.detach() != 0)
    return [
        torch.stack([(fields[path] * weights[path]).sum() for path in weights]).sum()
        for fields in (whole, joined)
        if weights
    ]


def guard_padding(
    who: str, form: Form, joined: Mapping[Path, Any], pieces: Sequence[Piece]
) -> None:
    """Make the backward pass fail if the loss depends on places that were trimmed."""

    def check(path: Path, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        rest = gradient.clone()
        for piece in pieces:
            kept: Any = (list(piece.rows), *region(rest, piece, form.outputs.padded[path])[1:])
            rest[kept] = 0
        if rest.nan_to_num(0, 0, 0).any():
            raise tb.ConfigurationError(
                f"The loss depends on the padding of {name_of(path)} that the module returns, "
                f"which {who} has trimmed. Leave the padding out of any pooling and of the loss."
            )

    for path, field in joined.items():
        if form.outputs.padded[path] and isinstance(field, Tensor) and field.requires_grad:
            field.register_hook(functools.partial(check, path))
