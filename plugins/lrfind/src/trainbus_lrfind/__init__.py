"""A learning-rate finder that leaves no trace."""

from trainbus_lrfind._auto import AutoLR
from trainbus_lrfind._find import lr_find
from trainbus_lrfind._result import Sweep

__all__ = ["AutoLR", "Sweep", "lr_find"]
