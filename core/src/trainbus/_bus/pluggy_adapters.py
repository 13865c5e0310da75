"""What pluggy's registry holds: an adapter around each implementation, for pluggy's own caller.

pluggy knows neither providers nor notes on exceptions. These adapters add both, so that a call
through pluggy means the same as a resolved one.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import pluggy

from trainbus._bus.dispatch import AddNote, define, refuse_result
from trainbus._bus.signatures import AMBIENT, Implementation, Spec
from trainbus._markers import PROJECT, hookimpl


class Registered:
    """Adapters as a pluggy plugin. It equals only itself, whatever the plugin behind it equals."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        for number, function in enumerate(functions):
            # pluggy reads attributes in sorted order and calls the last one first.
            setattr(self, f"adapter{9999 - number}", function)

    def __dir__(self) -> list[str]:
        return list(vars(self))  # pluggy is slow to rule out each inherited attribute.


def spec_namespace(specs: Iterable[Spec]) -> type:
    """Return the specs as pluggy reads them, with the ambient arguments spelled out."""
    mark = pluggy.HookspecMarker(PROJECT)
    stubs = {
        spec.name: staticmethod(
            mark(
                define(spec.name, (*spec.arguments, *AMBIENT), ["pass"], {}),
                firstresult=spec.firstresult,
            )
        )
        for spec in specs
    }
    return type("Specs", (), stubs)


def adapt(
    implementation: Implementation, spec: Spec, add_note: AddNote, failures: list[BaseException]
) -> Any:
    """Return `implementation` as a pluggy hookimpl. A `teardown` adds its error to `failures`."""

    def call(*arguments: Any) -> Any:
        try:
            result = implementation.function(*arguments)
            if result is not None and spec.kind == "action" and implementation.role == "listener":
                refuse_result(implementation)
        except BaseException as error:
            add_note(error, implementation)
            if spec.name != "teardown":
                raise
            failures.append(error)
            return None
        return result

    def wrap(*arguments: Any) -> Generator[None, Any, Any]:
        try:
            return (yield from implementation.function(*arguments))
        except BaseException as error:
            add_note(error, implementation)
            raise

    wrapper = implementation.role == "wrapper"
    forward = f"_call({', '.join(implementation.arguments)})"
    body = f"return (yield from {forward})" if wrapper else f"return {forward}"
    adapter = define(
        spec.name, implementation.arguments, [body], {"_call": wrap if wrapper else call}
    )
    adapter.implementation = implementation
    return hookimpl(
        adapter,
        specname=spec.name,
        wrapper=wrapper,
        tryfirst=implementation.is_provider or implementation.options.get("tryfirst", False),
        trylast=implementation.options.get("trylast", False),
    )


def single_result(spec: Spec) -> Any:
    """Return the innermost wrapper of an action: it unpacks pluggy's list of results."""

    def unpack() -> Generator[None, list[Any], Any]:
        results = yield
        return results[0] if results else None

    return hookimpl(unpack, specname=spec.name, wrapper=True, trylast=True)
