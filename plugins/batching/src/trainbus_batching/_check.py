"""Checking, before the first update, that cutting a window leaves its gradient as it is."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus import inspection
from trainbus_batching._fields import CutError, count_rows
from trainbus_batching._rows import Rows
from trainbus_batching._sample import Sample, sample_of, sample_size
from trainbus_batching._trial import ZERO, Trial, is_close, is_out_of_memory, run_trial

_MOST_TRIES = 4
_VALUES_A_PARAMETER = 4096
_LEAST_FAULT = 2e-3  # Long sums in float32 can round a gradient by a third of this.
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)

_PADDING = (
    "The model's result depends on the padding, which therefore cannot be trimmed. Pass it the "
    "mask, and leave the padding out of any pooling and of the loss"
)
_NO_WEIGHT = (
    'The loss\'s weight is unknown. If it is a mean over tokens, return {"loss": loss, '
    '"loss_weight": tokens}; if it is a sum, return the mean. A loss that couples rows, such as a '
    "contrastive one, cannot be cut"
)
_WRONG_WEIGHT = (
    'Either "loss_weight" is not the number of things that the loss is a mean of, or the loss '
    "couples rows, as a contrastive one does, and cannot be cut"
)


@attrs.frozen
class _Reading:
    """One pass's loss, its weight, and some of the values of its gradient."""

    loss: float
    weight: float
    gradient: Tensor
    weighted: bool


class Check:
    """Compares a few rows' loss and gradient, cut and whole, once for each kind of cut."""

    def __init__(self, trainer: tb.Trainer, who: str, step: Callable[..., Any]) -> None:
        self.running = False
        self._who, self._step = who, step
        # Where every pass is a collective, all ranks must run the same sample.
        self._together = in_lockstep(trainer) and trainer.world_size > 1
        self._checked: frozenset[int] | None = None
        self._tries = 0
        self._warned = False
        named = inspection.uncompiled(trainer.model).named_modules()
        self._norms = {name: m for name, m in named if isinstance(m, _NORMS + _LAZY_NORMS)}

    def window(
        self, trainer: tb.Trainer, group: Sequence[Rows], axes: frozenset[int], most: int | None
    ) -> None:
        """Raise `CutError` if cutting `group`, and trimming `axes`, would change the update.

        Every rank calls it in every window, with no group if it cuts nothing.
        """
        for name, norm in self._norms.items() if group else ():
            if norm.training or not norm.track_running_stats:
                raise CutError(
                    f"the BatchNorm {name!r} takes its statistics over each pass, so a cut changes "
                    "the update. Use GroupNorm or LayerNorm, or freeze it in eval mode. To accept "
                    "the difference, pass check=False"
                )
        if self._tries == _MOST_TRIES:
            return
        due = bool(group) and (self._checked is None or not axes <= self._checked)
        if due:
            lazy = any(map(nn.parameter.is_lazy, trainer.model.parameters()))
            due = not lazy and (len(group) > 1 or len(group[0]) > 1 or bool(axes))
        sample = sample_of(group, sample_size(len(group[0]), most)) if due else None
        if self._together:
            sample = _shared(trainer, sample)
        if sample is None:
            return
        self._tries += 1
        try:
            self._compare(trainer, sample)
        except (RuntimeError, MemoryError) as error:
            if self._together or not is_out_of_memory(error):
                raise
            self._inconclusive(trainer, "a few rows do not fit in memory together")

    def _compare(self, trainer: tb.Trainer, sample: Sample) -> None:
        size = count_rows(sample.originals[0])
        whole = self._trial(trainer, sample.originals, size)
        parts = self._trial(trainer, sample.passes, size)
        gap = _gap(whole, parts)
        if self._any(trainer, gap is None):
            self._inconclusive(trainer, "the step gave no finite loss")
            return
        self._checked = sample.axes | (self._checked or frozenset())
        if not self._any(trainer, bool(gap)):
            self._warn_of_logs(whole.differing_values(parts))
            return
        first, second = self._trial(trainer, sample.originals[:1] * 2, size).results
        again = _gap(attrs.evolve(whole, results=[first]), attrs.evolve(whole, results=[second]))
        if self._any(trainer, bool(again)):
            self._tries = _MOST_TRIES
            self._inconclusive(trainer, "the step draws random numbers even in eval mode")
            return
        cause = _WRONG_WEIGHT if any(r and r.weighted for r in first) else _NO_WEIGHT
        if sample.axes and not _gap(whole, self._trial(trainer, sample.untrimmed, size)):
            cause = _PADDING
        raise CutError(
            f"cut into other passes, {size * len(sample.originals)} rows give {gap or 'a gap'}. "
            f"{cause}. To accept the difference, pass check=False"
        )

    def _trial(self, trainer: tb.Trainer, batches: Sequence[Any], size: int) -> Trial:
        window, provider = trainer.window, trainer.provider("training_step")
        assert window is not None
        assert provider is not None
        separate = "optimizer_idx" in provider.arguments
        passes = [tb.Pass(batch, {0: count_rows(batch) / size}) for batch in batches]
        indices = [window.first_batch_idx] * len(passes)

        def run(at: int, batch: Any) -> list[_Reading | None]:
            trainer.window = attrs.evolve(
                window, batches=list(batches), batch_indices=indices, passes=passes, position=at,
                evaluating=at,
            )  # fmt: skip
            return [
                self._read(trainer, batch, index, passes[at].shares[0])
                for index in (range(len(trainer.optimizers)) if separate else [None])
            ]

        self.running = True
        try:
            return run_trial(trainer, self._step, batches, run)
        except Exception as error:
            error.add_note(
                f"trainbus: {self._who} was checking itself, on a few rows in eval mode. If the "
                "step cannot run so, pass check=False"
            )
            raise
        finally:
            self.running, trainer.window = False, window

    def _read(
        self, trainer: tb.Trainer, batch: Any, index: int | None, share: float
    ) -> _Reading | None:
        assert trainer.window is not None
        try:
            result = trainer.hook.training_step(batch, trainer.window.first_batch_idx, index)
        except tb.SkipUpdate:
            return None
        output: Mapping[str, Any] = result if isinstance(result, Mapping) else {"loss": result}
        loss, weight = output.get("loss"), output.get("loss_weight", share)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            return None  # The real pass will say what is wrong with it.
        optimizers = trainer.optimizers if index is None else [trainer.optimizers[index]]
        parameters = [p for p in inspection.parameters_of(optimizers) if p.requires_grad]
        # An engine that shards the parameters computes gradients only in its own backward pass.
        gradient = _some_gradients(loss, [] if in_lockstep(trainer) else parameters)
        return _Reading(float(loss.detach()), float(weight), gradient, "loss_weight" in output)

    def _any(self, trainer: tb.Trainer, found: bool) -> bool:
        return any(trainer.all_gather(found)) if self._together else found

    def _inconclusive(self, trainer: tb.Trainer, reason: str) -> None:
        if self._tries == _MOST_TRIES:
            trainer.notify(f"{self._who} could not check that its passes are exact: {reason}.")

    def _warn_of_logs(self, names: Sequence[str]) -> None:
        if names and not self._warned:
            self._warned = True
            warnings.warn(
                f"Under {self._who} the update is the same, but the epoch's value of "
                f"{', '.join(map(repr, names))} is not, because it depends on how the rows are "
                "grouped. Log a mean over tokens with `batch_size=tokens`, and give a MeanMetric "
                "that weight.",
                stacklevel=2,
            )


