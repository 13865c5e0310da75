"""Drops each update in which the loss spiked."""

from trainbus_drop_spikes._drop import DropSpikes

__all__ = ["DropSpikes"]
