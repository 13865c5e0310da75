"""`trainer.strategy`: what modules and callbacks call for collectives, backward and steps."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import trainbus as tb
from trainbus_lightning._bridge import _deepspeed, _optimizers
from trainbus_lightning._bridge._hook_caller import RUNNING_HOOK
from trainbus_lightning._bridge._updates import show_and_clip_gradients
from trainbus_lightning._checkpoints import _sharding
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._facade import _attaching
from trainbus_lightning._library import overrides
from trainbus_lightning._partial_api import PartialAPI
from trainbus_lightning._session import Session, reading

_FROM_TRAINER = frozenset({
    "global_rank", "local_rank", "node_rank", "world_size", "num_nodes", "is_global_zero",
    "lightning_module", "model", "optimizers", "lr_scheduler_configs", "precision_plugin",
})  # fmt: skip
# The trainer calls these through the strategy, so code may put a function of its own in place.
_REPLACEABLE = frozenset({
    "save_checkpoint", "load_checkpoint", "remove_checkpoint", "lightning_module_state_dict",
    "load_model_state_dict", "optimizer_state", "load_optimizer_state_dict",
})  # fmt: skip
_CLASSES = {None: "SingleDevice", "ddp": "DDP", "fsdp": "FSDP", "deepspeed": "DeepSpeed"}
_BACKWARD_ARGUMENTS = ("gradient", "retain_graph", "create_graph", "inputs")
_PAD_ADVICE = (
    "Evaluation data is not padded here. Log a torchmetrics object in its place, or give the "
    "loader a DistributedSampler of your own, which pads."
)


class Strategy(PartialAPI):
    """Hands each call to the running trainbus trainer."""

    _path = "trainer.strategy"
    _session: Session
    launcher = None  # The ranks are started by trainbus's plugin.

    def __init__(self, session: Session) -> None:
        vars(self)["_session"] = session

    def __setattr__(self, name: str, value: Any) -> None:
        session = self._session
        if name in _REPLACEABLE:
            vars(self)[name] = value
        elif name == "checkpoint_io":
            session.files.given = value
        elif name == "lr_scheduler_configs":
            session.optimizers.configs = value
        elif name == "optimizers":
            _optimizers.check_replaceable(session)
            session.optimizers.raw = list(value)
            session.optimizers.wrapped = _optimizers.wrapped(session, value)
        else:
            self._refuse(f"{name} = ...")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session.trainer, name) if name in _FROM_TRAINER else self._refuse(name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Code tells with `isinstance` whether there are ranks, and whether they hold shards."""
        session = self._session
        return session.library.get(f"strategies.{_CLASSES[session.hardware.plugin]}Strategy")

    @property
    def accelerator(self) -> Any:
        kind = self.root_device.type.upper()
        if kind not in ("CPU", "CUDA", "MPS"):
            self._refuse("accelerator")
        return self._session.library.get(f"accelerators.{kind}Accelerator")()

    @property
    def cluster_environment(self) -> Any:
        return self._session.hardware.environment or self._refuse("cluster_environment")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def handles_gradient_accumulation(self) -> bool:
        return self._session.hardware.plugin == "deepspeed"

    @property
    def zero_stage_3(self) -> bool:
        """The model summary asks this before DeepSpeed has taken the module over."""
        return self.handles_gradient_accumulation and _sharding.holds_shards(self._session.module)

    root_device: torch.device = reading("_session.engine.device")
    _lightning_optimizers: list[Any] = reading("_session.optimizers.wrapped")

    def connect(self, model: Any) -> None:
        _attaching.connect(self._session, model)

    def setup_optimizers(self, trainer: object) -> None:  # noqa: ARG002 (it is this one)
        """Ask the module for new optimizers and schedulers."""
        _optimizers.check_replaceable(self._session)
        _optimizers.configure(self._session)

    def model_to_device(self) -> None:
        self._session.module.to(self.root_device)

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        session, device = self._session, device or self.root_device
        if session.module is None:
            return session.library.fabric("utilities.apply_func.move_data_to_device")(batch, device)
        transfer, after = "transfer_batch_to_device", "on_after_batch_transfer"
        batch = session.calls.on(
            session.batch_hook_owner(transfer), transfer, batch, device, dataloader_idx
        )
        return session.calls.on(session.batch_hook_owner(after), after, batch, dataloader_idx)

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        """Gradients are averaged all the same, which gives the same sum in the end."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor, _optimizer: object, *arguments: Any, **options: Any) -> None:
        """`manual_backward` calls this."""
        session = self._session
        if overrides(session.module, "backward"):
            session.run.backward_arguments = arguments
        else:
            options = dict(zip(_BACKWARD_ARGUMENTS, arguments, strict=False)) | options
        try:
            session.engine.updates.backward(loss, options=options)
        finally:
            session.run.backward_arguments = ()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **options: Any) -> Any:
        """`LightningOptimizer.step` calls this."""
        session = self._session

        def closure_with_hooks() -> Any:
            loss = closure()
            show_and_clip_gradients(session, optimizer)
            if session.run.skip_request is not None:
                raise session.run.skip_request
            return loss

        if session.run.in_own_step:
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

    # These methods save and load.

    @property
    def checkpoint_io(self) -> Any:
        files = self._session.files
        files.given = files.io()  # Whatever the caller does to it has to count.
        return files.given

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        if self.is_global_zero:
            self._session.files.save(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        return self._session.files.load(checkpoint_path, weights_only)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self._session.files.remove(filepath)
            if self._session.progress.deepspeed is not None:
                _deepspeed.remove_state(filepath)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _sharding.whole_weights(self._session.module, self.global_rank)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        _sharding.load_weights(self._session.module, checkpoint["state_dict"], strict)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        if hasattr(optimizer, "consolidate_state_dict"):  # It is a ZeroRedundancyOptimizer.
            optimizer.consolidate_state_dict()
            return dict(optimizer.state_dict()) if self.is_global_zero else {}
        return _sharding.whole_optimizer_state(optimizer, self.global_rank)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            _sharding.load_optimizer_state(optimizer, state)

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
            raise refusal(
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
        if not self._session.run.ranks_in_step:
            raise refusal(
                f"`{what}` was called for a batch, but the ranks have different numbers of them. "
                f"{_PAD_ADVICE}"
            )
        return False