def in_lockstep(trainer: tb.Trainer) -> bool:
    """Return whether every pass is a collective, as under FSDP."""
    return hasattr(trainer.hook, "window_passes") and trainer.provider("window_passes") is not None


def _shared(trainer: tb.Trainer, own: Sample | None) -> Sample | None:
    """Return the sample of the first rank that has one, unless some rank has no batch to run."""
    assert trainer.window is not None
    offers, busy = zip(
        *trainer.all_gather((own is not None, bool(trainer.window.batches))), strict=True
    )
    if not (any(offers) and all(busy)):
        return None
    sample: Sample = trainer.broadcast(own and own.moved(Tensor.cpu), offers.index(True))
    return sample.moved(lambda tensor: tensor.to(trainer.device))


def _some_gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return evenly spaced values of the gradient, so that no whole copy has to be kept."""
    values = [torch.zeros(0, dtype=torch.float64, device="cpu")]
    if not parameters or _recomputes(loss):
        return values[0]
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        stride = parameter.numel() // _VALUES_A_PARAMETER | 1
        if gradient is None:
            values.append(values[0].new_zeros(-(-parameter.numel() // stride)))
        else:
            chosen = gradient.to_dense().flatten()[::stride].cpu()
            values.append((chosen.real if chosen.is_complex() else chosen).double())
    return torch.cat(values)


def _recomputes(loss: Tensor) -> bool:
    """Return whether the graph has reentrant checkpointing, which `autograd.grad` refuses."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _gap(whole: Trial, parts: Trial) -> str | None:
    """Describe how two trials' updates differ. It is "" if they agree, and None if unknown."""
    by_optimizer = (zip(*trial.results, strict=True) for trial in (whole, parts))
    for first, second in zip(*by_optimizer, strict=True):
        if not ((expected := _mean(first)) and (found := _mean(second))):
            return None
        if not is_close(expected[0], found[0], whole.tolerance):
            return f"the loss {found[0]:.6g} in place of {expected[0]:.6g}"
        # Rounding grows with the passes' own gradients, which may cancel, and as the loss nears 0.
        error, scale = float((expected[1] - found[1]).norm()), max(expected[2], found[2])
        allowed = max(5 * whole.tolerance, _LEAST_FAULT) + ZERO / max(abs(expected[0]), ZERO)
        if error > scale * allowed:
            return f"a gradient that is off by {error / scale:.2%}"
    return ""


def _mean(readings: Sequence[_Reading | None]) -> tuple[float, Tensor, float] | None:
    """Return the weighted means of the losses, the gradients and the gradients' norms."""
    counted = [reading for reading in readings if reading and reading.weight]
    if None in readings or not counted:
        return None
    total = sum(reading.weight for reading in counted)
    loss = sum(reading.loss * reading.weight for reading in counted) / total
    gradients = torch.stack([reading.gradient * (reading.weight / total) for reading in counted])
    size = float(gradients.norm(dim=1).sum())
    return (loss, gradients.sum(0), size) if math.isfinite(loss + size) else None
