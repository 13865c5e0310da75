"""Giving a model on the meta device the values that its constructor would have given.

The constructor's own writes are lost there. What they were is known for torch's layers and for
transformers' models. Any sign of other writes is an error, unless `init` makes up for them.
"""

# ruff: noqa: SLF001 (version counters, and transformers' initialization, have no public names)

import collections
import contextlib
import copy
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.inspection import is_sharded, local_shard

Init = Callable[[nn.Module], object] | None

_RESETS = "reset_parameters", "_reset_parameters"
_UNWRITTEN = 0xA5  # Each byte of a tensor that has no NaN holds this until it is written to.
# On the meta device these leave a tensor's version as it is, and so does a write through `.data`.
_UNCOUNTED = frozenset({"trunc_normal_", "orthogonal_", "sparse_", "dirac_"})
_PARAMETERS = frozenset({"weight", "bias", "parameters", "named_parameters"})


class Filler:
    """Makes the values on the host, one module at a time, in the order of the constructor."""

    def __init__(self, model: nn.Module, init: Init) -> None:
        self._model, self._init = model, init
        # Modules go by their `id`, because a torchmetrics object claims to equal anything.
        self._names = {id(module): name for name, module in model.named_modules()}
        self._seen: set[int] = set()
        own = [tensor for module in model.modules() for tensor in _own(module).values()]
        self._writes = {tensor: tensor._version for tensor in own if tensor.is_meta}
        """How often the constructor wrote to each tensor."""
        self._tied = {tensor for tensor, count in collections.Counter(own).items() if count > 1}
        self._trusted: set[Tensor] = set()
        self._doubts: dict[Tensor, str] = {}

    def modules(self) -> Iterator[nn.Module]:
        """Yield each module, children first, once it has values. It may then be sharded."""
        for module in self._fill(self._model):
            whole = set[Tensor](module.parameters())
            yield module
            whole.difference_update(module.parameters())
            while whole:  # These were sharded, and must not stay in memory here.
                self._forget(whole.pop())

    def _forget(self, tensor: Tensor) -> None:
        self._writes.pop(tensor, None)
        self._doubts.pop(tensor, None)
        self._trusted.discard(tensor)
        self._tied.discard(tensor)

    def check(self, unit: nn.Module) -> None:
        """Refuse what has no values, or maybe other ones than the constructor's."""
        for module in unit.modules():
            for key, tensor in (_own(module) | _attributes(module)).items():
                if not is_sharded(tensor) and (fault := self._fault(module, tensor)):
                    raise _refusal(f"{self._names[id(module)]}.{key}".lstrip("."), fault)

    def _fault(self, module: nn.Module, tensor: Tensor) -> str | None:
        if tensor.is_meta or (tensor in self._writes and _is_unwritten(tensor)):
            return "nothing gave it values"
        if tensor not in self._writes or tensor in self._trusted:
            return None
        if tensor in self._doubts:
            return self._doubts[tensor]
        if tensor in self._tied:
            return "several modules share it, each of which would give it other values"
        ours, theirs = tensor._version, self._writes[tensor]
        # With fewer writes, the constructor has replaced a layer's weight, or copied the layer.
        layers = _is_torchs(module) and isinstance(tensor, nn.Parameter)
        if theirs > ours or (theirs < ours and layers):
            return "the constructor gave it other values than `reset_parameters` does"
        return None

    def _fill(self, module: nn.Module) -> Iterator[nn.Module]:
        if id(module) in self._seen:
            return
        empty = {parameter.is_meta for parameter in module.parameters()}
        all_empty = empty == {True}
        if all_empty and _is_pretrained_kind(module):
            self._doubts |= _changes_to(module)
            with _untied(module, self._writes):
                yield from self._fill_transformers(module)
            return
        self._seen.add(id(module))
        called = _names_in_constructor(module) if True in empty else set()
        hidden = called & _UNCOUNTED or ("data" in called and called & _PARAMETERS)
        if (hidden or "post_init" in called) and self._init is None:
            raise self._refusal_of(module, "its constructor seems to set weights by itself")
        for child in module.children():
            yield from self._fill(child)
        if self._allocate(module) or (all_empty and called.intersection(_RESETS)):
            with self._sparing_shards(module), torch.no_grad():
                _reset(module)
            self._call_init(module)
        if called and not called & {*_RESETS, "empty"} and not _is_torchs(module):
            fault = "the constructor gives it values without calling `reset_parameters`"
            self._doubts |= (
                dict.fromkeys(_own(module).values(), fault) if self._init is None else {}
            )
        yield module

    def _fill_transformers(self, model: Any) -> Iterator[nn.Module]:
        """Its layers draw their default values as they are built, and then it draws them again."""
        built: list[tuple[nn.Module, Tensor]] = []

        def build(module: nn.Module) -> Iterator[nn.Module]:
            self._seen.add(id(module))
            for child in (child for child in module.children() if id(child) not in self._seen):
                inner = self._fill_transformers if _is_pretrained_kind(child) else build
                yield from inner(child)
            built.append((module, torch.get_rng_state()))
            _draw_and_drop(module)

        yield from build(model)
        for module, first_draws in built:
            has_own, draws = self._allocate(module), torch.get_rng_state()
            with self._sparing_shards(module), torch.no_grad():
                model._init_weights(module)
                if has_own and any(map(_is_unwritten, _own(module).values())):
                    torch.set_rng_state(first_draws)  # The default values are to stay.
                    _reset(module)
                    torch.set_rng_state(draws)
                    model._init_weights(module)
            if has_own:
                self._call_init(module)
            self._trusted.update(_own(module).values() - self._doubts.keys())
            yield module

    def _allocate(self, module: nn.Module) -> bool:
        """Move the module's own tensors to the host. Return whether any was on the meta device."""
        own = [tensor for tensor in _own(module).values() if tensor in self._writes]
        if isinstance(module, nn.RNNBase):  # A tensor with a weak reference cannot be swapped.
            module._flat_weight_refs = []
        for tensor in (tensor for tensor in own if tensor.is_meta):
            if tensor.is_floating_point() or tensor.is_complex():
                values = torch.full_like(tensor, math.nan, device="cpu")
            else:
                marks = torch.full((tensor.nbytes,), _UNWRITTEN, dtype=torch.uint8)
                values = marks.view(tensor.dtype).view(tensor.shape)
            _swap(tensor, values.data)  # This has a version counter of its own.
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
        return bool(own) or any(tensor.is_meta for tensor in _attributes(module).values())

    def _call_init(self, module: nn.Module) -> None:
        if self._init is None:
            return
        whole = (t for m in module.modules() for t in _own(m).values() if not is_sharded(t))
        before = {tensor: (tensor._version, _checksum(tensor)) for tensor in whole}
        with torch.no_grad():
            self._init(module)
        self._trusted.update(t for t, was in before.items() if was != (t._version, _checksum(t)))

    @contextlib.contextmanager
    def _sparing_shards(self, module: nn.Module) -> Iterator[None]:
        """Each rank would draw for its own shard, and all might draw the same."""
        shards = [local_shard(p) for p in module.parameters() if is_sharded(p)]
        before = list(map(_checksum, shards))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "DTensor random operators")  # The error says more.
            yield
        if before != list(map(_checksum, shards)):
            raise tb.ConfigurationError(
                f"{type(module).__name__} sets the weights of submodules that 'fsdp' has already "
                "sharded. Let each submodule set its own, or build the model off the meta device."
            )

    def _refusal_of(self, module: nn.Module, fault: str) -> tb.ConfigurationError:
        return _refusal(self._names[id(module)] or type(module).__name__, fault)


