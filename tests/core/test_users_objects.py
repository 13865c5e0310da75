"""Samplers, optimizers and models as users bring them: each works, or gets a word."""

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

import trainbus as tb
from support import Regressor, Scalar, batches, loader


class Told(list):
    def __init__(self, items=()):
        super().__init__(items)
        self.told = []

    def set_epoch(self, epoch):
        self.told.append(epoch)


def test_set_epoch_reaches_each_part_of_a_loader_once_an_epoch():
    rows, order, whole = Told([1.0, 2.0]), Told([0, 1]), Told([1.0])
    data = DataLoader(Subset(rows, [0, 1]), batch_sampler=BatchSampler(order, 2, False))
    for given in (data, whole):
        tb.Trainer(max_epochs=3).fit(Scalar(), given)
    assert rows.told == order.told == whole.told == [0, 1, 2]


@pytest.mark.parametrize(
    ("hook", "epochs"),
    [(None, [0, 1, 2]), ("epoch_start", [7, 8, 9]), ("epoch_end", [0, 7, 8]), ("setup", [7] * 3)],
)
def test_the_users_own_call_of_set_epoch_wins(hook, epochs):
    sampler, seen = DistributedSampler([1.0], 1, 0), []
    tb.Trainer(max_epochs=2).fit(Scalar(), data := DataLoader([1.0], sampler=sampler))
    trainer = tb.Trainer(max_epochs=3)
    if hook:
        trainer.on(hook)(lambda: sampler.set_epoch(7 + trainer.progress.epoch))
    trainer.on("batch_start")(lambda: seen.append(sampler.epoch))
    trainer.fit(Scalar(), data)
    assert seen == epochs


def test_validation_data_that_is_never_used_is_pointed_out():
    with pytest.warns(UserWarning, match="never used in 6 steps: validate_every=100"):
        tb.Trainer(max_epochs=1, validate_every=100).fit(Regressor(), batches(), batches(1))


@pytest.mark.parametrize("change", ["unfreeze", "replace"])
@pytest.mark.filterwarnings("ignore:No optimizer holds `")
def test_a_second_fit_refuses_new_parameters_that_no_optimizer_holds(change):
    model = Regressor(lambda p: torch.optim.SGD([one for one in p if one.requires_grad][1:]))
    model.net[0].requires_grad_(False)
    trainer, data = tb.Trainer(max_epochs=1), batches(2)
    for trainer.max_epochs in (1, 2):
        trainer.fit(model, data)
    if change == "unfreeze":
        model.requires_grad_(True)
    else:
        model.net[0] = nn.Linear(4, 8)
    trainer.max_epochs = 3
    for _ in range(2):
        with pytest.raises(tb.ConfigurationError, match=r"net\.0\.weight.*optimizers="):
            trainer.fit(model, data)


@pytest.mark.parametrize("fails_in", ["listener", "provider", "torch's hook"])
def test_an_update_that_has_changed_the_weights_is_not_made_again(fails_in):
    trainer, model, calls = tb.Trainer(max_epochs=1), Scalar(), []
    optimizer = model.configure_optimizers()

    def fail_once(*_):
        calls.append(1)
        if len(calls) == 2:
            raise KeyError

    def step(closure):
        closure()
        if fails_in == "listener":
            model.w.data -= model.w.grad
        else:
            model.w.detach().sub_(model.w.grad)
            fail_once()
        return True

    if fails_in == "torch's hook":
        optimizer.register_step_post_hook(fail_once)
    else:
        trainer.provide("optimizer_step")(step)
    if fails_in == "listener":
        trainer.on("optimizer_step")(lambda: fail_once())
    with pytest.raises(KeyError):
        trainer.fit(model, data := [1.0, 10.0, 100.0], optimizers=optimizer)
    trainer.fit(model, data)
    assert (model.w.item(), trainer.progress.step) == (-111, 3)


def test_mistaken_lists_are_named():
    with pytest.raises(tb.ConfigurationError, match="holds None"):
        tb.Trainer([None])
    with pytest.raises(tb.ConfigurationError, match=r"list of DataLoaders.*dict"):
        tb.Trainer(max_epochs=1).fit(Regressor(), batches(), [loader(), loader()])
    with pytest.raises(tb.ConfigurationError, match=r"list of DataLoaders.*dict"):
        tb.Trainer().test(Regressor(), [loader(), loader()])


@pytest.mark.parametrize(
    ("size", "total"),
    [
        (lambda epoch: 1, 6 * 10**12),
        (lambda epoch: 2 if epoch < 5000 else 3, 5000 * 3 + (10**12 - 5000) * 2),
        (lambda epoch: 1 + epoch % 2, None),
    ],
)
def test_the_total_of_a_huge_limit_takes_a_bounded_number_of_questions(size, total):
    trainer, asked = tb.Trainer(max_epochs=10**12), []
    trainer.provide("window_size")(lambda epoch: asked.append(epoch) or size(epoch))
    trainer.on("step_end")(lambda: trainer.stop())
    trainer.fit(Regressor(), batches(6))
    assert trainer.total_steps == total
    assert len(asked) < 50_000
