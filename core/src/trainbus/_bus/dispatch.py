"""Each hook's implementations, resolved into one function of direct calls.

pluggy's own caller builds argument lists on every call, which costs a small model a third of its
step. The functions made here call the same things in the same order. Their source is generated
from parameter names alone, so it holds nothing but identifiers.
"""

import functools
from collections.abc import Callable, Container, Generator, Mapping, Sequence
from types import CodeType
from typing import Any, Protocol

from trainbus._bus.signatures import AMBIENT, Implementation, Spec
from trainbus._errors import ConfigurationError

AddNote = Callable[[BaseException, Implementation], None]
_Wrappers = list[tuple[Generator[None, Any, Any], Implementation]]


class Ambient(Protocol):
    """The part of the run's state that a call reads and writes."""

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


def resolve(
    spec: Spec,
    order: Sequence[Implementation],
    add_note: AddNote,
    state: Ambient,
    get_trainer: Callable[[], Any],
) -> Any:
    """Return a function that emits `spec` by calling the implementations in `order`."""
    first = "None" if spec.kind == "action" or spec.firstresult else "[]"
    if spec.kind == "chain":
        first = spec.arguments[0]
    if not order:
        return _entry_point(spec, [f"return {first}"], {})
    calls = []
    for at, implementation in enumerate(order):
        call = f"_f{at}({', '.join(implementation.arguments)})"
        calls.append(f"_at = {at}")
        if implementation.role == "wrapper":
            calls.append(f"_enter({call}, _order[{at}], _open)")
        elif implementation.is_provider:
            calls.append(f"_result = {call}")
        elif spec.kind == "action":
            calls.append(f"if {call} is not None: _refuse(_order[{at}])")
        elif spec.kind == "chain":
            calls.append(f"if (_value := {call}) is not None: _result = {first} = _value")
        elif spec.firstresult:
            calls.append(f"if _result is None: _result = {call}")
        else:
            calls.append(f"if (_value := {call}) is not None: _result.append(_value)")
    wrapped = order[0].role == "wrapper"
    body = [
        f"_result = {first}",
        "_open = []" if wrapped else "",
        "try:",
        *(f"    {line}" for line in calls),
        "except BaseException as _error:",
        "    _add_note(_error, _order[_at])",
        "    return _leave(_open, None, _error, _add_note)" if wrapped else "    raise",
        "return _leave(_open, _result, None, _add_note)" if wrapped else "return _result",
    ]
    scope: dict[str, Any] = {f"_f{at}": i.function for at, i in enumerate(order)}
    scope |= {"_enter": _enter, "_leave": _leave, "_refuse": refuse_result, "_order": order}
    scope |= {"_add_note": add_note, "_state": state, "_get_trainer": get_trainer}
    wanted = {name for implementation in order for name in implementation.arguments}
    return _entry_point(spec, _as_current_hook(spec, body, wanted), scope)


def forward(
    spec: Spec, call: Callable[..., Any], state: Ambient, get_trainer: Callable[[], Any]
) -> Any:
    """Return a function that emits `spec` by passing all of its arguments to `call`, by name."""
    keywords = ", ".join(f"{name}={name}" for name in (*spec.arguments, *AMBIENT))
    body = _as_current_hook(spec, [f"return _call({keywords})"], AMBIENT)
    return _entry_point(spec, body, {"_call": call, "_state": state, "_get_trainer": get_trainer})


def _as_current_hook(spec: Spec, body: Sequence[str], wanted: Container[str]) -> list[str]:
    """Return `body` with the ambient arguments filled in, and `current_hook` set around it."""
    return [
        "if trainer is None: trainer = _get_trainer()" if "trainer" in wanted else "",
        "if model is None: model = _state.model" if "model" in wanted else "",
        f"_outer, _state.current_hook = _state.current_hook, {spec.name!r}",
        "try:",
        *(f"    {line}" for line in body),
        "finally:",
        "    _state.current_hook = _outer",
    ]


def _entry_point(spec: Spec, body: Sequence[str], scope: Mapping[str, Any]) -> Any:
    function = define(spec.name, (*spec.arguments, *AMBIENT), body, scope)
    function.__defaults__ = (*spec.defaults, None, None)
    return function


def refuse_result(listener: Implementation) -> None:
    raise ConfigurationError(
        f"{listener} returned a value, but it only listens to that action, so the value would be "
        "ignored. Mark it `@trainbus.provides` (or use `trainer.provide`) to do the work, or "
        "return None."
    )


def _enter(
    wrapper: Generator[None, Any, Any], implementation: Implementation, opened: _Wrappers
) -> None:
    try:
        next(wrapper)
    except StopIteration:
        raise RuntimeError(f"The wrapper {implementation} did not yield") from None
    opened.append((wrapper, implementation))


def _leave(opened: _Wrappers, result: Any, error: BaseException | None, add_note: AddNote) -> Any:
    """Resume the wrappers from the inside out. Each may replace the result or the error."""
    for wrapper, implementation in reversed(opened):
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
                add_note(error, implementation)
        else:
            raise RuntimeError(f"The wrapper {implementation} has second yield")
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # Otherwise the traceback's frames and tensors wait for the cycle collector.
