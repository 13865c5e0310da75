"""The `trainbus` command. Each subcommand is an entry point of the group `trainbus.commands`."""

import inspect
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from trainbus._bus.discovery import describe
from trainbus._errors import ConfigurationError
from trainbus.inspection import printable


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    commands = {point.name: point for point in metadata.entry_points(group="trainbus.commands")}
    if name in ("-h", "--help"):
        print("usage: trainbus COMMAND [--help] ...\n")
        for name, point in sorted(commands.items()):
            print(printable(f"  {name:<11} {_summary(point)}"))
        return 0
    if name not in commands:
        known = printable(", ".join(sorted(commands)) or "none")
        print(f"trainbus: no command {name!r}. The installed ones are: {known}.", file=sys.stderr)
        return 2
    try:
        status = int(_load(commands[name])(rest) or 0)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough, and the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ConfigurationError, OSError) as error:
        notes = (n for n in getattr(error, "__notes__", ()) if "failed too" in n)
        print(printable(" ".join([f"trainbus {name}: {error}", *notes])), file=sys.stderr)
        return 1
    return status


def _load(point: metadata.EntryPoint) -> Any:
    try:
        return point.load()
    except (Exception, SystemExit) as error:
        raise ConfigurationError(f"{describe(point)} failed to load: {error!r}") from error


def _summary(point: metadata.EntryPoint) -> str:
    try:
        return (inspect.getdoc(_load(point)) or "").partition("\n")[0]
    except ConfigurationError as error:
        return f"({error})"
