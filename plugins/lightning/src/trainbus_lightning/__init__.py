"""A Trainer that runs existing LightningModules on the trainbus loop."""

from trainbus_lightning._trainer import Trainer
from trainbus_lightning._tuner import Tuner

__all__ = ["Trainer", "Tuner"]
