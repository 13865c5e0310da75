"""Lightning's two finder callbacks. Their searches drive Lightning's loops, so ours stand in."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from trainbus_lightning._errors import unsupported
from trainbus_lightning._finders import _batch_size_finder, _lr_finder
from trainbus_lightning._flags._callbacks import of_kind
from trainbus_lightning._library import inserted, lightning_base
from trainbus_lightning._session import Session

_Search = Callable[[Session, dict[str, Any]], object]
# For each class: the method that searches, the attribute that gets its result, and our search.
_FINDERS: dict[str, tuple[str, str, _Search]] = {
    "LearningRateFinder": ("lr_find", "optimal_lr", _lr_finder.search),
    "BatchSizeFinder": ("scale_batch_size", "optimal_batch_size", _batch_size_finder.search),
}


class SearchOver(Exception):  # noqa: N818 (a request, not a failure)
    """A Tuner's finder raises this to end the run that it has borrowed."""


def take_over(session: Session, undo: contextlib.ExitStack) -> None:
    """Replace each finder's search until `undo` closes, also where a subclass calls `super()`."""
    for name in _FINDERS:
        for finder in of_kind(session.trainer.callbacks, name):
            kind = finder.__class__
            undo.callback(setattr, finder, "__class__", kind)
            finder.__class__ = inserted(kind, _with_our_search(lightning_base(kind, name)))


@functools.cache
def _with_our_search(base: type) -> type:
    method, attribute, search = _FINDERS[base.__name__]

    def run(finder: Any, trainer: Any, pl_module: Any) -> None:  # noqa: ARG001 (Lightning's names)
        session: Session = vars(trainer)["_session"]
        if session.fitting and (not session.between_epochs() or session.trainer.evaluating):
            raise unsupported(
                f"`{method}` in the middle of an epoch",
                "Call it from `on_fit_start`, `on_train_epoch_start` or `on_train_epoch_end`.",
            )
        setattr(finder, attribute, search(session, vars(finder)))
        if vars(finder)["_early_exit"]:
            raise SearchOver

    return type(base.__name__, (base,), {method: run, "__module__": __name__})
