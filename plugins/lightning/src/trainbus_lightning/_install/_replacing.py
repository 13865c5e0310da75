"""Putting our Trainer in the place of Lightning's. This file imports neither, nor torch."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_HOMES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_STARTUP = str(Path(__file__).with_name("_startup"))

_undo = contextlib.ExitStack()


def install() -> None:
    """Make Lightning's `Trainer` ours, in this process and in the Python processes that it starts.

    It holds for `lightning`, `lightning.pytorch` and `pytorch_lightning`, whether they are imported
    before the call or after it. A second call does nothing.
    """
    if _FINDER in sys.meta_path:
        return
    if not any(importlib.util.find_spec(home.partition(".")[0]) for home in _HOMES):
        from trainbus_lightning._library import no_lightning_error  # noqa: PLC0415

        raise no_lightning_error()
    replace_on_import()
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print("trainbus: Lightning's Trainer now runs on the trainbus loop.", file=sys.stderr)


def uninstall() -> None:
    """Give Lightning its own `Trainer` back.

    Trainers that exist stay ours. So does a `Trainer` that other code has imported by name, or
    subclassed, since `install`.
    """
    _undo.close()


def replace_on_import() -> None:
    """Replace the Trainer of each package now if it is imported, and otherwise once it is."""
    sys.meta_path.insert(0, _FINDER)
    _undo.callback(sys.meta_path.remove, _FINDER)
    _set_python_path([_STARTUP, *_other_python_path()])
    _undo.callback(lambda: _set_python_path(_other_python_path()))
    for home in _HOMES:
        if sys.modules.get(home):
            _replace(sys.modules[home])


def _other_python_path() -> list[str]:
    text = os.environ.get("PYTHONPATH")
    return [folder for folder in text.split(os.pathsep) if folder != _STARTUP] if text else []


def _set_python_path(folders: Sequence[str]) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    if not folders:
        del os.environ["PYTHONPATH"]


class _Finder:
    """Replaces the class as soon as Lightning has defined it, before anything imports its name."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None, /
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _HOMES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                _replace(module)

            vars(spec.loader)["exec_module"] = execute_and_replace
        return spec


_FINDER = _Finder()


def _replace(home: ModuleType) -> None:
    from trainbus_lightning._facade._trainer import Trainer  # noqa: PLC0415
    from trainbus_lightning._library import extend_lightning, inserted  # noqa: PLC0415

    theirs = home.Trainer
    extend_lightning(Trainer)

    # Code that imported or subclassed Lightning's class earlier still holds that class.
    @functools.wraps(theirs.__init__)
    def become_ours(self: Any, *arguments: Any, **flags: Any) -> None:
        self.__class__ = inserted(self.__class__, Trainer)
        Trainer.__init__(self, *arguments, **flags)

    _undo.callback(setattr, theirs, "__init__", theirs.__init__)
    theirs.__init__ = become_ours
    package = home.__name__.partition(".")[0]
    _rename(package, theirs, Trainer)
    _undo.callback(_rename, package, Trainer, theirs)


def _rename(package: str, old: type, new: type) -> None:
    """Put `new` wherever the package's own modules hold `old`."""
    for name, module in list(sys.modules.items()):
        if (
            name.partition(".")[0] == package
            and getattr(module, "__dict__", {}).get("Trainer") is old
        ):
            vars(module)["Trainer"] = new
            if cli := vars(module).get("LightningCLI"):  # Its `trainer_class` has that default.
                defaults = cli.__init__.__defaults__
                cli.__init__.__defaults__ = tuple(new if v is old else v for v in defaults)
