"""Recognizing credentials, by the name that they stand under and by their own form."""

import os
import re
from collections.abc import Iterator
from typing import Any

_HIDDEN = "***"
_LEAST_LENGTH = 6  # A shorter secret, such as "1", is not searched for in other text.

# Names are matched as lower-case words that are joined by "_".
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase|code)s?|secrets?|credentials?"
    r"|(^|_)(pwd|pw|creds?|auth|authorization|bearer|cookies?|webhook))\d*($|_)"
    r"|(api|access|private|secret|account|license|licence|signing|encryption|master|app|ssh|wandb"
    r"|openai|anthropic|comet|aws|azure|hf|client|service|subscription|storage)_?(key|token)s?"
    r"\d*($|_)"
)
# These end the names of secrets and of ordinary options alike, so the word before them decides.
_DOUBTFUL_NAME = re.compile(r"(?:([a-z]+)_?\d*_)?([a-z]*token|pass|keys?|pat|sig|sas)_?\d*")
_ORDINARY = re.compile(
    "pad|padding|eos|bos|unk|sep|cls|mask|end|start|stop|eot|eod|blank|special|placeholder|prefix"
    "|suffix|delimiter|modifier|max|min|next|first|last|image|video|audio|text|label|target|input"
    "|output|feature|data|sort|cache|metric|monitor|forward|backward|single|multi|second|low|high"
)
_PLAIN_NAME = re.compile(r"[a-z]{1,16}([_./ -][a-z]{1,16}){0,4}\d?")  # As in `stage_key="image"`.
_SPECIAL_TOKEN = re.compile(r"|<.*>|\[[A-Z]+\]")

# In Azure's URLs, such as abfss://container@account, the name before the "@" is part of the place.
NOT_AZURE = "".join(f"(?<!{scheme}://)" for scheme in ("abfs", "abfss", "az", "wasb", "wasbs"))
_URL = re.compile(
    rf"(?<=://)(?:[^/:\s]*:(?!\d+(?:[/;?]|\s|$))\S*@|{NOT_AZURE}[^/\s]*@)?([^?\s]*)(?:\?\S*)?"
)
_KNOWN_FORM = re.compile(
    r"(?<![\w-])(?:(?:hf|api_org|gh[pousr]|npm|gsk|r8|[sr]k_(?:live|test))_[A-Za-z0-9]{16,}"
    r"|(?:sk|glpat|xox[a-z]|xai|pypi|nvapi|pplx)-(?=[\w-]*[A-Z\d])[\w-]{16,}"
    r"|(?:github_pat_|wandb_v1_|AIza|ya29\.|dapi(?=[\da-f]{32}))[\w.-]{20,}"
    r"|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=\b[Bb]earer )(?=\S*[\d_-]|\S{16})\S+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*"
    r"|(?:(?<=hooks\.slack\.com/)|(?<=/api/webhooks/))\S+"
    r"|(?<![^\s=])[\w.-]+[:/][^\s/@]{1,200}(?=@(?:tcp|unix)\(|@[\w.-]+:\d)"  # A DSN with no scheme.
)
# A setting inside a text, as in a DSN, a header, JSON or a command line.
_SETTING = re.compile(r"""(?<![\w.-])(?:([\w.-]+)["']?[ \t]*([:=])[ \t]*|(--[\w.-]+) +(?!-))""")
_VALUE = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|\{[^{}]*\}|[^\s;]+""")
_VALUE_AFTER_COLON = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|\{[^{}]*\}|[^\n,}]+""")


def is_credential(name: str) -> bool:
    """Return whether an option of this name, such as `api_key` or `db_pass`, may hold a secret."""
    return _is_secret(name, "A1")


def without_credentials(value: Any, name: str = "", *, beside: Any = None) -> Any:
    """Return `value` with its secrets replaced by "***", also inside lists and dicts.

    A secret is what stands under a name that `is_credential`, also within a text such as a DSN, a
    header or a command line. So are tokens of well-known forms, and any copy of the value of an
    environment variable with such a name. A URL loses its user name, its password and its query.

    Args:
        value: A string, or plain data.
        name: The name that `value` stands under.
        beside: Plain data whose secrets may have been copied into `value`, as into an error's text.
    """
    variables = {k: v for k, v in os.environ.items() if not v.startswith(("/", "~"))}
    copies = [text for text in _secrets_in([variables, beside], ()) if len(text) >= _LEAST_LENGTH]

    def cleaned(item: Any, names: tuple[str, ...]) -> Any:
        if isinstance(item, str):
            if any(_is_secret(each, item) for each in names):
                return _HIDDEN
            text = item
            for copy in copies:
                text = text.replace(copy, _HIDDEN)
            text = _without_settings(_KNOWN_FORM.sub(_HIDDEN, _URL.sub(r"\1", text)))
            return item if text == item else text
        if type(item) is int and names and _words(names[-1]).endswith(("password", "pwd", "code")):
            return _HIDDEN if is_credential(names[-1]) else item
        if isinstance(item, dict):
            return {cleaned(k, ()): cleaned(v, (*names, str(k))) for k, v in item.items()}
        if type(item) in (list, tuple):
            return type(item)(cleaned(part, (*names, *own)) for part, own in _named_items(item))
        return item

    return cleaned(value, (name,))


def _words(name: str) -> str:
    return "_".join(re.findall(r"[a-z\d]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _is_secret(name: str, text: str) -> bool:
    words = _words(name)
    if _SPECIAL_TOKEN.fullmatch(text):
        return False
    if _SECRET_NAME.search(words):
        return True
    found = _DOUBTFUL_NAME.fullmatch("_".join(words.split("_")[-2:]))
    found = found or _DOUBTFUL_NAME.fullmatch(words.rpartition("_")[2])
    if not found or _ORDINARY.fullmatch(found[1] or ""):
        return False
    return not (found[2].startswith("key") and _PLAIN_NAME.fullmatch(text))


def _named_items(items: Any) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Yield each item, with the one before it if that is its name: a flag, or a pair's first."""
    for before, item in zip([None, *items], items, strict=False):
        flag = isinstance(before, str) and re.fullmatch(r"-[\w.-]+", before)
        pair = isinstance(before, str) and len(items) == 2 and _SECRET_NAME.search(_words(before))
        yield item, (str(before),) if (flag or pair) and not str(item).startswith("--") else ()


def _secrets_in(value: Any, names: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, (*names, str(key)))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _secrets_in(item, names)
    elif isinstance(value, str) and any(_is_secret(name, value) for name in names):
        yield value


def _without_settings(text: str) -> str:
    parts, done = [], 0
    for setting in _SETTING.finditer(text):
        name = setting[1] or setting[3]
        pattern = _VALUE_AFTER_COLON if setting[2] == ":" else _VALUE
        if setting.start() >= done and is_credential(name):
            value = pattern.match(text, setting.end())
            if value and _is_secret(name, value[0].strip("\"'")):
                parts += [text[done : value.start()], _HIDDEN]
                done = value.end()
    return "".join([*parts, text[done:]])
