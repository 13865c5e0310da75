import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from torch import nn

import trainbus as tb
from support import (
    Regressor,
    Scalar,
    Unsized,
    assert_same_weights,
    batches,
    loader,
    mse,
    network,
    plain_loop,
    record,
)

ONES = [[1.0]] * 4


def test_hooks_are_emitted_in_the_documented_order():
    expected = """
        setup prepare_model configure_optimizers restore tune fit_start epoch_start
        window_size transfer_batch batch_start training_step before_zero_grad optimizer_zero_grad
        before_backward scale_loss backward after_backward sync_gradients prepare_gradients
        transform_gradients before_optimizer_step optimizer_step after_optimizer_step train_batch
        batch_end window_end should_validate step_end save_point window_size should_validate
        evaluation_start transfer_batch eval_batch_start validation_step eval_batch_end
        evaluation_end epoch_end save_point fit_end teardown
    """.split()  # noqa: SIM905
    trainer = tb.Trainer(["optim"], max_epochs=1, autoload=False)
    calls = record(trainer, *set(expected))
    trainer.fit(Regressor(), batches(1), batches(1))
    assert calls == expected


@pytest.mark.parametrize("wrap", [list, Unsized])
@pytest.mark.parametrize(
    ("limits", "steps", "epochs"),
    [
        ({"max_epochs": 2}, 8, 2),
        ({"max_steps": 10}, 10, 2),
        ({"max_epochs": 1, "max_steps": 10}, 4, 1),
        ({"max_epochs": 3, "limit_train_batches": 3}, 9, 3),
        ({"max_steps": 6, "limit_train_batches": 3}, 6, 2),
        ({"max_epochs": 0}, 0, 0),
        ({"max_steps": 0}, 0, 0),
        ({"fast_dev_run": True}, 1, 1),
        ({"fast_dev_run": 3, "max_epochs": 9}, 3, 1),
    ],
)
def test_limits(wrap, limits, steps, epochs):
    trainer, model = tb.Trainer(**limits), Scalar()
    trainer.fit(model, wrap(ONES))
    assert (-model.w.item(), trainer.progress.step, trainer.progress.epoch) == (
        steps,
        steps,
        epochs,
    )
    if wrap is list:
        assert trainer.total_steps == steps


def test_an_epoch_ends_only_when_its_data_does():
    for steps, ends in [(3, 0), (4, 1), (5, 1)]:
        trainer = tb.Trainer(max_steps=steps)
        calls = record(trainer, "epoch_end")
        trainer.fit(Scalar(), ONES)
        assert len(calls) == ends


def test_no_batch_is_drawn_beyond_a_limit():
    stream = ([float(n)] for n in itertools.count())
    tb.Trainer(max_steps=5, limit_train_batches=2).fit(Scalar(), stream)
    assert next(stream) == [5.0]


def test_total_steps_never_touches_an_iterator_and_is_none_when_unknowable():
    seen = []

    class Model(Scalar):
        def configure_optimizers(self):
            seen.append((self.trainer.total_steps, torch.get_rng_state()))
            return super().configure_optimizers()

        def training_step(self):
            return self.w

    before = torch.get_rng_state()
    tb.Trainer(max_epochs=2).fit(Model(), loader(shuffle=True))
    tb.Trainer(max_epochs=2).fit(Model(), Unsized(ONES))
    tb.Trainer(max_steps=3).fit(Model(), iter(ONES))
    assert [total for total, _ in seen] == [12, None, 3]
    assert torch.equal(seen[0][1], before)


def test_stop_ends_the_fit_after_the_window():
    trainer = tb.Trainer(max_epochs=5)
    trainer.on("batch_start", every=6)(trainer.stop)
    calls = record(trainer, "fit_end")
    trainer.fit(Scalar(), ONES)
    assert (trainer.progress.step, trainer.progress.batch_idx, calls) == (6, 2, ["fit_end"])


