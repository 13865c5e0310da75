"""The manual says what the product does."""

import re
import runpy
import sys
import types

import pytest

import trainbus as tb
from support import ROOT
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLLOWED = ("plain-loop", "resuming", "faster", "debugging")  # test_guides.py runs these.
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore:`training_step` returned None|This fit applied no update")
@pytest.mark.filterwarnings("ignore:Secure RNG turned off|Full backward hook is firing")  # opacus
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if BLOCK.search(p.read_text()) and p.stem not in FOLLOWED],
    ids=lambda page: page.stem,
)
def test_a_pages_code_runs_in_order(page, tmp_path, monkeypatch):
    text, script = page.read_text(), types.ModuleType("manual_page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback finds the line
        exec(compile(padding + block[1], page, "exec"), vars(script))
    for name, function in list(vars(script).items()):
        if name.startswith("test_"):
            function()


def test_the_hook_reference_is_current_and_has_every_hook(tmp_path):
    writer, page = (
        runpy.run_path(ROOT / "docs/write_hooks.py"),
        (ROOT / "docs/hooks.md").read_text(),
    )
    assert page.partition(writer["MARK"])[2] == writer["reference"](), "run docs/write_hooks.py"
    hooks = vars(tb.Trainer([Checkpoint(tmp_path), DDP()]).hook)
    assert sorted(re.findall(r"^### (\w+)\n\n.*, \w+\. (?!None)", page, re.MULTILINE)) == sorted(
        hooks
    )


def test_the_reference_of_classes_and_options_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    writer = runpy.run_path(ROOT / "docs/write_reference.py")
    page = (ROOT / "docs/reference.md").read_text()
    assert page == writer["reference"](), "run docs/write_reference.py"
    assert 'Its entry point is `"checkpoint"`.' in page
    assert "| `keep` | `2` | How many of the best to keep" in page
    assert "Args:" not in page
    assert "#### Trainer.fit\n\n| Option | Default | Meaning |\n|---|---|---|\n| `model` |" in page
