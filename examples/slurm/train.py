"""Train on scikit-learn's digits as a SLURM job that survives pre-emption and its time limit."""

import argparse
import hashlib

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from trainbus_checkpoint import Checkpoint, TimeLimit
from trainbus_distributed import DDP
from trainbus_report import CSVLog


class Classifier(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/slurm", help="on a shared disk, or a URL")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    tb.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    model = Classifier()
    saving = Checkpoint(options.folder, resume=True, requeue=True)
    trainer = tb.Trainer(
        [DDP(), saving, TimeLimit(), CSVLog(options.folder)], max_epochs=options.epochs
    )
    trainer.fit(model, DataLoader(data, 32, shuffle=True, num_workers=1))
    if trainer.rank == 0:
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
        print(f"Finished with the weights {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
