"""Checking, before the first update, that cutting a window leaves its gradient as it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, nn

import trainbus as tb
from trainbus import inspection
from trainbus.shortcuts import gradients
from trainbus.weights import graph_nodes
from trainbus_batching._fields import CutError, LoggedValueError, UndecidedError, count_rows
from trainbus_batching._rows import Rows
from trainbus_batching._sample import Sample, further_samples, sample_of, sample_size
from trainbus_batching._trial import ZERO, Trial, is_close, run_trial

_MOST_TRIES = 4
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)

_PADDING = (
    "The model's result depends on the padding, which therefore cannot be trimmed. Pass it the "
    "mask, and leave the padding out of any pooling and of the loss"
)
_COUPLED = (
    "If the loss couples rows, as a contrastive or a preference loss does, cut inside the module "
    "that treats each row alone, with `around=module`"
)
_NO_WEIGHT = (
    'The loss\'s weight is unknown. If it is a mean over tokens, return {"loss": loss, '
    f'"loss_weight": tokens}}; if it is a sum, return the mean. {_COUPLED}'
)
_BY_CLASS = (
    "a cross-entropy with class weights is a mean over those weights, and not over the rows. "
    'Return {"loss": loss, "loss_weight": weight[targets].sum()}'
)
_WRONG_WEIGHT = (
    'Either "loss_weight" is not the number of things that the loss is a mean of, or the rows '
    f"affect each other. {_COUPLED}"
)


@attrs.frozen
class _Reading:
    """One pass's loss, its weight, and some of the values of its gradient."""

    loss: float
    weight: float
    sampled: gradients.Gradients
    weighted: bool


