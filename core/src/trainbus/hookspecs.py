"""Every hook of the core. In these outlines actions are in brackets, and chains in parentheses.

A fit::

    [join_ranks], setup, [place_model], prepare_model, (prepare_loader), [data_cursor],
    [configure_optimizers], restore, tune, (wrap_step), fit_start, step_done, loop_context
      epoch_start
        [window_size] or [window_full], [should_run_window]
        for each batch of the window:
          [transfer_batch], (transform_batch), batch_start
          [train_batch]                    the last batch runs inside [optimizer_step]
            [training_step]
            before_zero_grad, [optimizer_zero_grad]                  first batch only
            before_backward, [scale_loss], [backward], after_backward
            sync_gradients, prepare_gradients, transform_gradients,  last batch only
            before_optimizer_step, [should_skip]
            after_optimizer_step, [step_schedulers]
          batch_end
        window_end, [should_validate], [validate_in_fit], step_end, step_done
        [should_stop], save_point
      epoch_end, [step_schedulers], step_done, [should_stop], save_point
    fit_end, teardown

An evaluation, inside a fit or between `setup` and `teardown` of its own::

    [isolate_random], evaluation_context, evaluation_weights, evaluation_start
      (evaluation_batches), [transfer_batch], eval_batch_start
      [validation_step] or [test_step] or [predict_step]
      eval_batch_end
    eval_loader_end, [gather_predictions]                            after each loader
    evaluation_end

An implementation names the arguments it wants, and may add `trainer` and `model`.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainbus._markers import hookspec

# Starting and ending a run


@hookspec(kind="action", tier="engine")
def join_ranks() -> None:
    """Set `trainer.rank`, `.world_size` and `.device`. By default there is one process."""


@hookspec(kind="action", tier="engine")
def expected_ranks() -> tuple[int, int] | None:
    """Return the rank and the world size that `join_ranks` will set, without joining anyone.

    It is emitted when the trainer is built, so that a script can split its data before `fit`.
    """


@hookspec(kind="action", tier="engine")
def rank_group(source: str | None = None) -> Any:
    """Return the `engine.RankGroup` for one of the trainer's collectives, in the hook `source`."""


@hookspec
def start_over() -> None:
    """`fit` got another model than last time, so forget what was learned about the old one."""


@hookspec(tier="everyday")
def setup(stage: str, optimizers: object = None) -> None:
    """A run begins, before the model is on its device and before the optimizers exist.

    Use it to check options against the trainer, or to open a file that `teardown` closes.

    - `stage`: "fit", "validate", "test" or "predict".
    - `optimizers`: what `fit` was given in place of `configure_optimizers`, or None.
    """


@hookspec(kind="action", tier="engine")
def place_model() -> None:
    """Move the model to `trainer.device`."""


@hookspec
def prepare_model() -> None:
    """Change the model in place, before optimizers are built. Every run emits it."""


@hookspec(kind="chain")
def prepare_loader(loader: Iterable[Any], stage: str) -> Iterable[Any] | None:
    """Return a loader to use instead. `stage` is "train", "validate", "test" or "predict"."""


@hookspec(kind="action", tier="model")
def configure_optimizers() -> object:
    """Return the optimizers and their schedulers. Called once for each model."""


@hookspec
def restore() -> None:
    """The optimizers exist, so this is the place to call `trainer.load_state_dict`."""


@hookspec
def tune(loader: Iterable[Any]) -> None:
    """Search for settings here. `loader` is the training data as `fit` was given it."""


@hookspec
def optimizers_replaced(asked: bool) -> None:
    """The running fit has other optimizers. With `asked`, they are from `configure_optimizers`."""


@hookspec(kind="chain", tier="engine")
def wrap_step(step: Callable[..., Any], name: str) -> Callable[..., Any] | None:
    """Return a function to call in place of the provider of the step hook `name`.

    It is called with the provider's own arguments, by position.
    """


@hookspec(kind="chain", tier="engine")
def wrap_call(
    function: Callable[..., Any], hook: str, plugin: str, role: str
) -> Callable[..., Any] | None:
    """Return a function to call in place of any other hook's implementation, as a profiler does.

    Emitted whenever the plugins change. `role` is "provider", "listener" or "wrapper", which is a
    generator. The arguments come by position.
    """


@hookspec(tier="everyday")
def fit_start() -> None:
    """Training is about to begin, or to carry on from a checkpoint or an earlier `fit`.

    The model is on its device, the optimizers exist, and any saved state is loaded. Use it for
    set-up that needs those, and check `trainer.progress.step` to tell a resume from a start.
    """


