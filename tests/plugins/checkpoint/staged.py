"""A script of several fits, by epochs or by steps, over a loader or a mix of loaders."""

import dataclasses
import hashlib

import torch
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.checkpoint.job import Augmented, Stream
from support import Regressor, loader, mse
from trainbus_accumulate import Accumulate
from trainbus_batching import Mix

OPTIMIZERS = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}


@dataclasses.dataclass(frozen=True)
class Stage:
    length: int
    optimizer: str | None = None  # None keeps the last stage's.
    frozen: bool = False
    new_data: bool = False


@dataclasses.dataclass(frozen=True)
class Script:
    stages: tuple[Stage, ...]
    data: str = "epochs"  # Or "steps" over the same loader, or "mix".
    accumulate: int = 1
    workers: int = 0

    def source(self):
        rows = DataLoader(Augmented(10), 4, shuffle=True, num_workers=self.workers)
        return (
            Mix({"rows": rows, "stream": DataLoader(Stream(), 8)}) if self.data == "mix" else rows
        )

    def trainer(self, plugins):
        every = None if self.data == "epochs" else 2
        return tb.Trainer([*plugins, Accumulate(self.accumulate)], validate_every=every)

    def run(self, trainer):
        """Return a digest of the weights after each fit, with that fit's metrics."""
        tb.seed_everything(0)
        model, data, limit, results = Model(dropout=0.3), self.source(), 0, []
        for number, stage in enumerate(self.stages):
            limit += stage.length
            setattr(trainer, "max_epochs" if self.data == "epochs" else "max_steps", limit)
            model.net[0].requires_grad_(not stage.frozen)
            optimizers = None
            if stage.optimizer or not number:
                optimizer = OPTIMIZERS[stage.optimizer or "adam"](model.parameters(), 0.01)
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
                optimizers = {
                    "optimizer": optimizer,
                    "lr_scheduler": plateau,
                    "monitor": "val_loss",
                }
            data = self.source() if stage.new_data else data
            metrics = trainer.fit(model, data, loader(6), optimizers=optimizers)
            weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
            results.append((hashlib.sha256(weights).hexdigest(), metrics["val_loss"]))
            with torch.no_grad():
                model.net[3].bias += torch.rand(()) / 10
        return results


class Model(Regressor):
    seen = 0

    def training_step(self, batch):
        batch = batch[1] if isinstance(batch[0], str) else batch
        self.seen += len(batch[0])
        self.log("loss", loss := mse(self.net, batch), batch_size=len(batch[0]))
        return loss * (1 + 1 / self.seen)

    def validation_step(self, batch):
        self.log("val_loss", mse(self.net, batch))
