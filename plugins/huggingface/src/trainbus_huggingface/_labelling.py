"""From one row of chat or text to its tokens and labels. A bad row is a `ValueError`."""

import datetime
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainbus import nested
from trainbus.files import parse_json
from trainbus_huggingface._tasks import IGNORED

Tokens = NDArray[np.int32]
Messages = Sequence[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_WORD = re.compile(r"[A-Za-z0-9]+|\w")
_CONTENT = ("system", "instruction", "input", "context", "prompt", "completion")
_OF_AN_ANSWER = ("reasoning_content", "reasoning", "thinking")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ANSWER = "Zq7answer"
_TODAY = datetime.datetime(2025, 1, 1)  # Some templates print it, and a resume must get the same.


class Labeller:
    def __init__(self, tokenizer: Any, *, encoder_decoder: bool) -> None:
        self._tokenizer, self._encoder_decoder = tokenizer, encoder_decoder
        added = tokenizer.added_tokens_decoder.items()
        self._marks = {key: token.content for key, token in added if token.content.strip()}

    def __call__(self, row: Any) -> tuple[Tokens, Tokens]:
        if not isinstance(row, Mapping):
            raise ValueError(f"it is a {type(row).__name__}, and not an object with keys")
        given = {k: _listed(v) for k, v in row.items() if v is not None}
        _check_other_keys(given)
        prompt, completion = given.get("prompt"), given.get("completion")
        if self._encoder_decoder and not isinstance(prompt, str):
            raise ValueError("an encoder-decoder needs a `prompt` and a `completion` as strings")
        if self._encoder_decoder:
            ids = self._tokenizer(_text(given, "prompt"), verbose=False)["input_ids"]
            labels = self._tokenizer(text_target=_text(given, "completion"), verbose=False)
            return np.array(ids, np.int32), np.array(labels["input_ids"], np.int32)
        if "messages" in given:
            return self._chat(_messages(given, "messages"), 0, given)
        if isinstance(prompt, list) or isinstance(completion, list):
            first = _messages(given, "prompt")
            return self._chat([*first, *_messages(given, "completion")], len(first), given)
        if completion is not None or ("prompt" in row and "text" not in given):
            return self._plain(_text(given, "prompt"), _text(given, "completion"))
        if "text" in row:
            return self._plain("", _text(given, "text"))
        raise ValueError(
            f"it has the keys {list(row)!r:.200}. Give it `messages`, or `prompt` and "
            "`completion`, or `text`"
        )

    @functools.cached_property
    def end_token(self) -> int | None:
        """The token that ends a chat's last answer in the template."""
        return self._token_after_answer(2)

    @functools.cached_property
    def _earlier_end(self) -> str:
        """The text that ends any other. Without an end token, the next turn's start is none."""
        return "" if self.end_token is None else self._marks.get(self._token_after_answer(4), "")

    def _token_after_answer(self, messages: int) -> int | None:
        turns = zip(("user", "assistant") * 2, ("a", _ANSWER, "b", "c"), strict=True)
        chat = [{"role": role, "content": content} for role, content in turns]
        try:
            rest = self._rendered(chat[:messages], {}).partition(_ANSWER)[2]
        except ValueError:
            return None
        ids = self._tokenizer(rest, add_special_tokens=False)["input_ids"]
        return next((token for token in ids if token in self._marks), None)

    def _plain(self, prompt: str, completion: str) -> tuple[Tokens, Tokens]:
        text, own = prompt + completion, self._tokenizer
        # A template may have written the first and the last token already.
        ids, spans = self._encoded(
            text, special=not (own.bos_token and text.startswith(own.bos_token))
        )
        first = int((spans[:, 1] > len(prompt)).argmax()) if prompt else 0
        end = own.eos_token_id
        if end is not None and ids[-1] != end and not text.rstrip().endswith(own.eos_token):
            ids = np.append(ids, np.int32(end))
        return ids, np.where(np.arange(len(ids)) < first, IGNORED, ids)

    def _chat(
        self, messages: Messages, first: int, row: Mapping[str, Any]
    ) -> tuple[Tokens, Tokens]:
        """Label the assistant's turns from the message `first` on."""
        if not isinstance(row.get("chat_template_kwargs", {}), Mapping):
            raise ValueError("its `chat_template_kwargs` must be an object")
        options = {
            "tools": row.get("tools") or None,
            **row.get("chat_template_kwargs", {}),
        }
        if self._tokenizer.chat_template:
            options["chat_template"] = _dated(
                self._tokenizer.get_chat_template(None, options["tools"])
            )
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [at for at in answers if at >= max(first, 1) and messages[at].get("weight", 1)]
        if not turns:
            raise ValueError("it has no answer of the assistant's to learn")
        whole = self._rendered(messages, options)
        if lost := _left_out(whole, messages, options["tools"]):
            raise ValueError(
                f"the chat template leaves out {lost}. Change the row, or give Chats another "
                "`template`"
            )
        for end in filter(None, {self._marks.get(self.end_token), self._earlier_end}):
            if any(end in message["content"] for message in messages):
                raise ValueError(f"a message has the text {end!r}, which would end its turn")
        ids, spans = self._encoded(whole, special=False)
        if _MARK.search(options["chat_template"]):
            runs = self._marked(messages, options)
            if len(runs) == len(answers):
                runs = [run for run, at in zip(runs, answers, strict=True) if at in turns]
            elif turns != answers or not runs:
                raise ValueError("the template does not mark each of the assistant's turns once")
        else:
            found = (self._span(messages, at, whole, options) for at in turns)
            runs = [np.flatnonzero((spans[:, 1] > a) & (spans[:, 0] < b)) for a, b in found]
        labels = np.full_like(ids, IGNORED)
        for run in runs:
            start, stop = run[0], self._after_end_token(ids, run[0], run[-1] + 1)
            labels[start:stop] = ids[start:stop]
        return ids, labels

    def _span(
        self, messages: Messages, at: int, whole: str, options: Mapping[str, Any]
    ) -> tuple[int, int]:
        """Return where an answer is in the chat's text: after the prompt that would ask for it."""
        prompt = self._rendered(messages[:at], options, add_generation_prompt=True)
        is_last, end = at == len(messages) - 1, self._earlier_end
        own = whole if is_last else self._rendered(messages[: at + 1], options)
        if whole.startswith(prompt):
            if whole.startswith(own) and len(own) > len(prompt):
                return len(prompt), len(own)
            # Once the chat goes on, a template may drop an answer's reasoning, or end it otherwise.
            if end and 0 <= (found := whole.find(end, len(prompt))) < len(own):
                return len(prompt), len(whole) - len(whole[found + len(end) :].lstrip("\n"))
        same = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071 (they are no paths)
        fix = (
            "Write the answer as the prompt expects" if is_last else "Give each answer its own row"
        )
        raise ValueError(
            f"the chat template cannot be split at message {at + 1}. That answer's prompt has "
            f"{prompt[same : same + 40]!r} where the chat has {whole[same : same + 40]!r}. {fix}, "
            "or give Chats a `template` with {% generation %} marks"
        )

    def _marked(self, messages: Messages, options: Mapping[str, Any]) -> list[NDArray[np.intp]]:
        found = self._tokenizer.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=True,
            tokenizer_kwargs={"verbose": False}, **options,
        )  # fmt: skip
        places = np.flatnonzero(found["assistant_masks"])
        return np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if len(places) else []

    def _after_end_token(self, ids: Tokens, start: int, stop: int) -> int:
        """A model that is not taught an end token never stops, and some marks leave it out."""
        ends = [self._marks.get(token) for token in ids[start : stop + 2].tolist()]
        known = {self._marks.get(self.end_token), self._earlier_end} - {None, ""}
        if known & {*ends[: stop - start]} or ends[stop - start - 1]:
            return stop
        for at in range(stop - start, len(ends)):
            if ends[at] in known:
                return start + at + 1
        raise ValueError(
            "the chat template ends an answer with no special token, so the model would not learn "
            "to stop. Give Chats a `template` that ends each answer with {{ eos_token }}"
        )

    def _rendered(self, messages: Messages, options: Mapping[str, Any], **more: Any) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(
                "the tokenizer has no chat template. Give Chats a `template`, or rows with a "
                "`prompt` and a `completion` that are strings"
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, **options, **more
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses it ({error!s:.200})") from error
        return text

    def _encoded(self, text: str, *, special: bool) -> tuple[Tokens, NDArray[np.int64]]:
        found = self._tokenizer(
            _checked(text), add_special_tokens=special, return_offsets_mapping=True,
            return_attention_mask=False, verbose=False,
        )  # fmt: skip
        if not found["input_ids"]:
            raise ValueError("the tokenizer makes no token of it")
        return np.array(found["input_ids"], np.int32), np.array(found["offset_mapping"])


@functools.lru_cache(maxsize=4)
def _dated(template: str) -> str:
    return _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), template)


