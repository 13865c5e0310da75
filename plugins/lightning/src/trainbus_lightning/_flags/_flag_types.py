"""The type of each flag that takes Lightning's objects, under that flag's name.

LightningCLI builds its options from the constructor's annotations. They name this module's
attributes in quotes, so the types are looked up late, in the package whose CLI is in use.
"""

import functools
import operator
import sys
import typing
from typing import Any

from trainbus_lightning._library import PACKAGES, find_library, lightning_trainer


def __getattr__(flag: str) -> Any:
    if flag.startswith("_"):
        raise AttributeError(flag)
    packages = [package for package in PACKAGES if f"{package}.cli" in sys.modules]
    trainers = map(lightning_trainer, packages or [find_library().package])
    kinds = [typing.get_type_hints(trainer.__init__).get(flag, Any) for trainer in trainers]
    if flag == "plugins":
        kinds.append(list[Any])  # A trainbus plugin has no base class.
    return functools.reduce(operator.or_, kinds)
