"""What pluggy's registry holds: each implementation, dressed for pluggy's own caller.

pluggy knows neither providers nor notes on exceptions. These adapters add both, so that a call
through pluggy means the same as a resolved one.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import pluggy

from trainbus._dispatch import Blame, define, refuse_result
from trainbus._markers import PROJECT, hookimpl
from trainbus._signatures import AMBIENT, Implementation, Spec


class Registered:
    """A bag of adapters. It equals only itself, whatever the plugin behind it equals."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        for number, function in enumerate(functions):
            # pluggy reads attributes in sorted order and calls the last one first.
            setattr(self, f"adapter{9999 - number}", function)

    def __dir__(self) -> list[str]:
        return list(vars(self))  # pluggy is slow to rule out each inherited attribute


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


def adapt(link: Implementation, spec: Spec, blame: Blame, failures: list[BaseException]) -> Any:
    """Return `link` as a pluggy hookimpl. A `teardown` adds its error to `failures`."""

    def call(*arguments: Any) -> Any:
        try:
            result = link.function(*arguments)
            if result is not None and spec.kind == "action" and link.role == "listener":
                refuse_result(link)
        except BaseException as error:
            blame(error, link)
            if spec.name != "teardown":
                raise
            failures.append(error)
            return None
        return result

    def wrap(*arguments: Any) -> Generator[None, Any, Any]:
        try:
            return (yield from link.function(*arguments))
        except BaseException as error:
            blame(error, link)
            raise

    wrapper = link.role == "wrapper"
    forward = f"_call({', '.join(link.arguments)})"
    body = f"return (yield from {forward})" if wrapper else f"return {forward}"
    adapter = define(spec.name, link.arguments, [body], {"_call": wrap if wrapper else call})
    adapter.link = link
    return hookimpl(
        adapter,
        specname=spec.name,
        wrapper=wrapper,
        tryfirst=link.role == "provider" or link.options.get("tryfirst", False),
        trylast=link.options.get("trylast", False),
    )


def single_result(spec: Spec) -> Any:
    """Return the innermost wrapper of an action: it unpacks pluggy's list of results."""

    def unpack() -> Generator[None, list[Any], Any]:
        results = yield
        return results[0] if results else None

    return hookimpl(unpack, specname=spec.name, wrapper=True, trylast=True)
