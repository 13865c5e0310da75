"""The loop's own records and parts, for the plugins of the engine tier. These are provisional."""

from trainbus._bus.hooks import Hooks
from trainbus._state.cursor import Cursor
from trainbus._state.loaders import holds_workers, kept, length
from trainbus._state.progress import OptimizerProgress, StepTracker, Tracker
from trainbus._state.ranks import RankFailure, RankGroup
from trainbus._state.rng import RandomStreams, is_generator, is_more_data
from trainbus._state.run_state import RunState
from trainbus._state.set_epoch import set_epoch
from trainbus._state.window import Window

__all__ = [
    "Cursor", "Hooks", "OptimizerProgress", "RandomStreams", "RankFailure", "RankGroup", "RunState",
    "StepTracker", "Tracker", "Window", "holds_workers", "is_generator", "is_more_data", "kept",
    "length", "set_epoch",
]  # fmt: skip
