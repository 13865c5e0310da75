"""Reporting a metric to an Optuna trial, and pruning the trial."""

from trainbus_optuna._optuna import Optuna

__all__ = ["Optuna"]
