"""`trainbus plugins`, `hooks` and `new-plugin`, on distributions laid on the path."""

import itertools
import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import trainbus as tb
from support import write
from trainbus import hookspecs
from trainbus_tools import survey
from trainbus_tools.command import main

SOUND = "class Plugin:\n    def batch_end(self): ...\n"


@pytest.fixture
def lay(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    numbers = itertools.count()

    def distribution(name, source=SOUND, groups=("plugins",), version="1.0"):
        module = f"acme{next(numbers)}"
        write(tmp_path / f"{module}.py", source)
        info = tmp_path / f"{module}-1.0.dist-info"
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: {module}\nVersion: {version}\n")
        points = "".join(f"[trainbus.{group}]\n{name} = {module}:Plugin\n" for group in groups)
        write(info / "entry_points.txt", points)
        sys.path_importer_cache.clear()

    yield distribution
    for number in range(next(numbers)):
        sys.modules.pop(f"acme{number}", None)


@pytest.fixture
def run(capfd):
    def command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capfd.readouterr()

    return command


def by_name(printed):
    return {entry["name"]: entry for entry in json.loads(printed.out)}


def test_plugins_lists_each_entry_point_once_without_building_it(lay, run):
    source = "class Plugin:\n def __init__(self, a): 1 / 0\n def window_loss(self): ...\n"
    lay("mine", source + " def setup(self): ...\n def other(self): ...", ("plugins", "autoload"))
    listed = json.loads(run("plugins", "--json").out)
    names = metadata.entry_points(group="trainbus.plugins").names
    assert [entry["name"] for entry in listed] == sorted(names)
    assert [entry for entry in listed if entry["error"]] == []
    assert [entry["name"] for entry in listed if not entry["hooks"]] == ["lightning"]  # a trainer
    assert listed[sorted(names).index("mine")] == {
        "name": "mine",
        "distribution": "acme0",
        "version": "1.0",
        "autoload": True,
        "entry_point": "acme0:Plugin",
        "hooks": ["setup", "window_loss"],
        "error": None,
    }
    rows = [line.split() for line in run("plugins").out.splitlines()]
    assert ["mine", "acme0", "1.0", "yes", "setup,", "window_loss"] in rows
    assert next(row for row in rows if row[0] == "accumulate")[3] == "no"
    assert "acme0" not in sys.modules


def test_no_broken_plugin_hides_or_spoils_the_listing(lay, run):
    faults = {
        "a-missing": ("import not_there", "not_there"),
        "a-exits": ("raise SystemExit(3)", "SystemExit(3)"),
        "a-crashes": ("import os; os.kill(os.getpid(), 9)", "ended the process"),
        "a-asks": ("input()", "EOFError"),
        "a-mistaken": ("class Plugin:\n def batch_end(self, lose): ...", "asks for `lose`"),
        "a-property": (SOUND + "    after = property(lambda self: 1 / 0)", "ZeroDivisionError"),
        "a-twin": (SOUND, "Two plugins are installed as 'a-twin'"),
        "a-hen": (SOUND + "    after = 'a-egg'", "form a cycle"),
        "a-egg": (SOUND + "    after = 'a-hen'", "form a cycle"),
    }
    for name, (source, _) in faults.items():
        lay(name, source)
    lay("a-twin")
    lay("noisy", "import os; print('hello'); os.write(1, b'from C')\n" + SOUND)
    listed = by_name(run("plugins", "--json"))
    assert {name for name in listed if listed[name]["error"]} == faults.keys()
    for name, (_, told) in faults.items():
        assert told in listed[name]["error"]
    assert listed["noisy"]["hooks"] == ["batch_end"]
    printed = run("hooks", "batch_end")
    assert "noisy" in printed.out
    assert all(repr(name) in printed.err for name in faults)


def test_an_import_that_hangs_is_given_up(lay, run, monkeypatch):
    monkeypatch.setattr(survey, "_PATIENCE", 2.0)
    lay("a-hangs", "import threading; threading.Event().wait()")
    assert "took more than 2 s" in by_name(run("plugins", "--json"))["a-hangs"]["error"]


def test_no_text_of_a_package_steers_the_terminal(lay, run):
    spec = 'import trainbus\nclass Specs:\n @trainbus.hookspec\n def odd(self): "\\x1b[2J"\n'
    lay("a\x1b[1m", spec + SOUND + "    hookspecs = Specs", version="1\x1b[1m")
    lay("b", "import trainbus; raise trainbus.ConfigurationError('\\x1b[2J\\nforged')")
    lay("c\x1b[1m", 'def Plugin(arguments): "\\x1b[2J"', ["commands"])
    lay("d", "raise SystemExit('\\x1b[2J')", ["commands"])
    calls = {("plugins",): 0, ("hooks",): 0, ("--help",): 0, ("d",): 1, ("unknown",): 2}
    for arguments, status in calls.items():
        text = "".join(run(*arguments, status=status))
        assert ("\x1b" in text, "\nforged" in text, r"\x1b" in text) == (False, False, True)


def test_hooks_lists_every_hook_with_its_kind_and_arguments(run):
    listed = by_name(run("hooks", "--json"))
    declared = [name for name, item in vars(hookspecs).items() if hasattr(item, "trainbus_spec")]
    assert [name for name in listed if listed[name]["declared_by"] == "core"] == declared
    assert listed["wrap_step"]["kind"] == "chain"
    assert listed["batch_end"]["arguments"] == ["batch", "batch_idx", "output"]
    heading, _, calls = run("hooks", "window_weight").out.strip().splitlines()
    assert heading == "window_weight(total, last)  action, declared by optim"
    assert calls.endswith("(provider), optim (default provider)")
    assert "Did you mean `batch_end`?" in run("hooks", "batch_ned", status=1).err


def test_hooks_gives_the_order_in_which_a_trainer_calls(lay, run):
    marks = {
        "a": "hookimpl(trylast=True)",
        "b": "hookimpl(trylast=True)",
        "c": "hookimpl",
        "d": "hookimpl",
        "e": "hookimpl(tryfirst=True)",
        "f": "provides",
        "g": "hookimpl(wrapper=True)",
        "h": "hookimpl",
    }
    for name, mark in marks.items():
        source = f"""
            import trainbus
            class Plugin:
                after = {["d"] if name == "c" else []}
                @trainbus.{mark}
                def place_model(self, model):
                    model.append({name!r})
                    {"return (yield)" if name == "g" else ""}
        """
        lay(name, source, ["autoload" if name == "h" else "plugins"])
    called = []
    tb.Trainer(list("abcdefg")).hook.place_model(model=called)
    listed = by_name(run("hooks", "--json"))["place_model"]["implementers"]
    assert [one["plugin"] for one in listed if one["plugin"] in marks] == called == [*"gfehdcba"]
    assert {"plugin": "core", "role": "default provider"} in listed


@pytest.mark.parametrize("name", ["x", "3", "none", "any", "test-it", "w" * 40, "trainbus-a_b2"])
def test_a_new_plugin_of_any_name_is_registered_under_it_and_passes_ruff(name, run, tmp_path):
    name = f"trainbus-{name}" if name.isdigit() else name
    folder = tmp_path / "deep/er"
    run("new-plugin", name, folder)
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert list(project["entry-points"]["trainbus.plugins"]) == [name]
    assert not [line for line in project["dependencies"] if "trainbus" in line]
    ruff = Path(sys.executable).with_name("ruff")
    for arguments in (["check"], ["format", "--check"]):
        subprocess.run([ruff, *arguments], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("name", "told"),
    [
        *((bad, "cannot name a package") for bad in ("../up", "Big", "1st", "a--b", "a\n", "")),
        ("w" * 41, "at most 40"),
        ("optim", "is taken"),
        ("core", "is taken"),
        ("report", "trainbus_report is installed already"),
    ],
)
def test_an_unusable_name_writes_nothing(name, told, run, tmp_path):
    assert told in run("new-plugin", name, tmp_path / "new", status=1).err
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = [write(Path("folder/README.md"), "mine"), write(Path("file"), "mine")]
    Path("link").symlink_to("nowhere")
    for name in ("folder", "file", "link"):
        assert "exists, and nothing is overwritten" in run("new-plugin", name, status=1).err
    assert [path.read_text() for path in kept] == ["mine", "mine"]
    assert len(list(tmp_path.rglob("*"))) == 4
