"""Manual optimization, with no plugin active."""

import copy
import gc

import pytest
import torch

import trainbus as tb
from support import (
    Manual,
    Regressor,
    Scalar,
    assert_same_weights,
    batches,
    counting,
    mse,
    network,
    plain_loop,
    record,
)


def core(**limits):
    return tb.Trainer(autoload=False, **{"max_epochs": 1, **limits})


def test_the_core_alone_equals_the_plain_loop():
    model = Manual(torch.optim.Adam)
    core(max_epochs=2).fit(model, batches())
    net = network()
    assert_same_weights(model, plain_loop(net, torch.optim.Adam(net.parameters()), batches(), 2))


def test_the_handle_goes_through_every_hook():
    expected = """
        before_zero_grad optimizer_zero_grad before_backward scale_loss backward after_backward
        sync_gradients prepare_gradients transform_gradients before_optimizer_step optimizer_step
        after_optimizer_step
    """.split()  # noqa: SIM905
    trainer = core()
    calls = record(trainer, *expected)
    trainer.fit(Manual(), batches(1))
    assert calls == expected


def test_lbfgs_with_a_closure_equals_the_plain_loop():
    class Model(Manual):
        def training_step(self, batch):
            def closure():
                self.optimizers().zero_grad()
                loss = mse(self.net, batch)
                self.manual_backward(loss)
                return loss

            return self.optimizers().step(closure)

    model, net = Model(torch.optim.LBFGS), network()
    trainer = core()
    trainer.fit(model, batches(1))
    optimizer = torch.optim.LBFGS(net.parameters())

    def closure():
        optimizer.zero_grad()
        loss = mse(net, batches(1)[0])
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_same_weights(model, net)
    assert trainer.progress.optimizer_step.applied == 1


def test_lbfgs_without_a_closure_is_refused():
    with pytest.raises(tb.ConfigurationError, match="LBFGS needs a closure"):
        core().fit(Manual(torch.optim.LBFGS), batches(1))


def test_two_optimizers_at_their_own_pace():
    class Model(Manual):
        def configure_optimizers(self):
            sgd = counting(torch.optim.SGD)(self.net[0].parameters())
            return sgd, counting(torch.optim.Adam)(self.net[3].parameters())

        def training_step(self, batch, batch_idx):
            self.manual_backward(mse(self.net, batch))
            for optimizer in self.optimizers()[batch_idx % 2 :]:
                optimizer.step()
                optimizer.zero_grad()

    trainer = core()
    trainer.fit(Model(), batches(8))
    assert [(o.zeroings, o.steps) for o in trainer.optimizers] == [(4, 4), (8, 8)]
    counters = trainer.progress.optimizers
    assert [(c.zero_grad.completed, c.step.applied) for c in counters] == [(4, 4), (8, 8)]
    assert trainer.progress.step == 8


def test_keywords_reach_backward_zero_grad_and_step():
    class Scaled(torch.optim.SGD):
        def step(self, closure=None, times=1):
            closure()
            for _ in range(times):
                super().step()

    class Model(Scalar):
        automatic_optimization = False

        def training_step(self):
            loss = (self.w + 1) ** 2
            self.manual_backward(loss, retain_graph=True)
            self.manual_backward(loss)
            self.optimizers().step(times=3)
            self.optimizers().zero_grad(set_to_none=False)

    model = Model()
    core().fit(model, [0], optimizers=Scaled([model.w], lr=1.0))
    assert (model.w.item(), model.w.grad.item()) == (-12, 0)


@pytest.mark.parametrize("hook", ["batch_start", "before_backward", "before_optimizer_step"])
def test_skip_update_drops_one_manual_step(hook):
    trainer, model = core(), Manual()

    @trainer.on(hook)
    def skip(batch_idx):
        if batch_idx == 1:
            raise tb.SkipUpdate

    trainer.fit(model, batches(3))
    net = network()
    assert_same_weights(
        model, plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), batches(3)[::2])
    )
    assert (trainer.progress.step, trainer.progress.optimizer_step.skipped) == (2, 1)


def test_a_step_on_the_raw_optimizer_is_counted_and_pointed_out():
    class Model(Manual):
        def training_step(self, batch):
            mse(self.net, batch).backward()
            self.optimizers().raw.step()

    trainer = core()
    with pytest.warns(UserWarning, match="called directly") as caught:
        trainer.fit(Model(), batches(3))
    assert (len(caught), trainer.progress.step, trainer.progress.optimizer_step.applied) == (
        1,
        3,
        3,
    )


