"""Collects what is logged, and stops training when it no longer improves."""

from trainbus_metrics._collector import Metrics
from trainbus_metrics._early_stopping import EarlyStopping
from trainbus_metrics._results import Results

__all__ = ["EarlyStopping", "Metrics", "Results"]
