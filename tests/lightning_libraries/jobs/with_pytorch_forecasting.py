"""pytorch-forecasting has a Tuner of its own, and builds a trainer inside `predict`."""

import lightning.pytorch as pl
import pandas as pd
import record
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.tuning import Tuner

frame = pd.concat(
    (
        pd.DataFrame({"series": str(n), "time": range(40), "y": record.wave(40, n)})
        for n in range(3)
    ),
    ignore_index=True,
)
training = TimeSeriesDataSet(
    frame[frame.time < 36], "time", "y", ["series"], max_encoder_length=8, max_prediction_length=2,
    static_categoricals=["series"], time_varying_unknown_reals=["y"], add_relative_time_idx=True,
)  # fmt: skip
train = training.to_dataloader(batch_size=16)
val = TimeSeriesDataSet.from_dataset(training, frame, predict=True).to_dataloader(train=False)


def build(epochs):
    pl.seed_everything(0)
    model = TemporalFusionTransformer.from_dataset(
        training, hidden_size=8, hidden_continuous_size=4, attention_head_size=1, learning_rate=0.01
    )
    trainer = pl.Trainer(max_epochs=epochs, accelerator="cpu", gradient_clip_val=0.1, logger=False)
    record.trainer(trainer)
    return model, trainer


# The two trainers suggest rates by different rules, so the sweep only has to run.
model, trainer = build(9)
curve = Tuner(trainer).lr_find(model, train, val, min_lr=1e-4, max_lr=1, num_training=25)
assert 1e-4 <= model.hparams.learning_rate == curve.suggestion() <= 1

model, trainer = build(2)
trainer.fit(model, train, val)
record.weights("fitted", model)
saved = trainer.checkpoint_callback.best_model_path

model, trainer = build(3)
trainer.fit(model, train, val, ckpt_path=saved, weights_only=False)
record.weights("resumed", model)
record.values("steps", trainer.global_step)

prediction = model.predict(val, return_index=True, trainer_kwargs={"accelerator": "cpu"})
record.trainer(model.trainer)
record.values("prediction", prediction.output)
record.save()
