"""`check_plugin`."""

import contextlib
import dataclasses
import inspect
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainbus import options
from trainbus._api.trainer import Trainer
from trainbus._bus.discovery import AVAILABLE, Catalogue
from trainbus._errors import ConfigurationError
from trainbus._state.rng import seed_everything
from trainbus_tools.testing._counters import Auditor
from trainbus_tools.testing._model import TinyModel, samples
from trainbus_tools.testing._outcome import Outcome, differences, read_outcome
from trainbus_tools.testing._run import Batch, Run
from trainbus_tools.testing._strategies import runs

__tracebackhide__ = True  # pytest shows the author the message, and not our source

# What generated runs are bound to be told.
_EXPECTED = "`training_step` returned None|This fit applied no update"


def check_plugin(factory: Callable[[], object], *, examples: int = 20) -> None:
    """Raise `AssertionError` unless a plugin keeps the counters right and resumes exactly.

    It trains `TinyModel` in a few fixed runs and `examples` generated ones, the same each time.
    Each is interrupted, resumed with a new plugin, and compared with the whole run. A plugin may
    refuse a run, with `ConfigurationError` before the first batch, but not all.

    Args:
        factory: Returns a new plugin, or a list with the plugins that it requires. It is called
            in an empty temporary working directory, which a resumed run inherits.
        examples: How many runs to generate.
    """
    # Not at the top: `_strategies` goes first, and says what to install if this is missing.
    from hypothesis import HealthCheck, Phase, given, settings, strategies  # noqa: PLC0415

    if not callable(factory):
        raise ConfigurationError(
            f"`check_plugin` got {factory!r}, but a resumed run needs a new plugin. Pass the "
            "class, or a function such as `lambda: MyPlugin(...)`."
        )
    options.count(least=1).check(examples, "examples")
    catalogue = Catalogue()
    catalogue.find("optim")
    installed, checker = catalogue.names(AVAILABLE), _Checker(factory)

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # the runs are small already, and shrinking takes a minute
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(runs(), strategies.integers(0, 30))
    def generated(run: Run, cut: int) -> None:
        # A plugin may rightly complain of a fit that is too short ever to validate.
        checker.check(dataclasses.replace(run, validate_every=run.validate_every and 1), [cut])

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
        checker.check(Run(manual=True, epochs=2), [7])
        generated()
    if not checker.resumed:
        cause = f"It refused them: {checker.refusal}" if checker.refusal else "It stopped them."
        raise AssertionError(f"No run could be interrupted, so the plugin is unchecked. {cause}")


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
    def __init__(self, factory: Callable[[], object]) -> None:
        self.resumed, self.refusal = 0, ""
        self._factory = factory
        self._last: list[Any] = []
        self._names: list[str] = []

    def check(self, run: Run, cuts: Sequence[int], *, on_disk: bool = False) -> None:
        auditor, counter = Auditor(), _Interrupter()
        try:
            with _new_folder():
                whole = self._fit(run, [auditor, counter])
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

    def _check_resume(self, run: Run, whole: Outcome, cut: int) -> None:
        interrupter = _Interrupter(cut)
        with _new_folder():
            with contextlib.suppress(_Killed):
                self._fit(run, [interrupter])
            resumed = self._fit(run, [], interrupter.state)
        self.resumed += 1
        differing = differences(whole, resumed)
        if interrupter.state is not None and all(part == "private" for part, _ in differing):
            return
        # What differs between two whole runs, such as a time, cannot be expected of a resumed one.
        with _new_folder():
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
        with _new_folder():
            checkpoint = Catalogue().load("checkpoint")("check_plugin", every_steps=8)
            try:
                self._fit(run, [checkpoint])
            except ConfigurationError as error:
                if "cannot hold" in str(error):
                    raise _unsavable(error) from error
                self.refusal = self.refusal or str(error)

    def _fit(self, run: Run, extra: Sequence[object], state: Any = None) -> Outcome:
        seed_everything(0)
        made = self._factory()
        plugins = list(made) if isinstance(made, (list, tuple)) else [made]
        if any(p is q for p in plugins if not _is_shared(p) for q in self._last):
            raise AssertionError(
                "The factory returned the same plugin twice, which would hide a state that is not "
                "saved. Build a new one in each call, as `lambda: MyPlugin(...)` does."
            )
        self._last = plugins
        trainer, model = run.trainer([*plugins, *extra]), TinyModel(run)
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
        trainer.fit(model, model.data(), [samples(99, 2)])
        return read_outcome(trainer, self._names)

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


@contextlib.contextmanager
def _new_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def _is_shared(plugin: object) -> bool:
    return plugin is None or isinstance(plugin, str) or inspect.ismodule(plugin)


def _unsavable(error: Exception) -> AssertionError:
    return AssertionError(
        "The plugin's state cannot be saved. Let `state_dict` return only tensors, numbers, "
        f"strings and containers of them. The error was: {error}"
    )
