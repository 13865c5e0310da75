"""For a plugin that runs a model in a faster way: planning on the host, and checking the result."""

from trainbus_helpers import gradients
from trainbus_helpers.exactness import gap_between, watching_precision
from trainbus_helpers.host_copies import host_copy, note_host_copies, on_host
from trainbus_helpers.steady import Steady

__all__ = [
    "Steady", "gap_between", "gradients", "host_copy", "note_host_copies", "on_host",
    "watching_precision",
]  # fmt: skip
