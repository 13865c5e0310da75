"""Telling the elements of a logged vector or matrix by their names."""

import re

_ELEMENT = re.compile(r"(.+?)((?:/\d+){1,2})(_step|_epoch)?", re.ASCII | re.DOTALL)


def array_of(name: str) -> tuple[str, tuple[int, ...]]:
    """Return the name that was logged and the element's place, which a single number lacks."""
    if found := _ELEMENT.fullmatch(name):
        return found[1] + (found[3] or ""), tuple(map(int, found[2][1:].split("/")))
    return name, ()
