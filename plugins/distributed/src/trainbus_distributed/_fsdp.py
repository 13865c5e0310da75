"""The `fsdp` plugin."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus import inspection
from trainbus.options import Rule, count, flag
from trainbus_distributed import _fsdp_units, _replicas
from trainbus_distributed._fsdp_root import Root
from trainbus_distributed._lockstep import Lockstep
from trainbus_distributed._meta import Filler
from trainbus_distributed._strategy import Wrapper, may_skip_alone

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_ROOT = "_trainbus_fsdp"
_WRAP = Rule(_fsdp_units.is_wrap, "a module's class, several, or a test of a module", optional=True)
_MESH = Rule(
    lambda v: isinstance(v, (tuple, list)) and len(v) == 2 and all(map(count(least=1).accepts, v)),
    "(replicas, shards), as in (2, 8)",
    optional=True,
)
_INIT = Rule(callable, "a function that takes a module", optional=True)
_TORCH_OPTIONS = {
    "reshard_after_forward": Rule(lambda v: isinstance(v, int), "True, False or a count", True),
    "mp_policy": Rule(lambda v: hasattr(v, "param_dtype"), "a MixedPrecisionPolicy"),
    "offload_policy": Rule(dataclasses.is_dataclass, "an OffloadPolicy"),
}


class FSDP(Lockstep):
    """Shards parameters, gradients and optimizer state over the ranks, with torch's `fully_shard`.

    Args:
        processes: How many ranks to launch from this script. None joins those that torchrun or
            SLURM started, or a process group that exists.
        timeout: The seconds that a rank waits for the others.
        shard: Whether to share out data that all ranks have. If not, each rank keeps its own.
        wrap: The submodules that are fetched one at a time: a class, several, or a test. By
            default, the blocks that a transformers model lists, or else the members of
            `ModuleList`s and `Sequential`s with 100,000 parameters or more.
        activation_checkpointing: Whether those submodules run again in the backward pass, in
            place of keeping their activations.
        mesh: `(replicas, shards)`, for hybrid sharding. By default all ranks share one copy.
        init: Gives values to a module on the meta device, after its `reset_parameters`. A
            transformers model needs none.
        options: `fully_shard`'s `reshard_after_forward`, `mp_policy` and `offload_policy`.
    """

    def __init__(
        self,
        processes: int | None = None,
        *,
        timeout: float = 1800.0,
        shard: bool = True,
        wrap: _fsdp_units.Wrap | Sequence[type[nn.Module]] = None,
        activation_checkpointing: bool = False,
        mesh: tuple[int, int] | None = None,
        init: Callable[[nn.Module], object] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(processes, timeout=timeout, shard=shard, name="fsdp")
        for name, value in options.items():
            if name not in _TORCH_OPTIONS:
                raise tb.ConfigurationError(
                    f"FSDP has no option {name!r}. torch's are: {tuple(_TORCH_OPTIONS)}."
                )
            _TORCH_OPTIONS[name].check(value, name, of="FSDP")
        _WRAP.check(wrap, "wrap", of="FSDP")
        flag().check(activation_checkpointing, "activation_checkpointing", of="FSDP")
        self.wrap: Any = tuple(wrap) if isinstance(wrap, (list, set, tuple)) else wrap
        self.activation_checkpointing: bool = activation_checkpointing
        self.mesh: tuple[int, int] | None = _MESH.check(mesh, "mesh", of="FSDP")
        self.init: Callable[[nn.Module], object] | None = _INIT.check(init, "init", of="FSDP")
        self.options: dict[str, Any] = options

    def _reset(self) -> None:
        super()._reset()
        self._root: Any = None

    def setup(self, trainer: tb.Trainer, stage: str, optimizers: object) -> None:
        if stage == "fit" and trainer.is_fork:
            raise tb.ConfigurationError(
                "'fsdp' shards the model in place, which a trial run such as the learning-rate "
                "finder's could not undo. Sweep under DDP or ZeRO, with a smaller model if need be."
            )
        if stage == "fit" and optimizers is not None:
            raise tb.ConfigurationError(
                "'fsdp' replaces the parameters, so an optimizer built before `fit` would train "
                "nothing. Build it in `configure_optimizers`, which a script can provide."
            )

    @tb.provides
    def place_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        from torch.distributed.fsdp import FSDPModule  # noqa: PLC0415 (it is slow)

        if _ROOT not in vars(model):
            _replicas.check_alike(trainer, model)
            vars(model)[_ROOT] = self._sharded(trainer, model)  # `vars` avoids adding a submodule.
        self._root = vars(model)[_ROOT]
        self.watch(trainer, [model, *(m for m in model.modules() if isinstance(m, FSDPModule))])

    def wrap_step(
        self, trainer: tb.Trainer, step: Callable[..., Any], name: str
    ) -> Callable[..., Any]:
        return functools.partial(self._root.around, super().wrap_step(trainer, step, name))

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        super().fit_start(trainer, model)
        self.optimizers_replaced(trainer)

    def optimizers_replaced(self, trainer: tb.Trainer) -> None:
        for optimizer in trainer.optimizers:
            if not all(map(inspection.is_sharded, inspection.parameters_of([optimizer]))):
                raise tb.ConfigurationError(
                    f"{type(optimizer).__name__} holds a tensor that 'fsdp' has not sharded, and "
                    "would not train it alike on all ranks. Build it in `configure_optimizers`, "
                    "from the model's parameters as they are then."
                )

    @tb.hookimpl(wrapper=True)
    def backward(self) -> Wrapper:
        self._root.running = True  # Activation checkpointing may call the model again.
        try:
            return (yield)
        finally:
            self._root.running = False

    def sync_gradients(
        self, trainer: tb.Trainer, optimizer: Optimizer, optimizers: Sequence[Optimizer]
    ) -> None:
        self._root.reshard()  # A forward pass without a backward pass leaves a copy behind.
        super().sync_gradients(trainer, optimizer, optimizers)

    @tb.hookimpl(wrapper=True)
    def prepare_gradients(self, trainer: tb.Trainer) -> Wrapper:
        """Agree on a skip at once: the next hook's work, such as a norm, needs every rank."""
        if not may_skip_alone(trainer, [trainer.current_hook or ""]):
            return (yield)
        result, reason = [], None
        try:
            result = yield
        except tb.SkipUpdate as request:
            reason = str(request)
        for said in self._gather(trainer, "the gradient hooks", reason):
            if said is not None:
                raise tb.SkipUpdate(said)
        return result

    transform_gradients = prepare_gradients

    @contextlib.contextmanager
    def evaluation_context(self, trainer: tb.Trainer, model: nn.Module) -> Iterator[None]:
        with super().evaluation_context(trainer, model) or contextlib.nullcontext():
            try:
                yield
            except Exception:
                _abandon_pass(
                    self._root
                )  # The run may yet be saved, which needs the shards in place.
                raise

    def _owns_default_group(self) -> bool:
        return True

    def eval_loader_end(
        self, trainer: tb.Trainer, loader_idx: int, loader_name: str | None
    ) -> None:
        super().eval_loader_end(trainer, loader_idx, loader_name)
        self._root.reshard()

    def teardown(self, error: BaseException | None) -> None:
        super().teardown(error)
        root, self._root = self._root, None
        if root is None or error is None:
            return
        if "DTensor" in str(error):
            error.add_note(
                "trainbus: under 'fsdp' a wrapped submodule has its parameters only inside its own "
                "`forward`. Call it, or leave it out with FSDP(wrap=...)."
            )
        _abandon_pass(root)

    def _sharded(self, trainer: tb.Trainer, model: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import FSDPModule, fully_shard  # noqa: PLC0415 (it is slow)

        if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
            raise tb.ConfigurationError(
                f"'fsdp' cannot shard {scalars[0]}, which has no dimension. Give it the shape (1,)."
            )
        units = [u for u in _fsdp_units.choose(model, self.wrap) if not isinstance(u, FSDPModule)]
        if self.activation_checkpointing and not units:
            raise tb.ConfigurationError(
                "activation_checkpointing works on the wrapped submodules, and this model has none "
                "by default. Name them with FSDP(wrap=...)."
            )
        mesh = _mesh(dist.group.WORLD, trainer.device.type, self._shape(trainer), self.timeout)
        filler, chosen = Filler(model, self.init), set(map(id, units))
        for module in filler.modules():
            if id(module) in chosen:
                filler.check(module)
                _fsdp_units.move_and_broadcast(module, trainer.device)
                if self.activation_checkpointing:
                    _fsdp_units.recompute_in_backward(module)
                fully_shard(module, mesh=mesh, **self.options)
        filler.check(model)
        _fsdp_units.move_and_broadcast(model, trainer.device)
        # The backward pass needs the outermost unit again at once.
        options: dict[str, Any] = self.options | {"reshard_after_forward": False}
        if policy := options.get("mp_policy"):
            options["mp_policy"] = dataclasses.replace(policy, output_dtype=None)
        fully_shard(root := Root(model, policy), mesh=mesh, **options)
        root.open_to_calls(model, {id(m) for m in model.modules() if isinstance(m, FSDPModule)})
        return root

    def _shape(self, trainer: tb.Trainer) -> tuple[int, int]:
        replicas, shards = self.mesh or (1, trainer.world_size)
        if replicas * shards != trainer.world_size:
            raise tb.ConfigurationError(
                f"FSDP(mesh={self.mesh}) needs {replicas * shards} ranks, and this job has "
                f"{trainer.world_size}. Give two sizes whose product that is."
            )
        return replicas, shards


def _abandon_pass(root: Any) -> None:
    """Shard everything again, after a pass that was cut short."""
    with contextlib.suppress(RuntimeError):
        getattr(root, "reset_iter_state", root.reshard)()  # torch 2.9 lacks the first.


@functools.cache
def _mesh(_job: object, device_type: str, shape: tuple[int, int], seconds: float) -> "DeviceMesh":
    """Return a mesh on groups of its own, since torch's would not have the time-out."""
    from torch.distributed.device_mesh import DeviceMesh  # noqa: PLC0415 (it is slow)

    grid = torch.arange(shape[0] * shape[1]).view(shape)
    timeout = datetime.timedelta(seconds=seconds)
    across, along = (
        dist.new_subgroups_by_enumeration(ranks.tolist(), timeout)[0] for ranks in (grid.T, grid)
    )
    if shape[0] == 1:
        return DeviceMesh.from_group(along, device_type, mesh_dim_names=("shard",))
    return DeviceMesh.from_group(
        [across, along], device_type, grid, mesh_dim_names=("replicate", "shard")
    )