def adam(parameters):
    optimizer = torch.optim.Adam(parameters, lr=0.01)
    return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def uninterrupted():
    net = network(0.3)
    (optimizer,), (scheduler,) = adam(net.parameters())
    for _ in range(3):
        plain_loop(net, optimizer, loader(shuffle=True))
        scheduler.step()
    return net


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("first", [2, 6, 7])
def test_a_second_fit_with_a_raised_limit_equals_one_fit(first, rebuilt):
    model, data, trainer = Regressor(adam, 0.3), loader(shuffle=True), tb.Trainer(max_steps=first)
    trainer.fit(model, data)
    trainer.validate(model, loader(shuffle=True))
    trainer.max_steps = 18
    trainer.fit(model, loader(shuffle=True) if rebuilt else data)
    assert_same_weights(model, uninterrupted())


@pytest.mark.parametrize("first", [2, 6, 7])
def test_a_state_resumes_exactly_in_a_new_trainer(first, tmp_path):
    trainer = tb.Trainer(max_steps=first)
    trainer.fit(Regressor(adam, 0.3), loader(shuffle=True))
    torch.save(trainer.state_dict(), tmp_path / "state")
    model, trainer = Regressor(adam, 0.3), tb.Trainer(max_steps=18)
    torch.manual_seed(99)
    trainer.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    trainer.fit(model, loader(shuffle=True))
    assert_same_weights(model, uninterrupted())


def test_a_state_rewinds_the_same_trainer_more_than_once():
    model, data, trainer = Regressor(adam, 0.3), loader(shuffle=True), tb.Trainer(max_steps=8)
    trainer.fit(model, data)
    state = copy.deepcopy(trainer.state_dict())
    for steps in (11, 18):
        trainer.load_state_dict(state)
        trainer.max_steps = steps
        trainer.fit(model, data)
    assert_same_weights(model, uninterrupted())


def test_a_second_fit_with_nothing_to_do_says_so():
    trainer, model = tb.Trainer(max_epochs=1), Scalar()
    trainer.fit(model, ONES)
    with pytest.warns(UserWarning, match=r"nothing to do.*trainer\.max_epochs"):
        trainer.fit(model, ONES)
    assert model.w.item() == -4


def test_another_model_starts_over():
    trainer, second = tb.Trainer(max_steps=3), Scalar()
    trainer.fit(Scalar(), ONES)
    trainer.fit(second, ONES)
    assert (second.w.item(), trainer.progress.optimizer_step.applied) == (-3, 3)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize(
    "hook",
    ["setup", "batch_start", "after_backward", "after_optimizer_step", "step_end", "epoch_end"],
)
def test_after_an_exception_teardown_runs_and_each_batch_still_trains_once(hook, kind):
    trainer, model, errors, raised = tb.Trainer(max_epochs=2), Scalar(), [], kind()
    trainer.on("teardown")(lambda error: errors.append(error))

    @trainer.on(hook)
    def fail():
        if not errors and (hook == "setup" or trainer.progress.batch_idx > 1):
            raise raised

    data = [[1.0], [10.0], [100.0], [1000.0]]
    with pytest.raises(kind):
        trainer.fit(model, data)
    trainer.fit(model, data)
    counted = trainer.progress.batches
    assert errors == [raised, None]
    assert (model.w.item(), trainer.progress.step) == (-2222, 8)
    assert (counted.ready, counted.started, counted.completed) == (8, 8, 8)


def test_an_interrupt_inside_the_loader_loses_no_batch():
    class Interrupted(Unsized):
        armed = True

        def __iter__(self):
            for item in self.items:
                if item == [100.0] and self.armed:
                    self.armed = False
                    raise KeyboardInterrupt
                yield item

    trainer, model, data = tb.Trainer(max_epochs=1), Scalar(), Interrupted([[1.0], [10.0], [100.0]])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, data)
    trainer.fit(model, data)
    assert model.w.item() == -111


def test_a_failing_teardown_hides_neither_the_error_nor_other_teardowns():
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("teardown")(lambda: 1 / 0)
    calls = record(trainer, "teardown")
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Scalar(), ONES)
    trainer.on("batch_end")(lambda: {}["key"])
    with pytest.raises(KeyError) as caught:
        trainer.fit(Scalar(), ONES)
    assert "ZeroDivisionError" in caught.value.__notes__[-1]
    assert len(calls) == 2


