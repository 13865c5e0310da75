"""The `deepspeed` plugin."""

import functools
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

import trainbus as tb
from trainbus import options
from trainbus_deepspeed import _compatibility, _config
from trainbus_deepspeed._engine import Engine, import_deepspeed
from trainbus_deepspeed._shards import check_shards

State = Mapping[str, Any]

_TAG = "deepspeed"
_ENGINE_KEY = "_trainbus_deepspeed"


class DeepSpeed:
    """Lets DeepSpeed run the backward pass and the step, with its ZeRO sharding.

    Args:
        processes: How many ranks to launch from this script. None joins those that torchrun or
            SLURM started, or a process group that exists.
        timeout: The seconds that a rank waits for the others.
        shard: Whether to share out data that all ranks have. If not, each rank keeps its own.
        stage: 1 shards the optimizer's state, 2 (the default) the gradients too, and 3 the
            parameters as well.
        config: A DeepSpeed config, or the path of one.
        allow_unused: Whether a parameter may get no gradient in an update. DeepSpeed takes that for
            a gradient of zero, so momentum and weight decay still move it.
    """

    name = "deepspeed"
    after = ("trait:compiles", "trait:joins_ranks")
    requires = ("trait:optimizes", "trait:joins_ranks")
    traits = tb.Traits(
        accumulates_gradients=True,
        holds_weights=True,
        needs_fixed_window=True,
        skips_alike=True,
        standard_updates=True,
        window_by_epoch=True,
        # These count a forward pass's calls for its backward pass, which may follow an undo.
        module_attributes=(
            "applied_pre_backward_ref_cnt", "ds_grads_remaining", "ds_recompute_parameters",
            "post_bwd_fn", "pre_bwd_fn",
        ),
    )  # fmt: skip

    def __init__(
        self,
        processes: int | None = None,
        *,
        stage: int | None = None,
        config: _config.Given = None,
        timeout: float = 1800.0,
        shard: bool = True,
        allow_unused: bool = False,
    ) -> None:
        self.allow_unused: bool = options.flag().check(allow_unused, "allow_unused", of="DeepSpeed")
        self.config: dict[str, Any] = _config.read(config, stage)
        if not (offers := list(metadata.entry_points(group="trainbus.ranks"))):
            raise tb.ConfigurationError(
                "'deepspeed' has its ranks joined by the plugin package `distributed`. Install it."
            )
        lockstep = offers[0].load()
        self._ranks = lockstep(processes, timeout=timeout, shard=shard, name="deepspeed ranks")
        self.companions: list[object] = [self._ranks]
        self._engine: Engine | None = None

    @property
    def engine(self) -> Any:
        """This is DeepSpeed's own engine once a fit has begun, and None before."""
        return None if self._engine is None else self._engine.inner

    @property
    def recorded_options(self) -> dict[str, Any]:
        """A run's record shows the options that other objects hold, too."""
        ranks = {name: getattr(self._ranks, name) for name in ("processes", "timeout", "shard")}
        return {"stage": self.config["zero_optimization"]["stage"], **ranks}

    def load_shards(self, folder: Path) -> None:
        """Have the engine load one of its own saves, unless that holds pickled code."""
        check_shards(folder)
        self.engine.load_checkpoint(str(folder.parent), folder.name)

    def fork(self) -> NoReturn:
        raise tb.ConfigurationError(
            "'deepspeed' takes over the model's parameters, which a trial run such as the "
            "learning-rate finder's could not undo. Sweep under DDP or ZeRO."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.engine.global_steps if self._engine else 0}

    def load_state_dict(self, state: State) -> None:
        if state != self.state_dict():
            raise tb.ConfigurationError(
                "Under 'deepspeed' a trainer's `state_dict` lacks the engine's master weights. "
                "Resume with Checkpoint, and load weights alone before `fit`."
            )

    def setup(self, trainer: tb.Trainer, model: nn.Module, stage: str) -> None:
        self._engine = vars(model).get(_ENGINE_KEY)
        if stage != "fit":
            return
        if self._engine is not None and not trainer.optimizers:
            raise tb.ConfigurationError(
                "This model belongs to another trainer's DeepSpeed engine. Carry on with that "
                "trainer, or build a new model and load the weights from a checkpoint."
            )
        _compatibility.check_plugins(trainer, self.config)
        _compatibility.check_model(model, self.config)
        if self._engine is not None and self._engine.pending:
            raise tb.ConfigurationError(
                "The last fit was cut short with gradients inside DeepSpeed, which cannot be taken "
                "out. Resume from a checkpoint, with a new model and trainer."
            )
        import_deepspeed(trainer.device)

    @tb.provides(default=True)
    def window_size(self, trainer: tb.Trainer) -> int:
        return _config.accumulation(self.config, trainer.world_size) or 1

    @tb.provides(default=True)
    def configure_optimizers(self, trainer: tb.Trainer) -> object:
        if "optimizer" not in self.config:
            raise tb.ConfigurationError(
                "There is no optimizer. Define `configure_optimizers`, pass `fit(..., "
                'optimizers=...)`, or put an "optimizer" in the DeepSpeed config.'
            )
        return self._build(trainer, None).optimizer

    def tune(self, trainer: tb.Trainer) -> None:
        if self._engine is None and trainer.progress.step:
            raise _foreign_state_error()

    def fit_start(self, trainer: tb.Trainer) -> None:
        # The warning waits until here, so that a run which another plugin refuses gets none.
        _compatibility.warn_of_gradient_readers(trainer)

    def optimizers_replaced(self) -> None:
        raise tb.ConfigurationError(
            "DeepSpeed's engine keeps the optimizer that it was built with. Start a new run from "
            "this one's weights, or use FSDP."
        )

    def wrap_step(
        self, trainer: tb.Trainer, step: Callable[..., Any], name: str
    ) -> Callable[..., Any] | None:
        engine = self._ensure_engine(trainer) if name == "training_step" else self._engine
        if engine is None:
            return None  # A model that DeepSpeed has not taken over is evaluated as it is.
        holders = [m for m in engine.model.modules() if list(m.parameters(recurse=False))]
        self._ranks.watch(trainer, [engine.model, *holders] if engine.sharded else [])
        return functools.partial(engine.run, step)

    @tb.provides
    def optimizer_zero_grad(self) -> None:
        """DeepSpeed clears the gradients in its step."""

    @tb.provides
    def backward(self, trainer: tb.Trainer, loss: Tensor) -> None:
        self._ensure_engine(trainer).backward(loss, last=self._ranks.last_pass)

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def rescale_gradients(self, trainer: tb.Trainer, factor: float) -> None:
        self._ensure_engine(trainer).rescale(factor)

    @tb.provides
    def optimizer_step(self, trainer: tb.Trainer, closure: Callable[[], Any]) -> bool:
        engine, window = self._ensure_engine(trainer), trainer.window
        assert window is not None
        if window.position == 0 and (name := engine.newly_frozen_or_unfrozen()):
            raise tb.ConfigurationError(
                f"{name} was frozen or unfrozen in mid-run, which 'deepspeed' cannot follow. Start "
                "a new run from the saved weights, or use DDP or ZeRO."
            )
        if engine.groups_changed():
            raise tb.ConfigurationError(
                "A parameter group was added in mid-run, which 'deepspeed' cannot follow. Give it "
                "from the start with a rate of 0, or use FSDP or ZeRO."
            )
        try:
            closure()
        except tb.SkipUpdate:
            engine.discard()
            raise
        if window.position < len(window.batches) - 1:
            engine.step_inside_window()
            return False
        if (name := engine.unused_parameter()) and not self.allow_unused:
            engine.discard()
            _refuse_unused(trainer, name)
        if engine.step():
            return True
        if _config.half_precision(self.config) == "fp16":
            raise tb.SkipUpdate("the fp16 gradients overflowed")
        raise FloatingPointError(
            f"The gradient at step {trainer.progress.step} is not finite. DeepSpeed has left the "
            "weights as they were. Lower the learning rate, or check that batch."
        )

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def optimizer_state(self) -> State:
        return {}  # The optimizer's state is in the engine's own files.

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def load_optimizer_state(self) -> None:
        """Do nothing, because `unpack_state` has loaded the optimizer's state."""

    @tb.hookimpl(optionalhook=True)
    def pack_state(self, trainer: tb.Trainer, state: State, folder: Path) -> State:
        """DeepSpeed writes its own files. Whole weights go in ours, for any model to load."""
        engine = self._ensure_engine(trainer)
        engine.inner.save_checkpoint(str(folder), _TAG)
        return {**state, "model": engine.whole_weights(trainer.rank)}

    @tb.hookimpl(optionalhook=True)
    def unpack_state(self, trainer: tb.Trainer, state: State, folder: Path | None) -> State:
        if folder is None or not (folder / _TAG).is_dir():
            raise _foreign_state_error()
        if (saved := state["data"]["ranks"]) != trainer.world_size:
            raise tb.ConfigurationError(
                f"DeepSpeed's shards are for {saved} ranks, and this run has {trainer.world_size}. "
                "Use as many, or start a new run from the weights with `load_weights`."
            )
        engine = self._ensure_engine(trainer)
        try:
            self.load_shards(folder / _TAG)
        except (AssertionError, KeyError, RuntimeError) as error:
            raise tb.ConfigurationError(
                f"DeepSpeed cannot load it ({error!s:.300}). Use the model, optimizer and stage "
                "that saved it."
            ) from error
        engine.note_weights()
        live = engine.model.state_dict(keep_vars=True)
        shards = {k: v.detach() for k, v in live.items() if isinstance(v, nn.Parameter)}
        return {**state, "model": {**state["model"], **shards}}

    def _ensure_engine(self, trainer: tb.Trainer) -> Engine:
        """Return the engine. It is built late, once weights are loaded and optimizers final."""
        if self._engine is None:
            _compatibility.check_optimizers(trainer)
            for section, given in (("optimizer", True), ("scheduler", trainer.schedulers)):
                if given and section in self.config:
                    raise tb.ConfigurationError(
                        f"The {section} is given both to the trainer and in the DeepSpeed config. "
                        "Remove one."
                    )
            return self._build(trainer, trainer.optimizers[0])
        if self._engine.optimizer is not trainer.optimizers[0]:
            raise tb.ConfigurationError(
                "'deepspeed' cannot change optimizers on one model. Leave `optimizers=` out to "
                "carry on."
            )
        return self._engine

    def _build(self, trainer: tb.Trainer, optimizer: Any) -> Engine:
        self._engine = Engine(
            trainer, _config.completed(self.config, trainer, optimizer), optimizer
        )
        vars(trainer.model)[_ENGINE_KEY] = self._engine
        return self._engine


def _refuse_unused(trainer: tb.Trainer, name: str) -> NoReturn:
    error = tb.ConfigurationError(
        f"{name} has no gradient at step {trainer.progress.step}. DeepSpeed would take that for "
        "zero, so momentum and weight decay would move it, unlike in one process. Freeze it "
        "before `fit`, use FSDP or ZeRO, or pass DeepSpeed(allow_unused=True)."
    )
    if not trainer.progress.step:
        raise error
    trainer.interrupt(error)  # The updates so far are saved first.
    raise tb.SkipUpdate(f"{name} has no gradient")


def _foreign_state_error() -> tb.ConfigurationError:
    return tb.ConfigurationError(
        "It was not saved under 'deepspeed', which cannot take another optimizer's state. Start a "
        "new run from its weights, with `load_weights`."
    )
