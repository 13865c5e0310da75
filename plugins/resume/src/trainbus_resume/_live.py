"""Live data: what the model or an environment makes, and what therefore cannot be read twice."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
from torch import Tensor, nn

import trainbus as tb
from trainbus import nested
from trainbus.engine import length
from trainbus_resume import _holders
from trainbus_resume._attributes import mark
from trainbus_resume._saved import saved_objects
from trainbus_resume._search import objects_in


class Live:
    """Declares that some data is live: a resume neither replays it nor fetches from it early.

    For a class of your own, the attribute `live = True` says the same.

    Args:
        batches: A generator, or any other iterable of batches. Each epoch iterates it again.
    """

    live = True

    def __init__(self, batches: Iterable[Any]) -> None:
        if not isinstance(batches, Iterable):
            raise tb.ConfigurationError(
                f"Live got a {type(batches).__name__}. Give a generator or another iterable."
            )
        self.dataset = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)


def is_declared(source: object) -> bool:
    parts = source, getattr(source, "dataset", None)
    return any(getattr(part, "live", False) is True for part in parts)


def keeper_of_state(loader: object) -> Any:
    """Return the live loader or its dataset, whichever has a state."""
    parts = loader, getattr(loader, "dataset", None)
    saving = (part for part in parts if hasattr(part, "load_state_dict"))
    return next((part for part in saving if not isinstance(part, nn.Module)), None)


def can_be_saved(batches: list[Any]) -> bool:
    kinds = (Tensor, bool, int, float, str, type(None))
    return all(
        isinstance(x, kinds) or type(x).__module__ == "numpy" for x in nested.leaves(batches)
    )


def holds_values(iterator: object) -> bool:
    """Return whether a generator has computed values in its variables, which may carry on."""
    inner = getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", iterator)
    if (frame := getattr(inner, "gi_frame", None)) is None:
        return False
    own = (value for name, value in frame.f_locals.items() if name not in frame.f_code.co_freevars)
    return any(isinstance(x, float) or hasattr(x, "dtype") for x in nested.leaves(list(own)))


@contextlib.contextmanager
def calls_of(model: nn.Module) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether the block has called any part of the model."""
    called: set[nn.Module] = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        yield lambda: bool(called) and not called.isdisjoint(model.modules())


@attrs.define(eq=False)
class Evidence:
    """What some fetches from one source have shown."""

    calls_model: bool = False
    always: bool = True
    """Whether each fetch that was watched has called the model."""
    changes_model: bool = False
    ends: bool = False
    _watched: bool = False

    @contextlib.contextmanager
    def watching(self, trainer: tb.Trainer, source: object, *, opening: bool) -> Iterator[None]:
        if isinstance(source, (list, tuple)) or _has_workers(source):
            yield
            return
        compares = length(source) is None and (self.calls_model or not self._watched)
        before = _marks(trainer) if compares and not self.changes_model else None
        with calls_of(trainer.model) as has_called:
            yield
        calls = has_called()
        self.calls_model |= calls
        self.always &= calls or opening
        self.changes_model |= before is not None and before != _marks(trainer)
        self._watched |= not opening

    def is_live(self, trainer: tb.Trainer, source: object, *, has_changed: bool) -> bool:
        """Endless data is live if it acts on the model or on a saved object, or the model on it."""
        if is_declared(source):
            return True
        if self.ends or length(source) is not None or _has_workers(source):
            return False
        acted_on = self.calls_model and has_changed
        return self.changes_model or acted_on or uses_saved_object(trainer, source)


def uses_saved_object(trainer: tb.Trainer, source: object) -> bool:
    saved = set(map(id, saved_objects(trainer)))
    return bool(saved) and any(id(value) in saved for _, value in objects_in(source, but=saved))


def _has_workers(source: object) -> bool:
    return bool(getattr(source, "num_workers", 0))


def _marks(trainer: tb.Trainer) -> list[object]:
    holders = _holders.of_model(trainer, trainer.model).values()
    attributes = (value for _, values in holders for value in values.values())
    buffers = (buffer for buffer in trainer.model.buffers() if type(buffer) is Tensor)
    return [*(mark(value) for value in attributes), *(mark(buffer) for buffer in buffers)]
