import functools
import logging
import types

import attrs
import pluggy
import pytest
import torch
from torch import nn

import trainbus as tb
from support import Regressor, Scalar, assert_same_weights, batches, counting, record


def listener(name, calls, **declared):
    return type(name, (), {"fit_start": lambda self: calls.append(name), **declared})()


def fit(plugins=(), model=None, **options):
    trainer = tb.Trainer(plugins, max_epochs=1, **options)
    trainer.fit(Scalar() if model is None else model, [[1.0], [2.0]])
    return trainer


def test_listeners_run_in_list_order_after_the_model():
    calls = []

    class Model(Scalar):
        def fit_start(self):
            calls.append("model")

    fit([listener("b", calls), listener("a", calls), listener("c", calls)], Model())
    assert calls == ["model", "b", "a", "c"]


def test_before_and_after_reorder_listeners_and_ignore_absent_names():
    calls = []
    fit(
        [
            listener("a", calls, after=["c", "absent"]),
            listener("b", calls),
            listener("c", calls),
            listener("d", calls, before="b"),
        ]
    )
    assert calls == ["c", "a", "d", "b"]


def test_an_ordering_cycle_names_its_plugins():
    with pytest.raises(tb.ConfigurationError, match=r"'a', 'b' form a cycle"):
        tb.Trainer([listener("a", [], after="b"), listener("b", [], after="a")])


def test_a_missing_requirement_names_both_plugins():
    with pytest.raises(tb.ConfigurationError, match=r"'a' requires 'b'"):
        tb.Trainer([listener("a", [], requires=["b"])])


def test_a_module_is_a_plugin_and_its_imports_are_not_hooks():
    calls = []
    plugin = types.ModuleType("my_plugin")
    plugin.calls = calls
    exec(
        "from torch.autograd import backward\ndef batch_end(batch): calls.append(batch)",
        vars(plugin),
    )
    assert "my_plugin" in fit([plugin]).plugins
    assert calls == [[1.0], [2.0]]


def test_a_plain_modules_methods_are_not_hooks():
    class Net(nn.Linear):
        def batch_end(self):
            raise AssertionError

    net, trainer = Net(1, 1), tb.Trainer(max_steps=1)
    trainer.provide("training_step")(lambda model, batch: model(batch).sum())
    trainer.fit(net, [torch.ones(1)], optimizers=torch.optim.SGD(net.parameters()))
    assert trainer.progress.step == 1


def test_a_listener_of_an_action_runs_after_the_provider_and_replaces_nothing():
    seen = []

    class Watch:
        def optimizer_step(self, model):
            seen.append(model.w.item())

    fit([Watch()])
    assert seen == [-1.0, -3.0]


def test_a_provider_that_returns_none_is_the_only_one_to_run():
    class Step:
        @tb.provides
        def optimizer_step(self, optimizer, closure):
            optimizer.step(closure)

    model = Regressor(lambda p: counting(torch.optim.SGD)(p, lr=0.1))
    trainer = tb.Trainer([Step()], max_epochs=1)
    trainer.fit(model, batches(3))
    assert trainer.optimizers[0].steps == 3


def test_listeners_do_not_run_when_the_provider_raises():
    trainer = tb.Trainer(max_epochs=1)
    calls = record(trainer, "backward")
    trainer.provide("backward")(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Scalar(), [[1.0]])
    assert calls == []


class First:
    @tb.provides
    def window_size(self):
        return 2


class Second(First):
    pass


class Yielding:
    @tb.provides(default=True)
    def window_size(self):
        return 3


def test_two_providers_are_refused_by_name():
    with pytest.raises(tb.ConfigurationError, match="'First' and 'Second' both provide"):
        tb.Trainer([First(), Second()])


def test_a_model_and_a_plugin_cannot_both_provide_and_the_trainer_survives():
    class Model(Scalar):
        def window_size(self):
            return 1

    trainer = tb.Trainer([First()], max_epochs=1)
    with pytest.raises(tb.ConfigurationError, match="'model' and 'First' both provide"):
        trainer.fit(Model(), [[1.0]])
    trainer.fit(Scalar(), [[1.0]] * 4)
    assert trainer.progress.step == 2


@pytest.mark.parametrize(
    ("plugins", "size"), [([], 1), ([Yielding], 3), ([Yielding, First], 2), ([First, Yielding], 2)]
)
def test_a_default_provider_yields(plugins, size):
    assert tb.Trainer([kind() for kind in plugins]).hook.window_size(epoch=0) == size


@pytest.mark.parametrize("trace", ["0", "1"])
def test_a_wrapper_sees_and_may_replace_an_actions_result(trace, monkeypatch):
    monkeypatch.setenv("TRAINBUS_TRACE", trace)

    class Double:
        @tb.hookimpl(wrapper=True)
        def training_step(self):
            return 2 * (yield)

    assert fit([Double()]).model.w.item() == -6.0


