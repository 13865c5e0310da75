"""The `zero` plugin."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus.options import flag
from trainbus.weights import saved_order
from trainbus_distributed import _local_updates
from trainbus_distributed._ddp import DDP

State = Mapping[str, Any]


class ZeRO(DDP):
    """DDP in which each rank keeps the optimizer's state for only its share of the parameters.

    It takes DDP's arguments, and one more.

    Args:
        per_parameter: Says that an optimizer that is not torch's treats each parameter alone, as
            Lion and Adafactor do. One with statistics over all of them, such as Prodigy, does not.
    """

    name = "zero"
    traits = attrs.evolve(DDP.traits, standard_updates=True)

    def __init__(
        self,
        processes: int | None = None,
        *,
        timeout: float = 1800.0,
        shard: bool = True,
        sync_batchnorm: bool = False,
        broadcast_buffers: bool = False,
        comm_hook: Any = None,
        per_parameter: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            processes, timeout=timeout, shard=shard, sync_batchnorm=sync_batchnorm,
            broadcast_buffers=broadcast_buffers, comm_hook=comm_hook, **options,
        )  # fmt: skip
        self.per_parameter: bool = flag().check(per_parameter, "per_parameter", of="ZeRO")

    def _reset(self) -> None:
        super()._reset()
        self._shares: dict[int, _Share] = {}

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        _local_updates.refuse(trainer, "under 'zero' a rank updates only some of the parameters")
        super().fit_start(trainer, model)

    def _take_optimizers(self, trainer: tb.Trainer, model: Any) -> None:
        super()._take_optimizers(trainer, model)
        for index, optimizer in enumerate(trainer.optimizers):
            _check(optimizer, trainer.updates.needs_closure(index), self.per_parameter)
            self._share(optimizer, index).drop_others()

    @tb.provides
    def optimizer_step(
        self,
        optimizer: Optimizer,
        optimizer_idx: int,
        closure: Callable[[], Any],
        options: Mapping[str, Any],
    ) -> None:
        closure()
        self._share(optimizer, optimizer_idx).step_all(options)

    @tb.hookimpl(optionalhook=True)
    def pack_state(self, trainer: tb.Trainer, state: State) -> State:
        """Give rank 0 every share, so that the checkpoint is the one that DDP would write."""
        mine = [
            {key: {k: _on_host(v) for k, v in values.items()} for key, values in shard.items()}
            for shard in (entry["state"]["state"] for entry in state["optimizers"])
        ]
        ranks: list[Any] = [None] * trainer.world_size
        assert self._messenger is not None
        # A group that the user made may have only NCCL, which would gather on rank 0's device.
        dist.gather_object(mine, None if trainer.rank else ranks, 0, self._messenger.channel.group)
        if trainer.rank:
            return state
        by_optimizer = zip(*ranks, strict=True)
        whole = [dict(sorted(i for part in parts for i in part.items())) for parts in by_optimizer]
        return _with_states(state, whole)

    @tb.hookimpl(optionalhook=True)
    def unpack_state(self, trainer: tb.Trainer, state: State) -> State:
        """Drop the other ranks' shares before they reach the device."""
        saved = [len(entry["state"].get("param_groups", ())) for entry in state["optimizers"]]
        if saved != [len(optimizer.param_groups) for optimizer in trainer.optimizers]:
            return state  # The trainer will add the missing groups, or refuse this state.
        states = []
        for index, (optimizer, entry) in enumerate(
            zip(trainer.optimizers, state["optimizers"], strict=True)
        ):
            own, held = (
                self._share(optimizer, index).own,
                saved_order(trainer.model, optimizer, entry),
            )
            keys = {key for key, parameter in enumerate(held) if parameter in own}
            states.append({k: v for k, v in entry["state"].get("state", {}).items() if k in keys})
        return _with_states(state, states)

    def _share(self, optimizer: Optimizer, index: int) -> "_Share":
        share = self._shares.get(index)
        if share is None or not share.fits(optimizer):
            share = self._shares[index] = _Share(optimizer)
        return share


class _Share:
    """Serves ZeroRedundancyOptimizer as its local optimizer, by narrowing the user's for a step.

    The user's optimizer thus stays the one that schedulers, handles and plugins know, and is
    never built again from guessed arguments.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # noqa: PLC0415 (it is slow)

        self._optimizer = optimizer
        self.param_groups: list[dict[str, Any]] = []
        adopt: Any = self._adopt
        self._zero = ZeroRedundancyOptimizer([dict(g) for g in optimizer.param_groups], adopt)
        self.own: set[Tensor] = {p for group in self.param_groups for p in group["params"]}

    def _adopt(self, groups: list[dict[str, Any]], **_defaults: object) -> "_Share":
        self.param_groups = groups
        return self

    def fits(self, optimizer: Optimizer) -> bool:
        """Return whether the share is current. Adding a group moves no earlier parameter."""
        same_groups = len(optimizer.param_groups) == len(self.param_groups)
        return optimizer is self._optimizer and same_groups

    def drop_others(self) -> None:
        for parameter in [p for p in self._optimizer.state if p not in self.own]:
            del self._optimizer.state[parameter]

    def step_all(self, options: Mapping[str, Any]) -> None:
        self._zero.param_groups = self._optimizer.param_groups
        self._zero.step(**options)

    def step(self, **options: Any) -> None:
        optimizer, whole = self._optimizer, self._optimizer.param_groups
        optimizer.param_groups = self.param_groups
        try:
            optimizer.step(**options)
        finally:
            optimizer.param_groups = whole


def _check(optimizer: Optimizer, needs_closure: bool, per_parameter: bool) -> None:
    name, kind = type(optimizer).__name__, type(optimizer)
    wraps = any(isinstance(part, Optimizer) for part in vars(optimizer).values())
    if needs_closure or wraps or hasattr(optimizer, "eval"):
        raise tb.ConfigurationError(
            f"'zero' cannot shard {name}, which works on all its parameters at once. Use DDP, or "
            "an optimizer such as AdamW."
        )
    if not (per_parameter or kind.step.__module__.startswith("torch.")):
        raise tb.ConfigurationError(
            f"Under 'zero' each rank's {name} sees only some of the parameters, and gets no "
            "closure. If it treats each parameter alone, say so with ZeRO(per_parameter=True). If "
            "it takes statistics over all of them, use DDP."
        )


def _on_host(value: object) -> object:
    return value.cpu() if isinstance(value, Tensor) else value


def _with_states(state: State, states: list[dict[int, Any]]) -> State:
    entries = [
        {**entry, "state": {**entry["state"], "state": new}}
        for entry, new in zip(state["optimizers"], states, strict=True)
    ]
    return {**state, "optimizers": entries}
