import math

import numpy as np
import pytest
import torch
from torch import nn

import trainbus as tb
from support import Regressor, Scalar, Unsized, assert_same_weights, batches, counting, mse, network
from trainbus_accumulate import Accumulate


def counted():
    return Regressor(lambda p: counting(torch.optim.SGD)(p, lr=0.1))


@pytest.mark.parametrize("wrap", [list, Unsized])
@pytest.mark.parametrize(
    ("factor", "count", "epochs", "updates"),
    [
        (1, 20, 1, 20),
        (2, 20, 1, 10),
        (np.int64(3), 20, 1, 7),
        (50, 20, 1, 1),
        ({1: 2, 3: 4}, 10, 4, 23),
        ({2: 1, 0: 2}, 10, 4, 30),
    ],
)
def test_zeroings_and_steps(wrap, factor, count, epochs, updates):
    trainer = tb.Trainer([Accumulate(factor)], max_epochs=epochs)
    trainer.fit(counted(), wrap(batches(count)))
    (optimizer,), progress = trainer.optimizers, trainer.progress
    assert optimizer.zeroings == optimizer.steps == updates
    assert progress.step == progress.zero_grad.completed == updates
    assert trainer.total_steps == (updates if wrap is list else None)


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        ({1: 2, -3: 4}, "the epoch -3"),
        ({0: 2, "2": 1}, "the epoch '2'"),
        ({1: 0, 3: 4}, "the factor 0"),
        ({0: 2, 2: "2"}, "the factor '2'"),
        (2.0, "the factor 2.0"),
        (True, "the factor True"),
        ([2, 4], r"the factor \[2, 4\]"),
        ({}, "would do nothing"),
    ],
)
def test_a_bad_schedule_is_refused(factor, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        Accumulate(factor)


class Engine:
    """A strategy that sums gradients itself and steps at the window's end."""

    accumulates_gradients = needs_fixed_window = True

    def __init__(self):
        self.calls = []

    @tb.provides
    def optimizer_step(self, trainer, optimizer, closure, batch_idx):
        self.calls.append(batch_idx)
        closure()
        if trainer.window.position == len(trainer.window.batches) - 1:
            optimizer.step()


@pytest.mark.parametrize(
    ("plugins", "automatic", "message"),
    [
        (lambda: [Accumulate(2)], False, "needs automatic optimization"),
        (lambda: [Accumulate(2), Accumulate(3)], True, "'accumulate' and 'accumulate#2' both"),
        (lambda: [Accumulate({1: 2}), Engine()], True, "'Engine' needs one.*'accumulate'"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_batch(plugins, automatic, message):
    model = Scalar()
    model.automatic_optimization = automatic
    with pytest.raises(tb.ConfigurationError, match=message):
        tb.Trainer(plugins(), max_epochs=2).fit(model, [None])


def test_an_engine_that_accumulates_gets_every_batch_while_counters_move_once_a_window():
    engine, model = Engine(), Scalar()
    trainer = tb.Trainer([engine, Accumulate({0: 2, 5: 3})], max_epochs=1)
    trainer.fit(model, [[1.0], [3.0], [5.0], [7.0], [9.0]])
    steps = trainer.progress.optimizer_step
    assert engine.calls == [0, 1, 2, 3, 4]
    assert (trainer.progress.step, steps.ready, steps.applied, steps.skipped) == (3, 3, 3, 0)
    assert model.w.item() == -(2 + 6 + 9)


def test_a_model_that_overrides_the_step_is_warned_once():
    class Model(Scalar):
        def optimizer_step(self, optimizer, closure):
            optimizer.step(closure)

        def optimizer_zero_grad(self, optimizer):
            optimizer.zero_grad()

    with pytest.warns(UserWarning, match="will not run on every batch") as caught:
        tb.Trainer([Accumulate(2)], max_epochs=2).fit(Model(), [[1.0]] * 4)
    assert len(caught) == 1


@pytest.mark.parametrize("factor", [2, 3, 7])
def test_full_unweighted_windows_are_bit_identical_to_the_textbook_loop(factor):
    model, data = Regressor(torch.optim.Adam, dropout=0.2), batches(42)
    tb.Trainer([Accumulate(factor)], max_epochs=1).fit(model, data)
    net = network(0.2)
    optimizer = torch.optim.Adam(net.parameters())
    for index, batch in enumerate(data, 1):
        (mse(net, batch) / factor).backward()
        if index % factor == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, net)


class Weighted(Scalar):
    def training_step(self, batch):
        value, weight = batch
        return None if value is None else {"loss": self.w * value, "loss_weight": weight}


@pytest.mark.filterwarnings("ignore:`training_step` returned None")
@pytest.mark.parametrize("form", [float, np.float32, torch.tensor, lambda w: torch.tensor([w])])
@pytest.mark.parametrize(
    ("window", "update"),
    [
        ([(10, 1), (1, 9)], 1.9),
        ([(1, 9), (10, 1)], 1.9),
        ([(10, 1), (2, 1000), (4, 1)], 2014 / 1002),
        ([(math.nan, 0), (3, 2), (math.nan, 0)], 3),
        ([(None, 1), (2, 1), (None, 1), (4, 1)], 3),
        ([(2, 1), (4, 1), (None, 1)], 3),
        ([(5, 0.25)], 5),
    ],
)
def test_the_update_is_the_weighted_mean_of_the_batches_with_a_loss(window, update, form):
    model = Weighted().double()
    tb.Trainer([Accumulate(4)], max_epochs=1).fit(model, [(x, form(w)) for x, w in window])
    assert -model.w.item() == pytest.approx(update, rel=1e-14)


def test_a_window_of_no_weight_is_a_skipped_update():
    trainer = tb.Trainer([Accumulate(2)], max_epochs=1)
    trainer.fit(Weighted(), [(1, 0), (1, 0), (1, 1), (1, 0)])
    assert (trainer.progress.step, trainer.progress.optimizer_step.skipped) == (1, 1)


@pytest.mark.parametrize(
    "weight", [-1, math.nan, math.inf, torch.tensor(-2.0), torch.ones(2), "3", None]
)
def test_a_bad_weight_is_an_error(weight):
    with pytest.raises(tb.ConfigurationError, match=r"loss_weight.*one finite number"):
        tb.Trainer([Accumulate(2)], max_epochs=1).fit(Weighted(), [(1, weight)])


@pytest.mark.parametrize("wrap", [list, Unsized])
def test_a_short_last_window_has_full_weight(wrap):
    model = Scalar()
    tb.Trainer([Accumulate(4)], max_epochs=1).fit(model, wrap([[1.0]] * 5))
    assert model.w.item() == -2.0


def test_listeners_see_the_undivided_loss():
    trainer, seen = tb.Trainer([Accumulate(4)], max_epochs=1), []
    for hook in ("before_backward", "after_backward"):
        trainer.on(hook)(lambda loss: seen.append(loss.item()))
    trainer.on("batch_end")(lambda output: seen.append(output["loss"].item()))
    model = Scalar()
    nn.init.ones_(model.w)
    trainer.fit(model, [[8.0]] * 4)
    assert seen == [8.0] * 12


@pytest.mark.parametrize("sizes", [[32], [20, 12], [5, 5, 5, 5, 5, 5, 2]])
def test_lbfgs_solves_least_squares_however_the_rows_are_cut(sizes):
    x, y = (part.double() for part in batches(1, 32)[0])
    net = nn.Linear(4, 1, bias=False).double()
    trainer = tb.Trainer([Accumulate(len(sizes))], max_epochs=1)
    trainer.provide("training_step")(
        lambda batch: {"loss": mse(net, batch), "loss_weight": len(batch[0])}
    )
    optimizer = torch.optim.LBFGS(
        net.parameters(), line_search_fn="strong_wolfe", tolerance_change=0
    )
    trainer.fit(net, list(zip(x.split(sizes), y.split(sizes), strict=True)), optimizers=optimizer)
    best = (x @ torch.linalg.lstsq(x, y).solution - y).square().mean()
    assert mse(net, (x, y)).item() == pytest.approx(best.item(), rel=1e-10)


def test_max_steps_and_validate_every_count_updates():
    trainer, seen = tb.Trainer([Accumulate(3)], max_steps=4, validate_every=2), []
    trainer.on("evaluation_start")(lambda: seen.append(trainer.progress.batches.completed))
    trainer.fit(Regressor(), batches(20), batches(1))
    assert seen == [6, 12]


@pytest.mark.parametrize("factor", [3, {1: 2, 2: 4}, {0: 7, 1: 1}])
@pytest.mark.parametrize("limits", [{}, {"limit_train_batches": 9}, {"max_steps": 11}])
def test_one_cycle_ends_exactly_on_the_last_update(factor, limits):
    class Model(Scalar):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, self.trainer.total_steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    trainer, rates = tb.Trainer([Accumulate(factor)], max_epochs=3, **limits), []
    trainer.on("before_optimizer_step")(
        lambda optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    trainer.fit(Model(), [[1.0]] * 10)
    assert len(rates) == trainer.total_steps
    assert rates[-1] == pytest.approx(1.0 / 25 / 1e4)
