"""From a trainer on every rank to one checkpoint's contents, and back."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trainbus as tb
from trainbus.storage import URL, Location
from trainbus.weights import state_of
from trainbus_checkpoint import _dtensors, _files, _frozen, _shard_folder, hookspecs
from trainbus_checkpoint._encoding import Encoder


def pack(
    trainer: tb.Trainer,
    path: Location,
    base: _frozen.BaseWeights | None,
    *,
    copy: bool,
    final: bool,
) -> dict[str, Any]:
    """Write what goes beside the file. On rank 0, return what goes in it."""
    if not (_dtensors.sharded_in(trainer.model) or trainer.listeners("pack_state")):
        return _encoded(trainer, None, base, copy=copy, final=final)[0] | {"annex": None}
    with _shard_folder.scratch_for(trainer, path) as scratch:
        try:
            contents, shards = _encoded(trainer, scratch, base, copy=copy, final=final)
            if shards:
                _dtensors.write(shards, scratch)
            if isinstance(path, URL):
                return contents | {"annex": _shard_folder.upload(trainer, scratch, path)}
            return contents | {"annex": _shard_folder.commit(trainer, scratch)}
        except (TimeoutError, ConnectionError):
            raise
        except OSError as error:
            failure = _files.write_error(path, error)  # It may look at how full the disk is.
            shutil.rmtree(scratch, ignore_errors=True)
            raise failure from error


def unpack(trainer: tb.Trainer, path: Location, contents: Mapping[str, Any]) -> Mapping[str, Any]:
    with _shard_folder.on_disk(path, contents) as folder:
        saved = _dtensors.read([contents["state"], contents["ranks"]], folder, trainer.model)
        state = trainer.hook.state_for_rank(*saved)
        missing = _frozen.left_out(contents, "state")
        state = {**state, "model": _frozen.completed(state["model"], missing, trainer.model)}
        state = _dtensors.shard_state(state, trainer.model, trainer.optimizers)
        unpacked: Mapping[str, Any] = hookspecs.of(trainer).unpack_state(state, folder)
    return unpacked


def _encoded(
    trainer: tb.Trainer,
    scratch: Path | None,
    base: _frozen.BaseWeights | None,
    *,
    copy: bool,
    final: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    evaluated, copier = None, Encoder(copy=True)
    frozen = {}
    with contextlib.ExitStack() as stack:
        for context in (contexts := trainer.hook.evaluation_weights()):
            stack.enter_context(context)
        if final and trainer.listeners("final_weights"):
            stack.enter_context(trainer.hook.isolate_random() or contextlib.nullcontext())
            for context in (last := hookspecs.of(trainer).final_weights()):
                stack.enter_context(context)
            contexts = [*contexts, *last]
        if contexts:
            weights = state_of(trainer.model)
            frozen["evaluated"] = base.remove_from(weights, trainer) if base else {}
            evaluated = copier(weights, "evaluated")
    state: Mapping[str, Any] = trainer.state_dict()
    encode = Encoder(copy=copy)
    frozen["state"] = base.remove_from(state["model"], trainer) if base else {}
    if scratch is not None:
        state = hookspecs.of(trainer).pack_state(state, scratch)
    part = trainer.hook.own_state_part(state) if trainer.world_size > 1 else None
    own = encode(part, "state") if trainer.rank else None
    contents = {"ranks": trainer.all_gather(own)[1:], "evaluated": evaluated, "frozen": frozen}
    if trainer.rank == 0 or _dtensors.sharded_in(trainer.model):
        contents["state"] = encode(state, "state")
        if (
            evaluated
        ):  # An average is in its plugin's state too, and a frozen weight in the model's.
            encode.share_with(evaluated)
    return contents, encode.shards | copier.shards
