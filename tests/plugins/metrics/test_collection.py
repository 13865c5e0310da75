import math
import weakref

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import datasets, metrics
from torch import nn

import trainbus as tb
from support import Scalar, run_python
from trainbus_accumulate import Accumulate
from trainbus_metrics import EarlyStopping, Metrics


class Logs(Scalar):
    """Calls `train(self, batch)` and `val(self, batch)` in its steps."""

    def __init__(self, train=None, val=None, **modules):
        super().__init__()
        self.calls = train, val
        for name, module in modules.items():
            self.add_module(name, module)

    def training_step(self, batch):
        if self.calls[0]:
            self.calls[0](self, batch)
        return (self.w - 1) ** 2 / 4

    def validation_step(self, batch):
        self.calls[1](self, batch)

    test_step = validation_step


def watched(plugins=(), **limits):
    trainer, rows = tb.Trainer(plugins, **{"max_epochs": 1, **limits}), []
    trainer.on("metrics_ready")(lambda_rows(rows))
    return trainer, rows


def lambda_rows(seen):
    return lambda rows: seen.extend((r["scope"], r["step"], r["values"]) for r in rows)


class Sum(torchmetrics.Metric):
    computed = 0

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")

    def update(self, value):
        self.total += value

    def compute(self):
        self.computed += 1
        return self.total


def test_three_summing_metrics_on_step_epoch_and_both():
    def step(self, batch):
        for metric in (self.a, self.b, self.c):
            metric(batch)
        self.log("a", self.a, on_step=True, on_epoch=True)
        self.log("b", self.b, on_step=False, on_epoch=True)
        self.log("c", self.c, on_step=True, on_epoch=False)

    model, (trainer, rows) = Logs(step, a=Sum(), b=Sum(), c=Sum()), watched(max_epochs=2)
    trainer.fit(model, range(5))
    epoch = [*({"a_step": i, "c": i} for i in range(5)), {"a_epoch": 10, "b": 10}]
    assert [values for _, _, values in rows] == epoch * 2
    assert [m.total.item() for m in (model.a, model.b, model.c)] == [0, 0, 0]
    assert [m.computed - 10 for m in (model.a, model.b, model.c)] == [2, 2, 0]


def test_training_defaults_to_the_step_and_evaluation_to_the_epoch():
    trainer, rows = watched()
    model = Logs(lambda m, b: m.log("t", b), lambda m, b: m.log("v", b))
    assert trainer.fit(model, [1, 2], [3, 5]) == {"t": 2, "v": 4}
    assert rows == [("step", 1, {"t": 1}), ("step", 2, {"t": 2}), ("epoch", 2, {"v": 4})]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: (x, torch.zeros(len(x), 3), "name", torch.tensor(1)),
        lambda x: {"x": x, "meta": {"ids": np.arange(len(x))}},
        lambda x: x.tolist(),
    ],
)
def test_the_epoch_mean_weighs_samples(wrap):
    parts = torch.arange(68.0).split(32)
    means = iter(part.mean() for part in parts)
    model = Logs(val=lambda m, _: m.log("x", next(means)))
    assert tb.Trainer().validate(model, [wrap(part) for part in parts]) == {"x": 33.5}


@pytest.mark.parametrize("batch", [(torch.ones(2), torch.ones(3)), object()])
def test_an_unclear_batch_size_is_asked_for_only_where_it_matters(batch):
    with pytest.raises(tb.ConfigurationError, match=r"'x'.*size is unclear.*batch_size="):
        tb.Trainer().validate(Logs(val=lambda m, _: m.log("x", 1)), [batch])

    def step(self, _):
        self.log("x", 1, batch_size=2, on_step=False)
        self.log("y", 2, reduce_fx="sum", on_step=False)
        self.log("z", 3)

    trainer = tb.Trainer([Accumulate(2)], max_epochs=1)
    assert trainer.fit(Logs(step), [batch] * 2) == {"x": 1, "y": 4, "z": 3}


