"""Python runs this file when a process starts, if `install` has put its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]

# The environment may have a file of this name too, which this one has hidden.
if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules["sitecustomize"])

# The process may belong to another Python installation, which has nothing to do with training.
if importlib.util.find_spec("trainbus_lightning"):
    from trainbus_lightning._install._replacing import replace_on_import

    replace_on_import()
