"""`trainer.explain`: a step's hooks in their order, with who implements each."""

from collections.abc import Iterator

from torch import nn

from trainbus import hookspecs
from trainbus._bus.bus import Bus
from trainbus.inspection import is_automatic, printable

# A line is a hook, with a remark in parentheses, or a heading that ends in a colon.
_STEP = """\
window_size
window_full
should_run_window
for each batch of the window:
  transfer_batch
  transform_batch
  batch_start
  cut_window (once, after every batch_start)
  train_batch
{update}
  batch_end
window_end
should_validate (with validation data)
step_end
step_done
should_stop
save_point"""
_AUTOMATIC = """\
    optimizer_step (last batch)
      training_step
      loss_terms
      before_zero_grad (first batch)
      optimizer_zero_grad (first batch)
      before_backward
      scale_loss
      backward
      after_backward
      sync_gradients (last batch)
      prepare_gradients (last batch)
      transform_gradients (last batch)
      before_optimizer_step (last batch)
      should_skip (last batch)
    after_optimizer_step (last batch)
    step_schedulers (last batch)"""
_MANUAL = """\
    training_step
      in each optimizer.zero_grad():
        before_zero_grad
        optimizer_zero_grad
      in each manual_backward():
        before_backward
        scale_loss
        backward
        after_backward
      in each optimizer.step():
        optimizer_step
          manual_closure (if given one)
          sync_gradients
          prepare_gradients
          transform_gradients
          before_optimizer_step
          should_skip
        after_optimizer_step
        step_schedulers"""
_EMITTED_IF_USED = ("window_full", "cut_window", "loss_terms")
_ON_DEMAND = (
    "log_value",
    "flush_metrics",
    "metrics_ready",
    "retry_window",
)


class _Text(str):
    """A prompt or a notebook shows it as lines, with no `print`."""

    def __repr__(self) -> str:
        return str(self)


def explain(bus: Bus, model: nn.Module | None) -> str:
    automatic = is_automatic(model)
    lines = _STEP.format(update=_AUTOMATIC if automatic else _MANUAL).splitlines()
    placed = {*_ON_DEMAND, *(line.split()[0] for line in lines)}
    added = [name for name in bus.specs if not (hasattr(hookspecs, name) or name in placed)]
    lines += ["whenever they are emitted:", *(f"  {name}" for name in (*_ON_DEMAND, *added))]
    rows = [(line, "; ".join(_parts(bus, model, line.split()[0]))) for line in lines]
    rows = [(line, who) for line, who in rows if who or line.endswith(":")]
    width = max(len(line) for line, _ in rows) + 2
    title = "One step, with no model's hooks (`explain(model)` adds them):"
    if model is not None:
        mode = "automatic" if automatic else "manual"
        title = f"One step of {type(model).__name__}, under {mode} optimization:"
    text = [title, *(f"  {line:<{width}}{who}".rstrip() for line, who in rows)]
    step = bus.provider("training_step")
    if automatic and step is not None and "optimizer_idx" in step.arguments:
        text.append("Each further optimizer then runs the window, within the last train_batch.")
    if automatic and getattr(bus.provider("train_batch"), "plugin", "core") == "core":
        text.append("No plugin provides automatic optimization, so `fit` will refuse to start.")
    return _Text("\n".join(map(printable, text)))


def _parts(bus: Bus, model: nn.Module | None, hook: str) -> Iterator[str]:
    if hook not in bus.specs:  # The line is a heading.
        return
    implementations, provider = bus.listeners(hook), bus.provider(hook)
    does_work = provider is not None or any(i.role == "listener" for i in implementations)
    if hook in _EMITTED_IF_USED and not does_work:
        return
    if wrappers := [
        implementation.plugin
        for implementation in implementations
        if implementation.role == "wrapper"
    ]:
        yield f"wrapped by {', '.join(wrappers)}"
    if hook == "training_step" and (chain := bus.listeners("wrap_step")):
        yield f"through the wrap_step of {', '.join(i.plugin for i in chain)}"
    if provider is not None:
        yield f"done by {provider.plugin}"
    elif hook == "training_step":
        yield "done by the model" if model is None else "NOTHING PROVIDES IT"
    if listeners := [
        implementation.plugin
        for implementation in implementations
        if implementation.role == "listener"
    ]:
        yield f"heard by {', '.join(listeners)}"
