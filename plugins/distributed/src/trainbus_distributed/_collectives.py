"""The trainer's collectives. They carry gradients, and do without a rank that has no batch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import trainbus as tb
from trainbus import nested
from trainbus.engine import RankGroup
from trainbus_distributed import _gathered, _parcels
from trainbus_distributed._channel import Channel
from trainbus_distributed._messenger import Messenger, Place

# These say what a collective does about a rank that has no batch. A number names a rank it needs.
_LEAVE_OUT, _EMPTY, _NEED_ALL, _GRADIENT = "leave out", "empty", "need all", "gradient"
_EVEN_OUT = "Give all ranks as many batches, for a DataLoader with drop_last=True"
_OF_TORCH = (
    "allreduce", "allreduce_coalesced", "allgather", "_allgather_base", "all_gather_single",
    "alltoall", "alltoall_base", "all_to_all_single", "barrier", "broadcast", "gather", "reduce",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "scatter",
)  # fmt: skip


class Exchanges:
    """What one run's collectives share. A rank that makes a call sends a *parcel* for it."""

    def __init__(self, channel: Channel) -> None:
        self.messenger, self._channel = Messenger(channel, self.receive), channel
        self.busy = False
        """It is true while tensors are being exchanged through torch's own collectives."""
        self.routes = 0
        self.went_without: int | None = None
        """If a collective has done without some rank, this is one that took part."""

    def receive(self, parcels: Sequence[Any], own: Sequence[Any] = ()) -> Any:
        """Do what every rank must for these parcels, and return the tensors that arrive."""
        if (first := next(filter(None, parcels), None)) is None:
            return [[] for _ in parcels]
        rule, slots = first[0], _slots_of(parcels)
        self.busy, gloo = True, self._channel.group
        try:
            if rule == _GRADIENT:
                given = any(parcel[2] for parcel in parcels if parcel)
                return _parcels.sum_gradients(first[1], own, gloo) if given else None
            tensors = _parcels.exchange(slots, own, gloo)
        finally:
            self.busy = False
        self.routes += any(slot[3] for rank in slots for slot in rank)
        if None in parcels:
            self.went_without = at = parcels.index(first)
            _check_absent(parcels, rule, _parcels.unpack(first[1], tensors[at]))
        return tensors


