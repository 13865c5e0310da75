"""Where progress is drawn: a terminal, a notebook, or a stream of plain lines."""

import importlib.util
import sys
from typing import Any

from trainbus.inspection import printable


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def can_redraw() -> bool:
    """Return whether a bar can be redrawn in place."""
    return in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def say(text: str) -> None:
    if can_redraw():
        _bar_class().write(printable(text), file=sys.stderr)
    elif sys.stderr is not None:
        print(printable(text), file=sys.stderr, flush=True)


class Bar:
    """A tqdm bar that is drawn only when told to. Where it cannot be redrawn, it is a line."""

    def __init__(self, total: int | None, done: int, unit: str, *, keep: bool) -> None:
        self._options = {"total": total, "initial": done, "unit": unit}
        self._keep = keep
        self._bar: Any = None
        if can_redraw():
            self._bar = _bar_class()(
                leave=keep, dynamic_ncols=True, mininterval=0, miniters=0, smoothing=0.1,
                file=None if in_notebook() else sys.stderr, **self._options,
            )  # fmt: skip

    def draw(self, label: str, done: int, values: str, elapsed: float) -> None:
        if self._bar is None:
            counts = "{n_fmt}" if self._options["total"] is None else "{n_fmt}/{total_fmt}"
            times = "{elapsed}" if self._options["total"] is None else "{elapsed}<{remaining}"
            layout = f"{{desc}}: {{unit}} {counts} [{times}, {{rate_fmt}}{{postfix}}]"
            options = {"prefix": label, "bar_format": layout, "postfix": values, **self._options}
            say(_bar_class().format_meter(done, elapsed=elapsed, **options))
            return
        self._bar.set_description(label, refresh=False)
        self._bar.set_postfix_str(printable(values), refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _bar_class() -> Any:
    if in_notebook() and importlib.util.find_spec("ipywidgets"):
        return importlib.import_module("tqdm.notebook").tqdm
    return importlib.import_module("tqdm.std").tqdm