def test_epoch_sums_are_float64_even_for_half_precision_values():
    values = [torch.tensor(2048.0).half(), *[torch.tensor(1.0).half()] * 100]
    model = Logs(val=lambda m, b: m.log("x", b, reduce_fx="sum"))
    assert tb.Trainer().validate(model, values) == {"x": 2148}


@pytest.mark.parametrize(
    "value",
    [2, 2.0, np.float32(2), np.int8(2), np.array([2.0]), torch.tensor([[2]]), torch.tensor(2.0)],
)
def test_each_kind_of_number_becomes_a_float(value):
    result = tb.Trainer(max_epochs=2).fit(Logs(lambda m, _: m.log("x", value)), [0])
    assert (result, type(result["x"])) == ({"x": 2.0}, float)


def test_each_key_of_a_mapping_is_a_series():
    model = Logs(val=lambda m, b: m.log("x", {"a": b, "b": {"c": 2 * b}}))
    assert tb.Trainer().validate(model, [1, 3]) == {"x/a": 2, "x/b/c": 4}


def test_a_value_is_taken_as_it_was_when_logged_and_holds_no_graph():
    graphs = []

    def step(self, batch):
        value = self.w * 0 + batch
        self.log("x", value, on_epoch=True)
        self.log("w", self.w)
        value += 100
        graphs.append(weakref.ref(value))
        assert all(graph() is None for graph in graphs[:-1])

    trainer, rows = watched()
    trainer.fit(Logs(step), [1, 2, 3])
    assert [values.get("w") for _, _, values in rows] == [0, 0.5, 0.75, None]
    assert trainer.metrics["x_epoch"] == 2


def test_named_loaders_and_training_keep_separate_series_even_in_one_object():
    def step(name):
        def log(self, batch):
            self.total.update(batch)
            self.log(name, self.total, on_step=False)
            self.log(f"{name}_mean", batch, on_step=False)

        return log

    model = Logs(step("train"), step("sum"), total=Sum())
    result = tb.Trainer(max_epochs=1, validate_every=2).fit(
        model, [1, 2, 3], {"a": [10, 20], "b": [300]}
    )
    assert result == {
        "train": 6, "train_mean": 2, "a/sum": 30, "a/sum_mean": 15, "b/sum": 300, "b/sum_mean": 300
    }  # fmt: skip


def test_one_name_from_different_hooks_is_separate_series_each_with_its_own_reset():
    model = Logs(
        lambda m, b: m.log("x", b, on_step=True, on_epoch=True),
        lambda m, b: m.log("x", b + m.trainer.progress.step),
    )
    trainer, rows = watched(validate_every=2)
    trainer.fit(model, [1, 2, 3, 6], [10, 20])
    assert [values for scope, _, values in rows if scope == "epoch"] == [
        {"x": 17},
        {"x": 19},
        {"x_epoch": 3},
    ]


def test_a_clash_in_the_merged_view_is_an_error_that_names_both_hooks():
    model = Logs(lambda m, b: m.log("x", b), lambda m, b: m.log("x", b))
    with pytest.raises(tb.ConfigurationError, match=r"`training_step`.*`validation_step`.*val_x"):
        tb.Trainer(max_epochs=1).fit(model, [1], [1])


def test_with_shared_names_the_series_stay_apart_and_the_latest_shows():
    model = Logs(lambda m, b: m.log("x", b), lambda m, b: m.log("x", b))
    trainer = tb.Trainer([Metrics(shared_names=True)], max_epochs=1)
    assert trainer.fit(model, [1], [5, 7]) == {"x": 6}


def test_a_test_after_a_fit_may_reuse_validations_names():
    model, trainer = Logs(val=lambda m, b: m.log("x", b)), tb.Trainer(max_epochs=1)
    assert [trainer.fit(model, [0], [1]), trainer.test(model, [5])] == [{"x": 1}, {"x": 5}]


