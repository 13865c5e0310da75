"""An exponential moving average of the weights."""

import cmath
import contextlib
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus import options
from trainbus.inspection import uncompiled
from trainbus_optim import _changes, _norms
from trainbus_optim._averages import Averages, placed_like
from trainbus_optim._fingerprint import Fingerprint
from trainbus_optim._modes import kept, with_modes

Wrapper = Generator[None, Any, Any]


@attrs.define(eq=False)
class _Fit:
    """What the plugin holds during one fit."""

    model: nn.Module
    held: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)
    tensors: list[Tensor] = attrs.Factory(list)
    versions: list[int] = attrs.Factory(list)
    """The tensors' versions after the latest update."""
    frozen: list[int] = attrs.Factory(list)
    """The places of the tensors that have no average."""
    spare: list[Tensor] = attrs.Factory(list)
    """Where the model's own weights wait during a validation."""


@attrs.define(eq=False)
class WeightAverage:
    """Averages the weights after each update, and evaluates with the average.

    Training goes on from the model's own weights. `copy_to` makes the average permanent. If other
    weights are loaded into the model, those are evaluated, and further training averages afresh.

    Args:
        decay: The share of the old average that each update keeps. By default it warms up: after
            n updates it is (1 + n) / (10 + n), and at most 0.999.
        start_step: How many updates pass before averaging begins.
        buffers: Whether to average floating-point buffers too, such as BatchNorm's statistics.
        name: The name under which the state is saved.
    """

    after = (
        "trait:optimizes",
    )  # The average replaces whatever an optimizer's eval mode put in place.
    traits = tb.Traits(unique="Both supply the weights to evaluate. Keep one.", skips_alike=True)

    decay: float | None = attrs.field(
        default=None, validator=options.number(least=0, below=1, optional=True)
    )
    start_step: int = attrs.field(default=0, kw_only=True, validator=options.count())
    buffers: bool = attrs.field(default=False, kw_only=True, validator=options.flag())
    name: str = attrs.field(default="weight-average", kw_only=True, validator=options.text())

    _averages: Averages = attrs.field(factory=Averages, init=False, repr=False)
    _fit: _Fit | None = attrs.field(default=None, init=False, repr=False)
    _model: weakref.ref[nn.Module] | None = attrs.field(default=None, init=False, repr=False)
    # Between fits, this recognizes the weights that the average belongs to.
    _fingerprint: Fingerprint | None = attrs.field(default=None, init=False, repr=False)
    # A loaded state belongs to the next model that is run.
    _just_loaded: bool = attrs.field(default=False, init=False, repr=False)

    def fork(self) -> None:
        """Stay out: the average has no bearing on training."""

    def start_over(self) -> None:
        self._averages, self._model, self._fingerprint = Averages(), None, None
        self._just_loaded = False

    @tb.hookimpl(wrapper=True)
    def fit_start(self, trainer: tb.Trainer, model: nn.Module) -> Wrapper:
        """Compare the weights first, because an optimizer's train mode may change them."""
        if self._usable(trainer, model, "The average starts afresh.") is None:
            self.start_over()
        self._model, self._fingerprint = weakref.ref(uncompiled(model)), None
        fit = self._fit = _Fit(model)
        fit.held.enter_context(_changes.watching_loads(model))
        self._averages.place_beside(self._tensors(model))
        self._note(fit)
        return (yield)

    def before_backward(self) -> None:
        if self._fit is not None:
            self._catch_up(self._fit)

    before_zero_grad = before_backward  # A rank with no batch steps with no backward pass.

    def window_end(self, trainer: tb.Trainer, applied: bool) -> None:
        if (fit := self._fit) is None or not applied or trainer.progress.step <= self.start_step:
            return
        self._catch_up(fit)
        tensors = self._tensors(fit.model)
        if len(tensors) != len(fit.tensors):  # The model has gained or lost a tensor.
            places = {tensor: at for at, tensor in enumerate(tensors)}
            values = {fit.tensors[at]: value for at, value in self._averages.values.items()}
            self._averages.values = {places[t]: v for t, v in values.items() if t in places}
        warm = min(0.999, (1 + self._averages.updates) / (10 + self._averages.updates))
        self._averages.update(tensors, warm if self.decay is None else self.decay)
        changed = {fit.tensors[at] for at in self._changed(fit, fit.frozen)}
        trained = (
            at
            for at, tensor in enumerate(tensors)
            if tensor.requires_grad or tensor in changed or not isinstance(tensor, nn.Parameter)
        )
        self._averages.begin(tensors, trained)
        self._note(fit, tensors)

    def evaluation_weights(
        self, trainer: tb.Trainer, model: nn.Module
    ) -> AbstractContextManager[None] | None:
        usable = self._usable(trainer, model, "They are evaluated, and the average is not.")
        return self._swapped(model, usable) if usable else None

    @tb.hookimpl(wrapper=True)
    def fit_end(self) -> Wrapper:
        """Weights that a listener loads here, such as the best ones, are not the average's."""
        self._end_fit()
        return (yield)

    def teardown(self, trainer: tb.Trainer, model: nn.Module) -> None:
        self._end_fit()
        if trainer.stage == "train" and with_modes(trainer.optimizers) and self._is_ours(model):
            self._belong_to(model)  # The optimizers' eval mode has just changed the weights.

    @tb.hookimpl(specname="teardown", wrapper=True)
    def follow_the_best(self, trainer: tb.Trainer, model: nn.Module) -> Wrapper:
        # Weights that a fit ends by loading, such as the best step's average, are its result.
        if trainer.stage != "train":
            return (yield)
        with _changes.watching_loads(model):
            results = yield
            loaded, tensors = _changes.loaded_tensors(model), self._tensors(model)
        if loaded and self._is_ours(model):
            values = self._averages.values
            self._averages.restart(tensors, [at for at in values if tensors[at] in loaded])
        return results

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the model's weights with the average, under `load_best` the best step's."""
        if not self._averages.updates:
            raise tb.ConfigurationError("There is no average yet. Call `copy_to` after training.")
        self._check_fits(model)
        self._write(model, self._averages.values)
        if self._fit is None and self._is_ours(model):
            self._belong_to(model)

    def state_dict(self) -> dict[str, Any]:
        if self._fit is not None:
            self._catch_up(self._fit)
        elif (model := self._our_model()) is not None and self._current(model) is None:
            return {}
        return self._averages.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages, self._fingerprint = Averages(state), None
        self._just_loaded = self._fit is None
        if (fit := self._fit) is not None:
            _changes.loaded_tensors(fit.model)  # These weights came with this average.
            self._check_fits(fit.model)
            self._averages.place_beside(self._tensors(fit.model))
            self._note(fit)
        elif (model := self._our_model()) is not None:
            self._belong_to(model)

    # These methods follow the model through a fit.

    def _note(self, fit: _Fit, tensors: list[Tensor] | None = None) -> None:
        fit.tensors = self._tensors(fit.model) if tensors is None else tensors
        fit.versions = _changes.versions(fit.tensors)
        fit.frozen = [at for at in range(len(fit.tensors)) if at not in self._averages.values]

    def _changed(self, fit: _Fit, places: list[int]) -> list[int]:
        now = _changes.versions([fit.tensors[at] for at in places])
        return [at for at, version in zip(places, now, strict=True) if version != fit.versions[at]]

    def _catch_up(self, fit: _Fit) -> None:
        """Restart the averages of loaded tensors, and start those of newly trained ones."""
        averages = self._averages
        if loaded := _changes.loaded_tensors(fit.model):
            places = [at for at in averages.values if fit.tensors[at] in loaded]
            averages.restart(fit.tensors, self._changed(fit, places))
        if averages.updates and fit.frozen:
            unfrozen = [at for at in fit.frozen if fit.tensors[at].requires_grad]
            averages.begin(fit.tensors, [*unfrozen, *self._changed(fit, fit.frozen)])

    def _end_fit(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            with fit.held:
                self._catch_up(fit)
            self._belong_to(fit.model)

    # These methods decide whether the average belongs to a model's present weights.

    def _usable(
        self, trainer: tb.Trainer, model: nn.Module, consequence: str
    ) -> Mapping[int, Tensor] | None:
        """Return the averages that may stand for the model's tensors. Every rank must call it."""
        if self._fit is not None:
            self._catch_up(self._fit)
            return self._averages.values
        just_loaded, self._just_loaded = self._just_loaded, False
        if not self._averages.updates:
            return None
        if just_loaded:
            self._check_fits(model)
            if not self._is_ours(model):
                self._belong_to(model)
        elif not self._is_ours(model):
            return None
        current = self._current(model)
        if any(trainer.all_gather(current is None)):
            trainer.notify(f"The model's weights have changed since the last fit. {consequence}")
            return None
        return current

    def _current(self, model: nn.Module) -> Mapping[int, Tensor] | None:
        """Return the averages without those of changed buffers, or None if a weight has changed."""
        tensors = dict(enumerate(self._tensors(model)))
        changed = set() if self._fingerprint is None else self._fingerprint.changed(tensors)
        if len(tensors) != self._averages.length or any(
            isinstance(tensors[at], nn.Parameter) for at in changed
        ):
            return None
        return {at: value for at, value in self._averages.values.items() if at not in changed}

    def _belong_to(self, model: nn.Module) -> None:
        tensors = enumerate(self._tensors(model))
        self._model = weakref.ref(uncompiled(model))
        self._fingerprint = Fingerprint({at: t for at, t in tensors if at in self._averages.values})

    def _our_model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def _is_ours(self, model: nn.Module) -> bool:
        # By parameters, since a wrapped model is another object.
        ours = self._our_model()
        return ours is not None and [*map(id, model.parameters())] == [*map(id, ours.parameters())]

    def _check_fits(self, model: nn.Module) -> None:
        averages, tensors = self._averages, self._tensors(model)
        shapes = {at: value.shape for at, value in averages.values.items()}
        parameters = enumerate(model.parameters())
        if not averages.updates or (
            averages.length == len(tensors)
            and all(shapes[at] == p.shape for at, p in parameters if at in shapes)
        ):
            return
        if len(tensors) != averages.length == len(_tensors(model, not self.buffers)):
            raise tb.ConfigurationError(
                f"The average was made with WeightAverage(buffers={not self.buffers}), and this "
                f"one has buffers={bool(self.buffers)}. Pass buffers={not self.buffers}, or start "
                "a new run from the weights alone."
            )
        raise tb.ConfigurationError(
            "The average was made for a model with other parameters or buffers than this "
            f"{type(model).__name__}. Build the model as it was when it was averaged."
        )

    # These methods put the average in a model.

    @contextlib.contextmanager
    def _swapped(self, model: nn.Module, values: Mapping[int, Tensor]) -> Iterator[None]:
        tensors = self._tensors(model)
        written = [*(tensors[at] for at in values), *_norms.singular_vectors(model)]
        with (
            kept(written, self._fit.spare if self._fit else None),
            _norms.cached_weights_kept(model),
        ):
            self._write(model, values)
            yield

    @torch.no_grad()
    def _write(self, model: nn.Module, values: Mapping[int, Tensor]) -> None:
        tensors, derived = self._tensors(model), set(_norms.singular_vectors(model))
        for at, average in values.items():
            tensor = tensors[at]
            if tensor in derived or tensor.shape != average.shape:
                continue
            value = placed_like(tensor, average)
            # An element that is infinite on purpose, as in a mask, has the average NaN. To rule
            # that out is quicker on the host, and would be a wait on an accelerator.
            if not (type(value) is Tensor and value.is_cpu and cmath.isfinite(value.sum().item())):
                value = value.where(value.isfinite(), tensor.to(value.dtype))
            tensor.copy_(value)
        _norms.refresh(model, {tensors[at] for at in values})

    def _tensors(self, model: nn.Module) -> list[Tensor]:
        return _tensors(model, self.buffers)


def _tensors(model: nn.Module, with_buffers: bool) -> list[Tensor]:
    buffers = [b for b in model.buffers() if b.is_floating_point()] if with_buffers else []
    return [*model.parameters(), *buffers]
