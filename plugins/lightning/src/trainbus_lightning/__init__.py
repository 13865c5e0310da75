"""A Trainer that runs existing LightningModules on the trainbus loop."""

from typing import TYPE_CHECKING

from trainbus_lightning._install._replacing import install, uninstall

if TYPE_CHECKING:
    from trainbus_lightning._facade._trainer import Trainer
    from trainbus_lightning._finders._tuner import Tuner
else:

    def __getattr__(name: str) -> type:
        """Import torch and Lightning only for the classes, so that `install` can come first."""
        if name not in ("Trainer", "Tuner"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from trainbus_lightning import _library  # noqa: PLC0415
        from trainbus_lightning._facade import _trainer  # noqa: PLC0415
        from trainbus_lightning._finders import _tuner  # noqa: PLC0415

        _library.import_installed()
        _library.extend_lightning(_trainer.Trainer)
        globals().update(Trainer=_trainer.Trainer, Tuner=_tuner.Tuner)
        return globals()[name]


__all__ = ["Trainer", "Tuner", "install", "uninstall"]