def _left_out(whole: str, messages: Messages, tools: Any) -> str | None:
    """Name what the chat's text lacks. A template may escape what is not a letter."""

    def lacks(text: object) -> bool:
        return not all(word in whole for word in _WORD.findall(str(text or "")[-60:]))

    def name_of(tool: Any) -> object:
        return tool.get("function", tool).get("name") if isinstance(tool, Mapping) else None

    for number, message in enumerate(messages, 1):
        which = f"message {number}, whose role is {message['role']!r}"
        if any(
            map(lacks, map(name_of, [*message.get("tool_calls", ()), message.get("function_call")]))
        ):
            return f"the call of a tool in {which}"
        if lacks(message["content"].rpartition("</think>")[2]):
            return which
        # Templates drop the reasoning of earlier turns on purpose, as a served model's is dropped.
        for key in _OF_AN_ANSWER if number == len(messages) else ():
            if lacks(message.get(key)):
                return f"the `{key}` of {which}"
    return "the row's `tools`" if any(lacks(name_of(tool)) for tool in tools or ()) else None


def _check_other_keys(row: Mapping[str, Any]) -> None:
    """Refuse content beside the keys that are read, unless they have it too."""
    kinds = ["messages"], ["prompt", "completion"], ["text"]
    used = next((keys for keys in kinds if keys[-1] in row), [])
    for key in (key for key in _CONTENT if used and key not in used and row.get(key)):
        texts = (str(text) for text in nested.leaves([row.get(name) for name in used]))
        if not any(str(row[key]).strip() in text for text in texts):
            raise ValueError(f"its `{key}` would be lost. Put it into `{used[0]}`, or remove it")


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _with_arguments(call: Any) -> Any:
    """Templates want an object where OpenAI's format has its JSON."""
    function = call.get("function", call)
    if not isinstance(function.get("arguments"), str):
        return call
    parsed = {**function, "arguments": parse_json(function["arguments"])}
    return {**call, "function": parsed} if "function" in call else parsed


