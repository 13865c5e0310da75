"""The `compile` plugin."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

import trainbus as tb
from trainbus import nested
from trainbus.inspection import is_automatic, parameters_of
from trainbus.options import Rule, count, flag, text

# torch would take each of these for a constant at first, and compile again when it changed.
_COUNTERS = (
    r"L\['batch_idx'\]",
    r".*\.progress\.[\w.]+",
    r".*\.window\.(position|first_batch_idx)",
    r".*\._update_count",  # This is a torchmetrics object's counter.
    r".*\._session\.counters\.\w+",  # These are Lightning's `global_step` and `current_epoch`.
)
_RULES = {
    **dict.fromkeys(("fullgraph", "dynamic", "disable", "isolate_recompiles"), flag()),
    **dict.fromkeys(("mode", "name"), text(optional=True)),
    "backend": Rule(lambda v: isinstance(v, str) or callable(v), "a name or a function", True),
    "options": Rule(lambda v: isinstance(v, dict), "a dict of the backend's options", True),
    "recompile_limit": count(optional=True),
}


class Compile:
    """Runs the model's `training_step` through `torch.compile`. The model itself is not wrapped.

    Args:
        evaluation: Whether to compile the validation, test and prediction steps too.
        options: For `torch.compile`, such as `mode`, `backend` or `fullgraph`.
    """

    name = "compile"
    traits = tb.Traits(compiles=True, unique=True)

    def __init__(self, *, evaluation: bool = False, **options: Any) -> None:
        known = sorted(set(inspect.signature(torch.compile).parameters) - {"model"})
        if unknown := [name for name in options if name not in known]:
            raise tb.ConfigurationError(
                f"Compile has no option {unknown[0]!r}. torch's are: {known}."
            )
        for name in options.keys() & _RULES.keys():
            _RULES[name].check(options[name], name, of="Compile")
        self.evaluation: bool = flag().check(evaluation, "evaluation", of="Compile")
        self.options: dict[str, Any] = options
        self._held = contextlib.ExitStack()
        self._own_gradients: set[int] = set()

    def fork(self) -> "Compile":
        return Compile(evaluation=self.evaluation, **self.options)

    def setup(self, model: object, stage: str) -> None:
        if stage == "fit" and not is_automatic(model):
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
        graphs = self._uses_cuda_graphs()

        def run(*arguments: Any) -> Any:
            if graphs and trainer.window is not None:
                _copy_new_gradients(trainer, self._own_gradients)
            with logs_held:
                result = compiled(*arguments)
            return nested.mapped(_out_of_graph, result) if graphs else result

        return run

    def teardown(self) -> None:
        self._held.close()

    def _uses_cuda_graphs(self) -> bool:
        return bool(
            self.options.get("mode") in ("reduce-overhead", "max-autotune")
            or self.options.get("backend") == "cudagraphs"
            or (self.options.get("options") or {}).get("triton.cudagraphs")
        )


def _out_of_graph(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _copy_new_gradients(trainer: tb.Trainer, copied: set[int]) -> None:
    """Take the window's gradients out of a CUDA graph's memory, which its next run overwrites."""
    assert trainer.window is not None
    if trainer.window.evaluating == 0:  # The passes of a cut window may share one `batch_idx`.
        copied.clear()  # The gradients that are there now will be cleared.
        return
    for parameter in parameters_of(trainer.optimizers):
        if parameter.grad is not None and id(parameter.grad) not in copied:
            parameter.grad = parameter.grad.clone()
            copied.add(id(parameter.grad))
