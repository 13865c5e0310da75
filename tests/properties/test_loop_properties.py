import contextlib
import dataclasses
import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from properties.runs import Expected, runs
from properties.subject import HOOKS, Subject
from support import assert_same_weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:`training_step` returned None",
    "ignore:This fit applied no update",
    "ignore:`fit` has nothing",
)

LETTERS = {
    "transfer_batch": "t",
    "batch_start": "[",
    "training_step": "f",
    "before_zero_grad": "y",
    "optimizer_zero_grad": "z",
    "before_backward": "a",
    "scale_loss": "l",
    "backward": "b",
    "after_backward": "c",
    "sync_gradients": "S",
    "prepare_gradients": "P",
    "transform_gradients": "T",
    "before_optimizer_step": "B",
    "optimizer_step": "O",
    "after_optimizer_step": "A",
    "batch_end": "]",
    "step_end": ".",
}
FIRST, LATER, GRADIENTS = "f(?:yz)+(?:albc)?", "f(?:albc)?", "S+(?:P*|P+T+B+)"
UPDATE = f"{GRADIENTS}(?:{FIRST}(?:{LATER})*{GRADIENTS})*(?:O?A)+"
OTHERS = f"(?:{FIRST}(?:{LATER})*{UPDATE})*"
WINDOW = rf"t\[{FIRST}(?:\]t\[{LATER})*{UPDATE}{OTHERS}\]\."


def check_trackers(subject):
    """1. Stages are ordered, never go back, and are equal between windows."""
    for between, _, trackers in subject.counts:
        for ready, started, completed, *_ in trackers:
            assert ready >= started >= completed, "property 1"
            assert not between or ready == completed, "property 1"
    for (_, step, old), (_, next_step, new) in itertools.pairwise(subject.counts):
        assert next_step >= step, "property 1"
        for before, after in zip(old, new, strict=False):
            assert all(a >= b for a, b in zip(after, before, strict=True)), "property 1"


def check_hooks(subject, expected):
    """2. Each batch drawn starts and ends once, with the hooks in their order."""
    events = [(hook, index) for hook, stage, index in subject.events if stage == "train"]
    drawn = [index for window in expected.windows for index in window]
    for hook in ("batch_start", "batch_end"):
        assert [index for name, index in events if name == hook] == drawn, "property 2"
    spelled = re.findall(r"[^.]*\.|[^.]+", "".join(LETTERS.get(hook, "") for hook, _ in events))
    assert [word.count("[") for word in spelled] == list(map(len, expected.windows)), "property 2"
    assert all(re.fullmatch(WINDOW, word) for word in spelled), f"property 2: {spelled}"


def check_zeroings(subject, expected):
    """3. One zeroing for each window and optimizer, and one for each replay."""
    trainer = subject.trainer
    wanted = len(expected.windows) * len(trainer.optimizers) + expected.replays
    real = sum(optimizer.zeroings for optimizer in trainer.optimizers)
    assert trainer.progress.zero_grad.completed == real == wanted, "property 3"


def check_updates(subject, expected=None):
    """4. Attempts are applied or skipped; applied ones are the real steps and scheduler steps."""
    trainer = subject.trainer
    for counters, optimizer, schedule in zip(
        trainer.progress.optimizers, trainer.optimizers, trainer.schedulers, strict=True
    ):
        steps = counters.step
        assert steps.completed == steps.applied + steps.skipped, "property 4"
        assert steps.applied == optimizer.steps == schedule.scheduler.last_epoch, "property 4"
        if expected is not None:
            assert steps.completed == len(expected.windows), "property 4"
            assert steps.applied == trainer.progress.step == expected.steps, "property 4"


def check_weights(subject, expected):
    """5. The weights are the large-batch plain loop's."""
    torch.testing.assert_close(
        list(subject.model.w),
        list(expected.w),
        rtol=0,
        atol=1e-10,
        msg=lambda m: f"property 5: {m}",
    )


def check_all(subject, expected):
    check_trackers(subject)
    check_hooks(subject, expected)
    check_zeroings(subject, expected)
    check_updates(subject, expected)
    check_weights(subject, expected)


@given(runs(), st.integers(0, 999))
def test_a_run_does_what_the_plain_loop_does(run, order):
    subject = Subject(run, order)
    subject.fit()
    check_all(subject, Expected(run))


