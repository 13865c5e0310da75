"""The model base class."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from trainbus._api import hyperparameters
from trainbus._api.attachment import Attachment
from trainbus._errors import ConfigurationError
from trainbus.inspection import is_automatic

if TYPE_CHECKING:
    from trainbus._api.trainer import Trainer


class Module(nn.Module):
    """An `nn.Module` whose methods implement the hooks they are named after."""

    automatic_optimization: bool = True
    """Set to False to call `manual_backward` and step the optimizers in `training_step`."""

    evaluate_with_grad: bool = False
    """Set to True if the evaluation steps need autograd."""

    hparams: Any
    """After `save_hyperparameters`, a dict of the arguments, which are its attributes too."""

    _attachment: Attachment | None = None
    __jit_unused_properties__: ClassVar[list[str]] = ["trainer", "device"]

    @property
    def trainer(self) -> "Trainer":
        """The trainer that runs this model, or last ran it."""
        if self._attachment is None:
            raise ConfigurationError(
                f"This {type(self).__name__} has no trainer yet. Use `self.trainer` in a hook, "
                "such as `setup` or `configure_optimizers`."
            )
        trainer: Trainer = self._attachment.trainer
        return trainer

    @property
    def device(self) -> torch.device:
        """Where the model's tensors are."""
        for tensor in itertools.chain(self.parameters(), self.buffers()):
            return tensor.device
        return torch.device("cpu") if self._attachment is None else self._attachment.state.device

    def save_hyperparameters(self, *, ignore: str | Iterable[str] = ()) -> None:
        """Keep the constructor's arguments in `self.hparams`. Call it first in `__init__`.

        Run records and trackers show them, and checkpoints carry them for `load_model`.

        Args:
            ignore: The name of an argument to leave out, or several names.
        """
        hyperparameters.save(self, ignore)

    def log(
        self,
        name: str,
        value: Any,
        *,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str = "mean",
        batch_size: int | None = None,
        prog_bar: bool = False,
    ) -> None:
        """Hand a value to the plugin that collects metrics.

        Args:
            name: The metric's name.
            value: A number, a vector, a matrix, a torchmetrics object, or a mapping of these.
            on_step: Whether to report it for each update. That is the default inside a training
                step.
            on_epoch: Whether to report it for each epoch or evaluation. That is the default
                elsewhere. With both, the names end in `_step` and `_epoch`.
            reduce_fx: How to join the values of several batches: "mean", "sum", "min" or "max".
            batch_size: The value's weight in a mean. By default it is the batch's number of rows.
            prog_bar: Whether to show it in the progress bar.
        """
        attachment = self._attachment
        if attachment is None:
            warnings.warn("`log` was called outside a trainer; the value is dropped.", stacklevel=2)
        else:
            attachment.logs.log(name, value, on_step, on_epoch, reduce_fx, batch_size, prog_bar)

    def log_dict(self, values: Mapping[str, Any], **options: Any) -> None:
        """Call `log` for each item, with the same options."""
        for name, value in values.items():
            self.log(name, value, **options)

    def optimizers(self) -> Any:
        """Return the optimizer's handle, or a list if there are several.

        A handle is an instance of the optimizer's class and shares its state. Its `step` and
        `zero_grad` go through the hooks; `handle.raw` is the optimizer itself.
        """
        handles = self.trainer.updates.handles
        return handles[0] if len(handles) == 1 else list(handles)

    def manual_backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Backpropagate through the hooks. `options` go to `Tensor.backward`."""
        if is_automatic(self.trainer.model):
            raise ConfigurationError(
                "`manual_backward` was called under automatic optimization. Return the loss "
                "instead, or set `automatic_optimization = False` on the model."
            )
        self.trainer.updates.backward(loss, options=options)

    def __getstate__(self) -> dict[str, Any]:
        # A copy or a pickle of the model must not take the trainer and its data along.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_attachment", None)
        return state


@contextlib.contextmanager
def attached(model: nn.Module, attachment: Attachment) -> Iterator[None]:
    """Make each `Module` in `model` belong to a trainer. A borrowed one is given back."""
    modules = [vars(module) for module in model.modules() if isinstance(module, Module)]
    earlier = [module.get("_attachment") for module in modules]
    try:
        for module in modules:
            module["_attachment"] = attachment
        yield
    finally:
        for module, owner in zip(modules, earlier, strict=True):
            if attachment.state.is_fork or (owner and owner.state.stage is not None):
                module["_attachment"] = owner
