import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import trainbus as tb
from support import Regressor, Unsized, assert_same_weights, batches, loader, mse, record


class Noisy(Regressor):
    def training_step(self, batch):
        return mse(self.net, batch) * (1 + random.random() + np.random.rand())  # noqa: NPY002

    def validation_step(self, batch):
        return self.training_step(batch) + torch.rand(())


@pytest.mark.parametrize("shared_generator", [False, True])
@pytest.mark.parametrize("every", [None, 1, 4])
def test_validation_leaves_the_trained_weights_alone(every, shared_generator):
    def train(validate):
        model = Noisy(dropout=0.3)
        tb.seed_everything(3)
        generator = torch.Generator().manual_seed(5) if shared_generator else None
        data, val = (loader(shuffle=True, generator=generator) for _ in range(2))
        trainer = tb.Trainer(max_epochs=3, validate_every=every if validate else None)
        trainer.fit(model, data, val if validate else None)
        return model

    assert_same_weights(train(True), train(False))


def test_a_plugin_can_let_evaluation_draw_from_trainings_streams():
    trainer, model = tb.Trainer(), Noisy()
    trainer.provide("isolate_random")(lambda: contextlib.nullcontext())
    before = torch.get_rng_state()
    trainer.validate(model, batches(1))
    assert not torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_epochs": 2}, [6, 12]),
        ({"max_epochs": 2, "validate_every": 5}, [5, 10]),
        ({"max_epochs": 2, "validate_every": 6}, [6, 12]),
        ({"max_steps": 8}, [6, 8]),
        ({"max_steps": 12}, [6, 12]),
        ({"max_epochs": 1, "limit_val_batches": 0}, []),
        ({"fast_dev_run": True, "validate_every": 5}, [1]),
    ],
)
@pytest.mark.parametrize("wrap", [list, Unsized])
def test_when_validation_runs(limits, expected, wrap):
    trainer, steps = tb.Trainer(**limits), []
    trainer.on("evaluation_start")(lambda: steps.append(trainer.progress.step))
    trainer.fit(Regressor(), wrap(batches(6)), wrap(batches(2)))
    assert steps == expected


def test_validate_every_without_validation_data_is_pointed_out():
    with pytest.warns(UserWarning, match="no validation data"):
        tb.Trainer(max_steps=1, validate_every=1).fit(Regressor(), batches())


def with_norms():
    model = Regressor()
    model.net.insert(1, nn.BatchNorm1d(8))
    model.net.insert(1, nn.BatchNorm1d(8))
    return model


def test_a_frozen_batchnorm_keeps_its_mode_and_statistics():
    model, trainer, modes = with_norms(), tb.Trainer(max_epochs=3), set()
    frozen, live = model.net[1].eval(), model.net[2]
    for hook in ("batch_start", "eval_batch_start"):
        trainer.on(hook)(lambda: modes.add((trainer.stage, frozen.training, live.training)))
    trainer.fit(model, batches(), batches(2))
    assert modes == {("train", False, True), ("validate", False, False)}
    assert (frozen.training, live.training) == (False, True)
    assert frozen.running_mean.count_nonzero() == 0
    assert live.num_batches_tracked == 18


def test_a_model_wholly_in_eval_mode_trains_in_train_mode_but_for_its_frozen_parts():
    model = with_norms().eval()
    model.net[1].requires_grad_(False)
    tb.Trainer(max_epochs=1).fit(model, batches())
    assert [module.training for module in model.net] == [True, False, True, True, True, True]


def test_modes_come_back_through_train_even_after_an_exception():
    class Merging(nn.Identity):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model, trainer = Regressor(), tb.Trainer()
    model.adapter = Merging()
    trainer.on("eval_batch_end")(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        trainer.test(model, batches())
    assert (model.adapter.training, model.adapter.merged, torch.is_grad_enabled()) == (
        True,
        False,
        True,
    )
    assert "test batch 0" in caught.value.__notes__[0]


@pytest.mark.parametrize("wanted", [False, True])
def test_gradients_are_on_only_for_a_model_that_asks(wanted):
    model = Regressor()
    model.evaluate_with_grad = wanted
    assert tb.Trainer().predict(model, batches(1))[0].requires_grad is wanted


def test_a_step_can_turn_gradients_on_for_itself():
    class Slope(tb.Module):
        @torch.enable_grad()
        def predict_step(self, batch):
            x = batch.clone().requires_grad_()
            return torch.autograd.grad(x**2, x)[0]

    assert tb.Trainer().predict(Slope(), [torch.tensor(3.0)]) == [6.0]


def test_predict_returns_each_batchs_output_in_order():
    net, data = nn.Linear(4, 2), [x for x, _ in batches(3)]
    expected = [net(x).detach() for x in data]
    torch.testing.assert_close(tb.Trainer().predict(net, iter(data)), expected, rtol=0, atol=0)
    named = tb.Trainer().predict(net, {"a": data[:1], "b": data[1:]})
    torch.testing.assert_close(named, {"a": expected[:1], "b": expected[1:]}, rtol=0, atol=0)


def test_named_loaders_run_in_turn_each_to_its_limit():
    trainer, seen = tb.Trainer(limit_val_batches=2), []
    trainer.on("eval_batch_end")(
        lambda loader_name, loader_idx, batch_idx: seen.append((loader_name, loader_idx, batch_idx))
    )
    trainer.validate(Regressor(), {"a": batches(1), "b": batches(5)})
    assert seen == [("a", 0, 0), ("b", 1, 0), ("b", 1, 1)]


@pytest.mark.parametrize(
    ("limits", "count"), [({"limit_val_batches": 1}, 6), ({"fast_dev_run": 2}, 2)]
)
def test_only_fast_dev_run_cuts_a_test_short(limits, count):
    trainer = tb.Trainer(**limits)
    calls = record(trainer, "test_step")
    trainer.test(Regressor(), batches(6))
    assert len(calls) == count


def test_an_exhausted_validation_generator_is_an_error():
    with pytest.raises(tb.ConfigurationError, match=r"validate loader gave no batch.*once"):
        tb.Trainer(max_epochs=2).fit(Regressor(), batches(), iter(batches()))


@pytest.mark.parametrize("seed", [-1, 2**32, 1.0, "1"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(tb.ConfigurationError, match="seed="):
        tb.seed_everything(seed)


def test_validation_leaves_the_models_own_generator_alone():
    model = Regressor()
    model.net.noise = torch.Generator().manual_seed(1)
    trainer, before = tb.Trainer(), model.net.noise.get_state()
    trainer.on("eval_batch_end")(lambda: torch.rand(1, generator=model.net.noise))
    trainer.validate(model, batches(1))
    assert torch.equal(model.net.noise.get_state(), before)


def test_validate_refuses_to_do_nothing():
    with pytest.raises(tb.ConfigurationError, match="limit_val_batches=0"):
        tb.Trainer(limit_val_batches=0).validate(Regressor(), batches())


def test_predicting_on_labelled_batches_names_the_missing_step():
    with pytest.raises(TypeError, match="with no `predict_step`, the model is given the whole"):
        tb.Trainer().predict(nn.Linear(4, 1), batches(1))