class Check:
    """Compares a few rows' loss and gradient, cut and whole, once for each kind of cut."""

    def __init__(
        self, trainer: tb.Trainer, who: str, step: Callable[..., Any], plainly: Callable[[], Any]
    ) -> None:
        """`plainly` returns a context in which the step runs as it would in a plain loop."""
        self._plainly = plainly
        self.running = False
        self._who, self._step = who, step
        # Where every pass is a collective, all ranks must run the same sample.
        self._together = in_lockstep(trainer) and trainer.world_size > 1
        self._checked: frozenset[int] | None = None
        self._tries = 0
        self._norms = norms_in(trainer.model)

    def window(
        self, trainer: tb.Trainer, group: Sequence[Rows], axes: frozenset[int], most: int | None
    ) -> bool:
        """Return whether `group` may be cut now, and `axes` trimmed. A later window may tell.

        It raises `CutError` if that would change the update, and `UndecidedError` if no window can
        tell. Every rank calls it in every window, with no group if it cuts nothing.
        """
        refuse_norms(self._norms if group else {})
        due = bool(group) and not self._covers(axes)
        if due:
            if not (len(group) > 1 or len(group[0]) > 1 or axes):
                return True  # There is nothing to cut.
            due = not any(map(nn.parameter.is_lazy, trainer.model.parameters()))
        size = sample_size(len(group[0]), most) if due else 0
        for _ in range(1 if self._together else 1 + len(axes)):
            # The first sample may happen to trim only some of the axes.
            missing = None if self._checked is None else min(axes - self._checked, default=None)
            sample = sample_of(group, size, missing) if due else None
            if self._together:
                sample = _shared(trainer, sample)
            if sample is not None:
                self._compare(trainer, sample)
            due = due and not (self._tries or self._covers(axes))
        if size and self._covers(axes) and not self._together:
            try:
                for sample in further_samples(group, size):
                    self._compare(trainer, sample)
                    self._tries = 0
            except Exception:  # If memory ran out, the window's next try is checked again.
                self._checked = None
                raise
        return self._covers(axes)

    def uncut(self, trainer: tb.Trainer, batch: Any) -> str | None:
        """Describe how one batch's update differs from its plain one. It is None if unknown."""
        try:
            with self._plainly():
                plain = self._trial(trainer, [batch], count_rows(batch))
        except Exception:  # The real pass will say what is wrong, unless only memory is short.
            return None
        try:
            found = self._trial(trainer, [batch], count_rows(batch))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            return f"an error ({error!s:.150})"
        if (gap := _gap(plain, found)) == "" and (names := plain.differing_values(found)):
            return f"another value of {names[0]!r}"
        return gap

    def _covers(self, axes: frozenset[int]) -> bool:
        return self._checked is not None and axes <= self._checked

    def _compare(self, trainer: tb.Trainer, sample: Sample) -> None:
        size = count_rows(sample.originals[0])
        with self._plainly():
            whole = self._trial(trainer, sample.originals, size)
        parts = self._trial(trainer, sample.passes, size)
        gap = _gap(whole, parts)
        if self._any(trainer, gap is None):
            self._tries += 1
            if self._tries >= _MOST_TRIES:
                raise UndecidedError("a few rows give no finite loss")
            return
        if not self._any(trainer, bool(gap)):
            written = self._written(trainer, sample, whole, parts)
            if self._any(trainer, written is not None):
                raise CutError(
                    f"the step writes to the buffer {written!r}, and would do that in each pass. "
                    "Cut inside a module that does not, with `around=module`"
                )
            names = whole.differing_values(parts)
            if self._any(trainer, bool(names)):
                raise LoggedValueError(
                    f"the epoch's value of {', '.join(map(repr, names)) or 'a metric'} depends on "
                    "how the rows are grouped. Log a mean over tokens with `batch_size=tokens`, "
                    "give a MeanMetric that weight, and log a score such as F1 as a torchmetrics "
                    "object"
                )
            self._checked, self._tries = sample.axes | (self._checked or frozenset()), 0
            return
        first, second = self._trial(trainer, sample.originals[:1] * 2, size).results
        again = _gap(attrs.evolve(whole, results=[first]), attrs.evolve(whole, results=[second]))
        if self._any(trainer, bool(again)):
            raise UndecidedError(
                "the same rows give another loss each time. Draw noise from torch, and shuffle or "
                "mix rows in the collate function"
            )
        cause = _WRONG_WEIGHT if any(r and r.weighted for r in first) else _NO_WEIGHT
        if sample.axes and _gap(whole, self._trial(trainer, sample.untrimmed, size)) == "":
            cause = _PADDING
        raise CutError(
            f"cut into other passes, {size * len(sample.originals)} rows give {gap or 'a gap'}. "
            f"{cause}"
        )

    def _written(
        self, trainer: tb.Trainer, sample: Sample, whole: Trial, parts: Trial
    ) -> str | None:
        """Return a buffer that the cut changes, unless it only counts the step's calls."""
        names = list(whole.differing_buffers(parts))
        if not self._any(trainer, bool(names)):
            return None
        repeated = [sample.passes[0]] * len(sample.passes)
        other = self._trial(trainer, repeated, count_rows(sample.originals[0])).written
        return next((n for n in names if not other[n][1].equal(parts.written[n][1])), None)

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
        except CutError:
            raise
        except Exception as error:
            error.add_note(
                f"trainbus: {self._who} was checking itself, on a few rows. If the step needs "
                "the whole batch, cut inside a module of it, with `around=module`"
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
        if "loss_weight" not in output and any(map(_is_mean_by_class, graph_nodes(loss))):
            raise CutError(_BY_CLASS)  # A few rows may all have one class, and hide it.
        optimizers = trainer.optimizers if index is None else [trainer.optimizers[index]]
        # An engine that shards the parameters computes gradients only in its own backward pass.
        held = [] if in_lockstep(trainer) else inspection.parameters_of(optimizers)
        parameters = gradients.named(trainer.model, held)
        found = gradients.sampled(loss, parameters, alone=trainer.world_size == 1)
        return _Reading(float(loss.detach()), float(weight), found, "loss_weight" in output)

    def _any(self, trainer: tb.Trainer, found: bool) -> bool:
        return any(trainer.all_gather(found)) if self._together else found


def _is_mean_by_class(node: Any) -> bool:
    """Return whether this is torch's cross-entropy, as a mean with unequal class weights."""
    if not node.name().startswith("NllLoss") or node._saved_reduction != 1:  # noqa: SLF001
        return False
    return (weight := node._saved_weight) is not None and bool(weight.min() < weight.max())  # noqa: SLF001


def norms_in(model: nn.Module) -> dict[str, nn.Module]:
    named = inspection.uncompiled(model).named_modules()
    return {name: module for name, module in named if isinstance(module, _NORMS + _LAZY_NORMS)}


def refuse_norms(norms: Mapping[str, nn.Module]) -> None:
    for name, norm in norms.items():
        if norm.training or not norm.track_running_stats:
            raise CutError(
                f"the BatchNorm {name!r} takes its statistics over each pass, so a cut changes "
                "the update. Use GroupNorm or LayerNorm, or freeze it in eval mode"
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


def _gap(whole: Trial, parts: Trial) -> str | None:
    """Describe how two trials' updates differ. It is "" if they agree, and None if unknown."""
    by_optimizer = (zip(*trial.results, strict=True) for trial in (whole, parts))
    for first, second in zip(*by_optimizer, strict=True):
        if not (expected := _mean(first)):
            return None
        if not (found := _mean(second)):
            return "no finite loss or gradient"
        if not is_close(expected[0], found[0], whole.tolerance):
            return f"the loss {found[0]:.6g} in place of {expected[0]:.6g}"
        slack = ZERO / max(abs(expected[0]), ZERO)  # Rounding grows as the loss nears 0.
        if gap := gradients.difference(expected[1], found[1], whole.tolerance, slack):
            return gap
    return ""


def _mean(readings: Sequence[_Reading | None]) -> tuple[float, list[gradients.Gradients]] | None:
    """Return the weighted mean of the losses, and the terms of its gradient."""
    counted = [reading for reading in readings if reading and reading.weight]
    if not counted:
        return None
    total = sum(reading.weight for reading in counted)
    loss = sum(reading.loss * reading.weight for reading in counted) / total
    terms: list[gradients.Gradients] = [
        {name: values * (reading.weight / total) for name, values in reading.sampled.items()}
        for reading in counted
    ]
    size = sum(float(values.sum()) for term in terms for values in term.values())
    return (loss, terms) if math.isfinite(loss + size) else None