def test_a_swapped_metric_object_is_used_from_then_on():
    def step(self, batch):
        metric = self.first if batch < 3 else self.second
        metric.update(batch)
        self.log("x", metric)

    model = Logs(val=step, first=Sum(), second=Sum())
    assert tb.Trainer().validate(model, range(5)) == {"x": 7}
    assert (model.first.total, model.second.total) == (0, 0)


def test_any_hook_may_log_and_later_listeners_see_it():
    class Model(Logs):
        def epoch_end(self):
            self.log("double", 2 * self.trainer.metrics["x"])
            self.log("total", self.total)

        def evaluation_end(self):
            self.log("checked", self.trainer.progress.epoch)

    model = Model(
        lambda m, b: (m.log("x", b, on_step=False), m.total.update(b)),
        lambda m, b: None,
        total=Sum(),
    )
    trainer, seen = tb.Trainer(max_epochs=2), []
    trainer.on("before_optimizer_step")(lambda: trainer.log("gradient", model.w.grad))
    trainer.on("epoch_end")(lambda: seen.append(dict(trainer.metrics)))
    trainer.fit(model, [1, 3], [0])
    assert seen[1] == {"x": 2, "double": 4, "total": 4, "checked": 1, "gradient": -0.0625}
    trainer.log("later", 1)
    assert trainer.metrics["later"] == 1


def test_metrics_are_current_whenever_they_are_read():
    trainer, seen = tb.Trainer(max_epochs=1), []
    trainer.on("batch_end")(lambda: seen.append(trainer.metrics["x"]))
    trainer.fit(Logs(lambda m, b: m.log("x", b)), [3, 1, 2])
    assert seen == [3, 1, 2]


def test_a_step_under_accumulation_is_one_row_with_the_windows_mean():
    trainer, rows = watched([Accumulate(2)])
    trainer.fit(Logs(lambda m, b: m.log("x", b.mean())), [torch.ones(3), torch.full((1,), 5.0)] * 2)
    assert rows == [("step", 1, {"x": 2}), ("step", 2, {"x": 2})]


def test_a_replay_counts_in_no_metric():
    def step(self, batch):
        self.log("step", self.total(batch))
        self.log("total", self.total, on_step=False)
        self.log("calls", 1, reduce_fx="sum", on_step=False)

    model, trainer = Logs(step, total=Sum()), tb.Trainer([Accumulate(2)], max_epochs=1)
    result = trainer.fit(model, [1, 2], optimizers=torch.optim.LBFGS([model.w]))
    assert trainer.progress.zero_grad.completed > 1
    assert result == {"step": 1.5, "total": 3, "calls": 2}


def test_a_fit_that_ends_in_mid_epoch_reports_it_and_the_next_goes_on():
    model, trainer, data = (
        Logs(lambda m, b: m.log("x", b, on_step=False)),
        tb.Trainer(max_steps=2),
        [1, 3, 8],
    )
    assert trainer.fit(model, data) == {"x": 2}
    trainer.max_steps = 3
    assert trainer.fit(model, data) == {"x": 4}


