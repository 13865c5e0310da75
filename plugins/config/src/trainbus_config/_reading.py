"""From YAML to dicts, lists and text, within limits.

A YAML library's own loader would decide what `007` means, and would build a document of any size
before it could be measured. So this module takes the parser's events. The parser is libyaml's,
since one in Python needs several seconds to reach the limits.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml  # type: ignore[import-untyped, unused-ignore]

import trainbus as tb
from trainbus.storage import URL, Location
from trainbus_config._scalars import NULLS, Bracketed, Unquoted, reading_of

MOST_BYTES = 2**20
MOST_VALUES = 50_000
MOST_LEVELS = 50
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {
    "!",
    *(_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")),
}
_ADVICE = "Keep bulk data in a file of its own, and give that file's path."


class NotYAMLError(tb.ConfigurationError):
    """The text breaks YAML's rules."""


class _Anchored(NamedTuple):
    value: Any
    values: int
    characters: int
    levels: int


def read_file(file: Location) -> bytes:
    """Return a config's bytes. A file that is too large is not read."""
    if not file.is_file():
        raise tb.ConfigurationError(f"There is no config file {file}. Check the path.")
    if (file.size() if isinstance(file, URL) else file.stat().st_size) > MOST_BYTES:
        raise _too_large(str(file))
    return file.read_bytes()


def _too_large(source: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(f"{source} is larger than a config's limit of 1 MiB. {_ADVICE}")


class Reader:
    """Reads the files and the options of one command, which share the limits."""

    def __init__(self) -> None:
        self._values = self._characters = self._deepest = 0
        self._source = ""
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, _Anchored | None] = {}

    def document(self, text: bytes | str, source: str, level: int = 0) -> Any:
        """Return one YAML document, in which each value without quotes is `Unquoted` or None."""
        if len(text) > MOST_BYTES:
            raise _too_large(source)
        self._source, self._anchors = source, {}
        try:
            self._events = yaml.parse(text, _LOADER)
            starts = (e for e in self._events if isinstance(e, yaml.DocumentStartEvent))
            if next(starts, None) is None:
                return None
            value = self._node(next(self._events), level)
            if (second := next(starts, None)) is not None:
                raise self._invalid(second.start_mark, "found a second document. Give it a file")
        except yaml.MarkedYAMLError as error:
            if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit too.
                self._count(0, 0, MOST_LEVELS + 1)
            problem = " ".join(filter(None, (error.problem, error.context)))
            if "cannot start any token" in problem:
                problem = "found a tab, or a character such as ` or @. Use spaces, or quotes"
            raise self._invalid(error.problem_mark, problem) from None
        except (yaml.YAMLError, UnicodeError) as error:
            problem = f"{getattr(error, 'reason', error)}. Save it as UTF-8"
            raise self._invalid(None, problem) from None
        return value

    def option(self, key: str, text: str) -> Any:
        """Return what `--key=text` gives. It is one value unless it starts as YAML's others do."""
        source, level, start = f"--{key:.100}", key.count(".") + 1, text.lstrip()[:1]
        self._source = source
        self._count(0, len(key), level)
        if start == "{":
            return self.document(text, source, level)
        if start == "[":
            found = Bracketed(text)
            with contextlib.suppress(NotYAMLError):
                items = self.document(text, source, level)
                found.items = items if isinstance(items, list) else None
            return found
        if start in ("'", '"') and text.rstrip().endswith(start):
            with contextlib.suppress(NotYAMLError):
                if isinstance(quoted := self.document(text, source, level), str):
                    return quoted
        self._count(1, len(text), level)
        if not start:  # The shell has taken the quotes off "".
            return text
        return None if text in NULLS else Unquoted(text)

    def measure(self, data: Any, source: str, level: int = 0) -> None:
        """Hold plain data to the limits."""
        self._source = source
        nested = isinstance(data, (dict, list))
        self._count(1, len(data) if isinstance(data, str) else 0, level + nested)
        for item in (data.values() if isinstance(data, dict) else data) if nested else ():
            self.measure(item, source, level + 1)

    def _count(self, values: int, characters: int, level: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, level)
        if level > MOST_LEVELS:
            raise tb.ConfigurationError(
                f"{self._source} is nested deeper than a config's limit of {MOST_LEVELS} levels. "
                "Make it flatter."
            )
        if self._values > MOST_VALUES or self._characters > MOST_BYTES:
            limit = f"{MOST_VALUES:,} values" if self._values > MOST_VALUES else "1 MiB of text"
            raise tb.ConfigurationError(
                f"{self._source} goes over a config's limit of {limit}, in which an alias counts "
                f"as all that it stands for. {_ADVICE}"
            )

    def _node(self, event: Any, level: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, level)
        if event.anchor is None:
            return self._content(event, level)
        self._anchors[event.anchor] = None
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = level
        value = self._content(event, level)
        self._anchors[event.anchor] = _Anchored(
            value, self._values - values, self._characters - characters, self._deepest - level
        )
        self._deepest = max(deepest, self._deepest)
        return value

    def _alias(self, event: Any, level: int) -> Any:
        if (found := self._anchors.get(event.anchor)) is None:
            problem = "is inside its own value" if event.anchor in self._anchors else "is undefined"
            raise self._invalid(event.start_mark, f"the alias *{event.anchor:.60} {problem}")
        self._count(found.values, found.characters, level + found.levels)
        return found.value

    def _content(self, event: Any, level: int) -> Any:
        if event.tag is not None and event.tag not in _KNOWN_TAGS:
            problem = f"could not determine a constructor for the tag {event.tag!r:.100}"
            raise self._invalid(event.start_mark, problem)
        if isinstance(event, yaml.ScalarEvent):
            self._count(1, len(event.value), level)
            return _scalar(event)
        self._count(1, 0, level + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._node(item, level + 1) for item in self._until_end()]
        return self._mapping(level + 1)

    def _mapping(self, level: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for event in self._until_end():
            key = self._node(event, level)
            self._values -= 1  # A key and its value count as one.
            key = Unquoted("null") if key is None else key
            if not isinstance(key, str):
                problem = "found a list or a mapping as a key. If it is text, put it in quotes"
                raise self._invalid(event.start_mark, problem)
            if key in own:
                raise self._invalid(event.start_mark, f'found duplicate key "{key:.60}"')
            value = self._node(next(self._events), level)
            if key != "<<" or not isinstance(key, Unquoted):
                own[key] = value
                continue
            for parent in value if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise self._invalid(event.start_mark, "`<<` takes only mappings")
                inherited.update({k: v for k, v in parent.items() if k not in inherited})
        return inherited | own

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _invalid(self, mark: Any, problem: str) -> NotYAMLError:
        where = self._source if mark is None else f"{self._source}, line {mark.line + 1},"
        return NotYAMLError(f"{where} cannot be read as YAML: {problem}.")


def _scalar(event: Any) -> str | None:
    text: str = event.value
    if event.tag in ("!", f"{_TAG}str") or (event.style and event.tag is None):
        return text
    if event.tag is not None and (reading := reading_of(text)) and reading.value is not None:
        return Unquoted(float(reading.value) if event.tag == f"{_TAG}float" else reading.value)
    return None if text in NULLS else Unquoted(text)
