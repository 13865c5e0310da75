"""Faster than the plain loop on request, and a table of where the time goes."""

from trainbus_speed._compile import Compile
from trainbus_speed._fused import FusedOptimizer
from trainbus_speed._profile import Profile

__all__ = ["Compile", "FusedOptimizer", "Profile"]
