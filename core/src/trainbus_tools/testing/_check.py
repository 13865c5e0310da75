"""`check_plugin`."""

import contextlib
import dataclasses
import functools
import inspect
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from trainbus import options
from trainbus._api.trainer import Trainer
from trainbus._bus.discovery import AVAILABLE, Catalogue
from trainbus._errors import ConfigurationError
from trainbus._markers import PROVIDES
from trainbus._state.rng import seed_everything
from trainbus._traits import Traits
from trainbus.inspection import is_sharded, plain_name
from trainbus_tools.testing import _ranks
from trainbus_tools.testing._counters import Auditor
from trainbus_tools.testing._outcome import Outcome, close, differences, read_outcome
from trainbus_tools.testing._run import Batch, Run
from trainbus_tools.testing._strategies import runs
from trainbus_tools.testing._subject import Subject

__tracebackhide__ = True  # pytest shows the author the message, and not our source

# What generated runs are bound to be told.
_EXPECTED = "`training_step` returned None|This fit applied no update|BatchNorm sees only"
_RANK_TIMEOUT = 60.0


def check_plugin(
    factory: Callable[[], object],
    *,
    examples: int = 20,
    model: Callable[[], nn.Module] | None = None,
    data: Callable[[], Iterable[Any]] | None = None,
    ranks: int = 1,
) -> None:
    """Raise `AssertionError` unless a plugin keeps the counters right and resumes exactly.

    It trains `TinyModel` in a few fixed runs and `examples` generated ones, the same each time.
    Each is interrupted, resumed with a new plugin, and compared with the whole run. A plugin may
    refuse a run, with `ConfigurationError` before the first batch, but not all. It warns if the
    result depends on the plugin's place in the list beside `ClipGradients`.

    Args:
        factory: Returns a new plugin, or a list with the plugins that it requires. It is called
            in an empty temporary working directory, which a resumed run inherits.
        examples: How many runs to generate.
        model: Returns a new `trainbus.Module` to train in place of `TinyModel`. It needs `data`.
        data: Returns new training data of a few batches.
        ranks: How many processes train, under DDP. If a process group of that size exists, call
            this on each of its ranks. Otherwise the processes are started here.
    """
    if not callable(factory):
        raise ConfigurationError(
            f"`check_plugin` got {factory!r}, but a resumed run needs a new plugin. Pass the "
            "class, or a function such as `lambda: MyPlugin(...)`."
        )
    options.count(least=1).check(examples, "examples")
    subject, catalogue = Subject(model, data, ranks), Catalogue()
    catalogue.find("optim")
    catalogue.find("resume")
    if ranks > 1:
        catalogue.find("ddp")
    check = functools.partial(_check_all, factory, subject, _generate(examples))
    if ranks == 1 or (dist.is_initialized() and dist.get_world_size() == ranks):
        check()
    else:
        _ranks.launch(check, ranks, [factory, model, data])


def _generate(examples: int) -> list[tuple[Run, int]]:
    """Return some runs, each with a place at which to interrupt it."""
    # Not at the top: `_strategies` goes first, and says what to install if this is missing.
    from hypothesis import HealthCheck, Phase, given, settings, strategies  # noqa: PLC0415

    cases = []

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(runs(), strategies.integers(0, 30))
    def generated(run: Run, cut: int) -> None:
        # A plugin may rightly complain of a fit that is too short ever to validate.
        cases.append((dataclasses.replace(run, validate_every=run.validate_every and 1), cut))

    with Trainer(autoload=False, device="cpu").preserve_random():
        generated()
    return cases


def _check_all(
    factory: Callable[[], object], subject: Subject, generated: Sequence[tuple[Run, int]]
) -> None:
    installed, checker = Catalogue().names(AVAILABLE), _Checker(factory, subject)
    uneven = Run(
        batches=(Batch(2, 3), Batch(), Batch(fate="overflows"), Batch(fate="skipped"), Batch(1)),
        accumulate={0: 2, 2: 3} if "accumulate" in installed else {},
        optimizers=("adam",),
        guard="skip",
        validate_every=2,
    )
    with Trainer(autoload=False, device="cpu").preserve_random(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _EXPECTED)
        checker.check(Run(), [7, 5], on_disk="checkpoint" in installed)  # mid-epoch, and an end
        checker.check(uneven, [5])
        if subject.model is None:
            checker.check(Run(manual=True, epochs=2), [7])
        for run, cut in _ranks.gather(generated, subject.ranks)[0]:
            checker.check(run, [cut])
        if not checker.resumed:
            cause = f"It refused them: {checker.refusal}" if checker.refusal else "It stopped them."
            raise AssertionError(
                f"No run could be interrupted, so the plugin is unchecked. {cause}"
            )
        checker.check_order()


class _Killed(BaseException):
    """Ends a fit as a kill would."""