@given(runs(), st.integers(1, 999))
def test_plugin_order_and_listeners_change_no_bit(run, order):
    bare, shuffled = Subject(run, watched=False), Subject(run, order)
    assert bare.fit() == shuffled.fit(), "property 6"
    assert all(map(torch.equal, bare.model.w, shuffled.model.w)), "property 6"


def on_nth(count, hook, act):
    calls = itertools.count(1)
    return lambda name: act() if name == hook and next(calls) == count else None


@given(runs(), st.sampled_from(HOOKS), st.integers(1, 4))
def test_a_stop_at_any_hook_falls_between_windows_and_loses_nothing(run, hook, count):
    subject, stopped = Subject(run), []

    def stop():
        subject.trainer.stop()
        done = sum(event[0] == "window_end" for event in subject.events)
        stopped.append((done, subject.trainer.window is not None))

    subject.action = on_nth(count, hook, stop)
    subject.fit()
    ran = sum(event[0] == "step_end" for event in subject.events)
    for done, inside in stopped:
        # Three hooks come after the loop has decided to run the next window.
        assert ran <= done + (inside or hook in ("epoch_start", "window_size", "save_point"))
    check_all(subject, Expected(run, ran))
    subject.action = None
    subject.fit()
    check_all(subject, Expected(run))


class Crash(Exception):  # noqa: N818
    pass


def crash_at(subject, hook, count):
    """Fit until the hook's `count`-th call raises. Return whether that tore an update in two."""
    torn = []

    def crash():
        trainer = subject.trainer
        applied = {counters.step.applied for counters in trainer.progress.optimizers}
        stepped = {optimizer.steps for optimizer in trainer.optimizers}
        torn.append(
            trainer.updates.replaying or len(applied | stepped) > 1 < len(trainer.optimizers)
        )
        raise Crash

    subject.action = on_nth(count, hook, crash)
    with contextlib.suppress(Crash):
        subject.fit()
    subject.action = None
    return any(torn)


@given(runs(), st.sampled_from(HOOKS), st.integers(1, 4))
def test_after_an_exception_at_any_hook_the_counters_hold_and_the_fit_carries_on(run, hook, count):
    subject = Subject(run)
    torn = crash_at(subject, hook, count)
    check_trackers(subject)
    check_updates(subject)
    subject.counts.clear()
    subject.fit()
    check_trackers(subject)
    check_updates(subject)
    if not torn:
        check_weights(subject, Expected(run))


class FitValidateFit(RuleBasedStateMachine):
    """However a training is cut into calls, it is the plain loop up to where it stands."""

    @initialize(run=runs(), order=st.integers(0, 999))
    def build(self, run, order):
        self.run = dataclasses.replace(run, epochs=1, max_steps=1)
        self.subject = Subject(self.run, order)
        self.subject.fit()

    @rule(steps=st.integers(0, 3), epochs=st.integers(0, 1))
    def fit_further(self, steps, epochs):
        run, trainer = self.run, self.subject.trainer
        self.run = dataclasses.replace(
            run, epochs=run.epochs + epochs, max_steps=run.max_steps + steps
        )
        trainer.max_epochs, trainer.max_steps = self.run.epochs, self.run.max_steps
        self.subject.fit()

    @rule()
    def validate(self):
        self.subject.trainer.validate(self.subject.model, [0, 0])

    @rule()
    def train_a_fork_on_another_model(self):
        other = Subject(self.run, watched=False)
        events, counts = self.subject.events[:], self.subject.counts[:]
        self.subject.trainer.fork([], max_epochs=1, limit_train_batches=2).fit(
            other.model, other.data
        )
        self.subject.events[:], self.subject.counts[:] = events, counts
        plain = Expected(dataclasses.replace(self.run, epochs=1, limit=2, max_steps=None))
        assert_same_weights(other.model.w, plain.w, 1e-10)

    @invariant()
    def equals_the_plain_loop(self):
        check_all(self.subject, Expected(self.run))


TestFitValidateFit = FitValidateFit.TestCase
TestFitValidateFit.settings = settings(
    max_examples=settings().max_examples // 4, stateful_step_count=6
)
