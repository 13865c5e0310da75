import contextlib
import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from properties.checks import check_all, check_trackers, check_updates, check_weights
from properties.runs import Expected, runs
from properties.subject import HOOKS, Subject
from support import assert_same_weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:`training_step` returned None",
    "ignore:This fit applied no update",
    "ignore:The validation data was never used",
    "ignore:`fit` has nothing",
)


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
