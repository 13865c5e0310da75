"""`Mix`: an endless stream of batches from several loaders."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

import trainbus as tb
from trainbus import options
from trainbus_batching._passes import Passes, seed_from

_WEIGHT = options.number(least=0, below=math.inf)


class Mix:
    """Yields `(name, batch)` without end, each time from a loader that is chosen at random.

    A loader that runs out starts again. All ranks choose the same loader, and take its next batches
    in turn. The mix keeps its place, so a new iterator goes on where the last one stopped.

    Args:
        loaders: DataLoaders, lists or other iterables of batches, by name.
        weights: How often each is chosen, by name or in the order of `loaders`. Only the
            proportions count. By default they are equal.
        seed: It decides the choices and each pass's order. By default it is torch's seed.
    """

    live = True  # Its state is whole, so a resume has nothing to replay.

    def __init__(
        self,
        loaders: Mapping[str, Iterable[Any]],
        weights: Mapping[str, float] | Iterable[float] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        _check_loaders(loaders)
        self.loaders = dict(loaders)
        self.weights = _weights_by_name(self.loaders, weights)
        self._first_weights = dict(self.weights)
        options.count(optional=True).check(seed, "seed", of="Mix")
        self._seed = torch.initial_seed() if seed is None else int(seed)
        self._drawn, self._rank, self._ranks = 0, 0, 1
        self._passes = {name: Passes(name, loader) for name, loader in self.loaders.items()}

    def __repr__(self) -> str:
        return f"Mix({self.weights})"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        while True:
            weights = [self.weights[name] for name in self.loaders]
            chooser = random.Random(seed_from(self._seed, self._drawn))
            (name,) = chooser.choices(list(self.loaders), weights)
            batch = self._passes[name].next(self._seed, self._rank, self._ranks)
            self._drawn += 1
            yield name, batch

    def share_out(self, trainer: tb.Trainer, is_common: Callable[[Any], bool]) -> None:
        """Give this rank its share from now on. A distributed strategy calls this on all ranks."""
        place = trainer.rank, trainer.world_size
        state = trainer.broadcast(self.state_dict())
        if place != (self._rank, self._ranks):
            self._rank, self._ranks = place
            self._seed = state["seed"]
            for name, passes in self._passes.items():
                passes.is_own = not is_common(self.loaders[name])
                passes.take_generators(state["loaders"][name])

    def state_dict(self) -> dict[str, Any]:
        """Return the mix's place."""
        places = {name: passes.state_dict() for name, passes in self._passes.items()}
        changed = {k: float(v) for k, v in self.weights.items() if v != self._first_weights[k]}
        return {"seed": self._seed, "drawn": self._drawn, "loaders": places, "weights": changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a place. A loader that the state does not name starts at its beginning."""
        self._seed, self._drawn = state["seed"], state["drawn"]
        self.weights = {k: state["weights"].get(k, v) for k, v in self._first_weights.items()}
        for name, passes in self._passes.items():
            if name in state["loaders"]:
                passes.load_state_dict(state["loaders"][name], self._seed, self._rank, self._ranks)


def _check_loaders(loaders: object) -> None:
    if not (isinstance(loaders, Mapping) and loaders and all(type(k) is str for k in loaders)):
        raise tb.ConfigurationError(
            f"Mix got {loaders!r:.60}. Give a dict of loaders by name, as in "
            '`Mix({"books": books, "code": code})`.'
        )
    for name, loader in loaders.items():
        if isinstance(loader, (Iterator, str, bytes, Mapping)) or not isinstance(loader, Iterable):
            raise tb.ConfigurationError(
                f"Mix's {name!r} is a {type(loader).__name__}, which gives no batches or cannot "
                "start again. Give a DataLoader, a list, or an object with `__iter__`."
            )


def _weights_by_name(loaders: Mapping[str, Any], weights: Any) -> dict[str, float]:
    named = dict.fromkeys(loaders, 1.0) if weights is None else weights
    if isinstance(named, Iterable) and not isinstance(named, Mapping):
        named = dict(itertools.zip_longest(loaders, named))
    if not isinstance(named, Mapping) or named.keys() != loaders.keys():
        raise tb.ConfigurationError(
            f"Mix got the weights {weights!r:.80}. Give one for each of {list(loaders)}."
        )
    for name, weight in named.items():
        _WEIGHT.check(weight, f"weights[{name!r}]", of="Mix")
    if not any(named.values()):
        raise tb.ConfigurationError("All of Mix's weights are 0. Give one that is larger.")
    return {name: float(named[name]) for name in loaders}
