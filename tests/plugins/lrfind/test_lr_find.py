import argparse
import contextlib
import copy
import itertools
import math
import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import trainbus as tb
from plugins.checkpoint.job import Augmented
from support import (
    Manual,
    Regressor,
    Scalar,
    Unsized,
    assert_same_weights,
    batches,
    loader,
    mse,
    network,
    record,
)
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_lrfind import AutoLR, Sweep, lr_find
from trainbus_metrics import EarlyStopping
from trainbus_optim import ClipGradients, WeightAverage
from trainbus_precision import Precision
from trainbus_report import CSVLog

pytestmark = pytest.mark.filterwarnings(
    "ignore:The loss was still falling",
    "ignore:The loss fell by no more than its noise",
    "ignore:'set_vital' is deprecated",
)


class Given(Scalar):
    """Each batch is its loss."""

    def training_step(self, batch):
        return self.w * 0 + batch


def watch_rates(trainer):
    rates = []
    trainer.on("before_optimizer_step", fork=True)(
        lambda optimizer: rates.append([group["lr"] for group in optimizer.param_groups])
    )
    return rates


@pytest.mark.parametrize(
    ("mode", "space"), [("exponential", np.geomspace), ("linear", np.linspace)]
)
def test_the_sweep_hits_both_ends_and_a_constant_loss_is_flat_from_its_first_point(mode, space):
    trainer = tb.Trainer()
    used = watch_rates(trainer)
    sweep = lr_find(trainer, Given(), [1.0] * 3, min_lr=3e-7, max_lr=0.7, steps=20, mode=mode)
    assert (sweep.lrs[0], sweep.lrs[-1]) == (3e-7, 0.7)
    assert sweep.lrs == [rate for (rate,) in used] == pytest.approx(space(3e-7, 0.7, 20))
    assert (sweep.losses, sweep.ended) == ([1.0] * 20, "complete")


def test_the_curve_is_the_plain_loops_with_accumulation_clipping_and_no_scheduler():
    def configure(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}
        ]

    trainer = tb.Trainer([Accumulate({0: 2, 1: 3}), ClipGradients(norm=0.3)])
    sweep = lr_find(trainer, Regressor(configure), batches(6), min_lr=1e-3, steps=15)
    net, data, raw = network(), itertools.cycle(batches(6)), []
    for rate in np.geomspace(1e-3, 1, 15):
        net.zero_grad()
        loss = (mse(net, next(data)) + mse(net, next(data))) / 2
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.3)
        torch.optim.SGD(net.parameters(), rate).step()
        raw.append(loss.item())
    smoothed = [np.average(raw[:n], weights=0.98 ** np.arange(n)[::-1]) for n in range(1, 16)]
    assert (sweep.raw_losses, sweep.losses) == (
        pytest.approx(raw, rel=1e-5),
        pytest.approx(smoothed, rel=1e-5),
    )


def test_an_overflow_takes_no_point():
    trainer = tb.Trainer([Precision("fp16", init_scale=2**24)])
    used = watch_rates(trainer)
    sweep = lr_find(trainer, Regressor(), batches(), max_lr=0.1, steps=12)
    assert [rate for (rate,) in used] == sweep.lrs == pytest.approx(np.geomspace(1e-8, 0.1, 12))


def test_a_manual_step_that_returns_nothing_is_swept():
    assert lr_find(tb.Trainer(), Manual(), batches(), steps=20) == lr_find(
        tb.Trainer(), Regressor(), batches(), steps=20
    )


@pytest.mark.parametrize(("own_rate", "last"), [(None, [0.1, 1]), (0.01, [1, 10])])
def test_parameter_groups_keep_their_ratios(own_rate, last):
    def configure(parameters):
        first, *rest = parameters
        optimizer = torch.optim.SGD([{"params": first, "lr": 0.01}, {"params": rest, "lr": 0.1}])
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)]

    trainer, model = tb.Trainer(), Regressor(configure)
    model.lr, used = own_rate, watch_rates(trainer)
    lr_find(trainer, model, batches(), steps=5)
    assert [high / low for low, high in used] == pytest.approx([10] * 5)
    assert used[-1] == pytest.approx(last)


