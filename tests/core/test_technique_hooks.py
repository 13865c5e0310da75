"""The hooks that training techniques are built on, each against a plain loop."""

import contextlib
import copy

import pytest
import torch
import torchmetrics

import trainbus as tb
from support import (
    Manual,
    Regressor,
    Scalar,
    TwoPass,
    Unsized,
    assert_same_weights,
    batches,
    loader,
    mse,
    network,
    plain_loop,
    record,
)
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_optim import SkipNonFinite
from trainbus_precision import Precision


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1)


def test_batches_are_transformed_in_list_order_and_not_again_on_a_replay():
    trainer, model, calls = tb.Trainer(max_epochs=1), Regressor(lambda p: TwoPass(p, lr=0.1)), []
    trainer.on("transform_batch")(lambda batch: (batch[0] + 1, batch[1]))
    trainer.on("transform_batch")(lambda batch_idx: calls.append(batch_idx))
    trainer.on("transform_batch")(lambda batch: (batch[0] * 2, batch[1]))
    trainer.fit(model, batches(3), batches(1))
    optimizer = TwoPass((net := network()).parameters(), lr=0.1)
    for x, y in batches(3):

        def closure(batch=((x + 1) * 2, y)):
            optimizer.zero_grad()
            with torch.enable_grad():
                mse(net, batch).backward()

        optimizer.step(closure)
    assert calls == [0, 1, 2]
    assert_same_weights(model.net, net)


@pytest.mark.parametrize("order", [1, -1])
def test_loss_terms_run_under_autocast_and_are_weighted_with_their_batch(order):
    class Weighted(Scalar):
        def training_step(self, batch):
            return {"loss": super().training_step(batch), "loss_weight": len(batch), "rows": batch}

    class Term:
        def loss_terms(self, model, batch, output):
            assert torch.is_autocast_enabled("cpu")
            return model.w * 10 * batch[0] if len(output["rows"]) > 1 else None

    model = Weighted()
    plugins = [Term(), Precision("bf16"), Accumulate(2)][::order]
    tb.Trainer(plugins, max_epochs=1).fit(model, [[1.0, 1.0, 1.0], [5.0]])
    assert model.w.item() == -(3 * 11 + 5) / 4


@pytest.mark.parametrize(
    ("model", "term", "message"),
    [(Manual, None, "manual optimization"), (Regressor, torch.ones(2), "one scalar")],
)
def test_a_term_that_cannot_be_added_is_refused(model, term, message):
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("loss_terms")(lambda: term)
    with pytest.raises(tb.ConfigurationError, match=message):
        trainer.fit(model(), batches(1))


@pytest.mark.parametrize("kind", [list, Unsized])
def test_window_full_makes_windows_by_a_budget_also_through_a_resume(kind, tmp_path):
    data = kind([[1.0] * 3, [2.0], [4.0] * 4, [8.0], [16.0], [32.0] * 2, [64.0]])
    for steps in (1, None):
        trainer = tb.Trainer([Checkpoint(tmp_path, resume=True)], max_epochs=1, max_steps=steps)
        trainer.provide("window_full")(lambda batches: sum(map(len, batches)) >= 4)
        trainer.fit(model := Scalar(), data)
    assert model.w.item() == pytest.approx(-(3 / 2 + 4 + 56 / 3 + 64))
    assert (trainer.progress.step, trainer.total_steps) == (4, None)


def by_rows(batches):
    """Cut a window into passes of five rows, which mix the batches."""
    x, y = (torch.cat(part) for part in zip(*batches, strict=True))
    owners = [at for at, batch in enumerate(batches) for _ in batch[0]]
    return [
        tb.Pass(
            (x[at : at + 5], y[at : at + 5]),
            {n: owners[at : at + 5].count(n) / owners.count(n) for n in owners[at : at + 5]},
        )
        for at in range(0, len(x), 5)
    ]


