"""The `Tuner`."""

from typing import Any, NoReturn

import trainbus as tb
from trainbus_lightning._library import find_library, unsupported
from trainbus_lightning._sweep import Curve
from trainbus_lightning._trainer import Trainer


class Tuner:
    """Finds a learning rate for a LightningModule. Lightning's own `Tuner` works too."""

    def __init__(self, trainer: Trainer) -> None:
        if not isinstance(trainer, Trainer):
            raise tb.ConfigurationError(
                f"Tuner got {trainer!r:.80}. Give it a `trainbus_lightning.Trainer`."
            )
        self._trainer = trainer

    def lr_find(self, model: Any, *arguments: Any, **options: Any) -> Curve | None:
        """Sweep the rate, and put the model back as it was. The arguments are Lightning's.

        The result has `results`, `suggestion()` and `plot()`. It is None under `fast_dev_run`.
        """
        tuner = find_library(model).get("tuner.tuning.Tuner")(self._trainer)
        callbacks = self._trainer.callbacks
        try:
            curve: Curve | None = tuner.lr_find(model, *arguments, **options)
        except BaseException:
            self._trainer.callbacks = callbacks
            raise
        return curve

    def scale_batch_size(self, *_: Any, **__: Any) -> NoReturn:
        """Raise an error, because scaling the batch size is not supported."""
        raise unsupported("`scale_batch_size`", "Choose the batch size by hand.")
