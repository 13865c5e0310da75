"""Attention over a trie that lies in one long row: each token attends along its own path."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trainbus_batching._trie import Trie

KEYWORD = "trainbus_paths"
"""A model hands its unknown keywords on to its attention. This one has the `Paths`."""


class Paths:
    """A trie's indices on the device. They get there in one copy, which does not wait."""

    def __init__(self, trie: Trie, kept: np.ndarray, device: torch.device) -> None:
        own = [trie.paths[row] for row, _ in trie.branches]
        self.added, self.lengths = [added for _, added in trie.branches], list(map(len, own))
        places = np.zeros(kept.shape, np.int64)  # The padding gets the first token's state.
        places[kept] = np.concatenate(trie.paths)
        bounds = np.cumsum([[0, *self.added], [0, *self.lengths]], 1)
        parts = [trie.nodes & 0xFFFFFFFF, trie.nodes >> 32, np.concatenate(own), places, *bounds]
        joined = torch.from_numpy(np.concatenate(parts, axis=None))
        moved = joined.to(device, non_blocking=device.type != "mps")
        self.ids, self.positions, self.attended, self.places, *self.bounds = moved.split(
            [part.size for part in parts]
        )
        self.kept, self.calls = kept, 0
        self._causal: dict[torch.dtype, Tensor] = {}

    def causal(self, added: int, length: int, like: Tensor) -> Tensor:
        """Return the mask for the last `added` of `length` tokens. All are views of one tensor."""
        pairs = zip(self.added, self.lengths, strict=True)
        most, longest = max(own for own, all_ in pairs if own < all_), max(self.lengths)
        if like.dtype not in self._causal:
            blocked = like.new_full((1, 1, most, longest + most), -torch.inf)
            self._causal[like.dtype] = blocked.triu_(longest + 1)
        return self._causal[like.dtype][..., :added, longest - (length - added) : longest + added]


def repeated(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return a shared token's values once for each of its rows."""
    if tensor.element_size() > 2 or not tensor.requires_grad:
        return tensor.index_select(dim, index)
    # torch would add the rows' gradients in half precision, and lose the later ones.
    return tensor.float().index_select(dim, index).to(tensor.dtype)


@contextlib.contextmanager
def attending_along_paths() -> Iterator[None]:
    """Have every transformers model's attention follow `Paths`, in the calls that have some."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # noqa: PLC0415 (an extra)

    functions: Any = ALL_ATTENTION_FUNCTIONS
    choose, earlier = functions.get_interface, dict(vars(functions))

    def get_interface(name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_attend, name, choose(name, default))

    functions.get_interface = get_interface
    try:
        yield
    finally:
        del functions.get_interface
        vars(functions).update(earlier)


@contextlib.contextmanager
def masks_for_one_path(name: str, length: int) -> Iterator[None]:
    """Have a model build its masks for the longest path, and not for the whole long row."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS  # noqa: PLC0415

    functions: Any = ALL_MASK_ATTENTION_FUNCTIONS
    build = functions[name]
    sizes = {"q_length": length, "kv_length": length, "attention_mask": None}
    functions[name] = lambda **options: build(**options | sizes)
    try:
        yield
    finally:
        del functions[name]


def _attend(name: str, own: Callable[..., Any], module: Any, *given: Any, **options: Any) -> Any:
    """`own` is the model's attention. Its mask is for one path, so a slice keeps any window."""
    paths: Paths | None = options.pop(KEYWORD, None)
    if paths is None:
        return own(module, *given, **options)
    paths.calls += 1
    options.pop("position_ids", None)  # Flash attention would take them for packing.
    query, key, value, mask = given if len(given) == 4 else (*given, options.pop("attention_mask"))
    key, value = repeated(key, 2, paths.attended), repeated(value, 2, paths.attended)
    ordinary = name == "sdpa" and all(options.get(k) is None for k in ("position_bias", "s_aux"))
    if ordinary and mask is None and _has_one_call(query, value, options):
        return _in_one_call(paths, query, key, value, options.get("scaling")), None
    parts = []
    splits = query.split(paths.added, 2), key.split(paths.lengths, 2), value.split(paths.lengths, 2)
    for q, k, v in zip(*splits, strict=True):
        added, length = q.shape[2], k.shape[2]
        if mask is not None:
            part = mask[..., length - added : length, :length]
        else:
            part = paths.causal(added, length, q) if name == "sdpa" and added < length else None
        if part is not None and not q.is_cpu:  # CUDA's kernels need a mask's start to be aligned.
            part = part.clone()
        if ordinary and q.is_cpu:  # transformers would repeat the keys for each head.
            dropout, scale = options.get("dropout", 0.0), options.get("scaling")
            found = F.scaled_dot_product_attention(
                q, k, v, part, dropout, is_causal=part is None, scale=scale, enable_gqa=True
            )
            parts.append(found.transpose(1, 2))
        else:
            parts.append(own(module, q, k, v, part, **options)[0])
    return torch.cat(parts, 1), None


def _has_one_call(query: Tensor, value: Tensor, options: Mapping[str, Any]) -> bool:
    if not query.is_cuda or options.get("dropout") or query.shape[-1] != value.shape[-1]:
        return False
    return value.element_size() == 2 and _one_call_works(value.device, value.dtype, value.shape[-1])


def _in_one_call(paths: Paths, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # noqa: PLC0415 (older torch lacks it)

    # Under autocast the rotary embedding leaves the queries and the keys in float32.
    q, k, v = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    starts, ends = (bounds.int() for bounds in paths.bounds)
    # Before torch had this option, it let heads share their keys without being asked.
    grouped = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or ()) else {}
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0), **grouped}
    found = varlen_attn(q, k, v, starts, ends, max(paths.added), max(paths.lengths), **options)
    assert isinstance(found, Tensor)
    return found[None]


@functools.cache
def _one_call_works(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Try torch's kernel once. It must exist here, and align a short query with its keys' end."""
    paths = Paths(Trie.of([np.arange(5), np.array([0, 1, 2, 9, 9, 9])]), _KEPT, device)
    q, k, v = torch.arange(3 * 2 * 8 * width, device=device).sin().to(dtype).view(3, 1, 2, 8, width)
    keys, values = k.index_select(2, paths.attended), v.index_select(2, paths.attended)
    try:
        found = _in_one_call(paths, q, keys[:, :1], values[:, :1], None)[0, 5:].transpose(0, 1)
    except (ImportError, RuntimeError, TypeError):
        return False
    last = q[:, :, 5:], keys[:, :1, 5:], values[:, :1, 5:]
    expected = F.scaled_dot_product_attention(*last, paths.causal(3, 6, q), enable_gqa=True)[0]
    return torch.allclose(found.float(), expected.float(), atol=0.03)


_KEPT = np.arange(6) < np.array([[5], [6]])
