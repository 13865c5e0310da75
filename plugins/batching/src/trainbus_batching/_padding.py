"""Finding the padding: where it begins in each row, and which fields have it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainbus_batching._fields import CutError, Path
from trainbus_batching._rows import Numbers, Rows

Mask = Callable[[Any], Any]
Flags = NDArray[np.bool_]

_SOURCE = ("input_ids", "attention_mask", "token_type_ids")
_TARGET = ("labels", "decoder_input_ids", "decoder_attention_mask")


class Padding:
    """Measures the batches of one loader.

    A field is trimmed along an axis if its second dimension has always been that axis's width.
    Remembering that keeps a field of 16 features whole when a batch happens to have 16 tokens.
    """

    def __init__(self, mask: Mask | None) -> None:
        self.possible_axes: dict[str, list[int]] = {}
        self.seen = False
        """Whether a batch has had padding that can be trimmed."""
        self._mask = mask

    def state_dict(self) -> dict[str, Any]:
        return {"axes": copy.deepcopy(self.possible_axes), "seen": self.seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.possible_axes, self.seen = copy.deepcopy(dict(state["axes"])), state["seen"]

    def measure(self, batches: Sequence[Any], on_host: Sequence[Any]) -> list[Rows]:
        """Take `batches` apart. Their masks are read from `on_host`, which has the same batches."""
        masks = [self._masks(batch) for batch in on_host]
        window = list(map(Rows.of, batches))
        if len(set(map(len, masks))) > 1:
            return window  # Batches of several layouts share no axis.
        for rows, own in zip(window, masks, strict=True):
            self._rule_out_axes(rows, own)
        measured = [self._measured(rows, own) for rows, own in zip(window, masks, strict=True)]
        self.seen = self.seen or any(rows.padded_axes() for rows in measured)
        if not self.seen:
            _refuse_other_padding([own[0] for own in masks])
        return measured

    def _masks(self, batch: Any) -> list[Flags]:
        found = _usual_masks(batch) if self._mask is None else self._mask(batch)
        masks = list(found) if isinstance(found, (list, tuple)) and found else [found]
        for mask in masks:
            if not (isinstance(mask, Tensor) and mask.ndim == 2):
                shape = f" of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else ""
                raise CutError(
                    f"its mask is a {type(mask).__name__}{shape}. Give `Regroup(mask=...)` a "
                    "function that returns a tensor of rows by tokens, which is 0 in the padding"
                )
        return [mask.cpu().bool().numpy() for mask in masks]

    def _rule_out_axes(self, rows: Rows, masks: Sequence[Flags]) -> None:
        if any(len(mask) != len(rows) for mask in masks):
            raise CutError(
                f"the batch has {len(rows)} rows, but its mask has {[len(m) for m in masks]}. Put "
                "the rows first in every tensor"
            )
        has_decoder = self._mask is None and any((key,) in rows.fields for key in _TARGET[1:])
        for path, field in rows.fields.items():
            if isinstance(field, Tensor) and field.ndim > 1:
                possible = self.possible_axes.get(repr(path), range(len(masks)))
                self.possible_axes[repr(path)] = [
                    axis
                    for axis in possible
                    if axis < len(masks) and masks[axis].shape[1] == field.shape[1]
                    if not (has_decoder and path[0] in (_TARGET, _SOURCE)[axis])
                ]

    def _measured(self, rows: Rows, masks: Sequence[Flags]) -> Rows:
        lengths = np.stack([_lengths(mask) for mask in masks], 1)
        axes: dict[Path, int] = {}
        for path, field in rows.fields.items():
            is_matrix = isinstance(field, Tensor) and field.ndim > 1
            if is_matrix and (possible := self.possible_axes[repr(path)]):
                axes[path] = possible[0]
                # A field that may lie on either axis is safe if both are trimmed alike.
                lengths[:, possible] = lengths[:, possible].max(1, keepdims=True)
        if not axes:
            raise CutError(
                "no tensor of the batch is as wide as its mask, so there is nothing to trim. Let "
                "the mask have the first two dimensions of the padded tensors"
            )
        widths = tuple(mask.shape[1] for mask in masks)
        return attrs.evolve(rows, lengths=lengths, widths=widths, axes=axes)


def _usual_masks(batch: Any) -> list[Any]:
    """Return the mask of the inputs, and that of the labels if there is one for each token."""
    if not (isinstance(batch, Mapping) and "attention_mask" in batch):
        keys = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
        raise CutError(
            f'the batch is a {type(batch).__name__}{keys}, and has no "attention_mask". Say where '
            "the tokens are, as in `Regroup(mask=lambda batch: batch[0] != PAD)`"
        )
    labels, decoder = batch.get("labels"), batch.get("decoder_attention_mask")
    if isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point():
        counted = labels >= 0
        decoder = counted if decoder is None else torch.logical_or(counted, decoder)
    return [batch["attention_mask"], *([] if decoder is None else [decoder])]


def _lengths(mask: Flags) -> Numbers:
    """Return the place after each row's last token. A row with no token keeps one place."""
    places = np.arange(1, mask.shape[1] + 1, dtype=np.int64)
    lengths: Numbers = (mask * places).max(1, initial=1)
    return lengths


def _refuse_other_padding(masks: Sequence[Flags]) -> None:
    """Raise if there is padding, though none can be trimmed."""
    if not all(mask[:, -1:].all() for mask in masks if mask.shape[1] > 1):
        raise CutError(
            "the padding has labels, so trimming it could change the loss. Set those labels to "
            "-100. If the step ignores them, say so with `Regroup(mask=lambda batch: "
            'batch["attention_mask"])`'
        )
    if not all(mask[:, :1].all() for mask in masks if mask.shape[1] > 1):
        raise CutError(
            "the rows are padded on the left, where trimming would move every token to another "
            'position. Pad on the right, as with `tokenizer.padding_side = "right"`'
        )
