"""`check_resume`."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from trainbus import nested
from trainbus._api.trainer import Trainer
from trainbus._errors import ConfigurationError
from trainbus._state.rng import seed_everything
from trainbus_helpers.weights import checksums
from trainbus_tools.testing._outcome import Outcome, differences, read_training

__tracebackhide__ = True  # pytest shows the user the message, and not our source.

_PARTS = ("trainer", "model", "train", "val", "optimizers")
_DATA_ADVICE = (
    "The data depends on a state that is not saved. Derive that state from the epoch in a "
    "`set_epoch` method, or draw from a seeded generator that the dataset or the sampler holds."
)
_STATE_ADVICE = (
    "The batches are the same, so the model, a plugin or a function keeps a state that is not "
    "saved. Make it a buffer, or return it from the model's `get_extra_state` or a plugin's "
    "`state_dict`."
)


def check_resume(build: Callable[[], Any], *, at_steps: Iterable[int] | None = None) -> None:
    """Raise `AssertionError` unless a job ends the same when it is interrupted and resumed.

    It runs the job whole, and then interrupts and resumes it at a few places. The error names the
    first batch, loss, weight or metric that differs. Keep the job short, and of two epochs or more.

    Args:
        build: Returns `(trainer, model, train)`, perhaps followed by `val` and `optimizers`, or a
            dict with those names. All must be new in each call. It is called after
            `seed_everything(0)`, and should list no `Checkpoint`.
        at_steps: The steps after which to interrupt. By default they are the first, the first
            epoch's end, the middle, the last epoch's start and the last but one.
    """
    if not callable(build):
        raise ConfigurationError(
            f"`check_resume` got {build!r:.60}, but a resumed run needs new objects. Pass a "
            "function that builds them and returns `(trainer, model, train)`."
        )
    with Trainer(autoload=False).preserve_random():
        whole = _Attempt(build)
        whole.run()
        for point in _points(whole, at_steps):
            _check_point(build, whole, point)


class _Killed(BaseException):
    """Ends a fit as a kill would."""


class _Attempt:
    """One fit of the job, with a record of its batches, its losses and its save points."""

    def __init__(self, build: Callable[[], Any], kill_at: int | None = None) -> None:
        seed_everything(0)
        self.parts = _read_parts(build())
        self.events: dict[str, object] = {}
        self.points: list[tuple[int, int, int]] = []  # Each is a step, an epoch and a batch.
        self.saved = b""
        self.outcome: Outcome = {}
        self._kill_at = kill_at

    def run(self, saved: bytes = b"") -> None:
        trainer, model, train, val, optimizers = (self.parts.get(name) for name in _PARTS)
        assert trainer is not None
        for listener in (self.batch_start, self.batch_end, self.save_point):
            trainer.on(listener.__name__)(listener)
        if saved:
            trainer.load_state_dict(pickle.loads(saved))
        with contextlib.suppress(_Killed):
            trainer.fit(model, train, val, optimizers=optimizers)
            self.outcome = read_training(trainer)

    def batch_start(self, trainer: Trainer, batch: Any, batch_idx: int) -> None:
        self.events[f"batch {batch_idx} of epoch {trainer.progress.epoch}"] = _contents(batch)

    def batch_end(self, trainer: Trainer, batch_idx: int, output: Mapping[str, Any]) -> None:
        name = f"the loss of batch {batch_idx} of epoch {trainer.progress.epoch}"
        self.events[name] = repr(output["loss"].tolist()) if "loss" in output else None

    def save_point(self, trainer: Trainer, stopping: bool) -> None:
        if len(self.points) == self._kill_at:
            self.saved = pickle.dumps(trainer.state_dict())
            raise _Killed
        if not stopping:
            progress = trainer.progress
            self.points.append((progress.step, progress.epoch, progress.batch_idx))

    def first_difference(self, whole: "_Attempt") -> tuple[str, str] | None:
        """Return what differs first from the whole run, and the likely remedy."""
        for name, value in self.events.items():
            if name.startswith("batch") and value != whole.events.get(name):
                return f"{name} holds other data", _DATA_ADVICE
            if value != whole.events.get(name):
                return f"{name} is {value}, not {whole.events.get(name)}", _STATE_ADVICE
        for key in differences(whole.outcome, self.outcome):
            found, expected = self.outcome.get(key), whole.outcome.get(key)
            return f"the final {key[1]} is {found!r:.80}, not {expected!r:.80}", _STATE_ADVICE
        return None


def _contents(value: Any, depth: int = 3) -> int:
    """Return a number that stands for a batch's values, those in its objects' attributes too."""
    found: list[object] = []
    for leaf in nested.leaves(value):
        if isinstance(leaf, Tensor):
            pieces = leaf.unbind() if leaf.is_nested else [leaf.to_dense()]
            found += [(piece.shape, *map(Tensor.tolist, checksums([piece]))) for piece in pieces]
        elif isinstance(leaf, (bool, int, float, str, bytes)) or hasattr(leaf, "tolist"):
            found.append(leaf.tolist() if hasattr(leaf, "tolist") else leaf)
        elif depth and hasattr(leaf, "__dict__") and not callable(leaf):
            found.append(_contents(vars(leaf), depth - 1))
    return hash(repr(found))


def _read_parts(built: Any) -> dict[str, Any]:
    listed = isinstance(built, (list, tuple)) and len(built) <= len(_PARTS)
    parts = dict(zip(_PARTS, built, strict=False)) if listed else built
    named = isinstance(parts, Mapping) and set(_PARTS[:3]) <= parts.keys() <= set(_PARTS)
    if not (named and isinstance(parts["trainer"], Trainer)):
        raise ConfigurationError(
            f"`check_resume`'s function returned {built!r:.80}. It must return `(trainer, model, "
            f"train)`, or a dict with those keys. It may add {_PARTS[3:]}."
        )
    if "checkpoint" in parts["trainer"].plugins:
        raise ConfigurationError(
            "`check_resume` saves and resumes by itself, and would write into your run's folder. "
            "Leave `Checkpoint` out of the trainer that it is given."
        )
    return dict(parts)


def _points(whole: _Attempt, steps: Iterable[int] | None) -> list[int]:
    points = whole.points
    if steps is not None:
        last_of = {step: at for at, (step, _, _) in enumerate(points)}
        if not (steps := list(steps)) or not last_of.keys() >= set(steps):
            raise ConfigurationError(
                f"at_steps={steps} is not allowed. Give steps before the run's last, which are "
                f"from 1 to {max(last_of, default=0)}."
            )
        return [last_of[step] for step in steps]
    if not points:
        raise AssertionError("The run is too short to be interrupted. Give it two steps or more.")
    starts = [at for at, (_, _, batch_idx) in enumerate(points) if not batch_idx]
    return sorted({0, *starts[:1], len(points) // 2, *starts[-1:], max(0, len(points) - 2)})


def _check_point(build: Callable[[], Any], whole: _Attempt, point: int) -> None:
    first = _Attempt(build, kill_at=point)
    for name in ("trainer", "model"):
        if first.parts[name] is whole.parts[name]:
            raise AssertionError(
                f"The function returned the same {name} twice, which would hide a state that is "
                "not saved. Build a new one in each call."
            )
    first.run()
    first.outcome = whole.outcome
    if (found := first.first_difference(whole)) or not first.saved:
        difference = found[0] if found else "one is shorter"
        raise AssertionError(
            f"Two runs from one seed differ before any interruption: {difference}. Seed every "
            "generator, and keep no state in a global or a class attribute."
        )
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        resumed = _Attempt(build)
        resumed.run(first.saved)
    if found := resumed.first_difference(whole):
        step, epoch, batch_idx = whole.points[point]
        told = [f" trainbus warned: {w.message}" for w in said if "resum" in str(w.message)]
        raise AssertionError(
            f"Resumed at step {step} (epoch {epoch}, batch {batch_idx}), {found[0]}. {found[1]}"
            + "".join(told[:1])
        )
