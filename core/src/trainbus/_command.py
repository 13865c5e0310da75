"""The `trainbus` command. Each subcommand is an entry point of the group `trainbus.commands`."""

import inspect
import sys
from collections.abc import Sequence
from importlib import metadata

from trainbus._discovery import describe
from trainbus._errors import ConfigurationError


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    commands = {point.name: point for point in metadata.entry_points(group="trainbus.commands")}
    if name in ("-h", "--help"):
        print("usage: trainbus COMMAND [--help] ...\n")
        for name, point in sorted(commands.items()):
            print(f"  {name:<12}{_summary(point)}")
        return 0
    if name not in commands:
        known = ", ".join(sorted(commands)) or "none"
        print(f"trainbus: no command {name!r}. The installed ones are: {known}.", file=sys.stderr)
        return 2
    try:
        return int(commands[name].load()(rest) or 0)
    except (ConfigurationError, OSError) as error:
        print(f"trainbus {name}: {error}", file=sys.stderr)
        return 1


def _summary(point: metadata.EntryPoint) -> str:
    try:
        return (inspect.getdoc(point.load()) or "").partition("\n")[0]
    except Exception as error:
        return f"({describe(point)} failed to load: {error!r})"