class Logging(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.error = torchmetrics.MeanAbsoluteError()
        self.register_buffer("rows", torch.zeros(()))

    def training_step(self, batch):
        self.rows += len(batch[0])
        self.error.update(self.net(batch[0]).detach(), batch[1])
        self.log("error", self.error, on_step=False)
        self.log("loss", loss := mse(self.net, batch), on_epoch=True)
        return loss


def test_a_cut_window_gives_the_same_update_metrics_and_counters():
    results = []
    for cut in (lambda batches: None, by_rows):
        trainer, model, seen = tb.Trainer([Accumulate(3)], max_epochs=2), Logging().double(), []
        trainer.provide("cut_window")(cut)

        @trainer.on("batch_end")
        def note(batch, batch_idx, output):
            seen.append((batch_idx, len(batch[0]), "loss" in output))  # noqa: B023

        metrics = trainer.fit(model, [(x.double(), y.double()) for x, y in batches(5)])
        results.append((metrics, trainer.progress, seen))
    whole = [(x.double(), y.double()) for x, y in batches(5)]
    joined = [[torch.cat(p) for p in zip(*part, strict=True)] for part in (whole[:3], whole[3:])]
    assert_same_weights(
        model.net, plain_loop(net := network().double(), sgd(net), joined, 2), 1e-12
    )
    assert results[1][0] == pytest.approx(results[0][0])
    assert results[1][1:] == results[0][1:]
    assert seen[:5] == [(at, 4, True) for at in range(5)]


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (lambda batches: batches, "Return a list of `trainbus.Pass"),
        (lambda batches: by_rows(batches)[1:], "must add up to 1"),
    ],
)
def test_passes_that_lose_rows_are_refused(cut, message):
    trainer = tb.Trainer([Accumulate(3)], max_epochs=1)
    trainer.provide("cut_window")(cut)
    with pytest.raises(tb.ConfigurationError, match=message):
        trainer.fit(Regressor(), batches(3))


@pytest.mark.parametrize("hook", ["training_step", "after_backward", "before_optimizer_step"])
def test_a_window_that_is_tried_again_leaves_no_trace_of_the_first_try(hook):
    def fit(fails):
        trainer = tb.Trainer([Accumulate(2), SkipNonFinite()], max_epochs=2)
        model, calls = Logging(configure=torch.optim.Adam, dropout=0.3), record(trainer, hook)
        if fails:
            trainer.provide("retry_window")(lambda error: isinstance(error, MemoryError))

        @trainer.on(hook)
        def fail():
            if len(calls) in fails:
                raise MemoryError

        return trainer.fit(model, batches(4)), trainer.progress, model

    *tried, model = fit({2, 4})
    *whole, expected = fit(())
    assert tried == whole
    assert_same_weights(model, expected)


