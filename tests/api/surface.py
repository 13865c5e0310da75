"""The public API as plain data. Run it at a release, to write the snapshot."""

import contextlib
import importlib
import inspect
import io
import json
import re
from importlib import metadata
from pathlib import Path

import attrs

import trainbus as tb
from trainbus._state.window import Window
from trainbus_tools.command import main

HERE = Path(__file__).parent
SNAPSHOT = HERE / "snapshot.json"
PACKAGES = ["trainbus", *sorted(p.name for p in HERE.parents[1].glob("plugins/*/src/trainbus_*"))]
FOR_DEVELOPERS = {"architecture.md", "benchmarks.md", "compatibility.md"}
LOOP_ONLY = {
    "applied", "end_window", "logs", "put_buffers_back", "remember_buffers", "skip_window",
    "uncounted", "watch_optimizers", "watching_optimizers",
}  # fmt: skip


def parameters(function):
    """Each as it is written in a signature, with `*` before one that is keyword-only."""
    marks = {"KEYWORD_ONLY": "*", "VAR_KEYWORD": "**", "VAR_POSITIONAL": "..."}
    return [
        marks.get(p.kind.name, "")
        + p.name
        + ("" if p.default is p.empty else "=" + re.sub(r" at 0x\w+", "", repr(p.default)))
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def members(path, kind, hooks, instance=None):
    """A plugin's implementations of hooks are for the bus to call, and are left out."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("trainbus")]
    names = {name for base in ours for name in vars(base)} | set(getattr(instance, "__dict__", ()))
    for base in ours:
        names |= set(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(base)))
    for name in sorted(names - hooks):
        found = inspect.getattr_static(kind, name, None)
        if not name.startswith("_") and not hasattr(found, "trainbus_impl"):
            yield f"{path}.{name}", parameters(found) if inspect.isfunction(found) else []


def current():
    surface, hooks = {}, set()
    for package in PACKAGES:
        with contextlib.suppress(ModuleNotFoundError):
            for name, spec in vars(importlib.import_module(f"{package}.hookspecs")).items():
                if kind := getattr(spec, "trainbus_kind", None):
                    surface[f"hook {name} ({kind})"] = parameters(spec)
                    hooks.add(name)
    helpers = (p.stem for p in Path(tb.__file__).parent.glob("[a-z]*.py") if p.stem != "hookspecs")
    for package in (*PACKAGES, *(f"trainbus.{name}" for name in helpers)):
        module = importlib.import_module(package)
        for name in module.__all__:
            item, path = getattr(module, name), f"{package}.{name}"
            is_class = inspect.isclass(item)
            foreign = item is tb.hookimpl or (is_class and issubclass(item, Exception))
            surface[path] = [] if foreign or inspect.ismodule(item) else parameters(item)
            if is_class:
                surface.update(members(path, item, set() if item is tb.Trainer else hooks))
    trainer = tb.Trainer(autoload=False)
    surface.update(members("trainbus.Trainer", tb.Trainer, set(), trainer))
    surface.update(members("trainer.updates", type(trainer.updates), LOOP_ONLY, trainer.updates))
    surface["trainer.provider().traits"] = []
    surface.update(members("trainer.progress", type(trainer.progress), set()))
    for owner, path in (
        (trainer.progress.optimizer_step, "trainer.progress.optimizer_step"),
        (trainer.provider("backward"), "trainer.provider()"),
        (Window([], 0), "trainer.window"),
    ):
        public = attrs.fields_dict(type(owner)).keys() - {"precedence", "options", "_owner"}
        surface.update({f"{path}.{name}": [] for name in public})
    for group in ("plugins", "autoload", "commands"):
        for point in metadata.entry_points(group=f"trainbus.{group}"):
            if point.module.partition(".")[0] in (*PACKAGES, "trainbus_tools"):
                surface[f"{group} {point.name}"] = []
                if group == "commands":
                    surface.update({f"commands {point.name} {f}": [] for f in flags(point.name)})
    return dict(sorted(surface.items()))


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.getvalue().partition("options:")[2]))


def breaks(old, new):
    """Return each way in which a program written against `old` could fail under `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in (name for name in old if name in new):
        was, now = old[name], new[name]
        places = {p.partition("=")[0].lstrip("*"): (at, p) for at, p in enumerate(now)}
        for at, before in enumerate(was):
            bare, _, default = before.partition("=")
            moved_to, after = places.pop(bare.lstrip("*"), (None, None))
            if after is None:
                found.append(f"{name} has lost {bare}")
            elif not bare.startswith("*") and (moved_to != at or after.startswith("*")):
                found.append(f"{name} has moved {bare}")
            elif default and default != after.partition("=")[2]:
                found.append(f"{name} has changed the default of {bare}")
        required = [p for _, p in places.values() if not re.search(r"=|\*\*|\.\.\.", p)]
        found += [f"{name} now requires {p}" for p in required]
    return found


def shown_in(root, surface):
    """Return the part of `surface` that the user docs under `root` show."""
    pages = [root / "README.md", *root.glob("docs/**/*.md")]
    texts = {p.name: p.read_text("utf-8") for p in pages if p.name not in FOR_DEVELOPERS}
    everything = "\n".join(p.read_text("utf-8") for p in pages if p.name in texts)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`|^#+ [^\n]+", everything, re.DOTALL | re.M))
    sections = {
        f"{package.split()[0]}.{section.split()[0]}": section
        for package in texts["reference.md"].split("\n## ")[1:]
        for section in package.split("\n### ")[1:]
    }

    def is_shown(name):
        owner, _, last = name.rpartition(".")
        last = re.escape(last.split()[1 if name.startswith("hook ") else -1])
        if owner.startswith("trainbus_") and owner in sections:  # It is an attribute of a plugin.
            return re.search(rf"`{last}\b", sections[owner]) or re.search(rf"\.{last}\b", code)
        return re.search(rf"(?<![\w-]){last}(?![\w-])", code)

    return {name: value for name, value in surface.items() if is_shown(name)}


def write(surface):
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in surface.items())
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(shown_in(HERE.parents[1], current()))
