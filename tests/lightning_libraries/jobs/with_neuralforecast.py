"""neuralforecast builds every trainer itself, and keeps one on the model, which it copies."""

import copy

import pandas as pd
import record
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS
from pytorch_lightning import Callback


class Witness(Callback):
    def setup(self, trainer, pl_module, stage):
        record.trainer(trainer)


frame = pd.concat(
    pd.DataFrame({"unique_id": n, "ds": range(60), "y": record.wave(60, n)}) for n in range(4)
)
model = NHITS(
    h=3, input_size=9, mlp_units=3 * [[16, 16]], max_steps=12, val_check_steps=4, batch_size=2,
    windows_batch_size=16, early_stop_patience_steps=5, accelerator="cpu", callbacks=[Witness()],
)  # fmt: skip
forecaster = NeuralForecast([model], freq=1)
forecaster.fit(frame, val_size=6)
record.weights("fitted", forecaster.models[0])
forecaster.predict()
record.values("from a copy", copy.deepcopy(forecaster).predict()["NHITS"])

# This library resumes from the weights that it has saved itself.
forecaster.save("saved")
forecaster = NeuralForecast.load("saved")
forecaster.fit(frame, val_size=6)
record.weights("resumed", forecaster.models[0])
record.values("prediction", forecaster.predict()["NHITS"])
record.save()
