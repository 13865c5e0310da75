"""Tools for testing a plugin. They need the `testing` extra."""

from trainbus.testing._check import check_plugin
from trainbus.testing._model import TinyModel
from trainbus.testing._recorder import HookCall, HookRecorder
from trainbus.testing._run import Batch, Run
from trainbus.testing._strategies import runs

__all__ = ["Batch", "HookCall", "HookRecorder", "Run", "TinyModel", "check_plugin", "runs"]
