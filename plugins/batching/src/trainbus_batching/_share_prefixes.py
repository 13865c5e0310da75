"""The `share-prefixes` plugin."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus import nested, options
from trainbus.inspection import plugins_with
from trainbus.shortcuts import note_host_copies, on_host
from trainbus_batching._backbone import Backbone, causal_models_in
from trainbus_batching._check import Check, in_lockstep
from trainbus_batching._cutter import Cut, Cutter, Planner, Wrapper, arrive_unchanged, cutters
from trainbus_batching._evaluation import Step
from trainbus_batching._fields import CutError
from trainbus_batching._micro_batch import MicroBatch
from trainbus_batching._padding import Padding
from trainbus_batching._paths import attending_along_paths
from trainbus_batching._plan import estimate_pass_cost, mixable, trimmed, uneven_batch
from trainbus_batching._rows import Piece, Rows
from trainbus_batching._trial import Trial, is_close, run_trial
from trainbus_batching._trie import Memory, Trie, cheapest_passes, rows_of

_WORTH_CUTTING = 0.97
_MOST_ROWS, _MOST_TRIES = 4096, 4
_MODELS = options.Rule(
    lambda given: all(
        isinstance(each, nn.Module)
        for each in (given if isinstance(given, (list, tuple)) else [given])
    ),
    "a model, or a list of models",
    optional=True,
)


class SharePrefixes(Cutter):
    """Runs the beginnings that a causal model's rows share only once, and leaves out the padding.

    Args:
        reference: Another model that the steps call, such as a frozen copy, or a list of them.
        evaluation: Whether to share in validation and testing too.
    """

    name: ClassVar[str] = "share-prefixes"
    traits = tb.Traits(unique=True, state_optional=True, state_per_rank=True)
    _gives_way = True

    def __init__(
        self, reference: nn.Module | Sequence[nn.Module] | None = None, *, evaluation: bool = True
    ) -> None:
        super().__init__(None)
        self.reference: Any = _MODELS.check(reference, "reference", of="SharePrefixes")
        self.evaluation: bool = options.flag().check(evaluation, "evaluation", of="SharePrefixes")
        self.check: bool = True
        vars(self)["cut_window"] = self._provide_cut
        self._padding = Padding(None)
        self._all_logits: bool | None = None
        """Whether any training pass has made logits for all its positions."""
        self._backbones: list[Backbone] = []
        self._paused, self._loader_idx, self._seen, self._tries = False, 0, -1, 0

    @property
    def recorded_options(self) -> dict[str, object]:
        """A run's record shows the other models by their classes."""
        return {"reference": [type(model).__name__ for model in self._references()]}

    def fork(self) -> "SharePrefixes":
        return SharePrefixes(self.reference, evaluation=self.evaluation)

    def state_dict(self) -> dict[str, Any]:
        return self._padding.state_dict() | {"all_logits": self._all_logits}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._padding.load_state_dict(state)
        self._all_logits = state.get("all_logits")

    def start_over(self) -> None:
        self._padding, self._all_logits = Padding(None), None

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        for name in plugins_with(trainer, "compiles"):
            raise tb.ConfigurationError(
                f"SharePrefixes gives each step other shapes, and {name!r} would compile again "
                "for each. Remove one of the two."
            )
        self._installed.enter_context(attending_along_paths())
        for outermost in (model, *self._references()):
            if not (found := causal_models_in(outermost)):
                raise tb.ConfigurationError(
                    "SharePrefixes needs a causal model of transformers, and finds none in this "
                    f"{type(outermost).__name__}. Use Regroup in its place."
                )
            for each in (f for f in found if all(f is not b.model for b in self._backbones)):
                learns = trainer.stage == "train" and outermost is model
                backbone = Backbone(each, outermost, learns=learns, together=in_lockstep(trainer))
                self._backbones.append(backbone)
                with backbone.sharing():
                    backbone.check()

    def fit_start(self, trainer: tb.Trainer) -> None:
        super().fit_start(trainer)
        # A batch that MicroBatch cuts may not fit whole. Its check compares with plain calls too.
        limited = any(isinstance(each, MicroBatch) for each in cutters(trainer))
        if not (limited or in_lockstep(trainer)):
            step = self._own_steps["training_step"]
            self._whole = Check(trainer, "SharePrefixes", step, self._plainly)
            self._seen, self._tries = -1, 0

    def _check_whole(self, trainer: tb.Trainer, batches: Sequence[Any]) -> None:
        """The step may read the padding, or have hooks in the layers that expect plain rows."""
        if self._whole is None or self._saved() == self._seen:
            return  # Nothing was shared since a batch that could not tell.
        before = self._saved()
        if gap := self._whole.uncut(trainer, batches[0]):
            raise tb.ConfigurationError(
                f"SharePrefixes changes this step: a batch gives {gap}. Either the loss depends on "
                "the padding, or a hook or an adapter in the layers needs the rows as they are. "
                "Leave the padding out of the loss, or use Regroup in its place."
            )
        self._tries += gap is None
        if (gap is not None and self._saved() > before) or self._tries == _MOST_TRIES:
            self._whole = None
        self._seen = self._saved()

    def _saved(self) -> int:
        return sum(backbone.tokens[0] - backbone.tokens[1] for backbone in self._backbones)

    def wrap_step(self, trainer: tb.Trainer, step: Step, name: str) -> Step | None:
        if name == "training_step":
            return functools.partial(self._run, step, True)
        # A prediction has every position's logits, also the padding's.
        if name == "predict_step" or not self._cuts_evaluation(trainer):
            return None
        ignores_padding: dict[int, bool] = {}

        def evaluate(*arguments: Any) -> Any:
            known = ignores_padding.get(self._loader_idx)
            output = self._run(step, bool(known), *arguments)
            if known is None and any(backbone.kept_padding for backbone in self._backbones):
                ignores_padding[self._loader_idx] = self._ignores(trainer, name, step, arguments)
            return output

        return evaluate

    def batch_end(self) -> None:
        self._all_logits = self._all_logits or any(b.made_all_logits for b in self._backbones)

    def eval_batch_start(self, loader_idx: int) -> None:  # type: ignore[override]
        self._loader_idx = loader_idx

    def _run(self, step: Step, drops_padding: bool, *arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for backbone in () if self._paused else self._backbones:
                stack.enter_context(backbone.sharing(drops_padding=drops_padding))
            return step(*arguments)

    def _ignores(self, trainer: tb.Trainer, name: str, step: Step, arguments: Any) -> bool:
        """Return whether an evaluation step gives the same without its rows' padding."""

        provider = trainer.provider(name)
        assert provider is not None

        def trial(drops: bool) -> Trial:
            def run(_at: int, batch: Any) -> Any:
                own = (batch if each is given else each for each in arguments)
                return self._run(step, drops, *own)

            with torch.autocast(trainer.device.type, enabled=False):
                return run_trial(trainer, self._own_steps.get(name, step), [given], run)

        given = dict(zip(provider.arguments, arguments, strict=False)).get("batch")
        try:
            plain, shared = trial(False), trial(True)
        except CutError:
            return False
        pairs = zip(*map(_numbers, (plain.results, shared.results)), strict=False)
        if plain.kept:
            reason = f"it keeps values in `{plain.kept[0]}`, which may be the padding's"
        elif names := plain.differing_values(shared):
            reason = f"the value of {names[0]!r} depends on the padding"
        elif not all(is_close(a, b, plain.tolerance) for a, b in pairs):
            reason = "what it returns depends on the padding"
        else:
            return True
        trainer.notify(f"SharePrefixes runs the padded batches of `{name}` as they are: {reason}.")
        return False

    @tb.hookimpl(specname="transfer_batch", wrapper=True)
    def remember_host_copy(self, trainer: tb.Trainer, batch: Any) -> Wrapper:
        moved = yield
        if arrive_unchanged(trainer):
            note_host_copies(moved, batch)
        return moved

    def fit_end(self, trainer: tb.Trainer) -> None:
        given, computed = map(sum, zip(*(each.tokens for each in self._backbones), strict=True))
        if given:
            trainer.notify(f"SharePrefixes computed {computed / given:.0%} of its rows' positions.")
        elif trainer.progress.step:
            trainer.notify("SharePrefixes shared nothing: no step gave the model plain rows.")

    def teardown(self) -> None:
        super().teardown()
        self._backbones, self._whole = [], None

    @contextlib.contextmanager
    def _plainly(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _replanned(self, trainer: tb.Trainer, planner: Planner, most: Callable[[], Any]) -> Planner:
        own = self._backbones[0]
        pass_cost = estimate_pass_cost(own.model, trainer.device)

        def plan(batches: Sequence[Any], hosts: Sequence[Any]) -> list[Cut]:
            try:
                window = self._padding.measure(batches, hosts)
            except CutError:
                return planner(batches, hosts)
            if not all(_has_ids(rows) for rows in window):
                return planner(batches, hosts)
            if any(rows.widths[0] > own.widest for rows in window):
                return planner(batches, hosts)
            groups = mixable(window, uneven_batch(trainer))
            cuts = [Cut(positions, [window[at] for at in positions], None) for positions in groups]
            memory = own.memory(everywhere=self._all_logits is not False)
            return [
                Cut(cut.positions, cut.group, _pieces(cut.group, memory, pass_cost, most()))
                for cut in cuts
            ]

        return plan

    def _references(self) -> list[nn.Module]:
        given = self.reference
        return [given] if isinstance(given, nn.Module) else list(given or ())

    def _new_planner(self, trainer: tb.Trainer, *, training: bool) -> Planner:  # noqa: ARG002
        return lambda _batches, _hosts: []

    def _most_rows(self) -> int | None:
        return None

    def _may_retry(self) -> bool:
        return False


def _numbers(output: Any) -> list[float]:
    """Return the sum of each value, but for those with a value for each position."""
    leaves = [torch.as_tensor(x) for x in nested.leaves(output) if isinstance(x, (Tensor, float))]
    return [float(leaf.sum()) for leaf in leaves if leaf.ndim < 2]


def _has_ids(rows: Rows) -> bool:
    """Other tensors with values for each position, such as images, may keep rows from sharing."""
    ids = rows.fields.get(("input_ids",))
    return isinstance(ids, Tensor) and ids.ndim == 2 and ("input_ids",) in rows.axes


def _pieces(
    group: Sequence[Rows], memory: Memory, pass_cost: float, most: int | None
) -> list[Piece] | None:
    """Return passes that need no more memory than a batch does, unless the batches are as good."""
    by_batch, labels = [], []
    for batch in group:
        ids, mask = (on_host(batch.fields[key,]).numpy() for key in ("input_ids", "attention_mask"))
        by_batch.append(rows_of(ids.astype(np.int64), np.arange(ids.shape[1]), mask != 0))
        own = batch.fields.get(("labels",))
        has_labels = isinstance(own, Tensor) and own.ndim == 2
        labels.append(
            (on_host(batch.fields["labels",]).numpy() >= 0 if has_labels else mask).sum(1)
        )
    size = min(len(group[0]), most or _MOST_ROWS)
    cost, runs = cheapest_passes(
        [row for rows in by_batch for row in rows],
        np.concatenate(labels),
        memory=memory,
        positions=size * max(batch.widths[0] for batch in group),
        pass_cost=pass_cost,
        most=most or _MOST_ROWS,
    )
    before = sum(len(Trie.of(rows).nodes) + pass_cost for rows in by_batch)
    if size == len(group[0]) and cost > _WORTH_CUTTING * before:
        return None
    lengths = np.concatenate([batch.lengths for batch in group])
    return [trimmed(run, lengths) for run in runs]
