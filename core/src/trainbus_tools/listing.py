"""The `trainbus plugins` and `trainbus hooks` commands."""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Sequence

import attrs

from trainbus._bus.suggestions import meant_hook
from trainbus._errors import ConfigurationError
from trainbus._markers import TIERS
from trainbus.inspection import printable
from trainbus_tools.survey import Hook, survey


def plugins(arguments: Sequence[str]) -> None:
    """List the installed plugins."""
    parser = argparse.ArgumentParser("trainbus plugins", description=plugins.__doc__)
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    options = parser.parse_args(arguments)
    installed, _ = survey()
    if options.json:
        print(json.dumps(list(map(attrs.asdict, installed)), indent=2))
        return
    if not installed:
        print("No plugin is installed.")
        return
    rows = [("NAME", "DISTRIBUTION", "VERSION", "AUTOLOAD", "HOOKS")]
    for entry in installed:
        about = f"ERROR: {entry.error}" if entry.error else ", ".join(entry.hooks or "-")
        autoload = "yes" if entry.autoload else "no"
        rows.append((entry.name, entry.distribution, entry.version, autoload, about))
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(len(row[column]) for row in cells) + 2 for column in range(4)]
    for *first, last in cells:
        _show("".join(map(str.ljust, first, widths)), last)


def hooks(arguments: Sequence[str]) -> None:
    """List the hooks, and the installed plugins that implement each, in call order."""
    parser = argparse.ArgumentParser(
        "trainbus hooks",
        description=hooks.__doc__,
        epilog="Every hook also offers `trainer` and `model`. The order is that of a trainer that "
        "lists all plugins by name; `trainer.explain()` shows a real one's.",
    )
    parser.add_argument("names", nargs="*", metavar="HOOK", help="show only these")
    parser.add_argument("--tier", choices=TIERS, help="show only the hooks of this tier")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    options = parser.parse_args(arguments)
    installed, every = survey()
    for entry in installed:
        if entry.error:
            print(printable(f"trainbus hooks: {entry.name!r}: {entry.error}"), file=sys.stderr)
    known = {hook.name: hook for hook in every}
    for name in options.names:
        if name not in known:
            meant = meant_hook(name, tuple(known))
            hint = f"Did you mean `{meant}`?" if meant else "`trainbus hooks` lists them all."
            raise ConfigurationError(f"There is no hook named {name!r}. {hint}")
    chosen = [known[name] for name in options.names or known]
    chosen = [hook for hook in chosen if options.tier in (None, hook.tier)]
    if options.json:
        print(json.dumps(list(map(attrs.asdict, chosen)), indent=2))
        return
    if options.names:
        for hook in chosen:
            _show_hook(hook)
        return
    for tier, audience in TIERS.items():
        if group := [hook for hook in chosen if hook.tier == tier]:
            print(f"== {tier.capitalize()}: {audience} ==\n")
        for hook in group:
            _show_hook(hook)


def _show_hook(hook: Hook) -> None:
    owner = "" if hook.declared_by == "core" else f", declared by {hook.declared_by}"
    print(printable(f"{hook.name}({', '.join(hook.arguments)})  {hook.kind}{owner}"))
    _show("    ", printable(hook.summary))
    calls = [
        one.plugin if one.role == "listener" else f"{one.plugin} ({one.role})"
        for one in hook.implementers
    ]
    _show("    calls: ", printable(", ".join(calls) or "nothing"))
    print()


def _show(start: str, text: str) -> None:
    """Print one entry. Only a terminal gets it wrapped, so that `grep` finds whole entries."""
    room = max(shutil.get_terminal_size().columns - len(start), 30)
    lines = textwrap.wrap(text, room, break_on_hyphens=False) if sys.stdout.isatty() else [text]
    print(start + f"\n{' ' * len(start)}".join(lines))
