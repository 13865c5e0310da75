"""Build a run's model again from its best checkpoint, and measure it."""

import sys

import torch
from job import Data, Net

from trainbus_checkpoint import load_model

model = load_model(Net, sys.argv[1])
images, labels = Data().val.dataset[:]
loss = torch.nn.functional.cross_entropy(model.layers(images), labels)
print(f"{model.hparams}: val_loss {loss.item():.5f}")