@hookspec(tier="engine")
def loop_context() -> AbstractContextManager[object] | None:
    """Return a context to hold from after `fit_start` until before `fit_end`."""


@hookspec
def fit_end() -> None:
    """Training reached a limit or was stopped. Not emitted after an exception."""


@hookspec(tier="everyday")
def teardown(error: BaseException | None) -> None:
    """The run is over. Every listener is called, whatever was raised and by whom.

    Use it to close what `setup` opened. Your `setup` may not have run, if an earlier one failed.

    - `error`: the exception that ended the run, or None.
    """


# Epochs and windows


@hookspec(tier="everyday")
def epoch_start() -> None:
    """An epoch begins, before its data is opened.

    Use it to change what depends on `trainer.progress.epoch`, such as an augmentation's strength.
    The trainer has just called the loader's `set_epoch` methods, so a call of your own wins.
    A run that has to reopen the data in mid-epoch emits it again, with `progress.batch_idx` above
    0, and then undoes any change that it made to the trainer's saved state.
    """


@hookspec(kind="action")
def window_size(epoch: int) -> int:
    """Return how many batches make one update in `epoch`.

    A provider that names no argument but `epoch` is also asked ahead, for `total_steps`. If the
    size depends on anything else, such as the step, ask for `trainer`, and the total is unknown.
    """


@hookspec(kind="action")
def window_full(batches: Sequence[Any]) -> bool:
    """Return whether the batches fetched so far make a window, as for a budget of tokens.

    It is asked after each batch, while they are on the host, and takes the place of `window_size`.
    An epoch's last window may end before it is full. Each rank answers for its own batches.
    """


@hookspec(kind="action", tier="engine")
def should_run_window(batches: Sequence[Any]) -> bool:
    """Return False to end the epoch. By default it ends when no batch was left to fetch."""


@hookspec(kind="action")
def transfer_batch(batch: Any, batch_idx: int) -> Any:
    """Return the batch on `trainer.device`, in training and in evaluation."""


@hookspec(kind="chain", tier="everyday")
def transform_batch(batch: Any, batch_idx: int) -> Any:
    """Return a training batch to use in place of `batch`, or None to keep it.

    Use it for augmentation on the device, such as mixup. It runs once for each batch, in the order
    of the plugin list, and not again when an optimizer replays the window.

    - `batch`: the batch, on the device, as the earlier implementations have left it.
    - `batch_idx`: its place in the epoch, from 0.
    """


@hookspec(tier="everyday")
def batch_start(batch: Any, batch_idx: int) -> None:
    """A training batch is on the device and about to run.

    Use it to look at the batch, or raise `SkipUpdate` to drop the update that the batch is part of.

    - `batch`: the batch, as `training_step` will get it.
    - `batch_idx`: its place in the epoch, from 0.
    """


@hookspec
def before_attempt() -> Callable[[], None] | None:
    """Return a function that undoes what the plugin will note from now on.

    `trainer.remember` emits it, and so does an optimizer's repeat of its closure. The function is
    called if that work is taken back.
    """


