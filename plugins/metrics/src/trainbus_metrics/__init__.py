"""Collects what is logged, and stops training when it no longer improves."""

from trainbus_metrics._collector import Metrics
from trainbus_metrics._early_stopping import EarlyStopping
from trainbus_metrics._results import Results
from trainbus_metrics._sanity_check import SanityCheck

__all__ = ["EarlyStopping", "Metrics", "Results", "SanityCheck"]
