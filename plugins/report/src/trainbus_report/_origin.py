"""Where a run comes from: its command, its code and the packages around it."""

import functools
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from trainbus.settings import is_credential, without_credentials


def command(settings: Any) -> list[str]:
    """Return this process's command line, without its credentials or copies of `settings`' own."""
    words = []
    for word in sys.orig_argv:
        name, equals, value = word.partition("=")
        whole = equals and " " not in name and is_credential(name)  # The value may have spaces.
        words.append(f"{name}={without_credentials(value, name)}" if whole else word)
    return list(without_credentials(words, beside=settings))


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