def test_divergence_stops_the_sweep_at_the_same_point_whatever_the_offset(capsys):
    def sweep(offset, **options):
        class Shifted(Regressor):
            def training_step(self, batch):
                return mse(self.net, batch).double() + offset

        return lr_find(tb.Trainer(), Shifted(), batches(), min_lr=1e-4, max_lr=100, **options)

    stopped = [sweep(offset) for offset in (0, -0.3, -1000, 1000)]
    assert {(len(s.lrs), s.ended, s.suggestion()) for s in stopped} == {
        (len(stopped[0].lrs), "diverged", stopped[0].suggestion())
    }
    assert 0.2 < stopped[0].lrs[-1] < 5
    assert "the loss diverged" in capsys.readouterr().err
    whole = sweep(0, early_stop_threshold=None)
    assert (len(whole.lrs), math.isfinite(whole.raw_losses[-1])) == (100, False)


@pytest.mark.parametrize("mean", [0, -5, 5])
def test_noise_alone_is_not_divergence(mean):
    noise = np.random.default_rng(0).normal(mean, 1, 100).tolist()
    assert len(lr_find(tb.Trainer(), Given(), noise).lrs) == 100


def test_a_non_finite_loss_stops_the_sweep_and_says_so(capsys):
    sweep = lr_find(tb.Trainer(), Given(), [1.0] * 20 + [math.nan])
    assert (len(sweep.lrs), sweep.ended) == (21, "non-finite")
    assert "after 21 of 100 steps" in capsys.readouterr().err


def test_a_loss_that_is_still_falling_is_pointed_out():
    with pytest.warns(UserWarning, match="still falling at max_lr=0.01"):
        lr_find(tb.Trainer(), Regressor(), batches(1), max_lr=0.01)


def test_suggestions_index_the_right_rate_around_non_finite_points():
    lrs = [10.0**n for n in range(-9, 1)]
    losses = [0, math.nan, 10, math.inf, 10, 8, 3, 2, 7, -9]
    sweep = Sweep(lrs, losses, losses)
    found = [sweep.suggestion(method, skip_begin=1) for method in ("minimum", "steepest", "valley")]
    assert found == [1e-3, 1e-4, 1e-3]


def test_the_slope_is_against_the_log_rate_only_in_an_exponential_sweep():
    lrs, losses = [1e-4, 1e-3, 1e-2, 1e-1, 1.0], [9, 8.9, 8, 4, 3.9]
    found = [
        Sweep(lrs, losses, losses, mode).suggestion("steepest", 0, 0)
        for mode in ("exponential", "linear")
    ]
    assert found == [1e-2, 1e-4]


def test_the_plot_is_labelled_and_marks_the_suggestion():
    sweep = lr_find(tb.Trainer(), Regressor(), batches())
    (axes,) = sweep.plot().axes
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_xscale()) == (
        "learning rate",
        "loss",
        "log",
    )
    assert list(axes.lines[0].get_ydata()) == sweep.losses
    assert axes.lines[-1].get_xdata()[0] == sweep.suggestion()
    assert len(sweep.plot(suggest=False).axes[0].lines) == 2


@pytest.mark.parametrize(
    ("name", "value", "update_attr", "read"),
    [
        ("lr", 0.5, True, lambda m: m.lr),
        ("learning_rate", 0.5, True, lambda m: m.learning_rate),
        ("hparams", {"lr": 0.5}, True, lambda m: m.hparams["lr"]),
        ("hparams", argparse.Namespace(learning_rate=0.5), True, lambda m: m.hparams.learning_rate),
        ("eta", 0.5, "eta", lambda m: m.eta),
    ],
)
def test_update_attr_writes_the_suggestion(name, value, update_attr, read):
    model = Regressor()
    setattr(model, name, value)
    assert lr_find(tb.Trainer(), model, batches(), update_attr=update_attr).suggestion() == read(
        model
    )


def test_too_few_points_is_an_error_and_the_models_rate_is_untouched():
    model = Regressor()
    model.lr = 0.5
    with pytest.raises(tb.ConfigurationError, match="Too few points"):
        lr_find(tb.Trainer(), model, batches(), steps=12, update_attr=True)
    assert model.lr == 0.5


