"""Every hook of the core. In these outlines actions are in brackets, and chains in parentheses.

A fit::

    [join_ranks], setup, [place_model], prepare_model, (prepare_loader),
    [configure_optimizers], restore, tune, (wrap_step), fit_start, idle_hooks, step_done
      epoch_start
        [window_size], [should_run_window]
        for each batch of the window:
          [transfer_batch], batch_start
          [train_batch]                    the last batch runs inside [optimizer_step]
            [training_step]
            before_zero_grad, [optimizer_zero_grad]                  first batch only
            before_backward, [scale_loss], [backward], after_backward
            sync_gradients, prepare_gradients, transform_gradients,  last batch only
            before_optimizer_step, [should_skip]
            after_optimizer_step, [step_schedulers]
          batch_end
        window_end, [should_validate], step_end, step_done, [should_stop], save_point
      epoch_end, [step_schedulers], step_done, [should_stop], save_point
    fit_end, teardown

An evaluation, inside a fit or between `setup` and `teardown` of its own::

    [isolate_random], evaluation_context, evaluation_weights, evaluation_start
      [transfer_batch], eval_batch_start
      [validation_step] or [test_step] or [predict_step]
      eval_batch_end
    eval_loader_end, [gather_predictions]                            after each loader
    evaluation_end

An implementation names the arguments it wants, and may add `trainer` and `model`.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainbus._markers import hookspec

_action = hookspec(kind="action")
_chain = hookspec(kind="chain")

# Starting and ending a run


@_action
def join_ranks() -> None:
    """Set `trainer.rank`, `.world_size` and `.device`. By default there is one process."""


@hookspec
def start_over() -> None:
    """`fit` got another model than last time: forget what was learned about the old one."""


@hookspec
def setup(stage: str, optimizers: object = None) -> None:
    """A run begins. `stage` is "fit", "validate", "test" or "predict".

    `optimizers` is what `fit` was given in place of `configure_optimizers`.
    """


@_action
def place_model() -> None:
    """Move the model to `trainer.device`."""


@hookspec
def prepare_model() -> None:
    """Change the model in place, before optimizers are built. Every run emits it."""


@_chain
def prepare_loader(loader: Iterable[Any], stage: str) -> Iterable[Any] | None:
    """Return a loader to use instead. `stage` is "train", "validate", "test" or "predict"."""


@_action
def configure_optimizers() -> object:
    """Return the optimizers and their schedulers. Called once for each model."""


@hookspec
def restore() -> None:
    """The optimizers exist: the place to call `trainer.load_state_dict`."""


@_action
def optimizer_state(optimizer: Optimizer) -> Mapping[str, Any]:
    """Return the optimizer's part of `trainer.state_dict()`. The default is its `state_dict`."""


@_action
def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load what `optimizer_state` returned."""


@hookspec
def tune(loader: Iterable[Any]) -> None:
    """The place to search for settings. `loader` is the training data as `fit` was given it."""


@_chain
def wrap_step(step: Callable[..., Any], name: str) -> Callable[..., Any] | None:
    """Return a function to call in place of the provider of the step hook `name`.

    It is called with the provider's own arguments, by position.
    """


@_chain
def wrap_call(
    function: Callable[..., Any], hook: str, plugin: str, role: str
) -> Callable[..., Any] | None:
    """Return a function to call in place of any other hook's implementation, as a profiler does.

    Emitted whenever the plugins change. `role` is "provider", "listener" or "wrapper", which is a
    generator. The arguments come by position.
    """


@hookspec
def fit_start() -> None:
    """Training is about to begin or to carry on."""


@hookspec
def idle_hooks() -> Iterable[str] | None:
    """Return the events in which this plugin has nothing to do for now. It may then be passed over.

    Asked after `fit_start`, and again whenever the plugins change during that fit.
    """


@hookspec
def fit_end() -> None:
    """Training reached a limit or was stopped. Not emitted after an exception."""


@hookspec
def teardown(error: BaseException | None) -> None:
    """The run is over. Every listener is called, whatever was raised, by whom."""


# Epochs and windows


@hookspec
def epoch_start() -> None:
    """An epoch begins, before its data is opened.

    A run that has to reopen the data in mid-epoch emits it again, with `progress.batch_idx`
    above 0, and then undoes any change to the trainer's saved state.
    """


@_action
def window_size(epoch: int) -> int:
    """Return how many batches make one update in `epoch`. Also asked ahead, for `total_steps`."""


@_action
def should_run_window(batches: Sequence[Any]) -> bool:
    """Return False to end the epoch. By default it ends when no batch was left to fetch."""


@_action
def transfer_batch(batch: Any, batch_idx: int) -> Any:
    """Return the batch on `trainer.device`, in training and in evaluation."""


@hookspec
def batch_start(batch: Any, batch_idx: int) -> None:
    """A training batch is on the device and about to run."""


@_action
def train_batch(batch: Any, batch_idx: int) -> object:
    """Train on one batch of `trainer.window`, and return its output."""


@_action
def train_empty_window() -> None:
    """Take part in an update for which only other ranks have batches."""


@_action
def training_step(batch: Any, batch_idx: int, optimizer_idx: int | None) -> object:
    """Return the loss, a mapping with "loss" (and "loss_weight"), or None to skip the batch."""


@hookspec
def batch_end(batch: Any, batch_idx: int, output: Mapping[str, Any]) -> None:
    """A training batch is done. `output["loss"]` is detached, undivided, and absent if skipped."""


@hookspec
def window_end(applied: bool) -> None:
    """A window is done, and validation has not run. `applied`: the parameters changed."""


@_action
def should_validate(applied: bool, epoch_done: bool) -> bool:
    """Return whether to validate now. Asked after each window, and when an epoch's data ends."""