def test_no_batch_or_graph_outlives_its_window():
    alive = []

    def stream():
        for _ in range(4):
            assert all(reference() is None for reference in alive)
            yield torch.ones(3)

    class Model(Scalar):
        def training_step(self, batch):
            loss = (self.w * batch).mean()
            alive.extend([weakref.ref(batch), weakref.ref(loss)])
            return loss

    gc.disable()
    try:
        tb.Trainer(max_epochs=1).fit(Model(), stream())
    finally:
        gc.enable()
    assert len(alive) == 8


def test_a_plain_module_trains_from_a_function():
    net, trainer = network(), tb.Trainer(max_epochs=2)
    trainer.provide("training_step")(lambda model, batch: mse(model, batch))
    trainer.fit(net, batches(), optimizers=torch.optim.Adam(net.parameters()))
    expected = network()
    assert_same_weights(
        net, plain_loop(expected, torch.optim.Adam(expected.parameters()), batches(), 2)
    )


def test_a_trained_model_is_copied_and_pickled_without_its_trainer():
    model = Scalar()
    tb.Trainer(max_steps=2).fit(model, iter(ONES))
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.w.item() == -2
        with pytest.raises(tb.ConfigurationError, match="no trainer"):
            _ = clone.trainer


class Logging(Scalar):
    def training_step(self, batch):
        self.log_dict({"a": 1, "b": 2}, prog_bar=True)
        return super().training_step(batch)


def test_log_emits_its_hook():
    trainer, seen = tb.Trainer(["optim"], max_steps=1, autoload=False), []
    trainer.on("log_value")(lambda name, value, prog_bar: seen.append((name, value, prog_bar)))
    trainer.fit(Logging(), ONES)
    trainer.log("c", 3)
    assert seen == [("a", 1, True), ("b", 2, True), ("c", 3, False)]


def test_log_warns_once_if_nothing_collects():
    with pytest.warns(UserWarning, match="no plugin collects") as caught:
        tb.Trainer(["optim"], max_epochs=2, autoload=False).fit(Logging(), ONES)
    assert len(caught) == 1


def test_collectives_in_one_process():
    trainer = tb.Trainer()
    trainer.barrier()
    assert (trainer.broadcast("x"), trainer.all_gather(2), trainer.reduce(3, "sum")) == (
        "x",
        [2],
        3,
    )
    with pytest.raises(tb.ConfigurationError, match="op='avg'"):
        trainer.reduce(1, "avg")


class Nothing(tb.Module):
    pass


class NoOptimizer(tb.Module):
    def training_step(self): ...


class NotOurs(nn.Linear):
    def training_step(self): ...


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (Nothing(), ONES), "Nothing provides `training_step`.*trainer.provide"),
        ({}, (NotOurs(1, 1), ONES), "only a subclass of `trainbus.Module`"),
        ({}, (NoOptimizer(), ONES), "no optimizer.*configure_optimizers"),
        ({}, (Scalar(), ONES, ONES), "Nothing provides `validation_step`"),
        ({}, (Scalar, ONES), "instance of `torch.nn.Module`"),
        ({}, (Scalar(), []), "training data is empty"),
        ({}, (Scalar(), Unsized([])), "training data of epoch 0 is empty"),
        ({}, (Scalar(), loader(3, drop_last=True)), "drop_last"),
        ({}, (Regressor(), batches(), []), "validation data is empty"),
        ({}, (Scalar(), None), "iterable of batches"),
        ({}, (Scalar(), {"a": ONES}), "Only evaluation takes a dict"),
        ({}, (Regressor(), *[iter(ONES)] * 2), "both the training and the validation data"),
        ({"autoload": False}, (Scalar(), ONES), "no active plugin provides it.*`optim`"),
        ({"max_epochs": None}, (Scalar(), ONES), "never end.*max_epochs or max_steps"),
    ],
)
def test_bad_input_is_refused_before_the_first_batch(options, arguments, message):
    trainer = tb.Trainer(**{"max_epochs": 1, **options})
    with pytest.raises(tb.ConfigurationError, match=message):
        trainer.fit(*arguments)
    assert trainer.progress.batches.ready == 0


