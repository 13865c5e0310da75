"""What makes a step cheap must not show in what it does."""

import gc
import weakref

import pytest
import torch
import torchmetrics
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

import trainbus as tb
from support import Regressor, assert_same_weights, batches, mse, network, plain_loop
from trainbus_accumulate import Accumulate


class Logging(Regressor):
    def training_step(self, batch):
        loss = mse(self.net, batch)
        for number in range(10):
            self.log(f"value{number}", loss * number, on_step=True, on_epoch=True, prog_bar=True)
        return loss


@pytest.fixture
def _still_clock(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.usefixtures("_still_clock")
def test_on_cuda_no_step_waits_for_the_device_and_batches_arrive_whole():
    trainer, model = tb.Trainer(max_epochs=1, device="cuda"), Logging()
    data = [[part.pin_memory() for part in batch] for batch in batches(40)]

    @trainer.on("step_end")
    def forbid():
        torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.progress.step < 39 else "default")

    try:
        trainer.fit(model, data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    net = network()
    plain_loop(net, torch.optim.SGD(net.parameters(), lr=0.1), batches(40))
    assert_same_weights(model.net.cpu(), net, 1e-5)


@pytest.mark.parametrize("factor", [1, 3])
def test_no_batch_or_graph_outlives_its_window(factor):
    held, alive = [], []

    class Watched(Logging):
        def training_step(self, batch):
            loss = super().training_step(batch)
            marker = torch.zeros(())
            loss.grad_fn.metadata["marker"] = marker
            held.extend(map(weakref.ref, (batch[0], marker)))
            return loss

    def data():
        for x, y in batches(9):
            if len(held) % (2 * factor) == 0:
                alive.append(sum(reference() is not None for reference in held))
            yield x.clone(), y

    gc.disable()
    try:
        tb.Trainer([Accumulate(factor)], max_epochs=1).fit(Watched(), data())
    finally:
        gc.enable()
    assert (len(held), set(alive)) == (18, {0})


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_optimizers_own_hooks_and_labels_work_from_when_they_are_asked_for(scheduled):
    net, trainer, seen = network(), tb.Trainer(max_epochs=1), []
    optimizer, profiler, handles = (
        torch.optim.SGD(net.parameters()),
        torch.profiler.profile(acc_events=True),
        [],
    )
    schedulers = (
        [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]
        if scheduled
        else []
    )
    trainer.provide("training_step")(lambda batch: mse(net, batch))
    switches = {
        2: lambda: optimizer.register_step_pre_hook(lambda *_: seen.append("own, before")),
        3: lambda: optimizer.register_step_post_hook(lambda *_: seen.append("own, after")),
        4: lambda: register_optimizer_step_post_hook(lambda *_: seen.append("global")),
    }

    @trainer.on("batch_start")
    def switch(batch_idx):
        while handles:
            handles.pop().remove()
        if batch_idx in switches:
            handles.append(switches[batch_idx]())
        {5: profiler.start, 6: profiler.stop}.get(batch_idx, bool)()

    trainer.fit(net, batches(8), optimizers=([optimizer], schedulers))
    assert seen == ["own, before", "own, after", "global"]
    assert sum(event.name == "Optimizer.step#SGD.step" for event in profiler.events()) == 1
    assert trainer.progress.zero_grad.completed == trainer.progress.optimizer_step.applied == 8


def test_a_library_that_replaces_backward_or_watches_torchs_functions_sees_each_pass(monkeypatch):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function.__name__)
            return function(*arguments, **(options or {}))

    seen, real = [], torch.autograd.backward
    with Watching():
        tb.Trainer(max_epochs=1).fit(Regressor(), batches(2))
    monkeypatch.setattr(
        torch.autograd, "backward", lambda *a, **k: seen.append("own") or real(*a, **k)
    )
    tb.Trainer(max_epochs=1).fit(Regressor(), batches(3))
    assert (seen.count("backward"), seen.count("own")) == (2, 3)


def test_a_hook_that_is_attached_in_mid_run_is_heard_from_then_on():
    trainer, heard = tb.Trainer(max_epochs=1), []
    hooks = ["backward", "optimizer_step", "window_weight", "should_skip", "transfer_batch"]

    @trainer.on("step_end")
    def attach():
        for hook in hooks if trainer.progress.step == 2 else ():
            trainer.on(hook)(lambda trainer: heard.append(trainer.current_hook))

    trainer.fit(Regressor(), batches(5))
    assert sorted(heard) == sorted(hooks * 3)


@pytest.mark.parametrize(("needed", "calls"), [(False, 0), (True, 6)])
def test_a_method_that_is_only_for_another_hook_runs_only_if_that_is_used(needed, calls):
    class Resting:
        calls = 0

        @tb.only_for("after_backward")
        def batch_start(self):
            self.calls += 1

    trainer = tb.Trainer([plugin := Resting()], max_epochs=2)
    if needed:
        trainer.on("after_backward")(lambda: None)
    trainer.fit(Regressor(), batches(3))
    assert plugin.calls == calls


@pytest.mark.parametrize("listened_to", [False, True])
def test_a_step_that_the_closure_makes_itself_is_pointed_out_and_counted(listened_to):
    class Stepping(Regressor):
        def training_step(self, batch):
            self.trainer.optimizers[0].step()
            return super().training_step(batch)

    trainer = tb.Trainer(max_epochs=1)
    if listened_to:
        trainer.on("optimizer_step")(lambda: None)
    with pytest.warns(UserWarning, match="called directly"):
        trainer.fit(Stepping(), batches(2))
    assert trainer.progress.optimizer_step.applied == 4


def test_held_logs_keep_the_values_that_they_had_when_logged():
    class Holding(Regressor):
        def training_step(self, batch):
            value = torch.ones(())
            with self.trainer.holding_logs():
                for name in "ab":
                    self.mean(value)
                    self.log_dict({name: self.mean, f"{name}_tensor": value})
                    value += 1
                assert not self.trainer.metrics
            return super().training_step(batch)

    model = Holding()
    model.mean = torchmetrics.MeanMetric()
    metrics = tb.Trainer(max_steps=1).fit(model, batches(1))
    assert metrics == {"a": 1, "a_tensor": 1, "b": 2, "b_tensor": 2}
