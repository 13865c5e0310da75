"""The `fsdp` plugin."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus_distributed import _replicas, _units
from trainbus_distributed._lockstep import Lockstep
from trainbus_distributed._strategy import Wrapper, may_skip_alone

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_ROOT = "_trainbus_fsdp"
_OPTIONS = ("reshard_after_forward", "mp_policy", "offload_policy")


class _Root(nn.Module):
    """The outermost unit. Its forward pass is a whole step, which may call any submodule."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.running = model, False

    def around(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return step(*arguments) if self.running else self(functools.partial(step, *arguments))

    def forward(self, step: Callable[[], Any]) -> Any:
        # Autocast's copy of a weight, kept from an earlier call of its module, would pass its
        # gradient on after that module's were reduced.
        self.running, cached = True, torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return step()
        finally:
            torch.set_autocast_cache_enabled(cached)
            self.running = False


class FSDP(Lockstep):
    """Shards parameters, gradients and optimizer state over the ranks, with torch's `fully_shard`.

    Args:
        processes: As for DDP, like `timeout` and `shard`.
        wrap: The submodules that are fetched one at a time: a class, several, or a test. By
            default, the members of `ModuleList`s and `Sequential`s with 100,000 parameters or more.
        activation_checkpointing: Whether those submodules run again in the backward pass, in
            place of keeping their activations.
        mesh: `(replicas, shards)`, for hybrid sharding. By default all ranks share one copy.
        init: Gives values to a module on the meta device, after its `reset_parameters`.
        options: `fully_shard`'s `reshard_after_forward`, `mp_policy` and `offload_policy`.
    """

    def __init__(
        self,
        processes: int | None = None,
        *,
        timeout: float = 1800.0,
        shard: bool = True,
        wrap: _units.Wrap | Sequence[type[nn.Module]] = None,
        activation_checkpointing: bool = False,
        mesh: tuple[int, int] | None = None,
        init: Callable[[nn.Module], object] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(processes, timeout=timeout, shard=shard, name="fsdp")
        self.wrap: Any = tuple(wrap) if isinstance(wrap, (list, set, tuple)) else wrap
        self.activation_checkpointing: bool = activation_checkpointing
        self.mesh: tuple[int, int] | None = mesh
        self.init: Callable[[nn.Module], object] | None = init
        self.options: dict[str, Any] = options
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise tb.ConfigurationError(
                f"FSDP has no option {unknown[0]!r}. torch's are: {_OPTIONS}."
            )
        kinds = self.wrap if isinstance(self.wrap, tuple) else ()
        testable = wrap is None or (callable(wrap) and not isinstance(wrap, nn.Module))
        if not (testable or (kinds and all(isinstance(kind, type) for kind in kinds))):
            raise tb.ConfigurationError(
                f"FSDP(wrap={wrap!r:.60}): give a module's class, several, or a test of a module."
            )
        if mesh is not None and not (
            isinstance(mesh, (tuple, list))
            and len(mesh) == 2
            and all(isinstance(size, Integral) and size > 0 for size in mesh)
        ):
            raise tb.ConfigurationError(
                f"FSDP(mesh={mesh!r}): give (replicas, shards), as in (2, 8)."
            )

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
        from torch.distributed.fsdp import FSDPModule  # noqa: PLC0415 (slow)

        if _ROOT not in vars(model):
            _replicas.check_alike(trainer, model)
            vars(model)[_ROOT] = self._sharded(trainer, model)  # as no submodule
        self._root = vars(model)[_ROOT]
        self.watch(trainer, [model, *(m for m in model.modules() if isinstance(m, FSDPModule))])

    def wrap_step(
        self, trainer: tb.Trainer, step: Callable[..., Any], name: str
    ) -> Callable[..., Any]:
        return functools.partial(self._root.around, super().wrap_step(trainer, step, name))

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        super().fit_start(trainer, model)
        for optimizer in trainer.optimizers:
            held = (p for group in optimizer.param_groups for p in group["params"])
            if not all(hasattr(parameter, "to_local") for parameter in held):
                raise tb.ConfigurationError(
                    f"{type(optimizer).__name__} holds a tensor that 'fsdp' has not sharded, and "
                    "would not train it alike on all ranks. Build it in `configure_optimizers`, "
                    "from the model's parameters as they are then."
                )

    @tb.hookimpl(wrapper=True)
    def backward(self) -> Wrapper:
        self._root.running = True  # activation checkpointing may call the model again
        try:
            return (yield)
        finally:
            self._root.running = False

    def sync_gradients(
        self, trainer: tb.Trainer, optimizer: Optimizer, optimizers: Sequence[Optimizer]
    ) -> None:
        self._root.reshard()  # a forward pass with no backward pass has left a copy, soon stale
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
        with contextlib.suppress(RuntimeError):
            getattr(root, "reset_iter_state", root.reshard)()  # newer than torch 2.9

    def _sharded(self, trainer: tb.Trainer, model: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import FSDPModule, fully_shard  # noqa: PLC0415 (slow)

        if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
            raise tb.ConfigurationError(
                f"'fsdp' cannot shard {scalars[0]}, which has no dimension. Give it the shape (1,)."
            )
        units = [u for u in _units.choose(model, self.wrap) if not isinstance(u, FSDPModule)]
        if self.activation_checkpointing and not units:
            raise tb.ConfigurationError(
                "activation_checkpointing works on the wrapped submodules, and this model has none "
                "by default. Name them with FSDP(wrap=...)."
            )
        mesh = _mesh(dist.group.WORLD, trainer.device.type, self._shape(trainer), self.timeout)
        names = {module: name for name, module in model.named_modules()}
        visited: set[nn.Module] = set()

        def visit(module: nn.Module) -> None:
            if module not in visited:
                visited.add(module)
                _units.prepare(names[module], module, self.init)
                if module in units:
                    _units.align(module, trainer.device)
                    if self.activation_checkpointing:
                        _units.recompute_in_backward(module)
                    fully_shard(module, mesh=mesh, **self.options)

        model.apply(visit)
        _units.align(model, trainer.device)
        # The backward pass needs the outermost unit again at once.
        options: dict[str, Any] = self.options | {"reshard_after_forward": False}
        root: Any = fully_shard(_Root(model), mesh=mesh, **options)
        if not isinstance(model, FSDPModule):
            _serve_direct_calls(root, model)
        return root  # type: ignore[no-any-return]

    def _shape(self, trainer: tb.Trainer) -> tuple[int, int]:
        replicas, shards = self.mesh or (1, trainer.world_size)
        if replicas * shards != trainer.world_size:
            raise tb.ConfigurationError(
                f"FSDP(mesh={self.mesh}) needs {replicas * shards} ranks, and this job has "
                f"{trainer.world_size}. Give two sizes whose product that is."
            )
        return replicas, shards


def _serve_direct_calls(root: Any, model: nn.Module) -> None:
    """Let all ranks call `model(x)` outside a step too, as in a hook or after the fit."""
    forward = model.forward

    @functools.wraps(forward)
    def served(*arguments: Any, **options: Any) -> Any:
        if root.running:
            return forward(*arguments, **options)
        result = root(functools.partial(forward, *arguments, **options))
        root.reshard()
        return result

    model.forward = served


@functools.cache
def _mesh(_job: object, device_type: str, shape: tuple[int, int], seconds: float) -> "DeviceMesh":
    """Return a mesh on groups of its own, since torch's would not have the time-out."""
    from torch.distributed.device_mesh import DeviceMesh  # noqa: PLC0415 (slow)

    grid, timeout = (
        torch.arange(shape[0] * shape[1]).view(shape),
        datetime.timedelta(seconds=seconds),
    )
    across, along = (
        dist.new_subgroups_by_enumeration(ranks.tolist(), timeout)[0] for ranks in (grid.T, grid)
    )
    if shape[0] == 1:
        return DeviceMesh.from_group(along, device_type, mesh_dim_names=("shard",))
    return DeviceMesh.from_group(
        [across, along], device_type, grid, mesh_dim_names=("replicate", "shard")
    )
