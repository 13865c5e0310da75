import contextlib
import itertools
import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
