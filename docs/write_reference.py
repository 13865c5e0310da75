"""Write reference.md from the docstrings. Run it after changing a public name or its docstring."""

import ast
import importlib
import inspect
import itertools
import json
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
from write_hooks import ROOT, hookspec_modules, markdown, packages

import trainbus as tb

PAGE = ROOT / "docs/reference.md"
HELPERS = (
    "testing", "inspection", "options", "nested", "settings", "storage", "files", "locks",
    "loaders",
    "weights", "shortcuts", "engine",
)  # fmt: skip
TOP = """\
# Reference

<!-- This page is written by docs/write_reference.py. -->

This page lists every public class and function, with its options and their defaults. It is made
from the docstrings, so `help()` shows the same text. [Hooks](hooks.md) have a page of their own.

[Training](training.md#words) explains words such as *window*, *provider* and *rank*.

A plugin that needs no arguments can be listed by the name of its
[entry point](writing-plugins.md#entry-points), as in `Trainer(["sanity-check"])`.
"""
# The core calls these methods of a plugin, so they are of no use to a script.
PROTOCOL = {"fork", "state_dict", "load_state_dict", "migrate_state"}


def reference() -> str:
    modules = [*packages(), *(f"trainbus.{name}" for name in HELPERS)]
    parts = [TOP]
    for module in map(importlib.import_module, modules):
        if module.__all__:
            parts.append(f"## {module.__name__}\n\n{markdown(_docstring(module))}")
        for name in sorted(module.__all__, key=lambda name: (name != "Trainer", name)):
            parts += _entry(module.__name__, name, getattr(module, name))
    return "\n".join(parts)


def _entry(module: str, name: str, item: Any) -> Iterator[str]:
    if inspect.ismodule(item):
        for key, own in vars(item).items():
            if key[0] != "_" and getattr(own, "__module__", None) == item.__name__:
                yield from _entry(module, f"{name}.{key}", own)
        return
    yield f"### {name}\n"
    if not item.__module__.startswith("trainbus"):
        yield f"This is {item.__module__.partition('.')[0]}'s `{type(item).__name__}`.\n"
        return
    is_error = inspect.isclass(item) and issubclass(item, BaseException)
    takes_arguments = not is_error and item is not tb.Module
    if takes_arguments:
        yield f"`{name}{_signature(item)}`\n"
    text, meanings = _split_arguments(_docstring(item))
    if text:
        yield markdown(text)
    plugin_names = _entry_points(f"{module}:{name}", "trainbus.plugins")
    if plugin_names:
        autoloads = _entry_points(f"{module}:{name}", "trainbus.autoload")
        active = " It is active as soon as it is installed." if autoloads else ""
        yield f'Its entry point is `"{plugin_names[0]}"`.{active}\n'
    if meanings:
        for base in getattr(item, "__bases__", ()):
            meanings = _split_arguments(_docstring(base))[1] | meanings
        yield _table(item, meanings)
    if inspect.isclass(item):
        yield from _member_tables(name, item, is_plugin=bool(plugin_names))


def _member_tables(owner: str, kind: type, *, is_plugin: bool) -> Iterator[str]:
    """Yield the table of members, and then a table of arguments for each method that has one."""
    rows, sections = [], []
    for label, docstring in _members(kind, is_plugin=is_plugin):
        text, meanings = _split_arguments(docstring)
        if meanings:
            name = label.partition("(")[0]
            text += f" See [its arguments](#{owner.lower()}{name})."
            sections += [f"#### {owner}.{name}\n", _table(getattr(kind, name), meanings)]
        rows.append(f"| `{label}` | {_cell(text)} |\n")
    if rows:
        yield "| Member | Meaning |\n|---|---|\n" + "".join(rows)
    yield from sections


def _docstring(item: object) -> str:
    """Return the item's own docstring. `inspect.getdoc` would fall back on a base class's."""
    return inspect.cleandoc(item.__doc__ or "")


def _split_arguments(docstring: str) -> tuple[str, dict[str, str]]:
    """Return a docstring without its "Args:" section, and each argument's meaning."""
    section = re.search(r"\n*^Args:\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    if section is None:
        return docstring, {}
    meanings = re.findall(r"^    \**(\w+): (.*(?:\n     .*)*)", section[1], re.MULTILINE)
    return docstring.replace(section[0], "\n").strip(), dict(meanings)


def _table(item: Callable[..., Any], meanings: dict[str, str]) -> str:
    rows = ["| Option | Default | Meaning |\n|---|---|---|\n"]
    for parameter in _parameters(item):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name, default = str(parameter.replace(annotation=parameter.empty)), ""
        elif parameter.default is parameter.empty:
            name, default = parameter.name, "required"
        else:
            name, default = parameter.name, f"`{_Literal(parameter.default)!r}`"
        meaning = _cell(meanings.get(parameter.name, "See above."))
        rows.append(f"| `{name}` | {default} | {meaning} |\n")
    return "".join(rows)


def _members(kind: type, *, is_plugin: bool) -> Iterator[tuple[str, str]]:
    """Yield each method, property and attribute that a script may use, with its docstring."""
    hooks = {name for module in hookspec_modules() for name in vars(module)}
    hidden = hooks | PROTOCOL if is_plugin else set[str]()
    # `Module` has an entry of its own, which a subclass's need not repeat.
    bases = [
        b for b in kind.__mro__[1:] if b.__module__.startswith("trainbus") and b is not tb.Module
    ]
    for base in (kind, *bases):
        found = _attribute_docstrings(base)
        for name, member in vars(base).items():
            if name.startswith("_") or name in hidden:
                continue
            if isinstance(member, property):
                found[name] = _docstring(member)
            elif inspect.isroutine(member):
                method = getattr(base, name)
                found[name + _signature(method)] = _docstring(method)
        hidden |= set(vars(base))
        yield from ((name, text) for name, text in found.items() if text)


def _attribute_docstrings(kind: type) -> dict[str, str]:
    """Return the strings that follow a class's attributes. Python keeps no record of them."""
    found = {}
    match ast.parse(inspect.getsource(kind)).body:
        case [ast.ClassDef(body=body)]:
            for pair in itertools.pairwise(body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = text
    return {name: text for name, text in found.items() if not name.startswith("_")}


class _Literal:
    """Shows a default as a script would write it, and the same in every process."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        if isinstance(self.value, str):
            return json.dumps(self.value)
        is_made = self.value is attrs.NOTHING or " at 0x" in repr(self.value)
        return "..." if is_made else repr(self.value)


def _parameters(item: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(item).parameters.values() if p.name != "self"]


def _signature(item: Callable[..., Any]) -> str:
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _Literal(p.default)
        )
        for p in _parameters(item)
    ]
    return str(inspect.Signature(parameters))


def _cell(text: str) -> str:
    return " ".join(text.split())


def _entry_points(target: str, group: str) -> list[str]:
    """Read them from the source, because the installed metadata may be older."""
    projects = [
        tomllib.loads(path.read_text())["project"] for path in ROOT.glob("plugins/*/pyproject.toml")
    ]
    return [
        name
        for project in projects
        for name, value in project.get("entry-points", {}).get(group, {}).items()
        if value == target
    ]


if __name__ == "__main__":
    PAGE.write_text(reference())