def two(parameters):
    return [torch.optim.SGD([parameter]) for parameter in list(parameters)[:2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Regressor(two)}, "one optimizer, but there are 2"),
        ({"update_attr": True}, "nowhere to write"),
        ({"update_attr": "eta"}, "`eta`"),
        ({"train": iter(batches())}, "cannot be rewound"),
        ({"train": Unsized(batch for batch in batches())}, "cannot be rewound"),
        ({"min_lr": 1, "max_lr": 0.1}, "make no range"),
        ({"min_lr": 0}, "make no range"),
        ({"max_lr": math.inf}, "make no range"),
        ({"steps": 1}, "makes no sweep"),
        ({"mode": "cosine"}, "mode='cosine'"),
        ({"early_stop_threshold": 0}, "early_stop_threshold=0"),
        ({"model": nn.LazyLinear(1)}, "no values yet"),
    ],
)
def test_bad_input_is_refused_before_the_sweep(options, message):
    trainer = tb.Trainer()
    calls = record(trainer, "after_backward")
    with pytest.raises(tb.ConfigurationError, match=message):
        lr_find(trainer, **{"model": Regressor(), "train": batches(), **options})
    assert calls == []


def test_fast_dev_run_skips_the_sweep():
    with pytest.warns(UserWarning, match="skipped under fast_dev_run"):
        assert lr_find(tb.Trainer(fast_dev_run=True), Regressor(), batches()) is None


