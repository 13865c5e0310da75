import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader

import trainbus as tb
from support import Regressor, Unsized, batches, dataset, loader
from trainbus.testing import check_resume
from trainbus_checkpoint import Checkpoint


def job(model=lambda: Regressor(torch.optim.Adam, dropout=0.3), data=None):
    data = data or (lambda: DataLoader(dataset(12), 4, shuffle=True))
    return lambda: (tb.Trainer(max_epochs=2), model(), data(), loader(4))


def test_a_sound_job_passes_and_leaves_the_random_streams_alone():
    before = random.getstate()
    check_resume(job())
    assert random.getstate() == before


def test_a_models_unsaved_state_is_named_by_the_first_loss_that_differs():
    class Ramping(Regressor):
        def __init__(self):
            super().__init__()
            self.weights = itertools.count(1)

        def training_step(self, batch):
            return super().training_step(batch) * next(self.weights)

    with pytest.raises(AssertionError, match=r"step 1 .* loss of batch 1 of epoch 0.*extra_state"):
        check_resume(job(model=Ramping))


def test_a_loaders_unsaved_state_is_named_by_the_first_batch_that_differs():
    class Rotating(Unsized):
        def __init__(self, items):
            self.items, self.turns = items, iter(range(1, 99))

        def __iter__(self):
            turn = next(self.turns) % 3
            return iter([*self.items[turn:], *self.items[:turn]])

    with pytest.raises(AssertionError, match=r"step 4 .* batch 1 of epoch 1 holds other data"):
        check_resume(job(data=lambda: Rotating(batches(3))), at_steps=[1, 4])


def test_a_job_that_cannot_be_repeated_is_told_so():
    noise = random.Random()
    with pytest.raises(AssertionError, match="Two runs from one seed differ"):
        check_resume(job(data=lambda: [(x + noise.random(), y) for x, y in batches(2)]))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (3, {}, "Pass a function"),
        (Regressor, {}, "It must return"),
        (lambda: (tb.Trainer([Checkpoint("a")]), None, None), {}, "Leave `Checkpoint` out"),
        (job(), {"at_steps": [60]}, "from 1 to 6"),
    ],
)
def test_bad_input_is_refused(build, options, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        check_resume(build, **options)