def test_an_error_that_is_not_to_be_retried_or_comes_after_the_update_is_raised():
    for hook, answer in (("after_backward", False), ("after_optimizer_step", True)):
        trainer = tb.Trainer(max_epochs=1)
        trainer.provide("retry_window")(lambda: answer)  # noqa: B023
        trainer.on(hook)(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.fit(Scalar(), [1.0])


@pytest.mark.parametrize("plugins", [[], [Precision("fp16", init_scale=8)]])
def test_the_factor_gives_one_batchs_true_gradient(plugins):
    trainer, found = tb.Trainer([Accumulate(4), *plugins], max_epochs=1), []

    def gradient(model):
        return 0.0 if model.w.grad is None else model.w.grad.item()

    trainer.on("before_backward")(lambda model: found.append(-gradient(model)))

    @trainer.on("after_backward")
    def measure(model):
        found[-1] = (found[-1] + gradient(model)) / trainer.updates.gradient_factor()

    trainer.fit(Scalar(), data := [1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
    assert found == data


@pytest.mark.parametrize("hook", ["epoch_start", "step_end"])
@pytest.mark.parametrize("stop", [2, 3, 4, 7])
def test_a_group_that_is_added_in_mid_run_resumes_exactly(hook, stop, tmp_path):
    for steps in (stop, 9):
        model = Regressor(lambda p: torch.optim.Adam(list(p)[2:], 0.1))
        model.net[0].requires_grad_(False)
        trainer = tb.Trainer([Checkpoint(tmp_path, resume=True)], max_steps=steps)

        @trainer.on(hook)
        def unfreeze(trainer, model):
            if (
                (trainer.progress.epoch == 1)
                if hook == "epoch_start"
                else trainer.progress.step == 3
            ):
                body = list(model.net[0].requires_grad_(True).parameters())
                trainer.optimizers[0].add_param_group({"params": body, "lr": 0.01})

        trainer.fit(model, batches(3))
    optimizer = torch.optim.Adam(list((net := network()).parameters())[2:], 0.1)
    plain_loop(net, optimizer, batches(3))
    optimizer.add_param_group({"params": list(net[0].parameters()), "lr": 0.01})
    assert_same_weights(model, plain_loop(net, optimizer, batches(3), 2))


def going_back(trainer, hook, act):
    """Keep the state at step 2, and act on it once in `hook`, at step 4 or later."""
    kept = []

    @trainer.on("save_point")
    def keep():
        if trainer.progress.step == 2 and not kept:
            kept.append(trainer.state_dict(copy=True))

    @trainer.on(hook)
    def go():
        if trainer.progress.step >= 4 and len(kept) == 1:
            kept.append(None)
            act(kept[0])


@pytest.mark.parametrize("how", ["rewind", "load_state_dict"])
@pytest.mark.parametrize("hook", ["step_end", "save_point", "epoch_end", "epoch_start"])
def test_going_back_with_the_data_repeated_ends_as_the_plain_loop(how, hook):
    trainer, model = tb.Trainer(max_epochs=3), Regressor(torch.optim.Adam, dropout=0.3)
    going_back(trainer, hook, getattr(trainer, how))
    heard = record(trainer, "batch_end", "after_rewind")
    trainer.fit(model, loader(12, shuffle=True))
    optimizer = torch.optim.Adam((net := network(0.3)).parameters())
    assert_same_weights(model, plain_loop(net, optimizer, loader(12, shuffle=True), 3))
    again = 4 if hook.startswith("epoch") else 2
    assert (heard.count("batch_end"), heard.count("after_rewind")) == (9 + again, 1)


def test_going_back_with_the_data_carried_on_drops_the_updates_between():
    trainer, model = tb.Trainer(max_epochs=1), Regressor(torch.optim.Adam)
    going_back(trainer, "batch_end", lambda state: trainer.rewind(state, repeat_data=False))
    trainer.fit(model, data := batches(7))
    optimizer = torch.optim.Adam((net := network()).parameters())
    assert_same_weights(model, plain_loop(net, optimizer, data[:2] + data[4:]))
    assert (trainer.progress.step, trainer.progress.batches.completed) == (5, 7)


def test_rewinding_to_live_tensors_or_outside_a_fit_is_refused():
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("step_end")(lambda: trainer.rewind(trainer.state_dict()))
    with pytest.raises(tb.ConfigurationError, match=r"state_dict\(copy=True\)"):
        trainer.fit(Regressor(), batches(2))
    with pytest.raises(tb.ConfigurationError, match="use `load_state_dict`"):
        trainer.rewind(copy.deepcopy(trainer.state_dict()))


@pytest.mark.parametrize(
    ("hook", "listener", "meant"),
    [
        ("batch_start", lambda batch: (batch[0] * 2, batch[1]), "transform_batch"),
        ("before_backward", lambda loss: loss * 2, "loss_terms"),
    ],
)
def test_a_result_that_is_ignored_names_the_hook_that_was_meant(hook, listener, meant):
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("batch_start")(lambda batch: batch[0].mul_(1))
    trainer.fit(Regressor(), batches(1))
    trainer.on(hook)(listener)
    with pytest.warns(UserWarning, match=f"`{hook}` returned .* `{meant}`"):
        trainer.fit(Regressor(), batches(1))


@pytest.mark.parametrize("own_counter", [False, True])
def test_total_steps_is_none_if_the_window_grows_with_the_step(own_counter):
    trainer = tb.Trainer(max_epochs=2)
    steps = record(trainer, "step_end")
    trainer.provide("window_size")(
        (lambda: 1 + (len(steps) >= 2))
        if own_counter
        else (lambda trainer: 1 + (trainer.progress.step >= 2))
    )
    totals = []
    trainer.on("fit_start")(lambda: totals.append(trainer.total_steps))
    trainer.fit(Scalar(), [1.0] * 12)
    assert (trainer.progress.step, trainer.total_steps) == (13, None)
    assert own_counter or totals == [None]


def test_appending_to_the_window_is_refused():
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("batch_start")(lambda batch: trainer.window.batches.append(batch))
    with pytest.raises(tb.ConfigurationError, match=r"`window_full`.*`cut_window`"):
        trainer.fit(Scalar(), [1.0])


def test_a_wrapper_that_is_outside_autocast_by_accident_is_pointed_out():
    class Wrapping:
        @tb.hookimpl(wrapper=True)
        def training_step(self):
            seen.append(torch.is_autocast_enabled("cpu"))
            return (yield)

    seen = []
    for declared in ({"after": ("precision",)}, {"before": ("precision",)}, {}):
        trainer = tb.Trainer([type("W", (Wrapping,), declared)(), Precision("bf16")], max_epochs=1)
        with contextlib.nullcontext() if declared else pytest.warns(UserWarning, match="outside"):
            trainer.fit(Scalar(), [1.0])
    assert seen == [True, False, False]
