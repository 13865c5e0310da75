import contextlib
import functools
import itertools
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plugins.checkpoint.staged import OPTIMIZERS, Script, Stage
from properties.runs import runs
from properties.subject import HOOKS, Subject
from support import Killed
from trainbus_checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:`training_step` returned None",
    "ignore:This fit applied no update",
    "ignore:The validation data was never used",
)


def kill_at(hook, count):
    calls = itertools.count(1)

    def action(name):
        if name == hook and next(calls) == count:
            raise Killed

    return action


@given(
    runs(),
    st.lists(st.tuples(st.sampled_from(HOOKS), st.integers(1, 6)), min_size=1, max_size=2),
    st.none() | st.integers(1, 2),
    st.integers(0, 999),
)
def test_a_run_killed_at_any_hook_resumes_bit_for_bit(run, kills, every_steps, order):
    whole = Subject(run, watched=False)
    expected = whole.fit()
    with tempfile.TemporaryDirectory() as folder:
        for attempt, kill in enumerate([*kills, (None, 0)]):
            subject = Subject(
                run, order + attempt, [Checkpoint(folder, every_steps=every_steps, resume=True)]
            )
            subject.action = kill_at(*kill)
            with contextlib.suppress(Killed):
                metrics = subject.fit()
    assert all(map(torch.equal, subject.model.w, whole.model.w))
    assert metrics == expected
    assert subject.trainer.progress == whole.trainer.progress
    torch.testing.assert_close(
        *(s.trainer.state_dict()["plugins"]["weight-average"] for s in (subject, whole)),
        rtol=0,
        atol=0,
    )


STAGES = st.builds(
    Stage,
    st.integers(2, 3),
    st.none() | st.sampled_from(list(OPTIMIZERS)),
    st.booleans(),
    st.booleans(),
)
SCRIPTS = st.builds(
    Script,
    st.lists(STAGES, min_size=1, max_size=3).map(tuple),
    st.sampled_from(["epochs", "steps", "mix"]),
    st.integers(1, 2),
)
KILLS = st.tuples(
    st.sampled_from(["tune", "batch_start", "step_end", "evaluation_end", "save_point", "fit_end"]),
    st.integers(1, 6),
)


@settings(max_examples=max(1, settings().max_examples // 4))
@given(SCRIPTS, st.lists(KILLS, min_size=1, max_size=3), st.none() | st.integers(1, 2))
def test_a_script_of_stages_steps_and_mixes_resumes_bit_for_bit(script, kills, every_steps):
    expected = script.run(script.trainer([]))
    with tempfile.TemporaryDirectory() as folder:
        for hook, count in [*kills, ("tune", 0)]:
            trainer = script.trainer([Checkpoint(folder, every_steps=every_steps, resume=True)])
            trainer.on(hook)(functools.partial(kill_at(hook, count), hook))
            with contextlib.suppress(Killed):
                found = script.run(trainer)
    assert found == expected
