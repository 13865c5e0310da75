"""`TRAINBUS_TRACE`: every hook goes through pluggy's own caller, which reports each call.

pluggy knows neither providers nor notes on exceptions. The adapters here add both, so that a call
through pluggy means the same as a resolved one.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pluggy

from trainbus._bus.dispatch import AddNote, define, refuse_result
from trainbus._bus.signatures import AMBIENT, Implementation, Spec
from trainbus._logging import record
from trainbus._markers import PROJECT, hookimpl


def traced(
    spec: Spec, listed: Sequence[Implementation], add_note: AddNote, place: Any
) -> Callable[..., Any]:
    """Return a function that takes the hook's arguments by name. `listed` is in list order."""

    def report(name: str, impls: Sequence[Any], _arguments: object) -> None:
        if called := [i.function.plugin for i in reversed(impls) if hasattr(i.function, "plugin")]:
            at = place.progress
            where = {"step": at.step, "epoch": at.epoch, "batch": at.batch_idx}
            record("hook", hook=name, plugins=called, rank=place.rank, **where)

    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookcall_monitoring(report, lambda *_: None)
    stub = define(spec.name, (*spec.arguments, *AMBIENT), ["pass"], {})
    stub = pluggy.HookspecMarker(PROJECT)(stub, firstresult=spec.firstresult)
    manager.add_hookspecs(type("Specs", (), {spec.name: staticmethod(stub)}))
    # pluggy calls the last registered first, so a provider is registered after all listeners.
    ordered = [i for last in (False, True) for i in reversed(listed) if i.is_provider == last]
    adapters = [_adapted(implementation, spec, add_note) for implementation in ordered]
    for adapter in [*adapters, *([_single_result(spec)] if spec.kind == "action" else [])]:
        manager.register(_Registered(adapter))
    caller: Callable[..., Any] = getattr(manager.hook, spec.name)
    return functools.partial(_pass_along, manager, spec) if spec.kind == "chain" else caller


class _Registered:
    def __init__(self, adapter: Callable[..., Any]) -> None:
        self.adapter = adapter


def _pass_along(manager: pluggy.PluginManager, spec: Spec, /, **arguments: Any) -> Any:
    passed = spec.arguments[0]
    for registered in reversed(getattr(manager.hook, spec.name).get_hookimpls()):
        others = manager.get_plugins() - {registered.plugin}
        for result in manager.subset_hook_caller(spec.name, others)(**arguments):
            arguments[passed] = result
    return arguments[passed]


def _adapted(implementation: Implementation, spec: Spec, add_note: AddNote) -> Any:
    def call(*arguments: Any) -> Any:
        try:
            result = implementation.function(*arguments)
            if result is not None and spec.kind == "action" and implementation.role == "listener":
                refuse_result(implementation)
        except BaseException as error:
            add_note(error, implementation)
            raise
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
    adapter.plugin = implementation.plugin
    return hookimpl(
        adapter,
        specname=spec.name,
        wrapper=wrapper,
        tryfirst=implementation.is_provider or implementation.options.get("tryfirst", False),
        trylast=implementation.options.get("trylast", False),
    )


def _single_result(spec: Spec) -> Any:
    """Return the innermost wrapper of an action: it unpacks pluggy's list of results."""

    def unpack() -> Generator[None, list[Any], Any]:
        results = yield
        return results[0] if results else None

    return hookimpl(unpack, specname=spec.name, wrapper=True, trylast=True)
