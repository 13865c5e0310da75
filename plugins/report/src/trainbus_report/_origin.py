"""Where a run comes from: its command, its code and the packages around it."""

import functools
import itertools
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from trainbus.settings import is_credential, without_credentials

# An option's value may be a mapping in YAML or JSON, as in `--data={password: x}`.
_ENTRY = re.compile(
    r"""(?P<start>[{,]\s*["']?(?P<name>[\w.-]+)["']?\s*:\s*)(?P<value>"[^"]*"|'[^']*'|[^\s,{}][^,{}]*)"""
)


def command() -> list[str]:
    """Return this process's command line, without the values of options such as `--api-key`."""
    words = []
    for before, word in itertools.pairwise(["", *sys.orig_argv]):
        if before.startswith("-") and "=" not in before and is_credential(before):
            words.append(word if word.startswith("--") else without_credentials(word, before))
        elif "=" in word and is_credential(name := word.partition("=")[0]):
            words.append(f"{name}={without_credentials(word.partition('=')[2], name)}")
        else:
            words.append(_ENTRY.sub(_hidden_entry, without_credentials(word)))
    return words


def _hidden_entry(entry: re.Match[str]) -> str:
    return entry["start"] + str(without_credentials(entry["value"], entry["name"]))


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for fields in (distribution.metadata for distribution in metadata.distributions()):
        if "Name" in fields:  # Of two copies of a package, the first is the one that is imported.
            found.setdefault(fields["Name"].lower(), fields["Version"])
    return dict(sorted(found.items()))


def git() -> dict[str, Any] | None:
    """Return the commit of the script's repository, or under a command the working directory's.

    A run's own results are usually untracked, so of such files only Python files count as changes.
    """
    main = sys.modules["__main__"]
    script = Path(getattr(main, "__file__", None) or "")
    is_script = script.suffix == ".py" and getattr(main, "__spec__", None) is None

    def ask(*arguments: str) -> str:
        return subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=script.parent if is_script else None,
            capture_output=True, text=True, errors="replace", check=True, timeout=30,
        ).stdout.strip()  # fmt: skip

    try:
        commit = ask("rev-parse", "HEAD")
        changed = ask("status", "--porcelain", "--untracked-files=no")
        untracked = ask("ls-files", "--others", "--exclude-standard", ":/*.py")
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": commit, "clean": not (changed or untracked)}
