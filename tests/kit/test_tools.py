"""The tiny model and the recorder."""

import pytest
import torch

import trainbus as tb
from support import assert_same_weights
from trainbus.testing import Batch, HookRecorder, Run, TinyModel
from trainbus_accumulate import Accumulate
from trainbus_optim import hookspecs as optim_hookspecs


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("recorded", [False, True])
def test_the_tiny_model_trains_as_a_plain_loop_does(manual, recorded):
    plain = TinyModel()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.5)
    for batch in [*plain.data()] * 3:
        optimizer.zero_grad()
        plain.loss(batch).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    run = Run(manual=manual)
    model = TinyModel(run)
    metrics = run.trainer([HookRecorder()] * recorded).fit(model, model.data(), model.data())
    assert_same_weights(model, plain)
    losses = [plain.loss(batch).item() for batch in plain.data()]
    assert metrics["val_loss"] == pytest.approx(sum(losses) / 5)


def test_the_tiny_model_tests_and_predicts_and_draws_no_random_number():
    before = torch.get_rng_state()
    model, trainer = TinyModel(), tb.Trainer()
    batch = next(iter(model.data()))
    assert torch.equal(torch.get_rng_state(), before)
    assert trainer.test(model, [batch]) == {"test_loss": model.loss(batch).item()}
    assert torch.equal(trainer.predict(model, [batch])[0], model(batch[0]))


def test_a_given_plugin_replaces_the_runs_own():
    mine = Accumulate(5)
    assert Run(accumulate={0: 2}).trainer([mine]).plugins["accumulate"] is mine


@pytest.mark.parametrize(
    "build",
    [lambda: Batch(fate="dies"), lambda: Run(guard="bf16"), lambda: Run(optimizers=("lion",))],
)
def test_a_plan_with_an_unknown_choice_is_refused(build):
    with pytest.raises(tb.ConfigurationError, match="Use one of"):
        build()


def test_the_recorder_keeps_each_calls_arguments_and_place_in_the_order_they_began():
    recorder = HookRecorder(
        "prepare_loader", "optimizer_step", "backward", "window_weight", hookspecs=optim_hookspecs
    )
    run = Run(batches=(Batch(weight=2), Batch(weight=3)), accumulate={0: 2}, epochs=2)
    model, trainer = TinyModel(run), run.trainer([recorder])
    trainer.fit(model, model.data())
    window = ["backward", "optimizer_step", "window_weight", "backward"]
    assert recorder.names == ["prepare_loader", *window, *window]
    last = recorder.calls[-2]
    assert (last.stage, last.epoch, last.batch_idx, last.step) == ("train", 1, 1, 1)
    assert last.arguments == {"total": 5, "last": 3}
    assert recorder.calls[2].arguments["optimizer"] is trainer.optimizers[0]
    assert "HookRecorder" not in trainer.fork([]).plugins


@pytest.mark.parametrize(
    ("name", "hint"), [("batch_ned", "Did you mean `batch_end`"), ("window_loss", "hookspecs=")]
)
def test_the_recorder_refuses_a_hook_that_it_would_never_hear(name, hint):
    with pytest.raises(tb.ConfigurationError, match=hint):
        HookRecorder(name)
