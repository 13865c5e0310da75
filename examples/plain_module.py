"""Train a plain `nn.Module` from functions, on scikit-learn's diabetes data."""

import argparse
from collections.abc import Sequence

import torch
from sklearn.datasets import load_diabetes
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from trainbus_metrics import EarlyStopping


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200, help="at most")
    options = parser.parse_args(arguments)

    tb.seed_everything(0)
    features, progression = map(torch.tensor, load_diabetes(return_X_y=True))
    table = torch.column_stack([features, progression]).float()[torch.randperm(len(features))]
    table = (table - table[100:].mean(0)) / table[100:].std(0)
    held_out, train = (TensorDataset(t[:, :-1], t[:, -1:]) for t in (table[:100], table[100:]))

    net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 1))
    trainer = tb.Trainer([EarlyStopping("error", patience=10)], max_epochs=options.epochs)

    @trainer.provide("training_step")
    def learn(batch: list[Tensor]) -> Tensor:
        return F.mse_loss(net(batch[0]), batch[1])

    @trainer.provide("validation_step")
    def measure(batch: list[Tensor]) -> None:
        trainer.log("error", learn(batch), prog_bar=True)

    @trainer.on("transform_gradients")
    def clip() -> None:
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)

    @trainer.on("epoch_end", every=10)
    def report() -> None:
        trainer.notify(f"After {trainer.progress.step} steps: {trainer.metrics['error']:.3f}")

    print(trainer.explain(net))
    metrics = trainer.fit(
        net,
        DataLoader(train, 32, shuffle=True),
        DataLoader(held_out, 100),
        optimizers=torch.optim.SGD(net.parameters(), lr=0.02),
    )
    print(f"held-out R2: {1 - metrics['error'] / table[:100, -1].var(correction=0):.3f}")


if __name__ == "__main__":
    main()
