"""Write the reference at the end of hooks.md from the specs. Run it after changing a hook."""

import importlib
import importlib.util
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from trainbus._markers import KIND, TIER, TIERS

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/hooks.md"
MARK = "<!-- The rest is written by docs/write_hooks.py. -->\n"


def packages() -> list[str]:
    """Return the import names of the core and of every plugin package."""
    plugins = sorted(path.parent.name for path in ROOT.glob("plugins/*/src/*/__init__.py"))
    return ["trainbus", *plugins]


def hookspec_modules() -> list[ModuleType]:
    names = [f"{package}.hookspecs" for package in packages()]
    return [importlib.import_module(name) for name in names if importlib.util.find_spec(name)]


def markdown(docstring: str) -> str:
    """Fence each indented block that follows "::", because it is preformatted."""
    return re.sub(
        r"::\n\n((?:    .*\n?)+)",
        lambda block: f":\n\n```text\n{textwrap.dedent(block[1])}```\n",
        f"{docstring}\n",
    )


def reference() -> str:
    modules = hookspec_modules()
    parts = [f"\n## The order of the hooks\n\n{markdown(inspect.getdoc(modules[0]) or '')}"]
    for tier, audience in TIERS.items():
        parts.append(f"\n## {tier.capitalize()} hooks\n\nThese are {audience}.\n")
        parts += [entry for module in modules for entry in _entries(module, tier)]
    return "".join(parts)


def _entries(module: ModuleType, tier: str) -> Iterator[str]:
    plugin = module.__name__.partition(".")[0].partition("_")[2]
    owner = f" of the `{plugin}` plugin" if plugin else ""
    for name, function in vars(module).items():
        if getattr(function, TIER, None) == tier:
            arguments = ", ".join(inspect.signature(function).parameters)
            heading = f"### {name}\n\n`{name}({arguments})`{owner}, {getattr(function, KIND)}."
            yield f"\n{heading} {inspect.getdoc(function)}\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + reference())
