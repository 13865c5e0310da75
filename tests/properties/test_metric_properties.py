import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainbus as tb
from support import Scalar
from trainbus_accumulate import Accumulate
from trainbus_metrics import Metrics
from trainbus_optim import Optimization

NAMES = ("mean", "sum", "min", "max")


class Model(Scalar):
    def training_step(self, batch):
        self.validation_step(batch)
        return self.w * 1

    def validation_step(self, batch):
        for name in NAMES:
            value = getattr(batch, name)()
            self.log(f"{self.trainer.stage}_{name}", value, reduce_fx=name, on_step=False)


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=9), min_size=1, max_size=70),
    st.integers(1, 4),
    st.none() | st.integers(1, 9),
)
def test_epoch_values_equal_numpys_over_any_batching(batches, factor, read_every):
    trainer = tb.Trainer(
        [Optimization(), Metrics(), Accumulate(factor)], max_epochs=2, autoload=False
    )
    if read_every:
        trainer.on("batch_end", every=read_every)(lambda: trainer.metrics)
    data = [torch.tensor(batch, dtype=torch.float64) for batch in batches]
    samples = np.concatenate(batches)
    expected = {
        f"{stage}_{n}": getattr(samples, n)() for stage in ("train", "validate") for n in NAMES
    }
    # The step's own mean is rounded too, and no float lies between 0 and the smallest one.
    rounding = max(1e-13 * abs(samples).sum(), 2 * math.ulp(0))
    assert trainer.fit(Model(), data, data) == pytest.approx(expected, abs=rounding)
