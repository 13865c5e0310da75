"""The `trainbus new-plugin` command."""

import argparse
import builtins
import importlib.util
import re
import shlex
import shutil
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from trainbus._bus.discovery import AUTOLOAD, AVAILABLE, Catalogue
from trainbus._bus.ordering import free_name
from trainbus._errors import ConfigurationError
from trainbus.inspection import printable

_LONGEST = 40  # so that the package's lines fit its own lint rules
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "gitignore": ".gitignore",
    "init.py": "src/$package/__init__.py",
    "plugin.py": "src/$package/_plugin.py",
    "test.py": "tests/test_plugin.py",
}


def new_plugin(arguments: Sequence[str]) -> None:
    """Write a plugin's package, with tests, into a new folder."""
    parser = argparse.ArgumentParser("trainbus new-plugin", description=new_plugin.__doc__)
    parser.add_argument("name", metavar="NAME", help="what to register it as, such as grad-norm")
    parser.add_argument("folder", metavar="FOLDER", nargs="?", help="by default, ./NAME")
    options = parser.parse_args(arguments)
    name, folder = options.name, Path(options.folder or options.name)
    words = re.split("[-_]", name.removeprefix("trainbus-").removeprefix("trainbus_"))
    package = "_".join(["trainbus", *words])
    _check_name(name, package)
    source = resources.files("trainbus_tools") / "templates"
    texts = {path: (source / f"{key}.tmpl").read_text("utf-8") for key, path in _FILES.items()}
    texts["src/$package/py.typed"] = ""
    fields = {
        "name": name,
        "package": package,
        "distribution": package.replace("_", "-"),
        "Class": _class_name(words, "".join(t for p, t in texts.items() if p.endswith(".py"))),
    }
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        raise ConfigurationError(
            f"{folder} exists, and nothing is overwritten. Give a new folder after the name."
        ) from None
    try:
        for path, text in texts.items():
            file = folder / Template(path).substitute(fields)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(Template(text).substitute(fields), "utf-8")
    except BaseException:
        shutil.rmtree(folder)  # it is ours, and half a package would block the next try
        raise
    plugin = folder / "src" / package / "_plugin.py"
    print(f"The plugin is {printable(plugin)}. Install and test it:\n")
    print(f'  cd {printable(shlex.quote(str(folder)))}\n  pip install -e ".[test]"\n  pytest')


def _check_name(name: str, package: str) -> None:
    if not re.fullmatch("[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > _LONGEST:
        raise ConfigurationError(
            f"{name!r} cannot name a package. Start with a letter, and use at most {_LONGEST} "
            "lower-case letters, digits and single hyphens, as in grad-norm."
        )
    if free_name(name, ()) != name or name in Catalogue().names(AVAILABLE, AUTOLOAD):
        raise ConfigurationError(f"The plugin name {name!r} is taken. Choose another.")
    if importlib.util.find_spec(package) is not None:
        raise ConfigurationError(f"A package {package} is installed already. Choose another name.")


def _class_name(words: Sequence[str], code: str) -> str:
    name = "".join(word.capitalize() for word in words)
    imported = re.findall(r"\w+", " ".join(re.findall("import (.*)", code)))
    # pytest would take Test... for a test, and ruff a single letter for a digit.
    unfit = name.startswith("Test") or len(name) == 1 or not name.isidentifier()
    return f"My{name}" if unfit or name in imported or hasattr(builtins, name) else name
