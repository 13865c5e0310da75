"""Announces spikes of the loss, through the hook `loss_spike`."""

from trainbus_spikes._spikes import Spikes

__all__ = ["Spikes"]
