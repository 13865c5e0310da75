"""The record of the operations in which a GPU's host would wait for its queue to empty."""

import contextlib
import inspect
from pathlib import Path

import torch

_LIBRARIES = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/")
_records = []


def note(operation):
    if not _records:
        return
    frame = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    for record in _records:
        record.append(f"{frame.f_code.co_filename}:{frame.f_lineno} ({operation})")


@contextlib.contextmanager
def recording():
    """Yield a list that gains, for each wait, the line outside torch that caused it."""
    _records.append(record := [])
    try:
        yield record
    finally:
        _records.pop()
