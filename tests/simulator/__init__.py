"""A simulated accelerator named "sim", for testing on a machine that has none.

It computes with the CPU's kernels, refuses to mix devices as CUDA does, has a random stream of its
own, and records each operation that would make a GPU's host wait. Importing this package changes
the process for good.
"""

from simulator import collectives, kernels, module
from simulator.waits import recording

__all__ = ["recording"]

module.install()
kernels.install()
collectives.install()
