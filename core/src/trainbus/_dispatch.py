"""Each hook's implementations, resolved into one function of direct calls.

pluggy's own caller builds argument lists on every call, which costs a small model a third of its
step. The functions made here call the same things in the same order. Their source is generated
from parameter names alone, so it holds nothing but identifiers.
"""

import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from types import CodeType
from typing import Any, Protocol

from trainbus._errors import ConfigurationError
from trainbus._signatures import AMBIENT, Implementation, Spec

Blame = Callable[[BaseException, Implementation], None]
_Wrappers = list[tuple[Generator[None, Any, Any], Implementation]]


class Ambient(Protocol):
    """The trainer, as far as dispatch needs it."""

    model: Any
    current_hook: str | None


def define(
    name: str, parameters: Sequence[str], body: Sequence[str], scope: Mapping[str, Any]
) -> Any:
    """Return a function with exactly these parameters, which is what pluggy inspects."""
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])
    made: dict[str, Any] = {}
    exec(_compiled(source, name), dict(scope), made)
    return made[name]


@functools.lru_cache(maxsize=1024)
def _compiled(source: str, name: str) -> CodeType:
    return compile(source, f"<trainbus hook {name}>", "exec")


def entry_point(spec: Spec, trainer: Ambient, body: Sequence[str], **scope: Any) -> Any:
    """Return a function with the hook's signature that runs `body` as the current hook."""
    if body[1:] or scope:
        body = [
            f"_outer, _state.current_hook = _state.current_hook, {spec.name!r}",
            "try:",
            *(f"    {line}" for line in body),
            "finally:",
            "    _state.current_hook = _outer",
        ]
    function = define(spec.name, (*spec.arguments, *AMBIENT), body, {"_state": trainer, **scope})
    function.__defaults__ = (*spec.defaults, trainer, trainer.model)
    return function


def resolve(spec: Spec, chain: Sequence[Implementation], trainer: Ambient, blame: Blame) -> Any:
    """Return the function that emits `spec`. `chain` is in pluggy's call order."""
    single = spec.kind == "action" or spec.firstresult
    if not chain:
        return entry_point(spec, trainer, ["return None" if single else "return []"])
    calls = []
    for at, link in enumerate(chain):
        call = f"_f{at}({', '.join(link.arguments)})"
        calls.append(f"_at = {at}")
        if link.role == "wrapper":
            calls.append(f"_enter({call}, _chain[{at}], _open)")
        elif link.role == "provider":
            calls.append(f"_result = {call}")
        elif spec.kind == "action":
            calls.append(f"if {call} is not None: _refuse(_chain[{at}])")
        elif spec.firstresult:
            calls.append(f"if _result is None: _result = {call}")
        else:
            calls.append(f"if (_value := {call}) is not None: _result.append(_value)")
    wrapped = chain[0].role == "wrapper"
    body = [
        "_result = None" if single else "_result = []",
        "_open = []" if wrapped else "",
        "try:",
        *(f"    {line}" for line in calls),
        "except BaseException as _error:",
        "    _blame(_error, _chain[_at])",
        "    return _leave(_open, None, _error, _blame)" if wrapped else "    raise",
        "return _leave(_open, _result, None, _blame)" if wrapped else "return _result",
    ]
    functions = {f"_f{at}": link.function for at, link in enumerate(chain)}
    helpers = {"_enter": _enter, "_leave": _leave, "_refuse": refuse_result, "_blame": blame}
    return entry_point(spec, trainer, body, _chain=chain, **helpers, **functions)


def refuse_result(listener: Implementation) -> None:
    raise ConfigurationError(
        f"{listener} returned a value, but it only listens to that action, so the value would be "
        "ignored. Mark it `@trainbus.provides` (or use `trainer.provide`) to do the work, or "
        "return None."
    )


def _enter(wrapper: Generator[None, Any, Any], link: Implementation, opened: _Wrappers) -> None:
    try:
        next(wrapper)
    except StopIteration:
        raise RuntimeError(f"The wrapper {link} did not yield") from None
    opened.append((wrapper, link))


def _leave(opened: _Wrappers, result: Any, error: BaseException | None, blame: Blame) -> Any:
    """Resume the wrappers from the inside out. Each may replace the result or the error."""
    for wrapper, link in reversed(opened):
        try:
            if error is None:
                wrapper.send(result)
            else:
                wrapper.throw(error)
            wrapper.close()
        except StopIteration as finished:
            result, error = finished.value, None
        except BaseException as raised:
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            passed = isinstance(error, StopIteration) and raised.__cause__ is error
            if not (passed and isinstance(raised, RuntimeError)):
                error = raised
                blame(error, link)
        else:
            raise RuntimeError(f"The wrapper {link} has second yield")
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # else the traceback's frames, and their tensors, wait for the cycle collector
