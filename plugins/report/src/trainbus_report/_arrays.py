"""Telling the elements of a logged vector or matrix by their names."""

import re
from collections.abc import Container

_ELEMENT = re.compile(r"(.+?)((?:/\d+){1,2})(_step|_epoch)?", re.ASCII | re.DOTALL)


def array_of(name: str, names: Container[str]) -> tuple[str, tuple[int, ...]]:
    """Return the name that was logged and the element's place, which a single number lacks.

    A number such as `recall/5` is told from an element by the absence of `recall/0` from `names`.
    """
    if found := _ELEMENT.fullmatch(name):
        stem, ending, place = found[1], found[3] or "", tuple(map(int, found[2][1:].split("/")))
        if stem + "/0" * len(place) + ending in names:
            return stem + ending, place
    return name, ()
