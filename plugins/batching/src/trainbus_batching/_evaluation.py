"""Running each evaluation batch in passes."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

import trainbus as tb
from trainbus import nested
from trainbus.engine import RandomStreams
from trainbus_batching._fields import CutError
from trainbus_batching._outputs import Outputs
from trainbus_batching._rows import Piece, Rows, cut
from trainbus_batching._sample import sample_size, spread, trimmed_axes, uneven_pieces
from trainbus_batching._trial import Trial, is_out_of_memory, run_trial, with_sizes

Step = Callable[..., Any]
Planner = Callable[[Any, Any], tuple[Rows, Sequence[Piece] | None]]
"""It takes a batch and the same batch on the host, and returns its rows and any cut of them."""

_MOST_TRIES = 4


@attrs.define(eq=False)
class _Loader:
    """What is known about one evaluation loader."""

    planner: Planner
    stays_whole: bool = False
    checked: frozenset[int] | None = None
    tries: int = 0
    outputs: Outputs | None = None


class Evaluation:
    """Stands in for an evaluation step. A loader's batches stay whole unless a check has passed.

    `step` is what to call, and `own_step` is the user's function inside it.
    """

    def __init__(
        self,
        trainer: tb.Trainer,
        who: str,
        name: str,
        step: Step,
        own_step: Step,
        new_planner: Callable[[], Planner],
        most_rows: Callable[[], int | None],
    ) -> None:
        provider = trainer.provider(name)
        assert provider is not None
        self._trainer, self._who, self._name = trainer, who, name
        self._step, self._own_step = step, own_step
        self._new_planner, self._most_rows = new_planner, most_rows
        self._place = provider.arguments.index("batch")
        self._loaders: dict[int, _Loader] = {}
        self._loader_idx = 0
        self.on_host: Any = None
        """The running batch before it was moved, so that measuring it waits for no device."""

    def begin_batch(self, loader_idx: int) -> None:
        self._loader_idx = loader_idx

    def run(self, *arguments: Any) -> Any:
        if self._loader_idx not in self._loaders:
            self._loaders[self._loader_idx] = _Loader(self._new_planner())
        loader, batch = self._loaders[self._loader_idx], arguments[self._place]
        on_host, self.on_host = self.on_host, None
        if loader.stays_whole:
            return self._step(*arguments)

        def step(batch: Any) -> Any:
            return self._step(*arguments[: self._place], batch, *arguments[self._place + 1 :])

        try:
            rows, pieces = loader.planner(batch, batch if on_host is None else on_host)
            if pieces and not self._may_cut(loader, rows, pieces, step):
                pieces = None
        except CutError as error:
            self._leave_whole(loader, error)
            pieces = None
        if not pieces:
            return step(batch)
        outputs, calls = [], []
        for piece, part in zip(pieces, cut([rows], pieces), strict=True):
            with self._trainer.capturing_logs() as logged:
                output = step(part)
            outputs.append(None if loader.outputs is None else output)
            calls += with_sizes(logged, len(piece.rows))
        try:
            joined = loader.outputs and loader.outputs.join(outputs, pieces, rows.widths)
        except CutError as error:
            if self._name != "predict_step":  # Running it again would update its metrics twice.
                raise tb.ConfigurationError(
                    f"{self._who} cannot join the passes of `{self._name}`: {error}. Pass "
                    "evaluation=False."
                ) from None
            self._leave_whole(loader, error)
            return step(batch)
        for call in calls:
            self._trainer.log(**call)
        return joined

    def _may_cut(self, loader: _Loader, rows: Rows, pieces: Sequence[Piece], step: Step) -> bool:
        """Return whether a check has covered such a cut. Raise `CutError` if one fails."""
        axes = trimmed_axes([rows], pieces)
        if (loader.checked is None or not axes <= loader.checked) and loader.tries < _MOST_TRIES:
            loader.tries += 1
            try:
                self._check(loader, spread(rows, sample_size(len(rows), self._most_rows())), step)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise CutError("its check does not fit in memory. Use smaller batches") from None
        return loader.checked is not None and axes <= loader.checked

    def _check(self, loader: _Loader, small: Rows, step: Step) -> None:
        trainer, pieces = self._trainer, uneven_pieces([small])
        draws = {_random_state(trainer)}

        def run(_at: int, batch: Any) -> Any:
            output = step(batch)
            draws.add(_random_state(trainer))
            return output

        def trial(batches: Sequence[Any]) -> Trial:
            with torch.autocast(trainer.device.type, enabled=False):
                return run_trial(trainer, self._own_step, batches, run)

        whole, parts = trial([small.batch]), trial(cut([small], pieces))
        if whole.kept:
            raise CutError(f"it keeps values in `{whole.kept[0]}`, which would get other ones")
        if len(draws) > 1:  # The passes have drawn other noise, which may agree by chance.
            with trainer.preserve_random():
                tb.seed_everything(int(torch.randint(2**32, (), device="cpu")))
                again = attrs.evolve(trial([small.batch]), tolerance=whole.tolerance / 100)
            if names := again.differing_values(whole):
                raise CutError(f"the value of {names[0]!r} depends on random draws")
        if names := whole.differing_values(parts):
            raise CutError(
                f"the value of {names[0]!r} depends on the cut. If it is a mean over tokens, log "
                "it with `batch_size=tokens`"
            )
        if self._output_is_used():
            (output,) = whole.results
            form = Outputs.learn(output, small.widths, parts.results, pieces, whole.tolerance)
            known = {} if loader.outputs is None else loader.outputs.padded
            loader.outputs = Outputs({p: {**known.get(p, {}), **d} for p, d in form.padded.items()})
        loader.checked = trimmed_axes([small], pieces) | (loader.checked or frozenset())

    def _output_is_used(self) -> bool:
        """Joining a language model's logits takes time and memory, so it is not done in vain."""
        listeners = self._trainer.listeners
        return (
            self._name == "predict_step"
            or any("output" in listener.arguments for listener in listeners("eval_batch_end"))
            or any(listener.role == "wrapper" for listener in listeners(self._name))
        )

    def _leave_whole(self, loader: _Loader, reason: CutError) -> None:
        loader.stays_whole = True
        self._trainer.notify(f"{self._who} leaves the batches of `{self._name}` whole: {reason}.")


def _random_state(trainer: tb.Trainer) -> tuple[object, ...]:
    states = nested.leaves(RandomStreams(trainer.device, {}, {}).capture())
    return tuple(x.numpy().tobytes() if isinstance(x, torch.Tensor) else x for x in states)
