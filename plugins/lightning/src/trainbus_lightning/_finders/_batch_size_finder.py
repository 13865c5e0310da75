"""The search of Lightning's BatchSizeFinder. Each trial is a short run on a scratch trainer."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

from trainbus_lightning._bridge import _engine
from trainbus_lightning._bridge._evaluation import evaluation_data
from trainbus_lightning._checkpoints import _contents
from trainbus_lightning._data._loading import TrainingView, load, load_training
from trainbus_lightning._data._source import PREFIXES, Count, Source
from trainbus_lightning._errors import refusal
from trainbus_lightning._session import Session


def search(session: Session, settings: dict[str, Any]) -> int | None:
    """Set the largest batch size that fits in memory, and return it."""
    if session.trainer.fast_dev_run:
        warnings.warn("The search for a batch size is skipped under fast_dev_run.", stacklevel=2)
        return None
    name, source = settings["_batch_arg_name"], session.sources[PREFIXES[session.state.fn.value]]
    get, put = (
        session.library.get(f"utilities.parsing.lightning_{op}attr") for op in ("get", "set")
    )
    bisects, size = settings["_mode"] == "binsearch", get(session.module, name)

    def fits(size: int) -> bool:
        put(session.module, name, size)
        return _fits(session, source, settings["_steps_per_trial"])

    try:
        with session.engine.preserve_random():
            load(session, source)
            samples = _samples(source)
            first = size if size >= samples else settings["_init_val"]
            most = settings.get("_max_val", math.inf)
            found = _largest(
                fits, min(first, most), most, samples, settings["_max_trials"], bisects
            )
        if not found:
            raise refusal(
                f"No batch size that was tried fits in memory, from {name}={first} down. Lower "
                "`init_val`, raise `max_trials`, or use a smaller model."
            )
        size = max(1, int(found * (1 - settings.get("_margin", 0)))) if bisects else found
    finally:
        put(session.module, name, size)
        for each in session.sources.values():
            each.expire()
    if session.engine.stage is not None:  # The loop has asked for this epoch's data already.
        if session.fitting:
            load_training(session, reopen=True)
        else:
            load(session, source)
    return int(size)


def _largest(
    fits: Callable[[int], bool], size: int, most: Count, enough: Count, trials: int, bisects: bool
) -> int:
    """Double the size until it fails or is `enough`. Return the largest that fitted, or 0."""
    good, bad = 0, None
    while trials > 0 and size > good:
        if fits(size):
            good, trials = size, trials - 1
        else:
            bad, trials = size, trials - (not bisects)  # A bisection counts only its successes.
        if bad is None:
            size = size if size >= enough else int(min(2 * size, most))
        elif bisects or not good:
            size = (good + bad) // 2
        else:
            break
    return good


def _samples(source: Source) -> Count:
    try:
        return int(source.combined._dataset_length())  # noqa: SLF001 (it has no public name)
    except NotImplementedError:
        return math.inf


def _fits(session: Session, source: Source, steps: int) -> bool:
    memory = "utilities.memory"
    try:
        with _state_kept(session), _engine.trial_run(session):
            return _run(session, source, steps)
    except RuntimeError as error:
        if not session.library.get(f"{memory}.is_oom_error")(error):
            raise
        return False
    finally:
        session.library.get(f"{memory}.garbage_collection_cuda")()


def _run(session: Session, source: Source, steps: int) -> bool:
    """Run a few batches, and return whether there was one: `drop_last` may leave none."""
    trainer, module = session.trainer, session.module
    flags = {f"limit_{source.prefix}_batches": 1.0, "val_check_interval": 1.0}
    with _engine.changed(trainer, flags):
        source.expire()
        if not session.fitting:
            if (data := evaluation_data(session, source, steps)) is not None:
                getattr(session.engine.fork(), session.state.fn.value)(module, data)
            return data is not None
        load_training(session)
        if any(source.counts):
            scratch = session.engine.fork(max_steps=steps, max_epochs=steps)
            scratch.fit(module, TrainingView(session, source), optimizers=session.optimizers.raw)
        return any(source.counts)


def _state_kept(session: Session) -> contextlib.AbstractContextManager[object]:
    plugins = _contents.stateful_plugins(session).values()
    others = [*plugins, *filter(None, [session.trainer.datamodule])]
    return session.engine.remember(
        session.module, session.optimizers.raw, *others, weights=True, deep=True
    )
