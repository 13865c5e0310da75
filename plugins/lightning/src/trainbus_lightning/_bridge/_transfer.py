"""The plugin that moves batches, for a run that overrides a transfer hook or casts its inputs."""

from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus_lightning._library import overrides
from trainbus_lightning._session import Session

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def is_needed(session: Session) -> bool:
    owned = any(overrides(session.batch_hook_owner(hook), hook) for hook in _HOOKS)
    return owned or session.precision.dtype is not None


class Transfer:
    name = "lightning-transfer"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._map = session.library.get("core.module.apply_to_collection")
        self._owners = {hook: session.batch_hook_owner(hook) for hook in _HOOKS}

    @tb.provides
    def transfer_batch(self, trainer: tb.Trainer, batch: Any) -> Any:
        session = self._session
        if session.run.epoch_aborted:
            return batch
        index = 0 if trainer.stage == "train" else session.run.loader_idx
        if (dtype := session.precision.dtype) is not None:
            batch = self._map(batch, Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t)
        batch = self._call("on_before_batch_transfer", batch, index)
        batch = self._call("transfer_batch_to_device", batch, trainer.device, index)
        return self._call("on_after_batch_transfer", batch, index)

    def _call(self, hook: str, *arguments: Any) -> Any:
        return self._session.calls.on(self._owners[hook], hook, *arguments)