@hookspec
def step_end(applied: bool) -> None:
    """A window, and any validation after it, is done."""


@hookspec
def epoch_end() -> None:
    """An epoch's data and its validation are done. An epoch cut short does not emit it."""


@hookspec
def step_done(epoch_done: bool) -> None:
    """All who may log at this step have: after `fit_start`, a window, or an epoch's end."""


@_action
def should_stop(requested: bool) -> bool:
    """Return whether to stop. `requested`: `trainer.stop()` was called in this process."""


@hookspec
def save_point(epoch_done: bool, stopping: bool) -> None:
    """Every listener has seen the window or epoch, so `trainer.state_dict()` is whole.

    `stopping`: no further window will run.
    """


# One update


@hookspec
def before_zero_grad(optimizer: Optimizer, optimizer_idx: int, batch_idx: int) -> None:
    """The optimizer's gradients are about to be cleared."""


@_action
def optimizer_zero_grad(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, options: Mapping[str, Any]
) -> None:
    """Clear the gradients. `options` holds the keywords given to the handle's `zero_grad`."""


@hookspec
def before_backward(loss: Tensor, optimizer_idx: int | None, batch_idx: int) -> None:
    """`loss`, as the step returned it, is about to be backpropagated."""


@_action
def scale_loss(loss: Tensor) -> Tensor:
    """Return the tensor to backpropagate. Undo any scaling in `prepare_gradients`."""


@_action
def backward(
    loss: Tensor, optimizer_idx: int | None, batch_idx: int, options: Mapping[str, Any]
) -> None:
    """Backpropagate the weighted, scaled loss. `options` holds `manual_backward`'s keywords."""


@hookspec
def after_backward(loss: Tensor, optimizer_idx: int | None, batch_idx: int) -> None:
    """One batch's gradients are added. They may be scaled, partial and local to this rank."""


@hookspec
def sync_gradients(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, optimizers: Sequence[Optimizer]
) -> None:
    """Ranks exchange gradients. Emitted for every update, also one that is being skipped.

    `optimizers` holds all that share this update's loss. This hook and the next three are
    each emitted for every one of them before the next hook begins.
    """


@hookspec
def prepare_gradients(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, optimizers: Sequence[Optimizer]
) -> None:
    """Make the gradients true: undo loss scaling here."""


@hookspec
def transform_gradients(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, optimizers: Sequence[Optimizer]
) -> None:
    """Change the true gradients: clip here."""


@hookspec
def before_optimizer_step(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, optimizers: Sequence[Optimizer]
) -> None:
    """Look at the gradients that the optimizer is about to use."""


@_action
def should_skip(requested: bool) -> bool:
    """Return whether to drop the update. `requested`: `SkipUpdate` was raised in this process."""


