"""A resume under a script that has changed, and the state that lies outside a model's weights."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import trainbus as tb
from support import Regressor, Unsized, assert_same_weights, batches, mse, network, plain_loop
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights

DATA = batches(4)


class Sized(Unsized):
    def __len__(self):
        return len(self.items)


def fit(folder, model, epochs, plugins=(), data=DATA, **options):
    trainer = tb.Trainer([Checkpoint(folder, resume=True, **options), *plugins], max_epochs=epochs)
    trainer.fit(model, data)
    return model


def test_optimizer_state_follows_its_parameter_into_another_order(tmp_path):
    fit(tmp_path, Regressor(torch.optim.Adam), 1)
    model = fit(tmp_path, Regressor(lambda p: torch.optim.Adam(list(p)[::-1])), 3)
    net = network()
    assert_same_weights(model, plain_loop(net, torch.optim.Adam(net.parameters()), DATA, 3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: torch.optim.Adam([{"params": p[:2]}, {"params": p[2:]}]), "Group 0 .* net.3"),
        (lambda p: torch.optim.Adam(p[:2]), "Group 0 .* net.3"),
        (torch.optim.LBFGS, "cannot be reordered"),
    ],
)
@pytest.mark.filterwarnings("ignore:No optimizer holds `")
def test_optimizer_state_that_cannot_find_its_parameter_is_refused(build, message, tmp_path):
    fit(tmp_path, Regressor(lambda p: build(list(p))), 1)
    with pytest.raises(tb.ConfigurationError, match=message):
        fit(tmp_path, Regressor(lambda p: build(list(p)[::-1])), 2)


SCHEDULES = {
    "constant": lambda optimizer, steps: schedules.ConstantLR(optimizer, 1.0, steps),
    "cosine": schedules.CosineAnnealingLR,
    "one cycle": lambda o, steps: schedules.OneCycleLR(o, o.defaults["lr"], total_steps=steps),
    "function": lambda optimizer, steps: schedules.LambdaLR(optimizer, lambda n: 1 - n / steps),
}


def scheduled(kind, lr, steps):
    def configure(parameters):
        optimizer = torch.optim.Adam(parameters, lr)
        scheduler = SCHEDULES[kind](optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "interval": "step"}

    return configure


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_new_schedule_goes_on_from_the_saved_step_with_the_saved_moments(kind, tmp_path):
    fit(tmp_path, Regressor(scheduled(kind, 0.1, 8)), 2)
    for epochs in (3, 4):  # The second resume finds nothing changed.
        model = fit(tmp_path, Regressor(scheduled(kind, 0.01, 16)), epochs)
    net = network()
    old, new = (scheduled(kind, *given)(net.parameters()) for given in ((0.1, 8), (0.01, 16)))
    plain_loop(net, old["optimizer"], DATA, 2, after_step=old["lr_scheduler"].step)
    new["optimizer"].state.update(old["optimizer"].state)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(8):
            new["lr_scheduler"].step()
    plain_loop(net, new["optimizer"], DATA, 2, after_step=new["lr_scheduler"].step)
    assert_same_weights(model, net)


@pytest.mark.parametrize("kind", SCHEDULES)
def test_without_new_schedule_a_longer_schedule_gets_a_warning(kind, tmp_path):
    fit(tmp_path, Regressor(scheduled(kind, 0.1, 8)), 2)
    with pytest.warns(UserWarning, match="changed from 8 to 16.* used.*new_schedule=True"):
        model = fit(tmp_path, Regressor(scheduled(kind, 0.1, 16)), 4, new_schedule=False)
    assert model.trainer.progress.step == 16


@pytest.mark.parametrize("option", [{"lr": 0.5}, {"weight_decay": 0.5}])
def test_without_new_schedule_a_changed_option_is_named_and_the_saved_one_used(option, tmp_path):
    fit(tmp_path, Regressor(torch.optim.Adam), 1)
    for epochs in (2, 3):
        model = Regressor(functools.partial(torch.optim.Adam, **option))
        with pytest.warns(UserWarning, match=f"{min(option)} changed .* to 0.5.*saved rates"):
            fit(tmp_path, model, epochs, new_schedule=False)
    net = network()
    assert_same_weights(model, plain_loop(net, torch.optim.Adam(net.parameters()), DATA, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plugins": [Accumulate(2)]}, "window size.* from 1 to 2. The new size is used"),
        ({"data": Sized(DATA[:3])}, "length changed from 4 to 3. The new loader is used"),
    ],
)
def test_another_window_or_loader_is_named(change, message, tmp_path):
    fit(tmp_path, Regressor(), 1)
    with pytest.warns(UserWarning, match=message):
        fit(tmp_path, Regressor(), 2, **change)


def test_other_data_of_the_same_length_is_noticed(tmp_path):
    tb.Trainer([Checkpoint(tmp_path)], max_steps=3).fit(Regressor(), DATA)
    with pytest.warns(UserWarning, match="not exact: batch 1 of this epoch"):
        fit(tmp_path, Regressor(), 1, data=[DATA[0], *DATA[:0:-1]])


def test_a_parameter_outside_the_model_is_saved(tmp_path):
    def build():
        net, scale = network(), nn.Parameter(torch.zeros(()))
        return net, scale, torch.optim.Adam([scale, *net.parameters()], 0.1)

    def loss(net, scale, batch):
        return mse(net, batch) * scale.exp() - scale

    for epochs in (1, 2):
        net, scale, optimizer = build()
        trainer = tb.Trainer([Checkpoint(tmp_path, resume=True)], max_epochs=epochs)
        trainer.provide("training_step")(functools.partial(loss, net, scale))
        trainer.fit(net, DATA, optimizers=optimizer)
    net, expected, optimizer = build()
    for batch in DATA * 2:
        optimizer.zero_grad()
        loss(net, expected, batch).backward()
        optimizer.step()
    assert scale.item() == expected.item() != 0


class Growing(Regressor):
    def __init__(self, width=1):
        super().__init__()
        self.register_buffer("history", torch.zeros(1))
        self.register_buffer("first", None)
        self.register_buffer("table", torch.zeros(width))

    def training_step(self, batch):
        self.history = torch.cat([self.history, batch[1][0]])
        self.first = batch[1][0] if self.first is None else self.first
        return super().training_step(batch)


def test_buffers_that_training_resized_are_loaded_and_other_misfits_refused(tmp_path):
    fit(tmp_path, Growing(), 1)
    fit(tmp_path, Growing(), 2)
    load_weights(model := Growing(), tmp_path)
    assert model.history.tolist() == [0] + [y[0].item() for _, y in DATA * 2]
    assert model.first == DATA[0][1][0]
    with pytest.raises(tb.ConfigurationError, match="table has the shape"):
        load_weights(Growing(2), tmp_path)


@pytest.mark.parametrize("compiled", [(True, False), (False, True)])
def test_a_compiled_part_may_come_or_go(compiled, tmp_path):
    def build(compile_part):
        model = Regressor(torch.optim.Adam)
        if compile_part:
            model.net[0] = torch.compile(model.net[0], backend="eager")
        return model

    for epochs, flag in enumerate(compiled, 1):
        model = fit(tmp_path, build(flag), epochs)
    load_weights(loaded := build(compiled[0]), tmp_path)
    net = network()
    plain_loop(net, torch.optim.Adam(net.parameters()), DATA, 2)
    assert_same_weights(model, net)
    assert_same_weights(loaded, net)


def test_every_nth_call_keeps_its_rhythm_through_a_resume(tmp_path):
    steps = []
    for limit in (4, 10):
        trainer = tb.Trainer([Checkpoint(tmp_path, resume=True)], max_steps=limit)
        trainer.on("after_backward", every=3)(lambda trainer: steps.append(trainer.progress.step))
        trainer.fit(Regressor(), DATA)
    assert steps == [2, 5, 8]
