"""`trainer.strategy`: what modules and callbacks call for collectives, backward and steps."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import trainbus as tb
from trainbus_lightning._checkpoints import checkpoint_io
from trainbus_lightning._hook_caller import RUNNING_HOOK
from trainbus_lightning._library import overrides, unsupported
from trainbus_lightning._partial_api import PartialAPI
from trainbus_lightning._session import Session
from trainbus_lightning._updates import show_and_clip_gradients

_FROM_TRAINER = frozenset({
    "global_rank", "local_rank", "node_rank", "world_size", "num_nodes", "is_global_zero",
    "lightning_module", "model", "optimizers", "lr_scheduler_configs", "precision_plugin",
})  # fmt: skip
_BACKWARD_ARGUMENTS = ("gradient", "retain_graph", "create_graph", "inputs")
_PAD_ADVICE = (
    "Evaluation data is not padded here. Log a torchmetrics object in its place, or give the "
    "loader a DistributedSampler of your own, which pads."
)


class Strategy(PartialAPI):
    """Hands each call to the running trainbus trainer."""

    _path = "trainer.strategy"
    _session: Session

    def __init__(self, session: Session) -> None:
        vars(self)["_session"] = session

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse(f"{name} = ...")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session.trainer, name) if name in _FROM_TRAINER else self._refuse(name)

    @property
    def root_device(self) -> torch.device:
        return self._session.engine.device

    @property
    def _lightning_optimizers(self) -> list[Any]:
        return self._session.optimizers.wrapped

    def backward(self, loss: Tensor, _optimizer: object, *arguments: Any, **options: Any) -> None:
        """`manual_backward` calls this."""
        session = self._session
        if overrides(session.module, "backward"):
            session.backward_arguments = arguments
        else:
            options = dict(zip(_BACKWARD_ARGUMENTS, arguments, strict=False)) | options
        try:
            session.engine.updates.backward(loss, options=options)
        finally:
            session.backward_arguments = ()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **options: Any) -> Any:
        """`LightningOptimizer.step` calls this."""
        session = self._session

        def closure_with_hooks() -> Any:
            loss = closure()
            show_and_clip_gradients(session, optimizer)
            if session.skip_request is not None:
                raise session.skip_request
            return loss

        if session.in_own_step:
            try:
                return optimizer.step(closure=closure_with_hooks, **options)
            except tb.SkipUpdate:
                return None  # The rest of the module's `optimizer_step` still runs.
        if session.engine.stage is None:
            return optimizer.step(closure, **options)
        no_closure = getattr(closure, "__name__", "") == "do_nothing_closure"
        handle = next(h for h in session.engine.updates.handles if h.raw is optimizer)
        result = handle.step(None if no_closure else closure, **options)
        session.counters.global_step += vars(session.module)[RUNNING_HOOK] == "training_step"
        return result

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._session.engine.rank == 0:
            checkpoint_io(self._session).remove_checkpoint(filepath)

    # A collective would start ranks that have not joined yet, so each checks the world size.

    def barrier(self, name: str | None = None) -> None:  # noqa: ARG002 (the name is a label)
        if self._session.engine.world_size > 1:
            self._session.engine.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        engine = self._session.engine
        return engine.broadcast(obj, src) if engine.world_size > 1 else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:  # noqa: A002
        engine = self._session.engine
        votes = engine.all_gather(bool(decision)) if engine.world_size > 1 else [bool(decision)]
        return min(votes) if all else max(votes)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._is_alone("reduce", group) or not isinstance(tensor, Tensor):
            return tensor
        op = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        reduced = self._session.engine.reduce(tensor.detach().cpu(), "mean" if op == "avg" else op)
        return reduced.to(tensor.device)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._is_alone("all_gather", group):
            return tensor
        shapes = self._session.engine.all_gather(tuple(tensor.shape))
        if len(set(shapes)) > 1:
            raise tb.ConfigurationError(
                f"`all_gather` needs one shape on all ranks, but they have {shapes}. {_PAD_ADVICE}"
            )
        gather = self._session.library.fabric("utilities.distributed._all_gather_ddp_if_available")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch warns about Lightning's call.
            gathered: Tensor = gather(tensor, sync_grads=sync_grads)
        return gathered

    def _is_alone(self, what: str, group: Any) -> bool:
        if self._session.engine.world_size == 1:
            return True
        if group not in (None, dist.group.WORLD):
            raise unsupported(f"`{what}` over a part of the ranks", "Use torch.distributed.")
        if not self._session.ranks_in_step:
            raise tb.ConfigurationError(
                f"`{what}` was called for a batch, but the ranks have different numbers of them. "
                f"{_PAD_ADVICE}"
            )
        return False