@_action
def optimizer_step(
    optimizer: Optimizer,
    optimizer_idx: int,
    batch_idx: int,
    closure: Callable[[], Any],
    options: Mapping[str, Any],
) -> object:
    """Run `closure` and step, as `optimizer.step(closure)` does, or do neither.

    A provider that changes the parameters without calling `optimizer.step` returns True.
    """


@_action
def manual_closure(closure: Callable[[], Any]) -> Any:
    """Call the closure that manual optimization gave to a handle's `step`."""


@_action
def replay_closure(closure: Callable[[], Any]) -> Any:
    """Call the closure again for an optimizer that asked to. Wrap it to undo side effects."""


@_action
def stand_in(closure: Callable[[], Any]) -> Any:
    """Call a step that only keeps this rank in line with others. Wrap it to undo side effects.

    Nothing is logged meanwhile, and the random streams and the model's buffers are put back.
    """


@hookspec
def after_optimizer_step(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, applied: bool
) -> None:
    """The optimizer's update was applied or skipped."""


@_action
def step_schedulers(interval: str, optimizer_idx: int | None) -> None:
    """Step `trainer.schedulers`: after an applied update ("step") or an epoch ("epoch")."""


# Evaluation


@_action
def isolate_random() -> AbstractContextManager[object]:
    """Return the context that evaluation runs in. The default restores the random streams."""


@hookspec
def evaluation_context() -> AbstractContextManager[object] | None:
    """Return a context to hold for the whole evaluation. It is left on an exception too."""


@hookspec
def evaluation_weights() -> AbstractContextManager[object] | None:
    """Return a context inside which the model holds the weights to evaluate."""


@hookspec
def evaluation_start(stage: str) -> None:
    """The model is in eval mode. `stage` is "validate", "test" or "predict"."""


@hookspec
def eval_batch_start(batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None) -> None:
    """An evaluation batch is on the device and about to run."""


@_action
def validation_step(batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None) -> object:
    """Evaluate one batch of validation data."""


@_action
def test_step(batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None) -> object:
    """Evaluate one batch of test data."""


@_action
def predict_step(batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None) -> object:
    """Return one batch's prediction. The default is `model(batch)`."""


@hookspec
def eval_batch_end(
    batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None, output: Mapping[str, Any]
) -> None:
    """An evaluation batch is done. A result that is not a mapping is `output["output"]`."""


@hookspec
def eval_loader_end(loader_idx: int, loader_name: str | None) -> None:
    """This process has run its last batch of an evaluation loader, or had none."""


@_action
def gather_predictions(outputs: list[Any], loader: Iterable[Any]) -> list[Any]:
    """Return what `predict` gives for one prepared loader, from this process's outputs."""


@hookspec
def evaluation_end(stage: str) -> None:
    """Every loader is done, and the model is still in eval mode."""


# Metrics and messages


@hookspec
def log_value(
    name: str,
    value: Any,
    on_step: bool | None,
    on_epoch: bool | None,
    reduce_fx: str,
    batch_size: int | None,
    prog_bar: bool,
    source: str | None,
) -> None:
    """`log` was called, from the hook `source`. Not emitted while a closure is replayed."""


@hookspec
def flush_metrics(metrics: dict[str, float]) -> None:
    """`trainer.metrics` is being read: report what is buffered, or write it to `metrics`."""


@hookspec
def metrics_ready(rows: Sequence[Mapping[str, Any]]) -> None:
    """Reduced values are ready. The core copies them to `trainer.metrics`.

    A row has "stage", "scope", "epoch", "step", "values" (names to floats) and "prog_bar" (the
    names meant for a progress bar). Its scope is "step", "epoch" (a whole evaluation too), or
    "partial" for an epoch that the fit ended in.
    """


@hookspec
def notice(message: str) -> None:
    """`trainer.notify` has something to tell whoever watches the run."""


# Ranks


@_action
def ranks_barrier() -> None:
    """Wait for every rank."""


@_action
def ranks_broadcast(value: Any, source: int) -> Any:
    """Return rank `source`'s value."""


@_action
def ranks_all_gather(value: Any) -> list[Any]:
    """Return every rank's value, in rank order."""


@_action
def ranks_reduce(value: Any, op: str) -> Any:
    """Return the "mean", "sum", "min" or "max" of a number or tensor over the ranks."""
