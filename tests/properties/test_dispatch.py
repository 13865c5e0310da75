"""Resolved dispatch against pluggy's own caller, on a manager that knows nothing of trainbus."""

import os
from unittest import mock

import pluggy
from hypothesis import given
from hypothesis import strategies as st

import trainbus as tb

BODIES = {
    "silent": "log(NAME, ARGS)",
    "returns": "log(NAME, ARGS); return NAME",
    "raises": "log(NAME, ARGS); raise KeyError(NAME)",
    "stops": "log(NAME, ARGS); raise StopIteration(NAME)",
}
WRAPPERS = {
    "passes": "log(NAME, ARGS); r = yield; log(NAME, repr(r)); return r",
    "replaces": "r = yield; log(NAME, repr(r)); return NAME",
    "raises before": "raise KeyError(NAME); yield",
    "raises after": "yield; raise KeyError(NAME)",
    "catches": "try: return (yield)\n    except Exception as e: log(NAME, type(e)); return NAME",
    "converts": "try: return (yield)\n    except KeyError: raise ValueError(NAME)",
    "cleans up": "try: return (yield)\n    finally: log(NAME)",
    "never yields": "return; yield",
}

functions = st.tuples(
    st.sampled_from([*BODIES, *WRAPPERS]),
    st.lists(st.sampled_from(["a", "b", "c"]), unique=True),
    st.sampled_from([{}, {}, {"tryfirst": True}, {"trylast": True}]),
)


def plugin(number, behaviour, arguments, options, calls, mark=None):
    body = {**BODIES, **WRAPPERS}[behaviour].replace("ARGS", f"[{', '.join(arguments)}]")
    scope = {"log": lambda *entry: calls.append(entry), "NAME": number}
    exec(f"def probe({', '.join(['self', *arguments])}):\n    {body}", scope)
    scope["probe"].__qualname__ = "Plugin.probe"
    mark = mark or tb.hookimpl(wrapper=behaviour in WRAPPERS, **options)
    return type(f"P{number}", (), {"probe": mark(scope["probe"]), "name": f"p{number}"})()


def specs(mark):
    class Specs:
        @mark
        def probe(self, a, b, c): ...

    return Specs


def outcome(hook, calls):
    try:
        return hook.probe(a=1, b=2, c=3), calls
    except Exception as error:
        return type(error), () if isinstance(error, RuntimeError) else error.args, calls


def ours(plugins, namespace, trace):
    with mock.patch.dict(os.environ, TRAINBUS_TRACE=str(int(trace))):
        declares = type("Declares", (), {"hookspecs": namespace, "name": "declares"})()
        return tb.Trainer([declares, *plugins], autoload=False).hook


def pluggys(plugins, firstresult):
    manager = pluggy.PluginManager("trainbus")
    manager.add_hookspecs(specs(pluggy.HookspecMarker("trainbus")(firstresult=firstresult)))
    for item in reversed(plugins):
        manager.register(item)
    return manager.hook


@given(st.lists(functions, max_size=6), st.booleans(), st.booleans())
def test_an_event_does_what_pluggy_does(drawn, firstresult, trace):
    def build(calls):
        return [plugin(number, *function, calls) for number, function in enumerate(drawn)]

    actual, expected = [], []
    namespace = specs(pluggy.HookspecMarker("trainbus")(firstresult=firstresult))
    assert outcome(ours(build(actual), namespace, trace), actual) == outcome(
        pluggys(build(expected), firstresult), expected
    )


@given(
    st.lists(functions.filter(lambda function: function[0] != "returns"), max_size=5),
    st.sampled_from(list(BODIES)),
    st.integers(0, 5),
    st.booleans(),
)
def test_an_action_is_pluggys_call_with_the_provider_first(drawn, behaviour, place, trace):
    class Unpack:
        @tb.hookimpl(wrapper=True, trylast=True)
        def probe(self):
            return next(iter((yield)), None)

    def build(calls):
        return [plugin(number, *function, calls) for number, function in enumerate(drawn)]

    actual, expected = [], []
    listed = build(actual)
    listed.insert(place, plugin(9, behaviour, ["b"], {}, actual, tb.provides))
    first = plugin(9, behaviour, ["b"], {"tryfirst": True}, expected)
    assert outcome(ours(listed, specs(tb.hookspec(kind="action")), trace), actual) == outcome(
        pluggys([Unpack(), first, *build(expected)], False), expected
    )
