"""The `compile` plugin."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

import trainbus as tb

# torch would take each of these for a constant at first, and compile again when it changed.
_COUNTERS = (
    r"L\['batch_idx'\]",
    r".*\.progress\.[\w.]+",
    r".*\.window\.(position|first_batch_idx)",
    r".*\._update_count",  # of a torchmetrics object
    r".*\._session\.counters\.\w+",  # a LightningModule's `global_step` and `current_epoch`
)


class Compile:
    """Runs the model's `training_step` through `torch.compile`. The model itself is not wrapped.

    Args:
        evaluation: Whether to compile the validation, test and prediction steps too.
        options: For `torch.compile`, such as `mode`, `backend` or `fullgraph`.
    """

    name = "compile"

    def __init__(self, *, evaluation: bool = False, **options: Any) -> None:
        known = sorted(set(inspect.signature(torch.compile).parameters) - {"model"})
        if unknown := [name for name in options if name not in known]:
            raise tb.ConfigurationError(
                f"Compile has no option {unknown[0]!r}. torch's are: {known}."
            )
        self.evaluation: bool = evaluation
        self.options: dict[str, Any] = options
        self._held = contextlib.ExitStack()

    def fork(self) -> "Compile":
        return Compile(evaluation=self.evaluation, **self.options)

    def setup(self, trainer: tb.Trainer, model: object, stage: str) -> None:
        if sum(isinstance(plugin, Compile) for plugin in trainer.plugins.values()) > 1:
            raise tb.ConfigurationError("'compile' is listed twice. List it once.")
        if stage == "fit" and not getattr(model, "automatic_optimization", True):
            raise tb.ConfigurationError(
                "'compile' needs automatic optimization: a manual step runs the optimizers and "
                "their hooks, which cannot be traced. Remove it, and `compile()` the submodules."
            )
        config: Any = torch.compiler.config
        sources = ",".join(filter(None, (config.dynamic_sources, *_COUNTERS)))
        self._held.enter_context(config.patch(dynamic_sources=sources))

    def wrap_step(
        self, trainer: tb.Trainer, step: Callable[..., Any], name: str
    ) -> Callable[..., Any] | None:
        if name != "training_step" and not self.evaluation:
            return None
        compiled, logs_held = torch.compile(step, **self.options), trainer.holding_logs()

        def run(*arguments: Any) -> Any:
            with logs_held:
                return compiled(*arguments)

        return run

    def teardown(self) -> None:
        self._held.close()