def test_a_listener_that_returns_a_value_from_an_action_is_told_about_provides():
    class Forgot:
        def window_size(self):
            return 4

    with pytest.raises(tb.ConfigurationError, match=r"'Forgot' returned a value.*provides"):
        fit([Forgot()])


def _generator(self):
    yield


async def _coroutine(self):
    pass


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"batch_end": _generator}, "is a generator.*wrapper=True"),
        ({"batch_end": _coroutine}, "async"),
        ({"batch_end": tb.hookimpl(wrapper=True)(lambda self: None)}, "never yields"),
        ({"batch_end": lambda self, outputs: None}, "`outputs`.*batch, batch_idx, output, trainer"),
        ({"batch_end": lambda self, outputs=None: None}, "`outputs`.*batch, batch_idx, output"),
        ({"batch_end": lambda self, *, output: None}, "keyword-only"),
        ({"batch_end": lambda self, **kwargs: None}, r"\*\*kwargs"),
        ({"batch_end": lambda self, *args: None}, r"\*args"),
        ({"helper": lambda self: None}, "implements no hook"),
        ({"batch_edn": tb.hookimpl(lambda self: None)}, "Did you mean `batch_end`"),
        ({"window_sise": tb.provides(lambda self: 1)}, "Did you mean `window_size`"),
        ({"batch_end": tb.provides(lambda self: None)}, "only a plain function on an action"),
        ({"optimizer_step": lambda self, closure: None}, "asks for `closure`.*provides"),
        ({"fit_end": lambda self: None, "state_dict": lambda self: {}}, "no `load_state_dict`"),
    ],
)
def test_a_mistaken_plugin_is_refused_at_registration(members, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        tb.Trainer([type("Mistaken", (), members)()])


@pytest.mark.parametrize(
    ("plugins", "message"),
    [([First], r"Pass an instance: First\(\)"), (First(), "takes a list"), ([len], "trainer.on")],
)
def test_a_mistaken_plugin_list_is_refused(plugins, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        tb.Trainer(plugins)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("on_train_batch_end", "batch_end"),
        ("on_validation_epoch_end", "evaluation_end"),
        ("on_before_zero_grad", "before_zero_grad"),
        ("epoch_ends", "epoch_end"),
        ("configure_optimizer", "configure_optimizers"),
    ],
)
def test_a_near_miss_gets_one_warning_that_names_the_hook(name, meant):
    model = type("Model", (Scalar,), {name: lambda self: None})()
    with pytest.warns(UserWarning, match=f"`{name}`.*Did you mean `{meant}`") as caught:
        fit(model=model)
    assert len(caught) == 1


def test_ordinary_helpers_and_properties_are_left_alone():
    class Model(Scalar):
        window_size = 8
        shared_step = predict = reduce = reset = sample = lambda self, anything: None

        @property
        def batch_end(self):
            raise AssertionError

    assert fit(model=Model()).progress.step == 2


def test_equal_plugins_both_run():
    @attrs.frozen
    class Note:
        calls: list

        def fit_start(self):
            self.calls.append(1)

    calls = []
    fit([Note(calls), Note(calls)])
    assert calls == [1, 1]


def test_two_stateful_plugins_need_distinct_names():
    state = {"state_dict": lambda self: {}, "load_state_dict": lambda self, state: None}
    with pytest.raises(tb.ConfigurationError, match="give each its own `name`"):
        tb.Trainer([listener("a", [], **state), listener("a", [], **state)])


def test_a_compiled_module_keeps_its_hooks_and_is_told_that_its_steps_are_not_compiled():
    model = Scalar()
    with pytest.warns(UserWarning, match="not compiled"):
        fit(model=torch.compile(model, backend="eager"))
    assert model.w.item() == -3.0


class Specs:
    @tb.hookspec
    def sample_drawn(self, sample, tag="none"): ...

    @tb.hookspec(kind="action")
    def draw_sample(self): ...


class Collect:
    @tb.hookimpl
    def sample_drawn(self, sample, tag, trainer):
        return sample, tag, trainer.progress.step


@pytest.mark.parametrize("order", [1, -1])
def test_a_plugin_adds_hooks_that_another_implements_in_either_order(order):
    class Draw:
        hookspecs = Specs

        @tb.provides
        def draw_sample(self):
            return 7

    hook = tb.Trainer([Draw(), Collect()][::order]).hook
    assert hook.sample_drawn(sample=hook.draw_sample()) == [(7, "none", 0)]


def test_a_script_adds_hooks_after_the_plugins_that_implement_them():
    trainer = tb.Trainer([Collect()])
    trainer.add_hookspecs(Specs)
    assert trainer.hook.sample_drawn(sample=1, tag="x") == [(1, "x", 0)]


