"""From plain data to YAML that means the same whatever the types of its arguments."""

import io
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, SingleQuotedScalarString

from trainbus_config._reading import MOST_BYTES
from trainbus_config._scalars import NULLS, reading_of

_WORD = re.compile(r"[A-Za-z_/][\w./-]*", re.ASCII)


def as_yaml(
    config: Mapping[str, Any],
    comments: Mapping[str, str] | None = None,
    *,
    only_ascii: bool = False,
) -> str:
    """Return `config` as text, with a comment over each dotted key that `comments` has."""

    def styled(value: Any, prefix: str) -> Any:
        if isinstance(value, list):
            return [styled(item, f"{prefix}.") for item in value]
        if not isinstance(value, dict):
            return _quoted(value)
        mapping = CommentedMap({_quoted(k): styled(v, f"{prefix}{k}.") for k, v in value.items()})
        for key in value if comments else ():
            if text := (comments or {}).get(f"{prefix}{key}"):
                line = " ".join(text.split())
                line = line.encode("ascii", "replace").decode() if only_ascii else line
                mapping.yaml_set_comment_before_after_key(key, line, 2 * prefix.count("."))
        return mapping

    writer = YAML()
    writer.width = 8 * MOST_BYTES  # Folding a long line can change its spaces.
    writer.allow_unicode = not only_ascii
    writer.dump(styled(config, ""), stream := io.StringIO())
    return stream.getvalue()


def _quoted(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if _WORD.fullmatch(value) and value not in (*NULLS, "None") and reading_of(value) is None:
        return str(value)
    return (SingleQuotedScalarString if value.isprintable() else DoubleQuotedScalarString)(value)
