"""LightningModules and data, written as for Lightning."""

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def points(rows=24, seed=1):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())


def loader(rows=24, seed=1, batch_size=4, **options):
    return DataLoader(points(rows, seed), batch_size=batch_size, **options)


class Stream(IterableDataset):
    def __init__(self, rows=24):
        self.rows = rows

    def __iter__(self):
        data = points(self.rows)
        return (data[index] for index in range(self.rows))


class Points(pl.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.save_hyperparameters()
        self.setups = 0

    def prepare_data(self):
        pass

    def setup(self, stage):
        self.setups += 1
        self.train, self.val = torch.utils.data.random_split(points(34), [24, 10])

    def train_dataloader(self):
        return DataLoader(self.train, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, self.hparams.batch_size)

    def test_dataloader(self):
        return loader(10, seed=2)

    def predict_dataloader(self):
        return loader(6, seed=3)

    def state_dict(self):
        return {"setups": self.setups}

    def load_state_dict(self, state):
        self.setups = state["setups"]


class Plain(pl.LightningModule):
    def __init__(self, lr=0.1, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)


class Classifier(Plain):
    def __init__(self, lr=0.1, dropout=0.2):
        super().__init__(lr, dropout)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection(
            [kind("multiclass", num_classes=3, average="macro") for kind in KINDS], prefix="val_"
        )

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("rows", len(logits), on_step=False, on_epoch=True, reduce_fx="sum", logger=False)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1])
        self.log_dict(self.scores)
        self.log("val_loss", self.loss(batch))
        self.log("worst", self.loss(batch), reduce_fx=torch.max, on_step=True)

    def on_validation_epoch_end(self):
        self.log("double", 2 * self.trainer.callback_metrics["val_loss"])

    def on_train_epoch_end(self):
        self.log("norm", self.net[0].weight.norm())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


KINDS = (torchmetrics.Precision, torchmetrics.Recall)


class Autoencoder(pl.LightningModule):
    """Draws noise in validation too, and logs one name in both stages."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 2), nn.Linear(2, 4)
        self.example_input_array = torch.zeros(1, 4)

    def forward(self, x):
        code = self.encoder(x)
        return self.decoder(code + 0.1 * torch.randn_like(code))

    def training_step(self, batch):
        loss = F.mse_loss(self(batch[0]), batch[0])
        self.log("loss", loss)
        return loss

    validation_step = training_step

    def on_train_epoch_start(self):
        self.log("draw", torch.rand(()))

    def on_validation_start(self):
        torch.rand(())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "loss"}


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 4), nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        real = batch[0]
        of_generator, of_critic = self.optimizers()
        noise = torch.randn(len(real), 2, device=self.device)

        self.toggle_optimizer(of_generator)
        fooled = F.softplus(-self.critic(self.generator(noise))).mean()
        self.manual_backward(fooled)
        self.clip_gradients(of_generator, 0.05, "norm")
        of_generator.step()
        of_generator.zero_grad()
        self.untoggle_optimizer(of_generator)

        with of_critic.toggle_model():
            scores = self.critic(self.generator(noise).detach()), -self.critic(real)
            caught = F.softplus(torch.cat(scores)).mean()
            self.manual_backward(caught, retain_graph=False)
            if batch_idx % 2:
                of_critic.step()
                of_critic.zero_grad()
        self.log_dict({"generator": fooled, "critic": caught}, prog_bar=True)

    def on_train_epoch_end(self):
        self.lr_schedulers()[0].step()  # and the second is never stepped

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(n.parameters(), 0.01) for n in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in optimizers]


def variant(base=Plain, **methods):
    """Return a subclass with these methods."""
    return type("Variant", (base,), methods)


def scheduled(make, **entry):
    """Return a module class whose scheduler is `make(optimizer)`."""

    def configure_optimizers(self):
        optimizer = Plain.configure_optimizers(self)
        return [optimizer], [{"scheduler": make(optimizer), **entry}]

    return variant(configure_optimizers=configure_optimizers)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
