"""Ordinary set-ups whose update must be the plain loop's, or be refused."""

import copy
import warnings

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

import trainbus as tb
from trainbus_accumulate import Accumulate
from trainbus_batching import FastLoader, MicroBatch
from trainbus_distributed import DDP
from trainbus_lrfind import AutoLR

ROWS = torch.randn(21, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def line():
    torch.manual_seed(0)
    return nn.Linear(3, 1).double()


def loss_of(model, batch):
    return model(batch[0] if isinstance(batch, list) else batch).square().mean()


def trainer_of(*plugins, step=loss_of, **limits):
    trainer = tb.Trainer(plugins, **{"max_epochs": 1, **limits}, device="cpu")
    trainer.provide("training_step")(step)
    return trainer


def fitted(trainer, data, model=None, part=None):
    model = model or line()
    trainer.fit(model, data, optimizers=torch.optim.SGD((part or model).parameters(), 0.1))
    return model.state_dict()


def plain(batches):
    optimizer = torch.optim.SGD((model := line()).parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model.state_dict()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Refilling:
    def __iter__(self):
        buffer = torch.empty(3, 3, dtype=torch.float64)
        return (buffer.copy_(batch) for batch in ROWS.split(3))


@pytest.mark.parametrize("rows", [ROWS, Stream()], ids=["indexed", "stream"])
@pytest.mark.parametrize("cut", [[], [MicroBatch(3)]], ids=["whole", "cut"])
def test_accumulation_weighs_a_short_batch_by_its_rows(rows, cut):
    found = fitted(trainer_of(Accumulate(3), *cut), DataLoader(rows, 4))
    torch.testing.assert_close(found, plain(ROWS.split(12)))


@pytest.mark.parametrize("count", [13, 15, 21])
def test_accumulation_on_two_ranks_weighs_a_short_step_by_its_rows(pair, count):
    def run(rank):
        return fitted(trainer_of(DDP(), Accumulate(2)), DataLoader(ROWS[:count], 2))

    for found in pair(run):
        torch.testing.assert_close(found, plain(ROWS[:count].split(8)))


@pytest.mark.parametrize("plugin", [Accumulate(2), MicroBatch(2, check=False)])
def test_an_optimizer_that_divides_for_itself_is_refused(plugin):
    inner = torch.optim.SGD((model := line()).parameters(), 0.1)
    private = DPOptimizer(inner, noise_multiplier=0, max_grad_norm=1, expected_batch_size=4)
    with pytest.raises(tb.ConfigurationError, match="BatchMemoryManager"):
        trainer_of(plugin).fit(model, ROWS.split(4), optimizers=private)


def test_a_source_that_refills_a_buffer_trains_and_predicts():
    trainer = trainer_of(Accumulate(3))
    torch.testing.assert_close(fitted(trainer, Refilling()), plain(ROWS.split(9)))
    assert torch.equal(torch.cat(tb.Trainer().predict(nn.Identity(), Refilling())), ROWS)


def test_an_ordinary_loaders_batches_are_not_copied(monkeypatch):
    made, seen, stack = [], [], torch.stack
    monkeypatch.setattr(torch, "stack", lambda *a, **k: made.append(stack(*a, **k)) or made[-1])
    trainer = trainer_of(Accumulate(3))
    trainer.on("batch_start")(lambda batch: seen.append(any(batch is each for each in made)))
    fitted(trainer, DataLoader(ROWS, 3))
    assert seen == [True] * 7


def test_two_predictions_draw_as_two_plain_loops_do():
    trainer, model = tb.Trainer(device="cpu"), line()
    trainer.provide("predict_step")(lambda batch: torch.rand(batch))
    torch.manual_seed(1)
    found = [trainer.predict(model, [2])[0] for _ in range(2)]
    torch.manual_seed(1)
    torch.testing.assert_close(found, [torch.rand(2), torch.rand(2)])


def test_set_epoch_is_called_whatever_else_the_sampler_counts():
    class Growing(Sampler):
        def __init__(self):
            self.samples_per_epoch, self.calls = 2, []

        def set_epoch(self, epoch):
            self.calls.append(epoch)

        def __iter__(self):
            self.samples_per_epoch += 1
            return iter(range(self.samples_per_epoch))

    fitted(trainer_of(max_epochs=3), DataLoader(ROWS, 2, sampler=(sampler := Growing())))
    assert sampler.calls == [0, 1, 2]


def with_a_changed_loader(*plugins, rows):
    trainer, loader = trainer_of(*plugins, max_epochs=2), DataLoader(TensorDataset(ROWS[:8]), rows)

    @trainer.on("epoch_start")
    def triple():
        if trainer.progress.epoch:
            loader.collate_fn = lambda rows: 3 * torch.stack([row for (row,) in rows])

    return fitted(trainer, loader)


def test_copies_of_a_loader_follow_what_a_hook_changes(pair):
    expected = plain([*ROWS[:8].split(4), *(3 * ROWS[:8]).split(4)])
    torch.testing.assert_close(with_a_changed_loader(FastLoader(), rows=4), expected)
    for found in pair(lambda rank: with_a_changed_loader(DDP(), FastLoader(), rows=2)):
        torch.testing.assert_close(found, expected)


def test_a_schedule_stays_at_its_end_when_the_data_outruns_its_length():
    class Longer(Stream):
        def __len__(self):
            return 15

    optimizer = torch.optim.SGD((model := line()).parameters(), 0.1)
    given = {"optimizer": optimizer, "interval": "step"}
    given["lr_scheduler"] = lr_scheduler.CosineAnnealingLR(optimizer, 30)
    with pytest.warns(UserWarning, match="total_steps=30"):
        (trainer := trainer_of(max_epochs=2)).fit(model, Longer(), optimizers=given)
    assert (trainer.progress.step, optimizer.param_groups[0]["lr"]) == (42, 0)


@pytest.mark.parametrize("cyclic", [True, False])
def test_auto_lr_scales_a_schedules_peak_and_floor(cyclic):
    optimizer = torch.optim.SGD((model := line()).parameters(), 1e-3)
    if cyclic:
        schedule = lr_scheduler.CyclicLR(optimizer, 1e-4, 1e-3, 4, cycle_momentum=False)
    else:
        schedule = lr_scheduler.CosineAnnealingLR(optimizer, 6, eta_min=1e-4)
    trainer, rates = trainer_of(auto := AutoLR(min_lr=1e-5, max_lr=10)), []
    trainer.on("batch_start")(lambda: rates.append(optimizer.param_groups[0]["lr"]))
    given = {"optimizer": optimizer, "lr_scheduler": schedule, "interval": "step"}
    trainer.fit(model, ROWS.split(3), optimizers=given)
    assert (min(rates), max(rates)) == pytest.approx((auto.lr / 10, auto.lr))


class Columns(torch.Tensor):
    def clone(self):
        raise AttributeError("names")


@pytest.mark.parametrize(
    "batches", [ROWS.split([9, 0, 12]), ROWS.as_subclass(Columns).split(9)], ids=["empty", "kind"]
)
def test_unusual_batches_train_as_in_the_plain_loop(batches):
    torch.testing.assert_close(fitted(trainer_of(), list(batches)), plain(batches))


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_an_iterable_whose_length_raises_until_it_is_iterated():
    data = CombinedLoader({"a": DataLoader(ROWS, 7)}, "max_size_cycle")
    trainer = trainer_of(step=lambda model, batch: loss_of(model, batch[0]["a"]), max_epochs=2)
    torch.testing.assert_close(fitted(trainer, data), plain(ROWS.split(7) * 2))


def test_a_loss_that_reaches_no_parameter_is_an_error():
    trainer = trainer_of(step=lambda model, batch: loss_of(model, batch).detach().requires_grad_())
    with pytest.raises(tb.ConfigurationError, match="depends on no parameter"):
        fitted(trainer, [ROWS])


def test_parts_that_may_be_meant_not_to_train_get_one_warning_each():
    model = nn.Sequential(nn.Sequential(line(), nn.Dropout()).eval(), nn.Linear(1, 1).double())
    frozen = copy.deepcopy(model)
    with warnings.catch_warnings(record=True, action="always") as said:
        fitted(trainer_of(), ROWS.split(3), model, part=model[1])
        frozen[0].requires_grad_(False)
        fitted(trainer_of(), ROWS.split(3), frozen, part=frozen[1])
    left_out, mode = (str(warning.message) for warning in said)
    assert "No optimizer holds `0.0.weight`, `0.0.bias`" in left_out
    assert "Dropout is off in `0`" in mode