@pytest.mark.parametrize("value", [-1, 1.5, "2"])
@pytest.mark.parametrize(
    "name",
    [
        "max_epochs",
        "max_steps",
        "validate_every",
        "limit_train_batches",
        "limit_val_batches",
        "fast_dev_run",
    ],
)
def test_a_bad_limit_is_refused(name, value):
    with pytest.raises(tb.ConfigurationError, match=f"{name}={value!r}"):
        tb.Trainer(**{name: value})


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "not a device"), ("cuda", "not available")]
)
def test_a_bad_device_is_refused(device, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        tb.Trainer(device=device)


def test_an_exhausted_generator_is_an_error_in_the_second_epoch():
    model = Scalar()
    with pytest.raises(tb.ConfigurationError, match=r"epoch 1.*generator can be iterated once"):
        tb.Trainer(max_epochs=2).fit(model, (batch for batch in ONES))
    assert model.w.item() == -4


class NeverSteps(Scalar):
    automatic_optimization = False


@pytest.mark.parametrize("data", [ONES, itertools.repeat([1.0])])
def test_an_unreachable_max_steps_is_an_error_not_a_hang(data):
    with pytest.raises(tb.ConfigurationError, match="max_steps=5 cannot be reached"):
        tb.Trainer(max_steps=5).fit(NeverSteps(), data)


def test_a_fit_that_never_steps_says_so():
    with pytest.warns(UserWarning, match="applied no update"):
        tb.Trainer(max_epochs=1).fit(NeverSteps(), ONES)


def test_a_nested_run_points_to_fork_which_works():
    trainer, model, outputs = tb.Trainer(max_epochs=1), Regressor(), []

    @trainer.on("epoch_end")
    def predict():
        with pytest.raises(tb.ConfigurationError, match=r"trainer\.fork"):
            trainer.predict(model, batches(2))
        outputs.extend(trainer.fork([]).predict(model, batches(2)))

    trainer.fit(model, batches())
    assert len(outputs) == 2
    assert model.trainer is trainer


@pytest.mark.parametrize("new_trainer", [False, True])
def test_what_epoch_start_changes_is_changed_once_in_an_epoch_that_is_reopened(new_trainer):
    class Model(Scalar):
        def epoch_start(self):
            self.w.data *= 10
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 2

    model, trainer = Model(), tb.Trainer(max_steps=5)
    trainer.fit(model, ONES)
    if new_trainer:
        state, model, trainer = trainer.state_dict(), Model(), tb.Trainer()
        trainer.load_state_dict(state)
    trainer.max_steps = 6
    trainer.fit(model, list(ONES))
    assert model.w.item() == -(4 * 2 * 10 + 2 * 4)


def test_a_hook_replaced_between_fits_is_the_one_that_runs():
    model, trainer = type("Model", (Scalar,), {})(), tb.Trainer(max_steps=1)
    trainer.fit(model, ONES)
    type(model).training_step, trainer.max_steps = lambda self: self.w * 10, 2
    trainer.fit(model, ONES)
    assert model.w.item() == -11


def test_another_trainer_used_inside_a_hook_gives_the_model_back():
    trainer, model, owners = tb.Trainer(max_epochs=1), Regressor(), []
    trainer.on("step_end")(lambda: tb.Trainer().validate(model, batches(1)))
    trainer.on("batch_start")(lambda: owners.append(model.trainer))
    trainer.fit(model, batches(2))
    assert owners == [trainer] * 2


def test_an_optimizer_of_another_model_is_pointed_out():
    with pytest.warns(UserWarning, match="No optimizer holds a parameter of this model"):
        tb.Trainer(max_steps=1).fit(Scalar(), ONES, optimizers=Scalar().configure_optimizers())


def test_total_steps_is_quick_with_an_enormous_max_epochs():
    trainer = tb.Trainer(max_epochs=10**12, max_steps=3)
    trainer.fit(Scalar(), ONES)
    assert trainer.total_steps == 3
