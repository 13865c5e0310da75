"""The `drop-spikes` plugin. It implements another package's hook, and does not import it."""

import trainbus as tb


class DropSpikes:
    name = "drop-spikes"
    requires = ("spikes",)

    @tb.hookimpl
    def loss_spike(self, trainer: tb.Trainer, loss: float, usual: float) -> None:
        trainer.notify(f"Dropping an update: the loss is {loss:.3g}, and usually {usual:.3g}.")
        trainer.updates.skip("the loss spiked")
