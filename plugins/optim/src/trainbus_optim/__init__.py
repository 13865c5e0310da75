"""Automatic optimization and scheduler stepping, with clipping, skipping and weight averaging."""

from trainbus_optim._average import WeightAverage
from trainbus_optim._gradients import ClipGradients, SkipNonFinite
from trainbus_optim._loss_weight import LossWeight
from trainbus_optim._optimization import Optimization

__all__ = ["ClipGradients", "LossWeight", "Optimization", "SkipNonFinite", "WeightAverage"]
