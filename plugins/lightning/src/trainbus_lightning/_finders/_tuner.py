"""The `Tuner`."""

from typing import Any

from trainbus_lightning._errors import refusal
from trainbus_lightning._facade._trainer import Trainer
from trainbus_lightning._finders._lr_finder import Curve
from trainbus_lightning._library import find_library


class Tuner:
    """Finds a learning rate or a batch size for a module. Lightning's own `Tuner` works too."""

    def __init__(self, trainer: Trainer) -> None:
        if not isinstance(trainer, Trainer):
            raise refusal(f"Tuner got {trainer!r:.80}. Give it a `trainbus_lightning.Trainer`.")
        self._trainer = trainer

    def lr_find(self, model: Any, *arguments: Any, **options: Any) -> Curve | None:
        """Sweep the rate, and put the model back as it was. The arguments are Lightning's.

        The result has `results`, `suggestion()` and `plot()`. It is None under `fast_dev_run`.
        """
        curve: Curve | None = self._search("lr_find", model, *arguments, **options)
        return curve

    def scale_batch_size(self, *_: Any, **__: Any) -> int | None:
        """Set the largest batch size that fits, and return it. The arguments are Lightning's."""
        size: int | None = self._search("scale_batch_size", *_, **__)
        return size

    def _search(self, method: str, model: Any, *arguments: Any, **options: Any) -> Any:
        tuner = find_library(model).get("tuner.tuning.Tuner")(self._trainer)
        callbacks = self._trainer.callbacks
        try:
            return getattr(tuner, method)(model, *arguments, **options)
        except BaseException:
            self._trainer.callbacks = callbacks
            raise
