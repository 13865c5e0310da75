"""Fit Planck's law to the cosmic microwave background with LBFGS."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus_accumulate import Accumulate

H, C, K = 6.62607015e-34, 299792458.0, 1.380649e-23  # Planck, light and Boltzmann, in SI


class GreyBody(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logs = nn.Parameter(torch.tensor([2.0, 0.5], dtype=torch.float64).log())

    def forward(self, wavenumber: Tensor) -> Tensor:
        """Return the brightness in MJy/sr."""
        temperature, emissivity = self.logs.exp()
        hertz = 100 * C * wavenumber
        photons = 1 / torch.expm1(H * hertz / (K * temperature))
        brightness: Tensor = emissivity * photons * 2e20 * H * hertz**3 / C**2
        return brightness

    def training_step(self, batch: Tensor) -> dict[str, Any]:
        wavenumber, brightness, uncertainty = batch.T
        loss = ((self(wavenumber) - brightness) / (uncertainty / 1000)).square().mean()
        self.log("chi2", loss, batch_size=len(batch), prog_bar=True)
        return {"loss": loss, "loss_weight": len(batch)}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.LBFGS(self.parameters(), line_search_fn="strong_wolfe")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args(arguments)

    batches = torch.from_numpy(np.loadtxt(Path(__file__).with_name("firas.txt"))).split(16)
    # LBFGS needs the loss of all the data, so one window holds it all, and is replayed whole.
    trainer = tb.Trainer([Accumulate(len(batches))], max_steps=options.steps, device="cpu")
    model = GreyBody()
    chi2 = trainer.fit(model, batches)["chi2"]
    temperature, emissivity = model.logs.exp().tolist()
    print(f"temperature: {temperature:.5f} K, emissivity: {emissivity:.5f}")
    print(f"chi-squared a point: {chi2:.3f}")


if __name__ == "__main__":
    main()