def _messages(row: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    given, messages = row.get(key), []
    if not (isinstance(given, list) and all(isinstance(each, Mapping) for each in given)):
        raise ValueError(f'`{key}` must be a list of objects with a "role" and a "content"')
    for number, each in enumerate(given, 1):
        message = {name: value for name, value in each.items() if value is not None}
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            raise ValueError(
                f'message {number} of `{key}` has the "role" {role!r:.50}. Give one of {_ROLES}'
            )
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = message["content"] = "".join(part["text"] for part in content)
        if message.get("weight", 1) not in (0, 1):
            raise ValueError(f'the "weight" of message {number} of `{key}` must be 0 or 1')
        if calls := _listed(message.pop("tool_calls", None)):
            message["tool_calls"] = list(map(_with_arguments, calls))
            message.setdefault("content", "")
        elif not isinstance(content, str) or (role == "assistant" and not content.strip()):
            raise ValueError(f'message {number} of `{key}` has no text as its "content"')
        messages.append(message)
    return messages


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _text(row: Mapping[str, Any], key: str) -> str:
    if not (isinstance(text := row.get(key), str) and text.strip()):
        raise ValueError(f"its `{key}` is {text!r:.50}, and must be a string with some text")
    return _checked(text)


def _checked(text: str) -> str:
    if "\0" in text:
        raise ValueError("it has a NUL character. Save the file as UTF-8")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it has a character that is not UTF-8. Save the file as UTF-8") from None
    return text