def _refusal(name: str, fault: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"{name} is on the meta device, and {fault}. Set its values in a function of the module, "
        "and pass that as FSDP(init=...), or build the model off the meta device."
    )


def _own(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _attributes(module: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}


def _reset(module: nn.Module) -> bool:
    """Call the module's method that sets its values, and return whether it has one."""
    name = next((name for name in _RESETS if hasattr(module, name)), None)
    if name is not None:
        getattr(module, name)()
    return name is not None


def _swap(tensor: Tensor, values: Tensor) -> Tensor:
    """Put `values` in the tensor, which keeps weights tied, and return what it held."""
    if isinstance(tensor, nn.Parameter) and not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, values)
    return values


@torch.no_grad()
def _draw_and_drop(module: nn.Module) -> None:
    """Move the random stream on as the layer's constructor does."""
    empty = [tensor for tensor in _own(module).values() if tensor.is_meta]
    empty = [] if isinstance(module, nn.RNNBase) else empty
    drawn = [tensor for tensor in empty if isinstance(tensor, nn.Parameter) and tensor._version]
    held = [_swap(tensor, torch.empty_like(tensor, device="cpu")) for tensor in empty]
    if empty and not _reset(module):
        for weight in drawn:  # This is what transformers' `Conv1D` does.
            weight.normal_()
    for tensor, values in zip(empty, held, strict=True):
        _swap(tensor, values)


