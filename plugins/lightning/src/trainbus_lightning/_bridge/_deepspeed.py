"""A fit under DeepSpeed, whose engine holds the gradients and the optimizer's state."""

import shutil
import uuid
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

import trainbus as tb
from trainbus import storage
from trainbus_lightning._bridge._updates import Losses
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._library import overrides
from trainbus_lightning._session import Session

KEY = "trainbus_deepspeed"
"""In place of "optimizer_states", a checkpoint has this key, which says where that state is."""

_TAKEN_OVER = (
    "backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping",
    "clip_gradients",
)  # fmt: skip


class DeepSpeedFit(Losses):
    """Calls Lightning's hooks around DeepSpeed's update, and loads DeepSpeed's state."""

    name = "lightning-deepspeed"
    after = ("deepspeed", "lightning-training")

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        for hook in _TAKEN_OVER:
            if overrides(session.module, hook):
                raise unsupported(
                    f"The hook `{hook}` under DeepSpeed, which makes the update itself,",
                    'Remove it, or use strategy="fsdp".',
                )

    @tb.provides
    def window_size(self) -> int:
        return self._session.trainer.accumulate_grad_batches

    # DeepSpeed refuses a run that is past its first step and has no engine yet. The engine is
    # built after `tune`, so the step is hidden until then.

    def restore(self, trainer: tb.Trainer) -> None:
        trainer.progress.step = 0

    def tune(self, trainer: tb.Trainer) -> None:
        trainer.progress.step = self._session.counters.global_step

    def fit_start(self, trainer: tb.Trainer) -> None:
        session = self._session
        session.progress.deepspeed = trainer.plugins["deepspeed"].engine
        if (saved := session.run.deepspeed_to_load) is not None:
            session.run.deepspeed_to_load = None
            trainer.plugins["deepspeed"].load_shards(saved)

    @tb.hookimpl(wrapper=True)
    def backward(self) -> Generator[None, Any, Any]:
        result = yield
        self._session.calls.emit("on_after_backward")
        return result

    def sync_gradients(self, optimizer: Optimizer) -> None:
        self._session.calls.emit("on_before_optimizer_step", optimizer)


def save_state(session: Session, path: Any) -> dict[str, Any]:
    """Have every rank write its share beside the file `path`. Return what goes under `KEY`."""
    # Each save has a subfolder of its own, so the file that it replaces stays usable until then.
    tag = session.trainer.strategy.broadcast(uuid.uuid4().hex[:12])
    session.progress.deepspeed.save_checkpoint(str(_folder(path)), tag, save_latest=False)
    return {"tag": tag, "ranks": session.engine.world_size}


def remove_state(path: Any, *, keep: str | None = None) -> None:
    """Remove the folder beside the file `path`, or else all of its saves but `keep`."""
    folder = _folder(path)
    for saved in [folder] if keep is None else list(folder.iterdir()):
        if saved.is_dir() and saved.name != keep:
            shutil.rmtree(saved)


def find_state(session: Session, checkpoint: Mapping[str, Any]) -> Path:
    path, entry = session.trainer.ckpt_path, checkpoint.get(KEY)
    if entry is None or entry["ranks"] != session.engine.world_size:
        saver = "without DeepSpeed" if entry is None else f"by {entry['ranks']} ranks"
        raise refusal(
            f"{path} was saved {saver}, so DeepSpeed cannot take its optimizer's state on "
            f"{session.engine.world_size}. Start afresh from `load_from_checkpoint`."
        )
    # `last.ckpt` may be a link to another checkpoint.
    found: Path = _folder(_local(path).resolve()) / entry["tag"]
    if not found.is_dir():
        raise refusal(f"{found} is missing, which holds the optimizer's state for {path}.")
    return found


def _folder(path: Any) -> Path:
    return Path(f"{_local(path)}.shards")


def _local(path: Any) -> Path:
    if not isinstance(place := storage.locate(path, "filepath"), Path):
        raise unsupported(
            f"The URL {place} under DeepSpeed, which writes its own files,",
            "Use a folder that all ranks can see.",
        )
    return place
