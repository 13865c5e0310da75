"""Checking that cutting a window leaves its gradient as it is, and that this stays so."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, nn

import trainbus as tb
from trainbus import inspection
from trainbus.shortcuts import gradients
from trainbus.weights import graph_nodes
from trainbus_batching._fields import CutError, LoggedValueError, UndecidedError, count_rows
from trainbus_batching._readings import Reading, gap_of, is_suspect
from trainbus_batching._rows import Rows
from trainbus_batching._sample import Sample, further_samples, sample_of, sample_size
from trainbus_batching._trial import Trial, is_out_of_memory, run_trial

_MOST_TRIES = 4
_MOST_UNWATCHED = 100  # So many updates may lie between two looks at the loss.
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
        self._seen_at = (0, 0)  # These are the epoch and the step of the last look at the loss.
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

    def again(self, trainer: tb.Trainer, group: Sequence[Rows], most: int | None) -> None:
        """Now and then, compare the loss alone, to which the step may have added a term.

        It raises as `window` does. Where every pass is a collective it does nothing, since a rank
        that ran out of memory here, beside the optimizer's state, would end the job.
        """
        (epoch, step), now = self._seen_at, trainer.progress
        since = abs(now.step - step)
        # A new term most often comes with an epoch. Of very short ones, ever fewer are looked at.
        new_epoch = now.epoch != epoch and since >= min(now.step / 8, 32)
        if not (new_epoch or since >= _MOST_UNWATCHED) or in_lockstep(trainer):
            return
        self._seen_at = now.epoch, now.step
        sample = sample_of(group, sample_size(len(group[0]), most))
        try:
            if is_suspect(*self._both(trainer, sample, glance=True)):
                self._compare(trainer, sample)
        except CutError as error:
            raise type(error)(
                f"its passes stopped being exact between steps {step} and {now.step}: {error}"
            ) from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise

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
        if (gap := gap_of(plain, found)) == "" and (names := plain.differing_values(found)):
            return f"another value of {names[0]!r}"
        return gap

    def _covers(self, axes: frozenset[int]) -> bool:
        return self._checked is not None and axes <= self._checked

    def _both(
        self, trainer: tb.Trainer, sample: Sample, *, glance: bool = False
    ) -> tuple[Trial, Trial]:
        """Run the sample as it came, and cut."""
        size = count_rows(sample.originals[0])
        with self._plainly():
            whole = self._trial(trainer, sample.originals, size, glance=glance)
        return whole, self._trial(trainer, sample.passes, size, glance=glance)

    def _compare(self, trainer: tb.Trainer, sample: Sample) -> None:
        size, (whole, parts) = count_rows(sample.originals[0]), self._both(trainer, sample)
        gap = gap_of(whole, parts, zero=0)
        if self._any(trainer, bool(gap)):
            # Near a perfect fit a loss is mostly rounding. Other values leave a real error.
            nudged = self._trial(trainer, sample.shrunk(1e-6).originals, size)
            if self._any(trainer, bool(gap_of(whole, nudged, zero=0))):
                whole, parts = self._both(trainer, sample := sample.shrunk(0.2))
            gap = gap_of(whole, parts)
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
            self._seen_at = trainer.progress.epoch, trainer.progress.step
            return
        first, second = self._trial(trainer, sample.originals[:1] * 2, size).results
        again = gap_of(attrs.evolve(whole, results=[first]), attrs.evolve(whole, results=[second]))
        if self._any(trainer, bool(again)):
            raise UndecidedError(
                "the same rows give another loss each time. Draw noise from torch, and shuffle or "
                "mix rows in the collate function"
            )
        cause = _WRONG_WEIGHT if any(r and r.weighted for r in first) else _NO_WEIGHT
        if sample.axes and gap_of(whole, self._trial(trainer, sample.untrimmed, size)) == "":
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

    def _trial(
        self, trainer: tb.Trainer, batches: Sequence[Any], size: int, *, glance: bool = False
    ) -> Trial:
        """A glance takes no gradients, and lets each pass toss the same coins."""
        window, provider = trainer.window, trainer.provider("training_step")
        assert window is not None
        assert provider is not None
        separate = "optimizer_idx" in provider.arguments
        passes = [tb.Pass(batch, {0: count_rows(batch) / size}) for batch in batches]
        indices = [window.first_batch_idx] * len(passes)

        def run(at: int, batch: Any) -> list[Reading | None]:
            trainer.window = attrs.evolve(
                window, batches=list(batches), batch_indices=indices, passes=passes, position=at,
                evaluating=at,
            )  # fmt: skip
            with trainer.preserve_random() if glance else contextlib.nullcontext():
                return [
                    self._read(trainer, batch, index, passes[at].shares[0], glance)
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
        self, trainer: tb.Trainer, batch: Any, index: int | None, share: float, glance: bool
    ) -> Reading | None:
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
        held = [] if glance or in_lockstep(trainer) else inspection.parameters_of(optimizers)
        parameters = gradients.named(trainer.model, held)
        found = gradients.sampled(loss, parameters, alone=trainer.world_size == 1)
        return Reading(float(loss.detach()), float(weight), found, "loss_weight" in output)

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