class _Interrupter:
    """A plugin that counts save points, and at number `cut` takes the state and ends the fit."""

    name = "check_plugin's interruption"

    def __init__(self, cut: int | None = None) -> None:
        self.cut, self.points, self.place = cut, 0, ""
        self.state: Any = None

    def fork(self) -> None:
        """Stay out of scratch runs."""

    def save_point(self, trainer: Trainer, stopping: bool) -> None:
        if stopping:
            return
        if self.points == self.cut:
            progress, state = trainer.progress, trainer.state_dict()
            self.place = (
                f"step {progress.step} (epoch {progress.epoch}, batch {progress.batch_idx})"
            )
            try:
                self.state = pickle.loads(pickle.dumps(state))
            except Exception as error:
                raise _unsavable(error) from error
            raise _Killed
        self.points += 1


class _Checker:
    def __init__(self, factory: Callable[[], object], subject: Subject) -> None:
        self.resumed, self.refusal = 0, ""
        self._factory, self._subject = factory, subject
        self._accepted: Run | None = None  # It is the first run that the plugin has trained.
        self._unordered: list[str] = []  # These transform gradients, and declare no order.
        self._last: list[Any] = []
        self._names: list[str] = []

    def check(self, run: Run, cuts: Sequence[int], *, on_disk: bool = False) -> None:
        auditor, counter = Auditor(), _Interrupter()
        try:
            with self._new_folder():
                whole = self._fit(run, [auditor, counter])
            self._accepted = self._accepted or run
            for cut in cuts if counter.points else ():
                self._check_resume(run, whole, cut % counter.points)
            if on_disk and "checkpoint" not in self._names:
                self._check_saving(run)
        except Exception as error:
            if isinstance(error, ConfigurationError) and not auditor.began:
                self.refusal = self.refusal or str(error)
                return
            error.add_note(f"check_plugin: in {run}")
            raise

    def check_order(self) -> None:
        """Warn if listing the plugin before `ClipGradients` and after it give different results."""
        if self._accepted is None or not self._unordered:
            return
        run, outcomes = dataclasses.replace(self._accepted, clip=False), []
        for first in (True, True, False):
            clip = [Catalogue().load("clip-gradients")(norm=0.1)]
            with self._new_folder():
                try:
                    outcomes.append(self._fit(run, [] if first else clip, ahead=clip * first))
                except ConfigurationError:
                    return  # The plugin brings a ClipGradients of its own, or refuses one.
        after, again, before = outcomes
        varying = set(differences(after, again))
        for key in differences(after, before):
            if key not in varying and not close(after.get(key), before.get(key)):
                warnings.warn(
                    f"The result depends on whether {self._unordered[0]!r} is listed before or "
                    f"after ClipGradients: {key[1]} differs. Say which is meant, with `before = "
                    '("clip-gradients",)` or `after = ("clip-gradients",)`.',
                    stacklevel=4,
                )
                return

    def _check_resume(self, run: Run, whole: Outcome, cut: int) -> None:
        interrupter = _Interrupter(cut)
        with self._new_folder():
            with contextlib.suppress(_Killed):
                self._fit(run, [interrupter])
            resumed = self._fit(run, [], interrupter.state)
        self.resumed += 1
        differing = differences(whole, resumed)
        if interrupter.state is not None and all(part == "private" for part, _ in differing):
            return
        # What differs between two whole runs, such as a time, cannot be expected of a resumed one.
        with self._new_folder():
            varying = differences(whole, self._fit(run, []))
        if interrupter.state is None or any(part == "training" for part, _ in varying):
            raise AssertionError(
                "Two runs from one seed trained differently, so no resume can be exact. Draw "
                "random numbers from torch's global stream or from a seeded generator, and keep "
                "nothing in a class attribute, a global, or a file outside the working directory."
            )
        differing = [key for key in differing if key not in varying]
        if shown := [key for key in differing if key[0] != "private"]:
            raise AssertionError(
                f"Resumed at {interrupter.place}, the run ends with {shown[0][1]} = "
                f"{resumed.get(shown[0])!r:.80}, but uninterrupted with {whole.get(shown[0])!r:.80}"
                f". {self._advice(differing)}"
            )

    def _check_saving(self, run: Run) -> None:
        with self._new_folder():
            checkpoint = Catalogue().load("checkpoint")("check_plugin", every_steps=8)
            try:
                self._fit(run, [checkpoint])
            except ConfigurationError as error:
                if "cannot hold" in str(error):
                    raise _unsavable(error) from error
                self.refusal = self.refusal or str(error)

    def _fit(
        self, run: Run, extra: Sequence[object], state: Any = None, ahead: Sequence[object] = ()
    ) -> Outcome:
        seed_everything(0)
        made = self._factory()
        plugins = list(made) if isinstance(made, (list, tuple)) else [made]
        if any(p is q for p in plugins if not _is_shared(p) for q in self._last):
            raise AssertionError(
                "The factory returned the same plugin twice, which would hide a state that is not "
                "saved. Build a new one in each call, as `lambda: MyPlugin(...)` does."
            )
        self._last = plugins
        trainer = self._trainer(run, [*ahead, *plugins, *extra])
        self._names = [
            name
            for name, active in trainer.plugins.items()
            if any(p is active or (isinstance(p, str) and p == name) for p in plugins)
        ]
        if len(self._names) < max(len(plugins), 1):
            raise AssertionError(
                f"The factory returned {made!r}, which the trainer left out. Return a plugin that "
                "TRAINBUS_DISABLE does not name."
            )
        if state is not None:
            trainer.load_state_dict(state)
        self._subject.fit(trainer, run)
        listening = {one.plugin for one in trainer.listeners("transform_gradients")}
        self._unordered = [
            name
            for name in self._names
            if name in listening and not _declares_order(trainer.plugins[name])
        ]
        outcome, *others = _ranks.gather(read_outcome(trainer, self._names), self._subject.ranks)
        for rank, other in enumerate(others, 1):
            _check_alike(trainer, outcome, other)
            outcome |= {(part, f"{path} on rank {rank}"): v for (part, path), v in other.items()}
        return outcome  # type: ignore[no-any-return]

    def _trainer(self, run: Run, plugins: Sequence[object]) -> Trainer:
        """Leave out the run's accumulation, and DDP, if the plugins do that work themselves."""
        strategy = []
        if self._subject.ranks > 1 and not any(_provides(p, "join_ranks") for p in plugins):
            strategy = [Catalogue().load("ddp")(timeout=_RANK_TIMEOUT)]
        if any(_provides(p, hook) for p in plugins for hook in ("window_size", "window_full")):
            run = dataclasses.replace(run, accumulate={})
        trainer = run.trainer([*strategy, *plugins])
        if self._subject.ranks > 1:
            # DDP rounds a window of a new weight differently if anyone listens here, and the
            # auditor, which only some of the runs have, does.
            trainer.on("after_backward")(lambda: None)
        return trainer

    @contextlib.contextmanager
    def _new_folder(self) -> Iterator[None]:
        """Work in an empty folder, which the ranks share."""
        with tempfile.TemporaryDirectory() as own:
            with contextlib.chdir(_ranks.gather(own, self._subject.ranks)[0]):
                yield
            _ranks.gather(None, self._subject.ranks)

    def _advice(self, differing: Sequence[tuple[str, str]]) -> str:
        held = [path for part, path in differing if part in ("attribute", "private")]
        lost = ", ".join(dict.fromkeys(path.partition("[")[0] for path in held))
        advice = f"These attributes differ: {lost}. " if lost else ""
        if not any(hasattr(plugin, "state_dict") for plugin in self._last):
            advice += "The plugin has a state, but no `state_dict` and `load_state_dict`. Add them."
        else:
            advice += (
                "Check that `state_dict` returns all that changes during a run, that "
                "`load_state_dict` puts it all back, and that `fit_start`, which follows it, "
                "resets none of it (`start_over` is the hook for that)."
            )
        if all(part in ("attribute", "private") for part, _ in differing):
            advice += " If an attribute is meant to start afresh, begin its name with `_`."
        return advice