@contextlib.contextmanager
def _untied(model: Any, writes: dict[Tensor, int]) -> Iterator[None]:
    """transformers gives each module values of its own, and only then ties their weights."""
    with contextlib.ExitStack() as stack:
        for target, source in getattr(model, "all_tied_weights_keys", {}).items():
            path, _, key = target.rpartition(".")
            holder, tied = model.get_submodule(path), model.get_parameter(source)
            if getattr(holder, key) is tied and holder is not model.get_submodule(
                source.rpartition(".")[0]
            ):
                stack.callback(setattr, holder, key, tied)
                setattr(holder, key, scratch := nn.Parameter(torch.empty_like(tied)))
                writes[scratch] = 0
                stack.callback(writes.pop, scratch)
        yield


def _is_unwritten(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    marked = (tensor.reshape(-1, 1).view(torch.uint8) == _UNWRITTEN).all(1)
    may_be_meant = tensor.dtype in (torch.uint8, torch.int8)
    return bool(marked.any() and (marked.all() or not may_be_meant))


def _checksum(tensor: Tensor) -> object:
    return tensor.detach().nan_to_num().sum().item()


def _is_torchs(module: nn.Module) -> bool:
    """Return whether the module's values come from torch's `reset_parameters`, or from none."""
    reset = next(filter(None, (getattr(module, name, None) for name in _RESETS)), None)
    return reset is None or reset.__module__.startswith("torch.")


def _changes_to(model: Any) -> dict[Tensor, str]:
    """Return the tensors that a subclass, a script or peft has added to a stock model, or set."""
    kinds = (k for k in type(model).__mro__ if k.__module__.startswith("transformers.models."))
    if (kind := next(kinds, None)) is None:
        return {}
    with torch.device("meta"), torch.random.fork_rng([]):
        stock = dict(kind(copy.deepcopy(model.config)).named_parameters(remove_duplicate=False))
    return {
        parameter: "it was added to transformers' model, or given other values"
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name not in stock or stock[name]._version != parameter._version
    }


def _is_pretrained_kind(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(library, "PreTrainedModel", ()))


def _names_in_constructor(module: nn.Module) -> set[str]:
    """Return the names in the code of its constructors, and of the functions that those name."""
    kinds = type(module).__mro__
    functions = [vars(kind)["__init__"] for kind in kinds if "__init__" in vars(kind)]
    names: set[str] = set()
    for function in filter(inspect.isfunction, map(inspect.unwrap, functions)):
        codes, ours = [function.__code__], not function.__module__.startswith("torch.")
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            new = set(code.co_names) - names if ours else set(_RESETS).intersection(code.co_names)
            names |= new
            for name in new.difference(_RESETS):
                found = getattr(type(module), name, None) or function.__globals__.get(name)
                functions += [found] if inspect.isfunction(found) else []
    return names
