import json

import pytest

from api.surface import SNAPSHOT, breaks, current, extended, generations


def test_nothing_that_was_released_is_gone_or_changed():
    surface = current()
    for released in generations(json.loads(SNAPSHOT.read_text())):
        assert breaks(released, surface) == []


def test_the_snapshot_has_all_that_is_public():
    snapshot = json.loads(SNAPSHOT.read_text())
    assert extended(snapshot, current()) == snapshot, "run tests/api/surface.py"


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (None, "is gone"),
        (["a", "*c=2"], "has lost b"),
        (["a", "x=0", "b=1", "*c=2"], "has moved b"),
        (["a", "*b=1", "*c=2"], "has moved b"),
        (["a", "b=5", "*c=2"], "has changed the default of b"),
        (["a", "b=1", "*c"], "has changed the default of *c"),
        (["a", "b=1", "*c=2", "*d"], "now requires *d"),
        (["a=0", "b=1", "x=0", "c=2", "**more"], None),
    ],
)
def test_a_break_is_told_from_an_addition(new, fault):
    found = breaks({"f": ["a", "b=1", "*c=2"]}, {} if new is None else {"f": new})
    assert found == ([f"f {fault}"] if fault else [])
