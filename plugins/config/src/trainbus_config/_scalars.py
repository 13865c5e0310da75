"""What a single value that has no quotes can stand for."""

import math
import re
from typing import NamedTuple

NULLS = ("", "~", "null", "Null", "NULL")
_LONGEST_NUMBER = 100
_FLAGS = {
    spelling(word): flag
    for flag, words in ((True, "true yes on"), (False, "false no off"))
    for word in words.split()
    for spelling in (str.lower, str.title, str.upper)
}
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_OTHER_BASE = re.compile(r"[-+]?0(x[0-9a-fA-F]++|o[0-7]++|b[01]++)")
_DECIMAL = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]++)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
# A leading zero, or digits that are not grouped in threes, suggest a code such as 007 or 2024_01.
_USUAL_DIGITS = re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+|)([.eE].*)?")


class Unquoted(str):
    """A value as it was typed. Only its argument's type can say what `007` or `no` means."""

    __slots__ = ()


class Bracketed(str):
    """An option that starts with `[`. It is a list, unless its argument takes only text.

    Attributes:
        items: The list, or None if the text is not one, as with `[a-z]+`.
    """

    items: list[object] | None = None


class Reading(NamedTuple):
    """A flag or a number. It is `doubtful` if people also type it to mean text."""

    value: bool | int | float | None
    doubtful: bool


def reading_of(text: str) -> Reading | None:
    """Return the flag or the number that `text` spells. One that is too large has no value."""
    text = text.strip()
    if text in _FLAGS:
        return Reading(_FLAGS[text], text.lower() not in ("true", "false"))
    if _NOT_FINITE.fullmatch(text):
        return Reading(float(text.replace(".", "")), doubtful=False)
    other_base = _OTHER_BASE.fullmatch(text)
    if not (other_base or _DECIMAL.fullmatch(text)):
        return None
    if len(text) > _LONGEST_NUMBER:
        return Reading(None, doubtful=True)
    if other_base:
        return Reading(int(text, 0), doubtful=False)
    number = int(text) if _INTEGER.fullmatch(text) else float(text)
    if math.isinf(number):
        return Reading(None, doubtful=True)
    return Reading(number, not _USUAL_DIGITS.fullmatch(text))


def is_none(value: object) -> bool:
    """Return whether `value` is null, as YAML or as Python spells it."""
    return value is None or (isinstance(value, Unquoted) and value == "None")
