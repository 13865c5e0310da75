"""darts passes a CheckpointIO of its own, without which its checkpoints do not load."""

import record
from darts import TimeSeries
from darts.models import NBEATSModel
from pytorch_lightning.callbacks import EarlyStopping
from torch.optim.lr_scheduler import StepLR

train, val = TimeSeries.from_values(record.wave(90)).split_after(0.7)
model = NBEATSModel(
    8, 2, num_stacks=1, num_layers=2, layer_widths=16, dropout=0.1, batch_size=16, n_epochs=2,
    random_state=0, model_name="job", work_dir=".", save_checkpoints=True,
    lr_scheduler_cls=StepLR, lr_scheduler_kwargs={"step_size": 1, "gamma": 0.5},
    pl_trainer_kwargs={"accelerator": "cpu", "callbacks": [EarlyStopping("val_loss", patience=9)]},
)  # fmt: skip
model.fit(train, val_series=val)
record.trainer(model.trainer)
record.weights("fitted", model.model)

model = NBEATSModel.load_from_checkpoint("job", work_dir=".", best=False, trusted=True)
model.fit(train, val_series=val, epochs=4)
record.trainer(model.trainer)
record.weights("resumed", model.model)
record.values("steps", model.trainer.global_step)

model.save("saved.pt")
record.values("prediction", NBEATSModel.load("saved.pt", trusted=True).predict(5, train).values())
record.save()
