"""A model and its data, for config.yaml and search.py: scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import trainbus as tb


class Net(tb.Module):
    """A classifier with one hidden layer.

    Args:
        hidden: The width of the hidden layer.
        lr: AdamW's learning rate.
    """

    def __init__(self, hidden: int = 32, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.layers = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        logits = self.layers(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), prog_bar=True)
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test_accuracy", (self.predict_step(batch) == batch[1]).float().mean())

    def predict_step(self, batch: list[Tensor]) -> Tensor:
        digits: Tensor = self.layers(batch[0]).argmax(1)
        return digits

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


class Data:
    """The digits, split in the same way whatever the run's seed.

    Args:
        batch_size: The number of images in a training batch.
    """

    def __init__(self, batch_size: int = 32) -> None:
        images, labels = load_digits(return_X_y=True)
        digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
        train, val, test = random_split(digits, [0.7, 0.15, 0.15], torch.Generator().manual_seed(0))
        self.train = DataLoader(train, batch_size, shuffle=True)
        self.val, self.test = DataLoader(val, 256), DataLoader(test, 256)