def test_an_interrupted_evaluation_leaves_nothing_behind():
    def step(self, batch):
        self.total.update(1 / batch)
        self.log("x", self.total)

    model, trainer = Logs(val=step, total=Sum()), tb.Trainer()
    with pytest.raises(ZeroDivisionError):
        trainer.validate(model, [1, 0])
    assert trainer.validate(model, [2]) == {"x": 0.5}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda m, b: m.log("x", torch.ones(2, 1, 2)), r"'x' is a .* of shape \(2, 1, 2\)"),
        (lambda m, b: m.log("x", torch.ones(2) if b else 1.0), r"shape \(\), and now has \(2,\)"),
        (lambda m, b: m.log("x", 1.0 if b else torch.ones(2)), r"shape \(2,\), and now has \(\)"),
        (lambda m, b: m.log("x", torch.ones(2 + b)), r"shape \(2,\), and now has \(3,\)"),
        (lambda m, b: m.log("x", torch.ones(101, 100)), "'x' has 10,100 elements"),
        (lambda m, b: m.log("x", "3"), "'x' is the str"),
        (lambda m, b: m.log("x", None), "'x' is the NoneType"),
        (lambda m, b: m.log("x", {"a": [1]}), "'x/a' is the list"),
        (lambda m, b: m.log(3.0, "x"), "name is a string"),
        (
            lambda m, b: m.log("x", 1, prog_bar=bool(b)),
            "'x' was logged with prog_bar=False and now",
        ),
        (lambda m, b: m.log("x", 1, reduce_fx="avg"), "'x' has reduce_fx='avg'"),
        (lambda m, b: m.log("x", 1, on_step=False, on_epoch=False), "'x' would be dropped"),
        (lambda m, b: m.log("x", 1, batch_size=-1), "'x' has batch_size=-1"),
        (lambda m, b: (m.total.update(1), m.log("x", m.total)), "'x' has no value for this step"),
    ],
)
def test_bad_input_is_an_error_that_names_the_metric(step, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        tb.Trainer(max_epochs=1).fit(Logs(step, total=Sum()), [0, 1])


@pytest.mark.parametrize("how", ["log", "log_dict"])
def test_accuracy_and_f1_on_digits_equal_scikit_learns(how):
    x, y = (torch.tensor(part) for part in datasets.load_digits(return_X_y=True))
    data = list(zip((x / 16).float().split(100), y.split(100), strict=True))

    class Model(tb.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(64, 10)
            self.scores = torchmetrics.MetricCollection(
                {
                    "accuracy": torchmetrics.Accuracy("multiclass", num_classes=10),
                    "f1": torchmetrics.F1Score("multiclass", num_classes=10, average="macro"),
                    "recall": torchmetrics.Recall("multiclass", num_classes=10, average="macro"),
                }
            )

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.scores.update(self.net(batch[0]), batch[1])
            self.log("val", self.scores) if how == "log" else self.log_dict(self.scores)

    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    result = tb.Trainer(max_epochs=3).fit(model, data[:12], data[12:], optimizers=optimizer)
    truth, guess = y[1200:], model.net((x[1200:] / 16).float()).argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(truth, guess),
        "f1": metrics.f1_score(truth, guess, average="macro"),
        "recall": metrics.recall_score(truth, guess, average="macro"),
    }
    assert {k.removeprefix("val/"): v for k, v in result.items()} == pytest.approx(
        expected, rel=1e-6
    )


def test_a_run_with_plain_values_does_not_import_torchmetrics(tmp_path):
    script = (
        "import sys, torch, trainbus as tb; t = tb.Trainer()\n"
        "t.provide('validation_step')(lambda: t.log('x', 1))\n"
        "print(t.validate(torch.nn.Identity(), [0]), 'torchmetrics' in sys.modules)"
    )
    assert run_python("-c", script, cwd=tmp_path).stdout == "{'x': 1.0} False\n"


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        ([5, 4, 4, 4, 3, 3], {"patience": 2}, 4),
        ([5, 6, 4, 6, 3, 6], {"patience": 2}, 6),
        ([5, 4.9, 4.8, 1, 1, 1], {"patience": 2, "min_delta": 0.5}, 3),
        ([1, 2, 3, 2, 9, 9], {"patience": 1, "mode": "max"}, 4),
        ([math.nan] * 6, {"patience": 2}, 2),
    ],
)
@pytest.mark.parametrize("where", ["validation", "epoch", "step"])
def test_early_stopping(scores, options, epochs, where):
    def log(self, _):
        self.log("score", scores[self.trainer.progress.epoch], on_step=where == "step")

    model = Logs(None, log) if where == "validation" else Logs(log, lambda m, b: None)
    trainer = tb.Trainer([EarlyStopping("score", **{"mode": "min"} | options)], max_epochs=6)
    trainer.fit(model, [0, 0], [0])
    assert (trainer.progress.epoch, trainer.progress.step) == (epochs, 2 * epochs)