@hookspec(kind="action", tier="engine")
def train_in_passes(train: Callable[[Any], Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """Train on a window whose batches have all had `batch_start`, and return each one's output.

    `train` takes an `engine.Window`, and emits `train_batch` for the batch at its `position`.
    """


@hookspec(kind="action")
def train_batch(batch: Any, batch_idx: int) -> object:
    """Train on one batch of `trainer.window`, and return its output."""


@hookspec(kind="action", tier="engine")
def train_empty_window() -> None:
    """Take part in an update for which only other ranks have batches."""


@hookspec(kind="action", tier="model")
def training_step(batch: Any, batch_idx: int, optimizer_idx: int | None) -> object:
    """Return the loss of one batch, a mapping with "loss", or None to skip the batch.

    A mapping may also hold "loss_weight": how many samples or tokens the loss is the mean of.

    - `batch`: the batch, on the device.
    - `batch_idx`: its place in the epoch, from 0.
    - `optimizer_idx`: ask for it to give each optimizer a loss of its own, as in a GAN.
    """


@hookspec(tier="everyday")
def batch_end(batch: Any, batch_idx: int, output: Mapping[str, Any]) -> None:
    """A training batch is done. With accumulation, the optimizer may not have stepped yet.

    Use it to record something about each batch. For work after each update, use `step_end`.

    - `batch`: the batch, on the device.
    - `batch_idx`: its place in the epoch, from 0.
    - `output`: what `training_step` returned, as a mapping with its tensors detached.
      `output["loss"]` is not divided for accumulation, and is absent if the batch was skipped.
    """


@hookspec
def window_end(applied: bool) -> None:
    """A window is done, and validation has not run. `applied` says if the parameters changed."""


@hookspec(kind="action")
def should_validate(applied: bool, epoch_done: bool, last: bool = False) -> bool:
    """Return whether to validate now. Asked after each window, and when an epoch's data ends.

    It is also asked with `last` set, if the fit is about to end with unvalidated weights.
    """


@hookspec(kind="action", tier="engine")
def validate_in_fit(occasion: str) -> None:
    """Run the fit's validation. If it is cut short, `progress.unfinished` holds `occasion`."""


@hookspec(tier="everyday")
def step_end(applied: bool) -> None:
    """An update is done, and so is any validation that followed it.

    Use it for work that is due every so many updates: `trainer.progress.step` counts them.

    - `applied`: whether the parameters changed. It is False if the update was skipped.
    """


@hookspec(tier="everyday")
def epoch_end() -> None:
    """An epoch's data and its validation are done. An epoch that is cut short does not emit it.

    Use it to act on the epoch's results, which are in `trainer.metrics`. `trainer.progress.epoch`
    is still the index of the epoch that has ended.
    """


@hookspec(tier="engine")
def step_done(epoch_done: bool) -> None:
    """Every hook that can log for this step has run, so the step's metrics are complete.

    It is emitted after `fit_start`, after each window and after each epoch's end. It is for
    collectors; most plugins want `step_end`.
    """


@hookspec(kind="action", tier="engine")
def should_stop(requested: bool) -> bool:
    """Return whether to stop. `requested` says if this process has called `trainer.stop()`."""


@hookspec
def save_point(epoch_done: bool, stopping: bool) -> None:
    """Every listener has seen the window or epoch, so `trainer.state_dict()` is whole.

    `epoch_done` says whether an epoch has just ended, and `stopping` whether the fit ends here.
    """


# One update


@hookspec
def before_zero_grad(optimizer: Optimizer, optimizer_idx: int, batch_idx: int) -> None:
    """The optimizer's gradients are about to be cleared."""


@hookspec(kind="action")
def optimizer_zero_grad(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, options: Mapping[str, Any]
) -> None:
    """Clear the gradients. `options` holds the keywords given to the handle's `zero_grad`."""


@hookspec
def before_backward(loss: Tensor, optimizer_idx: int | None, batch_idx: int) -> None:
    """`loss`, as the step returned it, is about to be backpropagated."""


@hookspec(kind="action")
def scale_loss(loss: Tensor) -> Tensor:
    """Return the tensor to backpropagate. Undo any scaling in `prepare_gradients`."""


@hookspec(kind="action")
def backward(
    loss: Tensor, optimizer_idx: int | None, batch_idx: int, options: Mapping[str, Any]
) -> None:
    """Backpropagate the weighted, scaled loss. `options` holds `manual_backward`'s keywords."""


@hookspec
def after_backward(loss: Tensor, optimizer_idx: int | None, batch_idx: int) -> None:
    """One batch's gradients are added. They may be scaled, partial and local to this rank."""


@hookspec(tier="engine")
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


@hookspec(tier="everyday")
def transform_gradients(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, optimizers: Sequence[Optimizer]
) -> None:
    """The gradients are complete, shared between ranks and unscaled, and may now be changed.

    Use it to clip them, mask them or add noise, in place. It is emitted once for each optimizer.

    - `optimizer`: the optimizer whose parameters hold the gradients.
    - `optimizer_idx`: its place in `trainer.optimizers`.
    - `batch_idx`: the update's last batch.
    - `optimizers`: all that share this update's loss. To treat their gradients as one, act only
      when `optimizer is optimizers[0]`.
    """


@hookspec(tier="everyday")
def before_optimizer_step(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, optimizers: Sequence[Optimizer]
) -> None:
    """The gradients are final, and the optimizer is about to use them.

    Use it to measure them, or raise `SkipUpdate` to drop the update. To change them, use
    `transform_gradients`.

    - `optimizer`: the optimizer that is about to step.
    - `optimizer_idx`: its place in `trainer.optimizers`.
    - `batch_idx`: the update's last batch.
    - `optimizers`: all that share this update's loss.
    """


@hookspec(kind="action", tier="engine")
def should_skip(requested: bool) -> bool:
    """Return whether to drop the update. `requested` says if this process raised `SkipUpdate`."""


@hookspec(kind="action")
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


@hookspec(kind="action", tier="engine")
def manual_closure(closure: Callable[[], Any]) -> Any:
    """Call the closure that manual optimization gave to a handle's `step`."""


@hookspec
def after_optimizer_step(
    optimizer: Optimizer, optimizer_idx: int, batch_idx: int, applied: bool
) -> None:
    """The optimizer's update was applied or skipped."""


@hookspec(kind="action")
def step_schedulers(interval: str, optimizer_idx: int | None) -> None:
    """Step `trainer.schedulers`: after an applied update ("step") or an epoch ("epoch")."""


# Evaluation


@hookspec(kind="action")
def isolate_random() -> AbstractContextManager[object]:
    """Return evaluation's context. The default restores the random streams, but not in predict."""


@hookspec
def evaluation_context() -> AbstractContextManager[object] | None:
    """Return a context to hold for the whole evaluation. It is left on an exception too."""


@hookspec
def evaluation_weights() -> AbstractContextManager[object] | None:
    """Return a context inside which the model holds the weights to evaluate."""


@hookspec
def evaluation_start(stage: str) -> None:
    """The model is in eval mode. `stage` is "validate", "test" or "predict"."""


@hookspec(kind="chain", tier="engine")
def evaluation_batches(batches: Iterator[Any]) -> Iterator[Any] | None:
    """Return an iterator to use in place of one evaluation loader's, which is not yet opened."""


@hookspec
def eval_batch_start(batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None) -> None:
    """An evaluation batch is on the device and about to run."""


@hookspec(kind="action", tier="model")
def validation_step(batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None) -> object:
    """Evaluate one batch of validation data, and `log` the results.

    - `batch`: the batch, on the device.
    - `batch_idx`: its place in its loader, from 0.
    - `loader_idx`, `loader_name`: which loader of a dict it is from. A single one has no name.
    """


@hookspec(kind="action", tier="model")
def test_step(batch: Any, batch_idx: int, loader_idx: int, loader_name: str | None) -> object:
    """Evaluate one batch of test data. The arguments are those of `validation_step`."""


@hookspec(kind="action", tier="model")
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


@hookspec(kind="action", tier="engine")
def gather_predictions(outputs: list[Any], loader: Iterable[Any]) -> list[Any]:
    """Return what `predict` gives for one prepared loader, from this process's outputs."""


@hookspec(tier="everyday")
def evaluation_end(stage: str) -> None:
    """Every loader of an evaluation is done, and the model is still in eval mode.

    Use it to compute and log a result over the whole evaluation.

    - `stage`: "validate", "test" or "predict".
    """


# Metrics and messages


@hookspec(tier="engine")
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


@hookspec(tier="engine")
def flush_metrics(metrics: dict[str, float]) -> None:
    """`trainer.metrics` is being read: report what is buffered, or write it to `metrics`."""


@hookspec(tier="everyday")
def metrics_ready(rows: Sequence[Mapping[str, Any]]) -> None:
    """Logged values have been reduced to numbers. The core copies them to `trainer.metrics`.

    Use it to write a logger. Values come in bulk, so that no step has to wait for the device.

    - `rows`: one mapping for each step or epoch, with the keys "stage", "scope", "epoch", "step",
      "values" (names to floats) and "prog_bar" (the names meant for a progress bar). The scope is
      "step", "epoch" (also for a whole evaluation), or "partial" for an unfinished epoch. If
      torchmetrics objects say which way is better, "higher_is_better" has that by name.
    """


@hookspec
def notice(message: str) -> None:
    """`trainer.notify` has something to tell whoever watches the run."""


# The trainer's state, which the `resume` plugin keeps


@hookspec(kind="action", tier="engine")
def data_cursor() -> Any:
    """Return the `engine.Cursor` for the training data. Asked once for each model."""


@hookspec(tier="engine")
def hidden_generators(owners: Mapping[str, object]) -> Mapping[str, object] | None:
    """Return by path the random generators that `owners` hold outside their public attributes."""


@hookspec(kind="action", tier="engine")
def trainer_state() -> dict[str, Any]:
    """Return what `trainer.state_dict` does."""


@hookspec(kind="action", tier="engine")
def load_trainer_state(
    state: Mapping[str, Any], options: Mapping[str, bool], source: str | None
) -> None:
    """Do the work of `trainer.load_state_dict`, which was called from the hook `source`."""


@hookspec(kind="action", tier="engine")
def rewind_trainer(state: Mapping[str, Any], repeat_data: bool) -> None:
    """Do the work of `trainer.rewind`."""
