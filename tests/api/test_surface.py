import json

import pytest

from api.surface import SNAPSHOT, breaks, current, shown_in
from support import ROOT

# Each break since the release, with the words by which the changelog gives its upgrade step.
ANNOUNCED = {}


def test_what_the_released_docs_show_is_unchanged_or_has_an_upgrade_step():
    assert sorted(breaks(json.loads(SNAPSHOT.read_text()), current())) == sorted(ANNOUNCED)
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert [words for words in ANNOUNCED.values() if words not in changelog] == []


def test_a_snapshot_holds_only_what_the_docs_show():
    names = ["trainbus.Trainer.fit", "hook step_end (event)", "commands compare --sort"]
    hidden = ["trainbus.Trainer.nowhere", "trainbus_report.CSVLog.traits", "commands plot --nope"]
    assert list(shown_in(ROOT, dict.fromkeys([*names, *hidden]))) == names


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
