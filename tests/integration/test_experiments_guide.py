"""The guide to experiments, command by command, on a copy of its example."""

import re
import shlex
import shutil

import pytest

from support import ROOT, run_python

GUIDE = (ROOT / "docs/guides/experiments.md").read_text()


@pytest.mark.slow
def test_the_guides_commands_lead_from_a_config_to_the_best_model_in_a_new_process(tmp_path):
    folder = shutil.copytree(ROOT / "examples/experiments", tmp_path / "experiments")
    blocks = re.findall(r"^```sh\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    printed = {}
    for program, *words in map(shlex.split, lines):
        if program in ("trainbus", "python"):
            expanded = [path for word in words if "*" in word for path in sorted(folder.glob(word))]
            given = [word for word in words if "*" not in word]
            start = ["-m", "trainbus"] * (program == "trainbus")
            printed[words[0]] = run_python(*start, *given[:1], *expanded, *given[1:], cwd=folder)
    assert printed.keys() >= {"fit", "test", "search.py", "compare", "plot", "use_best.py"}
    assert not any("Warning" in done.stderr for done in printed.values())
    rows = [line.split() for line in printed["compare"].stdout.splitlines()[1:]]
    assert {row[1] for row in rows} == {"finished", "pruned"}
    assert [float(row[-1]) for row in rows] == sorted(float(row[-1]) for row in rows)
    loss = float(printed["use_best.py"].stdout.split()[-1])
    assert loss == pytest.approx(float(rows[0][-1]), abs=1e-4)


def test_the_guide_shows_the_examples_own_files():
    for name in ("config.yaml", "use_best.py"):
        text = (ROOT / "examples/experiments" / name).read_text()
        assert text.rpartition('"""\n\n')[2] in GUIDE
