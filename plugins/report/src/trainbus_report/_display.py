"""Where progress is drawn: a terminal, a notebook, or a stream of plain lines."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import Any

from trainbus.inspection import printable

_LINE = 120  # This is the width where there is no terminal to ask.
_LEAST_BAR = 10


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


def width() -> int:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or _LINE
    return _LINE


def fitted(values: Sequence[str], room: int) -> str:
    """Join as many whole values as fit, and count the others."""
    for count in range(min(len(values), max(room, 1)), 0, -1):
        text = ", ".join([*values[:count], *[f"+{len(values) - count}"] * (count < len(values))])
        if len(text) <= room or count == 1:
            return text
    return ""


class Bar:
    """A tqdm bar that is drawn only when told to. Where it cannot be redrawn, it is a line."""

    def __init__(self, total: int | None, done: int, unit: str, *, keep: bool) -> None:
        self._options = {"total": total, "initial": done, "unit": unit}
        self._layout = 0  # It only gets shorter, so that the line does not flicker.
        self._bar: Any = None
        if can_redraw():
            self._bar = _bar_class()(
                leave=keep, dynamic_ncols=True, mininterval=0, miniters=0, smoothing=0.1,
                file=None if in_notebook() else sys.stderr, **self._options,
            )  # fmt: skip

    def draw(self, label: str, done: int, values: Sequence[str], elapsed: float) -> None:
        sized = self._options["total"] is not None
        counts = "{n_fmt}/{total_fmt}" if sized else "{n_fmt}"
        times = "{elapsed}<{remaining}" if sized else "{elapsed}"
        plain = f"{{desc}}: {{unit}} {counts} [{times}, {{rate_fmt}}{{postfix}}]"
        if self._bar is None:
            options = {"prefix": label, "bar_format": plain, "postfix": ", ".join(values)}
            say(_bar_class().format_meter(done, elapsed=elapsed, **options, **self._options))
            return
        self._bar.set_description_str(label, refresh=False)
        self._bar.set_postfix_str(", ".join(values), refresh=False)
        if not in_notebook():
            short = f"{{desc}}: {counts} [{times}{{postfix}}]"
            self._make_room([None, plain.replace(" {unit}", ""), short], values, done)
        self._bar.update(done - self._bar.n)

    def _make_room(self, layouts: Sequence[str | None], values: Sequence[str], done: int) -> None:
        """The values come first. The bar gives way to them, and then the speed."""
        bar, columns = self._bar, width() - 1
        for self._layout in range(self._layout, len(layouts)):  # noqa: B020
            bar.bar_format = layout = layouts[self._layout]
            text = bar.format_meter(**bar.format_dict | {"n": done, "ncols": None if layout else 0})
            if (excess := len(text) + (0 if layout else _LEAST_BAR) - columns) <= 0:
                return
        bar.set_postfix_str(fitted(values, len(bar.postfix) - excess), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _bar_class() -> Any:
    if in_notebook() and importlib.util.find_spec("ipywidgets"):
        return importlib.import_module("tqdm.notebook").tqdm
    return importlib.import_module("tqdm.std").tqdm