class Collectives(RankGroup):
    """One call's view of the ranks.

    `place` is the running batch, if there is one. `stands_in` says that this rank runs its step
    only for the others' sake. Collectives that carry a gradient are added to `keep`.
    """

    def __init__(
        self,
        trainer: tb.Trainer,
        exchanges: Exchanges,
        hook: str | None,
        place: Place | None,
        stands_in: bool = False,
        keep: list[_gathered.Gathered] | None = None,
    ) -> None:
        self._rank, self._size, self._step = trainer.rank, trainer.world_size, trainer.progress.step
        self._where = "" if place is None else f" in `{hook}`"
        self._exchanges, self._place, self._stands_in = exchanges, place, stands_in
        self._keep = keep

    def barrier(self) -> None:
        self.gather_present(None, "a barrier")

    def all_gather(self, value: Any) -> list[Any]:
        values = self._values("an all_gather", _EMPTY, value)
        if self._stands_in:  # Its step may count on finding its own rows.
            values[self._rank] = value
        if len(values) == self._size:
            return list(values.values())
        empty = _emptied(next(iter(values.values())))
        return [values.get(rank, value if empty is None else empty) for rank in range(self._size)]

    def broadcast(self, value: Any, source: int) -> Any:
        if source not in range(self._size):
            raise tb.ConfigurationError(f"There is no rank {source} among {self._size}.")
        sent = value if self._rank == source else None
        received = self._values(f"a broadcast from rank {source}", source, sent).get(source, value)
        learns = any(getattr(leaf, "grad_fn", None) for leaf in nested.leaves(received))
        return value if self._rank == source and not learns else received

    def reduce(self, value: Any, op: str) -> Any:
        values = self.gather_present(value, f"a {op} over ranks")
        values += [value] * self._stands_in  # Its loss must reach the parameters that theirs do.
        if op in ("sum", "mean"):
            return sum(values) / len(values) if op == "mean" else sum(values)
        if isinstance(value, Tensor):
            return torch.stack(values).amin(0) if op == "min" else torch.stack(values).amax(0)
        return min(values) if op == "min" else max(values)

    def report_failure(self, error: BaseException) -> None:
        self._exchanges.messenger.report_failure(repr(error))

    def gather_present(self, value: Any, purpose: str = "the ranks' loss weights") -> list[Any]:
        """Return the values of the ranks that have a batch."""
        return list(self._values(purpose, _LEAVE_OUT, value).values())

    def require_all(self, name: str) -> None:
        """Refuse one of torch's own collectives, unless every rank is about to make it."""
        self._values(f"torch's `{name}`", _NEED_ALL, name)

    def _values(self, purpose: str, rule: object, value: Any) -> dict[int, Any]:
        if torch.compiler.is_compiling():  # As a decorator it would import the compiler for all.
            return torch.compiler.disable(self._values)(purpose, rule, value)  # type: ignore[no-any-return]
        pickled, own = _parcels.pack(value, parameters=self._place is not None)
        own = [] if self._stands_in else own
        parcels = self._send(purpose, (rule, pickled, list(map(_parcels.slot_of, own))))
        tensors = self._exchanges.receive(parcels, own)
        slots = _slots_of(parcels)
        if torch.is_grad_enabled() and any(slot[3] for rank in slots for slot in rank):
            self._attach(slots, own, tensors)
        sent = ((rank, parcel) for rank, parcel in enumerate(parcels) if parcel)
        return {rank: _parcels.unpack(parcel[1], tensors[rank]) for rank, parcel in sent}

    def _send(self, purpose: str, parcel: tuple[Any, ...]) -> list[Any]:
        with noting_step(self._step):
            mine = None if self._stands_in else parcel
            return self._exchanges.messenger.gather(purpose + self._where, mine, self._place)

    def _attach(
        self, slots: _parcels.Slots, own: Sequence[Tensor], tensors: list[list[Tensor]]
    ) -> None:
        """Replace the tensors that carry a gradient by ones that pass it back to their senders."""
        number, carrying = self._exchanges.routes, [[s for s in rank if s[3]] for rank in slots]
        keep, self._keep = (
            self._keep,
            None,
        )  # The graph holds this object, and must not hold itself.

        def exchange(gradients: Sequence[Tensor | None]) -> Any:
            given = not self._stands_in and any(each is not None for each in gradients)
            parcels = self._send(f"gradient number {number}", (_GRADIENT, carrying, given))
            return self._exchanges.receive(parcels, gradients if given else ())

        places = [(r, at) for r, rank in enumerate(slots) for at, s in enumerate(rank) if s[3]]
        sent = [own[at] for rank, at in places if rank == self._rank]
        received = [tensors[rank][at] for rank, at in places]
        gathered = _gathered.attached(_gathered.Route(number, exchange), sent, received)
        for (rank, at), tensor in zip(places, gathered.received, strict=True):
            tensors[rank][at] = tensor
        if keep is not None:
            keep.append(gathered)
            # The loss will be differentiated twice, which a compiled graph that reuses its saved
            # tensors' memory refuses.
            if compiler := sys.modules.get("torch._functorch.config"):
                compiler.donated_buffer = False  # type: ignore[attr-defined]


def _slots_of(parcels: Sequence[Any]) -> _parcels.Slots:
    return [parcel[2] if parcel else [] for parcel in parcels]


def _emptied(value: Any) -> Any:
    """Return the share of a rank with no batch, given another rank's. None if there is none."""
    leaves = list(nested.leaves(value))
    if all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
        return nested.mapped(lambda tensor: tensor.detach()[:0], value)
    return [] if type(value) is list else None


def _check_absent(parcels: Sequence[Any], rule: object, value: Any) -> None:
    absent = rule if isinstance(rule, int) else parcels.index(None)
    if parcels[absent] is not None or rule == _LEAVE_OUT:
        return
    if rule == _NEED_ALL:
        fault = f"torch's `{value}` would wait for it, or count a batch that it only repeats"
        remedy = "use `trainer.all_gather` or `trainer.reduce`, which do without such a rank"
    elif rule != _EMPTY:
        fault, remedy = "it is the source of a broadcast", "broadcast outside the step"
    elif _emptied(value) is None:
        fault = f"`all_gather` has no empty {type(value).__name__} to give in its place"
        remedy = "gather tensors with rows or a list, which are empty for it, or use `reduce`"
    else:
        return
    raise tb.ConfigurationError(
        f"Rank {absent} has no batch, and {fault}. {_EVEN_OUT}, or {remedy}."
    )


@contextlib.contextmanager
def before_torchs_collectives(check: Callable[[str], None]) -> Iterator[None]:
    """Have `check` called with the name of each collective on the default group, before it runs."""

    def checked(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(group: Any, *arguments: Any, **options: Any) -> Any:
            if group is dist.group.WORLD:
                check(name)
            return method(group, *arguments, **options)

        return call

    kind = dist.ProcessGroup
    with contextlib.ExitStack() as stack:
        for name in filter(vars(kind).__contains__, _OF_TORCH):
            stack.callback(setattr, kind, name, vars(kind)[name])
            setattr(kind, name, checked(name, getattr(kind, name)))
        yield


@contextlib.contextmanager
def noting_step(step: int) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError) as error:
        error.add_note(f"trainbus: that was at step {step}")
        raise
