"""Tools for testing a plugin or a job. They need the `testing` extra."""

import sys

from trainbus_tools.testing import _model, _run
from trainbus_tools.testing._check import check_plugin
from trainbus_tools.testing._check_resume import check_resume
from trainbus_tools.testing._model import TinyModel
from trainbus_tools.testing._recorder import HookCall, HookRecorder
from trainbus_tools.testing._run import Batch, Run
from trainbus_tools.testing._strategies import runs

__all__ = [
    "Batch", "HookCall", "HookRecorder", "Run", "TinyModel", "check_plugin", "check_resume", "runs",
]  # fmt: skip

# Objects that were pickled with the first release name these modules.
for _module in (_model, _run):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
