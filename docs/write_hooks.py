"""Write the reference at the end of hooks.md from the specs. Run it after changing a hook."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/hooks.md"
MARK = "<!-- The rest is written by docs/write_hooks.py. -->\n"


def reference() -> str:
    packages = sorted(path.parent.name for path in ROOT.glob("plugins/*/src/*/hookspecs.py"))
    return "".join(part for package in ("trainbus", *packages) for part in _section(package))


def _section(package: str) -> Iterator[str]:
    module = importlib.import_module(f"{package}.hookspecs")
    yield f"\n## {package.partition('_')[2] or 'The core'}\n\n"
    # An indented block after "::" is preformatted.
    yield re.sub(
        r"::\n\n((?:    .*\n?)+)",
        lambda block: f":\n\n```text\n{textwrap.dedent(block[1])}```\n",
        f"{inspect.getdoc(module)}\n",
    )
    for name, function in vars(module).items():
        if kind := getattr(function, "trainbus_kind", None):
            arguments = ", ".join(inspect.signature(function).parameters)
            yield f"\n### {name}\n\n`{name}({arguments})`, {kind}. {inspect.getdoc(function)}\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + reference())