def test_pluggys_own_marker_declares_hooks_too():
    class Plain:
        @pluggy.HookspecMarker("trainbus")(firstresult=True)
        def pick(self, trainer): ...

    trainer = tb.Trainer()
    trainer.add_hookspecs(Plain)
    for answer in (None, "second", "third"):
        trainer.on("pick")(functools.partial(lambda value: value, answer))
    assert trainer.hook.pick(trainer=trainer) == "second"


def test_a_marked_hook_that_nobody_declares_is_refused_before_the_first_batch():
    with pytest.raises(tb.ConfigurationError, match="`sample_drawn` as a hook, but there is no"):
        fit([Collect()])


def test_an_optional_hook_may_stay_undeclared():
    class Optional:
        @tb.hookimpl(optionalhook=True)
        def sample_drawn(self):
            raise AssertionError

    assert fit([Optional()]).progress.step == 2


def test_chained_hooks_pass_each_result_to_the_next_plugin():
    class Shift:
        def prepare_loader(self, loader):
            return [[x + 1] for (x,) in loader]

        def wrap_step(self, step):
            return lambda *arguments: step(*arguments) ** 1 * 10

    class Square:
        def prepare_loader(self, loader):
            return [[x * x] for (x,) in loader]

    trainer = fit([Shift(), Square()])
    assert trainer.model.w.item() == -130.0
    trainer.max_epochs = 2
    trainer.fit(trainer.model, [[1.0], [2.0]])
    assert trainer.model.w.item() == -260.0  # wrapped once, not twice


def test_an_exception_keeps_its_type_and_names_plugin_hook_epoch_and_batch():
    class Faulty:
        def after_backward(self, trainer, batch_idx):
            if (trainer.progress.epoch, batch_idx) == (1, 2):
                raise KeyError("x")

    with pytest.raises(KeyError) as caught:
        tb.Trainer([Faulty()], max_epochs=2).fit(Scalar(), [[1.0]] * 3)
    assert caught.value.__notes__ == [
        "trainbus: raised in hook `after_backward` of 'Faulty', at epoch 1, batch 2"
    ]


@pytest.mark.parametrize(
    ("hook", "expected"),
    [("batch_end", [3, 6]), ("step_end", [3, 6]), ("after_backward", [2, 5]), ("epoch_end", [6])],
)
def test_every_calls_a_function_on_each_nth_occasion(hook, expected):
    trainer, seen = tb.Trainer(max_epochs=4), []
    trainer.on(hook, every=3)(lambda model: seen.append(-model.w.item()))
    trainer.fit(Scalar(), [[1.0]] * 2)
    assert seen == expected


def test_a_function_attached_in_mid_run_is_called_from_then_on():
    trainer, seen = tb.Trainer(max_epochs=2), []

    @trainer.on("epoch_end")
    def attach():
        trainer.on("batch_end")(lambda batch: seen.append(batch))

    trainer.fit(Scalar(), [[1.0], [2.0]])
    assert seen == [[1.0], [2.0]]


def test_script_mistakes_are_refused():
    trainer = tb.Trainer()
    with pytest.raises(tb.ConfigurationError, match="Did you mean `batch_end`"):
        trainer.on("on_train_batch_end")
    with pytest.raises(tb.ConfigurationError, match="every=0"):
        trainer.on("batch_end", every=0)(lambda: None)
    with pytest.raises(tb.ConfigurationError, match=r"trainer\.on"):
        trainer.provide("batch_end")(lambda: None)


def test_tracing_logs_each_call_and_changes_nothing(monkeypatch, caplog):
    plain, traced = Regressor(), Regressor()
    tb.Trainer(max_epochs=1).fit(plain, batches(3), batches(1))
    monkeypatch.setenv("TRAINBUS_TRACE", "1")
    with caplog.at_level(logging.INFO, "trainbus"):
        tb.Trainer(max_epochs=1).fit(traced, batches(3), batches(1))
    assert sum("hook='backward' plugins=['core'] rank=0 step=" in m for m in caplog.messages) == 3
    assert_same_weights(traced, plain)


def test_a_fork_keeps_what_shapes_training_and_leaves_the_rest():
    calls = []
    logger = listener("logger", calls, fork=lambda self: None)
    trainer = tb.Trainer([logger, First()], max_epochs=9)
    trainer.on("batch_end")(lambda: calls.append("printed"))
    trainer.on("transform_gradients")(lambda model: model.w.grad.mul_(10))
    model = Scalar()
    trainer.fork([listener("extra", calls)], max_steps=1).fit(model, [[1.0], [3.0], [5.0]])
    assert (calls, model.w.item(), trainer.progress.step) == (["extra"], -20.0, 0)
    with pytest.raises(tb.ConfigurationError, match="no trainer yet"):
        _ = model.trainer
