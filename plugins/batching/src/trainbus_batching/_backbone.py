"""Running a transformers causal model's layers on the trie of its rows.

Two hooks pack the rows before the layers and unpack the result, so the model's head and the step
see what they always do.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.shortcuts import gap_between, on_host
from trainbus_batching._paths import KEYWORD, Paths, masks_for_one_path, repeated
from trainbus_batching._trie import Memory, Trie, rows_of

_WORTH_PACKING = 0.97
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
_OUTPUTS = ("output_hidden_states", "output_attentions")
_CHECKED_AT_ONCE = 512  # A longer window is checked only when a row reaches it.
_PASSES_WATCHED = 2


def causal_models_in(model: nn.Module) -> list[Any]:
    """Return the outermost transformers models that generate text and have no encoder."""
    if hasattr(type(model), "can_generate"):
        own: Any = model
        return [own] if own.can_generate() and not own.config.is_encoder_decoder else []
    return [found for child in model.children() for found in causal_models_in(child)]


class Backbone:
    """The layers of one model. They share prefixes inside `sharing`."""

    def __init__(self, model: Any, outermost: nn.Module, *, learns: bool, together: bool) -> None:
        """`together` says that all ranks must make each call of the model."""
        self.model, self._callers = model, {outermost, model}  # peft bypasses its base's hooks.
        self.module = getattr(model.base_model, "decoder", model.base_model)
        self.config = model.config.get_text_config()
        self.widest = _widest_with_fixed_frequencies(self.config)
        self.kept_padding = False
        """Whether a call has run as it is, because it might not drop its padding."""
        self.tokens = [0, 0]
        """How many tokens the rows had, with their padding, and how many were computed."""
        self.made_all_logits = False
        """Whether the head's latest call had every position of the rows."""
        self._learns, self._together, self._checking, self._plain = learns, together, False, False
        self._checked_length, self._takes_left_padding = 0, True
        self._needs_padding, self._drops_padding, self._watched = False, True, 0
        self._shape: tuple[int, ...] = ()
        self._labels = {"labels"} & inspect.signature(self.module.forward).parameters.keys()
        self._masks = contextlib.ExitStack()

    def __deepcopy__(self, memo: object) -> "Backbone":
        return self  # A copy that a step makes has the hooks too, which leave it alone.

    @contextlib.contextmanager
    def sharing(self, *, drops_padding: bool = True) -> Iterator[None]:
        self._drops_padding = drops_padding
        self.kept_padding = self.made_all_logits = self._needs_padding = False
        with contextlib.ExitStack() as stack:
            keep, module = stack.enter_context, self.module
            keep(module.register_forward_pre_hook(self._pack, with_kwargs=True))
            keep(module.register_forward_hook(self._unpack, with_kwargs=True, always_call=True))
            for caller in self._callers:
                keep(caller.register_forward_pre_hook(self._see_labels, with_kwargs=True))
            if (head := self.model.get_output_embeddings()) is not None:
                keep(head.register_forward_pre_hook(self._see_head))
            yield

    def memory(self, *, everywhere: bool) -> Memory:
        config = self.config
        layers, heads, width = (
            config.num_hidden_layers,
            config.num_attention_heads,
            config.hidden_size,
        )
        inner = getattr(config, "intermediate_size", None)
        # These count vectors of the model's width, for one token.
        activations = layers * (10 + 3 * (inner / width if isinstance(inner, int) else 4))
        keys = 2 * (getattr(config, "num_key_value_heads", None) or heads) / heads
        gathered, logits = keys * (layers + 1) + 2, 2 * config.vocab_size / width
        return Memory(gathered / activations, logits / activations, everywhere)

    def check(self, length: int = _CHECKED_AT_ONCE) -> None:
        """Inside `sharing`, refuse a model that the trie would change, up to rows of `length`."""
        windows = [w for name in _WINDOWS if isinstance(w := getattr(self.config, name, 0), int)]
        longest = max((w for w in windows if w < length), default=0)
        if gap := self._gap(max(longest + 6, 12), left=False):
            raise tb.ConfigurationError(
                f"SharePrefixes cannot run {type(self.model).__name__} exactly: a few rows give "
                f"{gap}. The usual causes are ALiBi, recurrent or convolution layers, and a "
                "balancing loss between experts. Use Regroup in its place."
            )
        if not self._checked_length:
            self._takes_left_padding = not self._gap(12, left=True)
        self._checked_length = min((w for w in windows if w >= length), default=2**62)

    def _gap(self, length: int, *, left: bool) -> str:
        ids = 4 + torch.arange(3 * length).view(3, length) * 7919 % (self.config.vocab_size - 4)
        ids[1, : length - 5] = ids[0, : length - 5]
        places = torch.arange(length)
        kept = places < torch.tensor([[length], [length - 1], [4]])
        kept = places >= torch.tensor([[2], [2], [0]]) if left else kept
        rows = slice(3 if length < _CHECKED_AT_ONCE else 2)
        device = next(self.module.parameters()).device
        ids, kept = ids[rows].to(device), kept[rows].to(device)

        inputs = {"input_ids": ids, "attention_mask": kept.long(), "use_cache": False}
        inputs |= dict.fromkeys(self._labels, ids) | dict.fromkeys(self._outputs(), False)

        def run(shared: bool) -> Tensor:
            self._plain = not shared
            if len(output := self.module(**inputs)) > 1:
                raise ValueError(f"it returns {list(output)[1]} too")
            return output[0][kept]  # type: ignore[no-any-return]

        self._checking = True
        try:
            return gap_between(
                self.module, lambda: run(False), lambda: run(True), training=self._learns
            )
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            return f"an error ({error!s:.100})"
        finally:
            self._plain = self._checking = False

    def _outputs(self) -> list[str]:
        return [name for name in _OUTPUTS if getattr(self.config, name, False)]

    def _see_labels(self, _module: nn.Module, given: Any, named: Mapping[str, Any]) -> None:
        """A label that is predicted from the padding needs the padding's own state."""
        named = _by_name(self.model, given, named)
        labels, mask = named.get("labels"), named.get("attention_mask")
        self._needs_padding = False
        if isinstance(labels, Tensor) and isinstance(mask, Tensor) and mask.shape == labels.shape:
            counted = on_host(labels)[:, 1:] != -100
            self._needs_padding = bool((counted & (on_host(mask)[:, :-1] == 0)).any())

    def _see_head(self, _module: nn.Module, given: tuple[Tensor, ...]) -> None:
        self.made_all_logits = given[0].shape[:2] == self._shape

    def _pack(self, module: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._plain or module is not self.module:
            return None
        named = _by_name(module, given, named)
        if (paths := self._paths(named)) is None:
            return None
        name = self.config._attn_implementation  # noqa: SLF001
        self._masks.enter_context(masks_for_one_path(name, max(paths.lengths)))
        ids, positions = paths.ids[None], paths.positions[None]
        # Without a mask, transformers would read the positions as those of packed texts.
        packed = {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": torch.ones_like(ids),
        }
        return (), named | packed | {"use_cache": False, KEYWORD: paths}

    def _paths(self, named: Mapping[str, Any]) -> Paths | None:
        """Return None for a call that must run as it is, or that would gain nothing."""
        ids, mask, positions = (
            named.get(k) for k in ("input_ids", "attention_mask", "position_ids")
        )
        known = ("input_ids", "attention_mask", "position_ids", "return_dict", *self._labels)
        others = [
            v for k, v in named.items() if k not in known and v is not None and v is not False
        ]
        if not (isinstance(ids, Tensor) and ids.ndim == 2) or (mask is None and len(ids) == 1):
            return None
        self._shape = ids.shape
        others += [name for name in self._outputs() if named.get(name) is None]
        if named.get("return_dict") is False or (ids.shape[1] > self.widest and not self._checking):
            return None
        if others or self._needs_padding or getattr(mask, "shape", ids.shape) != ids.shape:
            return None
        kept = np.ones(ids.shape, bool) if mask is None else on_host(mask).numpy() != 0
        places = np.arange(ids.shape[1]) if positions is None else on_host(positions).numpy()
        if not (self._drops_padding or self._checking or kept.all()):
            self.kept_padding = True
            return None
        if not self._are_simple(kept, places, left_is_known=positions is not None):
            return None
        trie = Trie.of(
            rows_of(on_host(ids).numpy().astype(np.int64), places.astype(np.int64), kept)
        )
        worth = len(trie.nodes) < _WORTH_PACKING * kept.size
        if not self._checking:
            self.tokens[0] += kept.size
            self.tokens[1] += len(trie.nodes) if worth else kept.size
        return Paths(trie, kept, ids.device) if worth or self._checking else None

    def _are_simple(self, kept: np.ndarray, places: np.ndarray, *, left_is_known: bool) -> bool:
        """Return whether each row is one text with no gap, and of a kind that has been checked."""
        if places.ndim > 2 or not kept.any():
            return False
        starts = kept[:, 0] + (kept[:, 1:] & ~kept[:, :-1]).sum(1)
        jumps = (np.diff(places) != 1) & kept[:, 1:] & kept[:, :-1]
        left = not (kept[:, 0].all() or left_is_known or self._takes_left_padding)
        if (starts > 1).any() or jumps.any() or left or not kept.any(1).all():
            return False
        if not self._checking and (longest := int(kept.sum(1).max())) > self._checked_length:
            if self._together:
                return False
            self.check(longest)
        return True

    def _unpack(self, _module: nn.Module, _given: object, named: Any, output: Any) -> Any:
        if (paths := named.get(KEYWORD)) is None:
            return None
        self._masks.close()
        if output is None:  # The layers have raised an error.
            return None
        if not paths.calls:
            raise ValueError("its attention cannot be replaced")
        if len(output) > 1:
            raise tb.ConfigurationError(
                f"SharePrefixes cannot give the model's {list(output)[1]}. Turn them off."
            )
        hidden = repeated(output[0][0], 0, paths.places).view(*paths.kept.shape, -1)
        watch = self._watched < _PASSES_WATCHED and not (self._checking or paths.kept.all())
        if watch and hidden.requires_grad:
            hidden.register_hook(lambda gradient: self._check_padding(gradient, paths.kept))
        output["last_hidden_state"] = hidden
        if self.config.use_cache and "past_key_values" in vars(output):
            vars(output)["past_key_values"] = _NoCache()
        return output

    def _check_padding(self, gradient: Tensor, kept: np.ndarray) -> None:
        if (gradient.abs().amax(-1).cpu().float().numpy()[~kept] > 0).any():
            raise tb.ConfigurationError(
                "The loss depends on the padding, which SharePrefixes does not compute. Leave out "
                "each position whose attention_mask is 0. With padding on the left, the last such "
                "position predicts the row's first token, so set that token's label to -100."
            )
        self._watched += 1


def _by_name(module: nn.Module, given: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    names = inspect.signature(module.forward).parameters if given else ()
    return {**dict(zip(names, given, strict=False)), **named}


def _widest_with_fixed_frequencies(config: Any) -> float:
    """Beyond it, some rotary embeddings depend on the batch's width, padding included."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        own.get("original_max_position_embeddings") or config.max_position_embeddings
        for own in (rope, *rope.values())
        if isinstance(own, dict) and own.get("rope_type") in ("dynamic", "longrope")
    ]
    return float(min(limits, default=math.inf))


class _NoCache:
    """A decoding loop that got None here would go on without its context."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"There is no cache to ask for {name!r}: under SharePrefixes a model builds one only "
            "if it is called with use_cache=True."
        )
