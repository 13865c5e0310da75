"""`python -m simulator SCRIPT ...` runs a script in a process that has the simulated device."""

import runpy
import sys
from pathlib import Path

from simulator.collectives import without_pinning

del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
with without_pinning():
    runpy.run_path(sys.argv[0], run_name="__main__")