def _check_alike(trainer: Trainer, first: Outcome, other: Outcome) -> None:
    """Hold another rank's parameters to rank 0's, unless they are meant to differ."""
    if trainer.provider("local_update"):
        return
    for name, parameter in trainer.model.named_parameters():
        key = "training", f"model[{plain_name(name)!r}]"
        if not is_sharded(parameter) and repr(first.get(key)) != repr(other.get(key)):
            raise AssertionError(
                f"The ranks end with different values of {name}. Each rank has its own batches and "
                "random streams, so change weights and finished gradients alike on all: draw from "
                "a generator with one seed, and agree with `trainer.reduce` or `trainer.broadcast`."
            )


def _provides(plugin: object, hook: str) -> bool:
    target = Catalogue().load(plugin) if isinstance(plugin, str) else plugin
    companions = getattr(target, "companions", ())
    listed = companions if isinstance(companions, (list, tuple)) else [companions]
    marked = hasattr(getattr(target, hook, None), PROVIDES)
    return marked or any(_provides(companion, hook) for companion in listed)


def _declares_order(plugin: object) -> bool:
    declared = getattr(plugin, "before", ()) or getattr(plugin, "after", ())
    return bool(declared) or Traits.of(plugin).order_free


def _is_shared(plugin: object) -> bool:
    return plugin is None or isinstance(plugin, str) or inspect.ismodule(plugin)


def _unsavable(error: Exception) -> AssertionError:
    return AssertionError(
        "The plugin's state cannot be saved. Let `state_dict` return only tensors, numbers, "
        f"strings and containers of them. The error was: {error}"
    )
