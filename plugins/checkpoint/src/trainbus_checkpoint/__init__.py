"""Atomic checkpoints, and a resume that equals the uninterrupted run."""

from trainbus_checkpoint._checkpoint import Checkpoint
from trainbus_checkpoint._export import export
from trainbus_checkpoint._rebuilding import load_model
from trainbus_checkpoint._time_limit import TimeLimit
from trainbus_checkpoint._weights import load_weights

__all__ = ["Checkpoint", "TimeLimit", "export", "load_model", "load_weights"]
