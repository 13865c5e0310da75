"""Gradient accumulation that equals the large batch."""

from trainbus_accumulate._accumulate import Accumulate

__all__ = ["Accumulate"]
