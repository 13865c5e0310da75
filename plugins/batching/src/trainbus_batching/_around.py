"""Cutting the rows inside one module's call, so that the step and its loss stay whole."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import trainbus as tb
from trainbus.engine import RandomStreams
from trainbus_batching._check import norms_in, refuse_norms
from trainbus_batching._embeddings import all_sparse, large_embeddings
from trainbus_batching._fields import CutError, count_rows, fields_of, rebuilt
from trainbus_batching._module_check import Form, check_module, guard_padding
from trainbus_batching._rows import Piece, Rows, cut
from trainbus_batching._sample import sample_size, spread, trimmed_axes

Planner = Callable[[Any], tuple[Rows, Sequence[Piece] | None]]
Call = Callable[[Any], Any]

_GUARDED_CALLS = 8  # Each waits for the device.


@attrs.frozen
class Limit:
    """The most rows and tokens whose activations are held at once."""

    rows: int | None
    tokens: int | None

    def recomputed(self, pieces: Sequence[Piece], *, last_call: bool) -> int:
        """Return how many passes are computed again. Backward frees the last ones first."""
        if self.rows is None and self.tokens is None:
            return 0
        count, rows, tokens = len(pieces), 0, 0
        while count and last_call:
            piece = pieces[count - 1]
            rows += len(piece.rows)
            tokens += len(piece.rows) * max(piece.widths, default=1)
            if rows > (self.rows or math.inf) or tokens > (self.tokens or math.inf):
                break
            count -= 1
        return count


@attrs.define(eq=False)
class _Site:
    """What is known about one way of calling the module."""

    planner: Planner
    form: Form | None = None
    stays_whole: bool = False
    guarded: int = 0


class Around:
    """Stands in for a module's `forward` while a step runs."""

    def __init__(
        self,
        trainer: tb.Trainer,
        who: str,
        module: nn.Module,
        new_planner: Callable[[], Planner],
        limit: Callable[[], Limit],
        *,
        check: bool,
    ) -> None:
        self._trainer, self._who, self._module = trainer, who, module
        self._new_planner, self._limit, self._check = new_planner, limit, check
        self._norms = norms_in(module)
        self._embeddings: list[nn.Embedding] | None = None
        self._sites: dict[object, _Site] = {}
        self._steps = self._calls = self._calls_before = 0
        self._running = False
        self.most_rows_seen = 0

    def was_missed(self) -> bool:
        return bool(self._steps and not self.most_rows_seen)

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            self._steps, self._calls = self._steps + 1, 0
            with self._standing_in():
                result = step(*arguments)
            self._calls_before = self._calls or self._calls_before
            return result

        return run

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        own, forward = vars(self._module), self._module.forward
        before = own.get("forward")
        cutting: Any = torch.compiler.disable(functools.partial(self._forward, forward))
        own["forward"] = functools.update_wrapper(functools.partial(cutting), forward, updated=())
        try:
            yield
        finally:
            del own["forward"]
            own.update({} if before is None else {"forward": before})

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running:  # The module calls itself.
            return forward(*args, **kwargs)
        alone = len(args) == 1 and not kwargs
        batch: Any = args[0] if alone else dict([*enumerate(args), *kwargs.items()])

        def call(part: Any) -> Any:
            if alone:
                return forward(part)
            return forward(*(part[at] for at in range(len(args))), **{k: part[k] for k in kwargs})

        training = self._trainer.stage == "train"
        keys = tuple(batch) if isinstance(batch, Mapping) else type(batch)
        key = training, torch.is_grad_enabled(), self._module.training, keys
        site = self._sites[key] = self._sites.get(key) or _Site(self._new_planner())
        self._calls += torch.is_grad_enabled()
        self._running = True
        try:
            return call(batch) if site.stays_whole else self._in_passes(site, call, batch)
        except CutError as error:
            found = f"{self._who} cannot cut the call of {type(self._module).__name__}"
            if training:
                raise tb.ConfigurationError(f"{found}: {error}.") from None
            site.stays_whole = True
            self._trainer.notify(f"{found} in evaluation, and leaves it whole: {error}.")
            return call(batch)
        finally:
            self._running = False

    def _in_passes(self, site: _Site, call: Call, batch: Any) -> Any:
        rows, pieces = site.planner(batch)
        self.most_rows_seen, limit = max(self.most_rows_seen, len(rows)), self._limit()
        lazy = site.form is None and any(map(nn.parameter.is_lazy, self._module.parameters()))
        last = self._calls >= (self._calls_before or math.inf)
        if lazy or not (pieces or limit.recomputed([_whole(rows)], last_call=last)):
            return call(batch)
        pieces = pieces or [_whole(rows)]
        refuse_norms(self._norms if self._check else {})
        axes = trimmed_axes([rows], pieces)
        most = limit.rows or (limit.tokens and max(1, limit.tokens // max(rows.widths)))
        size = sample_size(len(rows), most)
        for axis in (None, *sorted(axes)):
            if site.form is None or (axis is not None and axis not in site.form.axes):
                found = check_module(
                    self._trainer, self._module, call, spread(rows, size, axis), axis,
                    strict=self._check,
                )  # fmt: skip
                site.form = found if site.form is None else site.form.joined(found)
        form = site.form
        assert form is not None
        if not form.may_trim:
            most = max(len(p.rows) * max(p.widths, default=1) for p in pieces)
            step = max(1, min(limit.rows or len(rows), most // max(rows.widths, default=1)))
            starts = range(0, len(rows), step)
            pieces = [Piece(range(at, min(at + step, len(rows))), rows.widths) for at in starts]
        again = limit.recomputed(pieces, last_call=last) if torch.is_grad_enabled() else 0
        outputs, device = [], self._trainer.device
        for at, part in enumerate(cut([rows], pieces)):
            with all_sparse(self._large_embeddings() if at else ()):
                outputs.append(_recomputing(call, part, device) if at < again else call(part))
        joined = form.outputs.join(outputs, pieces, rows.widths)
        if site.guarded < _GUARDED_CALLS and axes:
            site.guarded += 1
            guard_padding(self._who, form, fields_of(joined, len(rows)), pieces)
        echoes = {path: rows.fields[source] for path, source in form.echoes.items()}
        return rebuilt(joined, fields_of(joined, len(rows)) | echoes) if echoes else joined

    def _large_embeddings(self) -> Sequence[nn.Embedding]:
        if self._trainer.stage != "train" or not torch.is_grad_enabled():
            return ()
        if self._embeddings is None:
            inside = set(self._module.modules())
            self._embeddings = [m for m in large_embeddings(self._trainer) if m in inside]
        return self._embeddings


def _whole(rows: Rows) -> Piece:
    return Piece(range(len(rows)), rows.widths)


def _recomputing(call: Call, part: Any, device: torch.device) -> Any:
    """Run a pass, and keep only its inputs. The backward pass runs it again, with its dropout."""
    fields, streams = fields_of(part, count_rows(part)), RandomStreams(device, {}, {})
    start, runs = streams.capture(), itertools.count()

    def run(*_: Tensor) -> Any:
        own = rebuilt(part, fields)  # A module may add to its mapping, so each run gets a new one.
        if not next(runs):
            return call(own)
        with streams.preserved():  # `checkpoint` would leave out numpy's stream, and cuDNN's.
            streams.restore(start)
            return call(own)

    # The tensors tell `checkpoint` which device's autocast to repeat.
    tensors = [field for field in fields.values() if isinstance(field, Tensor)]
    return checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)
