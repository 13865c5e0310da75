"""Fine-tune in two stages: a new head alone, and then all layers, each at a rate of its own."""

import argparse
from collections.abc import Sequence

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from trainbus_checkpoint import Checkpoint


class Classifier(tb.Module):
    def __init__(self, backbone: nn.Sequential) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(64, 5)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        right = self.head(self.backbone(batch[0])).argmax(1) == batch[1]
        self.log("accuracy", right.float().mean(), prog_bar=True)


def digits(first: int) -> tuple[DataLoader[Tensor], DataLoader[Tensor]]:
    """Return training and held-out data for five digits, from `first` on."""
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    chosen = (labels >= first) & (labels < first + 5)
    rows = TensorDataset(pixels[chosen].float() / 16, labels[chosen] - first)
    train, held_out = torch.utils.data.random_split(rows, [0.75, 0.25])
    return DataLoader(train, 32, shuffle=True), DataLoader(held_out, 256)  # type: ignore[arg-type]


def pretrained() -> nn.Sequential:
    """Stand in for a download: train a backbone on the digits 0 to 4."""
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1)) for _ in range(3))
    model = Classifier(nn.Sequential(*blocks))
    trainer = tb.Trainer(max_epochs=10, disable=["progress"])
    trainer.fit(model, digits(0)[0], optimizers=torch.optim.Adam(model.parameters(), 3e-3))
    return model.backbone


def main(arguments: Sequence[str] | None = None) -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10, help="of each stage")
    parser.add_argument("--folder", default="runs/head-then-backbone")
    options = parser.parse_args(arguments)

    tb.seed_everything(0)
    model, (train, val) = Classifier(pretrained().requires_grad_(False)), digits(5)
    trainer = tb.Trainer([Checkpoint(options.folder, resume=True)], max_epochs=options.epochs)
    head_only = torch.optim.Adam(model.head.parameters(), 1e-2)
    first = trainer.fit(model, train, val, optimizers=head_only)

    model.backbone.requires_grad_(True)
    layers = [model.head, *reversed(model.backbone)]
    groups = [{"params": one.parameters(), "lr": 1e-2 / 2**at} for at, one in enumerate(layers)]
    optimizer = torch.optim.Adam(groups)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    trainer.max_epochs = 2 * options.epochs  # The limits count from the first stage's start.
    second = trainer.fit(model, train, val, optimizers=(optimizer, cosine))
    print(
        f"held-out accuracy: {first['accuracy']:.1%} with the head, {second['accuracy']:.1%} in all"
    )
    return model


if __name__ == "__main__":
    main()