def test_a_scheduler_that_nothing_would_step_is_refused():
    def configure(parameters):
        optimizer = torch.optim.SGD(parameters)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(tb.ConfigurationError, match="no plugin steps schedulers"):
        core().fit(Manual(configure), batches())


@pytest.mark.parametrize(
    "call", [lambda m: m.manual_backward(m.w * 1), lambda m: m.optimizers().step()]
)
def test_manual_calls_under_automatic_optimization_are_refused(call):
    model = type("Model", (Scalar,), {"training_step": lambda self: call(self)})()
    with pytest.raises(tb.ConfigurationError, match="automatic_optimization = False"):
        tb.Trainer(max_epochs=1).fit(model, [0])


@pytest.fixture
def trained():
    model = Manual(torch.optim.Adam)
    core().fit(model, batches(2))
    return model.optimizers(), model.trainer.optimizers[0]


def test_the_handle_looks_like_its_optimizer(trained):
    handle, optimizer = trained
    assert isinstance(handle, torch.optim.Adam)
    assert handle.raw is optimizer
    assert repr(optimizer) in repr(handle)
    torch.testing.assert_close(handle.state_dict()["state"], optimizer.state_dict()["state"])
    assert handle.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert type(copy.deepcopy(handle)) is torch.optim.Adam
    assert not {"step", "zero_grad"} & set(vars(optimizer))  # nothing of ours is left on it


@pytest.mark.parametrize("name", ["state", "param_groups", "defaults"])
def test_the_handle_shares_attributes_for_reading_and_assigning(trained, name):
    for writer, reader in (trained, trained[::-1]):
        setattr(writer, name, value := object())
        assert getattr(reader, name) is value


def test_loading_a_state_through_the_handle_reaches_the_optimizer(trained):
    handle, optimizer = trained
    state = handle.state_dict()
    state["param_groups"][0]["lr"] = 7.0
    handle.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 7.0


@pytest.mark.parametrize("on_raw", [False, True])
def test_a_scheduler_accepts_the_handle(on_raw):
    class Model(Manual):
        def fit_start(self):
            target = self.optimizers().raw if on_raw else self.optimizers()
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(target, 0.5)

        def batch_end(self):
            self.scheduler.step()

    trainer = core()
    trainer.fit(Model(), batches(3))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.1 / 8
    assert trainer.progress.optimizer_step.applied == 3


def test_wrapping_twice_is_harmless():
    model, first, second = Manual(counting(torch.optim.SGD)), core(), core()
    first.fit(model, batches(2))
    second.fit(model, batches(3), optimizers=model.optimizers())
    assert second.optimizers[0] is first.optimizers[0]
    assert (second.optimizers[0].steps, first.progress.step, second.progress.step) == (5, 2, 3)


@pytest.mark.filterwarnings("ignore:No optimizer holds `")
def test_an_optimizers_module_hooks_outlive_a_dropped_handle():
    class Hooked(torch.optim.SGD):
        def __init__(self, layer):
            super().__init__(layer.parameters(), lr=0.1)
            self.seen = []
            self.hooks = [
                layer.register_forward_hook(lambda *_: self.seen.append("forward")),
                layer.register_full_backward_hook(lambda *_: self.seen.append("backward")),
            ]

        def step(self, closure):
            return super().step(closure)

        def __del__(self):
            for hook in self.hooks:
                hook.remove()

    model = Regressor()
    optimizer = Hooked(model.net[3])
    for _ in range(3):
        tb.Trainer(max_epochs=1).fit(model, batches(2), optimizers=optimizer)
        gc.collect()
    assert optimizer.seen == ["forward", "backward"] * 6


def test_a_wrapper_that_steps_its_inner_optimizer_under_another_name_is_counted():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = torch.optim.SGD(self.param_groups)
            self.param_groups = self.inner.param_groups

        def second_step(self):
            self.inner.step()

    class Model(Manual):
        def training_step(self, batch):
            self.manual_backward(mse(self.net, batch))
            self.optimizers().second_step()

    trainer = core(max_steps=3)
    with pytest.warns(UserWarning, match="called directly"):
        trainer.fit(Model(Wrapper), batches())
    assert trainer.progress.batches.completed == 3
