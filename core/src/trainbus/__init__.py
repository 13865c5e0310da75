"""A PyTorch training loop that emits hooks; every training behaviour is a plugin."""

import sys

from trainbus._api.module import Module
from trainbus._api.trainer import Trainer
from trainbus._bus.discovery import load_plugin
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._markers import hookimpl, hookspec, only_for, provides
from trainbus._state.rng import seed_everything
from trainbus._state.window import Pass
from trainbus._traits import Traits
from trainbus._update.optimizer_config import Schedule

__all__ = [
    "ConfigurationError",
    "Module",
    "Pass",
    "Schedule",
    "SkipUpdate",
    "Trainer",
    "Traits",
    "hookimpl",
    "hookspec",
    "load_plugin",
    "only_for",
    "provides",
    "seed_everything",
]

# Models that were pickled whole with the first release may name these modules.
_MOVED = {
    "_module": "_api.module",
    "_optimizers": "_update.optimizer_config",
    "_progress": "_state.progress",
    "_randomness": "_state.rng",
}
for _old, _new in _MOVED.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = sys.modules[f"{__name__}.{_new}"]
