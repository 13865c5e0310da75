"""A PyTorch training loop that emits hooks; every training behaviour is a plugin."""

from trainbus._discovery import load_plugin
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._markers import hookimpl, hookspec, provides
from trainbus._module import Module
from trainbus._optimizers import Schedule
from trainbus._randomness import seed_everything
from trainbus._trainer import Trainer
from trainbus._traits import Traits

__all__ = [
    "ConfigurationError",
    "Module",
    "Schedule",
    "SkipUpdate",
    "Trainer",
    "Traits",
    "hookimpl",
    "hookspec",
    "load_plugin",
    "provides",
    "seed_everything",
]