def test_early_stopping_counts_validations_in_mid_epoch_and_stays_stopped_on_a_resume():
    def trainer():
        return tb.Trainer(
            [EarlyStopping("score", "min", patience=2)], max_epochs=1, validate_every=3
        )

    first, second = trainer(), trainer()
    first.fit(Logs(val=lambda m, b: m.log("score", 1)), range(100), [0])
    second.load_state_dict(first.state_dict())
    second.fit(Logs(val=lambda m, b: m.log("score", 1)), range(100), [0])
    assert first.progress.step == second.progress.step == 9


@pytest.mark.parametrize("limits", [{"max_epochs": 9}, {"max_steps": 1}])
def test_a_monitor_that_is_never_logged_lists_the_names_there_are(limits):
    trainer = tb.Trainer([EarlyStopping("val_los")], **limits)
    with pytest.raises(tb.ConfigurationError, match=r"'val_los'.*\['val_loss'\]"):
        trainer.fit(Logs(val=lambda m, b: m.log("val_loss", 1)), [0, 0], [0])
    assert trainer.progress.step == limits.get("max_steps", 2)  # within the first epoch


@pytest.mark.parametrize("options", [{"mode": "lowest"}, {"patience": -1}, {"min_delta": -0.1}])
def test_bad_early_stopping_options_are_refused(options):
    with pytest.raises(tb.ConfigurationError, match="is not allowed"):
        EarlyStopping("x", **options)


def counted(name):
    return lambda m, b: (m.total.update(b), m.log(name, m.total, on_step=False))


def test_an_unfinished_epoch_stays_out_of_other_runs_and_is_there_to_carry_on():
    model, trainer = Logs(counted("train"), counted("test"), total=Sum()), tb.Trainer(max_steps=2)
    data = [1, 2, 4]
    trainer.fit(model, data)
    assert tb.Trainer().test(model, [100]) == {"test": 100}
    resumed = tb.Trainer(max_steps=3)
    resumed.load_state_dict(trainer.state_dict())
    assert resumed.fit(Logs(counted("train"), total=Sum()), data) == {"train": 7}
    trainer.max_steps = 3
    assert trainer.fit(model, data) == {"train": 7}


def test_objects_that_are_logged_only_at_the_end_are_kept_apart_too():
    class Model(Logs):
        def epoch_end(self):
            self.log("train", self.total)

        def evaluation_end(self):
            self.log_dict({"val": self.total, "so_far": self.own.compute()})

    def train(self, batch):
        self.total.update(batch)
        self.own.update(batch)

    model = Model(train, lambda m, b: m.total.update(b), total=Sum(), own=Sum())
    result = tb.Trainer(max_epochs=1, validate_every=1).fit(model, [1, 2], [100])
    assert result == {"train": 3, "val": 100, "so_far": 3}


def test_a_list_of_images_is_not_taken_for_a_batch_of_channels():
    with pytest.raises(tb.ConfigurationError, match="batch_size="):
        tb.Trainer().validate(
            Logs(val=lambda m, _: m.log("x", 1)), [([torch.ones(3, 2)] * 4, [0] * 4)]
        )


def test_early_stopping_ignores_a_validation_from_before_the_fit():
    model = Logs(val=lambda m, b: m.log("score", -m.trainer.progress.step))
    trainer = tb.Trainer(
        [EarlyStopping("score", "min", patience=1)], max_steps=20, validate_every=10
    )
    trainer.validate(model, [0])
    trainer.fit(model, [0, 0], [0])
    assert trainer.progress.step == 20