class Busy(Regressor):
    """Has every kind of state that a sweep could disturb."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.net.insert(1, nn.BatchNorm1d(8))
        self.error, self.noise = torchmetrics.MeanAbsoluteError(), torch.Generator().manual_seed(1)
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.calls, self.history = 0, []

    def training_step(self, batch):
        self.calls += 1
        self.history.append(random.random())
        self.drift += torch.rand((), generator=self.noise) / 100
        self.error.update(self.drift, torch.tensor(float(self.calls)))
        self.log("error", self.error, on_step=False)
        return mse(self.net, batch) * (1 + self.drift + sum(self.history) / 100)


class Counts:
    """A stateful plugin that knows nothing of forks."""

    count = 0

    def transform_gradients(self, model):
        self.count += 1
        model.net[0].bias.grad += self.count / 100

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), batch_size=4, shuffle=True),
    "own generator": lambda: loader(shuffle=True, generator=torch.Generator().manual_seed(3)),
    "persistent": lambda: DataLoader(Augmented(), 4, True, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Augmented(), batch_size=4, shuffle=True),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("when", ["before", "between fits", "interrupted"])
def test_a_fit_after_a_sweep_is_bit_identical_to_one_without(kind, when, tmp_path):
    def train(folder, sweep):
        model = Busy().eval()
        tb.seed_everything(2)
        data, optimizer = LOADERS[kind](), torch.optim.Adam(model.parameters())
        given = [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        plugins = [
            Precision("fp16", init_scale=2**15, growth_interval=3),
            WeightAverage(),
            Counts(),
        ]
        plugins += [Checkpoint(folder), CSVLog(folder), EarlyStopping("error", patience=9)]
        trainer = tb.Trainer(plugins, max_steps=3)
        if when == "between fits":
            trainer.fit(model, data, optimizers=given)
        if sweep:
            files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
            with interrupted(trainer) if when == "interrupted" else contextlib.nullcontext():
                lr_find(trainer, model, data, optimizers=given, steps=15)
            assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == files
        trainer.max_steps = 14
        metrics = trainer.fit(model, data, optimizers=None if when == "between fits" else given)
        return model, (metrics, trainer.progress, plugins[0].state_dict(), model.history)

    (swept, after), (plain, expected) = train(tmp_path / "a", True), train(tmp_path / "b", False)
    assert_same_weights(swept, plain)
    assert after == expected


@contextlib.contextmanager
def interrupted(trainer):
    @trainer.on("after_backward")
    def interrupt(trainer):
        if trainer.is_fork and trainer.progress.batches.ready == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_gradients_modes_and_the_device_are_as_before(device):
    model = Regressor().eval()
    mse(model.net, batches(1)[0]).backward()
    model.net[3].bias.grad = None
    before = copy.deepcopy([p.grad for p in model.parameters()])
    lr_find(tb.Trainer(device=device), model, batches(), steps=15)
    torch.testing.assert_close([p.grad for p in model.parameters()], before, rtol=0, atol=0)
    assert not any(module.training for module in model.modules())
    assert_same_weights(model, network())


def test_a_bar_is_shown_only_where_one_is_on(capsys):
    lr_find(tb.Trainer(disable=["progress"]), Given(), [1.0], steps=15)
    assert capsys.readouterr().err == ""
    lr_find(tb.Trainer(), Given(), [1.0], steps=15)
    assert "15/15" in capsys.readouterr().err


class Tunable(Regressor):
    def __init__(self, lr=1e-6):
        super().__init__(dropout=0.2)
        self.lr = lr

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        warm = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
        cool = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        both = torch.optim.lr_scheduler.SequentialLR(optimizer, [warm, cool], [3])
        return [optimizer], [{"scheduler": both, "interval": "step"}]


@pytest.mark.parametrize("given", [False, True])
def test_auto_lr_trains_as_if_the_suggestion_had_been_given(given):
    rate = lr_find(tb.Trainer(), Tunable(), loader(192, 32, shuffle=True)).suggestion()
    expected = Tunable(rate)
    tb.Trainer(max_epochs=2).fit(expected, loader(192, 32, shuffle=True))
    model = Tunable()
    optimizers = model.configure_optimizers() if given else None
    tb.Trainer([AutoLR()], max_epochs=2).fit(
        model, loader(192, 32, shuffle=True), optimizers=optimizers
    )
    assert model.lr == rate > 1e-3
    assert_same_weights(model, expected, 1e-6 if given else 0)


def test_auto_lr_does_not_sweep_again_on_a_resume(tmp_path):
    whole = Tunable()
    tb.Trainer([AutoLR()], max_epochs=2).fit(whole, loader(shuffle=True))
    for steps in (4, 12):
        model, auto = Tunable(), AutoLR()
        tb.Trainer([auto, Checkpoint(tmp_path, resume=True)], max_steps=steps).fit(
            model, loader(shuffle=True)
        )
    assert (auto.sweep, model.lr) == (None, whole.lr)
    assert_same_weights(model, whole)


def test_auto_lr_gives_every_group_the_swept_rate_whatever_the_field_means():
    class Model(Tunable):
        def configure_optimizers(self):
            groups = [
                {"params": self.net[0].parameters(), "lr": 1e-6},
                {"params": self.net[3].parameters()},
            ]
            return torch.optim.SGD(groups, lr=self.lr * 32)

    trainer = tb.Trainer([auto := AutoLR()], max_steps=1)
    trainer.fit(Model(1e-5), batches())
    rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
    assert rates == pytest.approx([auto.lr / 320, auto.lr])


def test_first_points_that_are_low_by_chance_do_not_make_the_valley():
    raw = [-1.0] * 11 + [1.0, -1.0] * 35 + [-2.0] * 15 + [9.0] * 4
    sweep = lr_find(tb.Trainer(), Given(), raw, early_stop_threshold=None)
    assert sweep.suggestion("minimum") < 1e-7
    assert sweep.suggestion() > 1e-3


def test_a_loss_that_only_jitters_gets_a_warning_with_its_suggestion():
    with pytest.warns(UserWarning, match="no more than its noise"):
        lr_find(tb.Trainer(), Given(), [1.0, 2.0]).suggestion()


def test_helper_objects_arrays_and_a_samplers_list_are_put_back():
    class Helper:
        value = 1

    class Shuffler:
        def __init__(self):
            self.order = list(range(24))

        def __iter__(self):
            random.shuffle(self.order)
            return iter(self.order)

    class Model(Regressor):
        def batch_end(self):
            self.helper.value += 1
            self.counts[0] += 1

    model, sampler = Model(), Shuffler()
    model.helper, model.counts = Helper(), np.zeros(2)
    lr_find(tb.Trainer(), model, loader(sampler=sampler), steps=15)
    assert (model.helper.value, model.counts[0], sampler.order) == (1, 0, list(range(24)))


@pytest.mark.filterwarnings("ignore:The loss was still falling")
@pytest.mark.parametrize("rate", [lambda first: first["lr"] / 10, lambda first: 0.01])
def test_a_group_that_is_added_in_the_sweep_keeps_its_ratio(rate):
    net, trainer, seen = torch.nn.Linear(1, 1), tb.Trainer(), []
    optimizer = torch.optim.SGD([net.bias], lr=0.1)
    net.weight.requires_grad_(False)
    trainer.provide("training_step")(lambda batch: net(batch).square().sum())

    @trainer.on("epoch_start", fork=True)
    def unfreeze(trainer):
        if trainer.progress.epoch == 1:
            new = {"params": [net.weight.requires_grad_()], "lr": rate(optimizer.param_groups[0])}
            optimizer.add_param_group(new)

    trainer.on("after_optimizer_step", fork=True)(
        lambda: seen.append([group["lr"] for group in optimizer.param_groups])
    )
    lr_find(trainer, net, [torch.ones(1)] * 2, optimizers=optimizer, steps=6, max_lr=0.01)
    assert seen[-1] == pytest.approx([0.01, 0.001])
