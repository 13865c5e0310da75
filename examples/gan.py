"""Train a GAN to draw the digit that it is asked for, on scikit-learn's handwritten digits."""

import argparse
from collections.abc import Sequence

import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb

NOISE = 16


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs + 10, 128), nn.LeakyReLU(0.2),
        nn.Linear(128, 128), nn.LeakyReLU(0.2),
        nn.Linear(128, outputs),
    )  # fmt: skip


def labelled(values: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([values, F.one_hot(labels, 10)], 1)


class GAN(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        self.discriminator, self.generator = network(64, 1), network(NOISE, 64)

    def forward(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), NOISE, device=self.device)
        return torch.sigmoid(self.generator(labelled(noise, labels)))

    def training_step(self, batch: list[Tensor], optimizer_idx: int) -> Tensor:
        """Runs once for each optimizer, with the other's parameters frozen."""
        images, labels = batch
        fake = self.discriminator(labelled(self(labels), labels))
        if optimizer_idx == 0:
            real = self.discriminator(labelled(images, labels))
            name, loss = "discriminator", (F.softplus(-real) + F.softplus(fake)).mean()
        else:
            name, loss = "generator", F.softplus(-fake).mean()
        self.log(name, loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        parts = self.discriminator, self.generator
        return [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in parts]


def spread(images: Tensor, labels: Tensor) -> float:
    """How much a pixel varies within a digit. It falls to 0 if the generator collapses."""
    return sum(images[labels == digit].std(0).mean().item() for digit in range(10)) / 10


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args(arguments)

    tb.seed_everything(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    model, trainer = GAN(), tb.Trainer(max_epochs=options.epochs)
    trainer.fit(model, DataLoader(TensorDataset(images, labels), 64, shuffle=True))

    drawn = torch.cat(trainer.predict(model, labels.split(256)))
    recognised = SVC().fit(images.numpy(), digits).score(drawn.numpy(), digits)
    print(f"read as the digit asked for: {recognised:.1%}")
    print(f"spread: {spread(drawn, labels):.3f} drawn, {spread(images, labels):.3f} real")


if __name__ == "__main__":
    main()
