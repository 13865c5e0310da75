import contextlib
import itertools
import json
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import trainbus as tb
from plugins.checkpoint import job
from plugins.checkpoint.job import Augmented, Stream, build
from support import (
    ROOT,
    Killed,
    Regressor,
    Scalar,
    Unsized,
    assert_same_weights,
    loader,
    network,
    plain_loop,
    run_python,
)
from trainbus_checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:'set_vital' is deprecated", "ignore:This DataLoader will create"
)


def die_after(trainer, saves):
    """End the fit abruptly once it has passed so many save points."""
    passed = itertools.count(1)

    @trainer.on("save_point")
    def kill():
        if next(passed) == saves:
            raise Killed


def with_kills(folder, data, saves, **options):
    for attempt in range(40):
        trainer, fit = build(folder, data, seed=attempt and 100 + attempt, **options)
        die_after(trainer, saves)
        with contextlib.suppress(Killed):
            return fit()
    raise AssertionError("the run made no progress")


def own_generator(kind):
    return kind(Augmented(), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(4))


class Buckets:
    def __iter__(self):
        yield from (rows.tolist() for rows in torch.randperm(22).split(4))


def endless():
    items = Augmented().items
    return (items[n % 18 : n % 18 + 4] for n in itertools.count())


DATA = {
    "shuffled": lambda: DataLoader(Augmented(), batch_size=4, shuffle=True),
    "own generator": lambda: own_generator(DataLoader),
    "workers": lambda: DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=2),
    "stream": lambda: DataLoader(Stream(), batch_size=4),
    "stream with workers": lambda: DataLoader(Stream(), batch_size=8, num_workers=2),
    "unsized": lambda: Unsized(list(loader(22))),
    "stateful": lambda: StatefulDataLoader(Augmented(), batch_size=4, shuffle=True),
    "stateful, own generator": lambda: own_generator(StatefulDataLoader),
    "stateful with workers": lambda: StatefulDataLoader(
        Augmented(), batch_size=4, shuffle=True, num_workers=2
    ),
    "stateful, own batches": lambda: StatefulDataLoader(Augmented().items, batch_sampler=Buckets()),
    "stateful stream": lambda: StatefulDataLoader(Stream(), batch_size=4),
}


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("saves", [1, 5])
def test_a_run_killed_again_and_again_equals_the_uninterrupted_one(kind, saves, tmp_path):
    options = {"every_steps": None, "every_seconds": 1e-9}  # at every save point
    assert with_kills(tmp_path, DATA[kind], saves, **options) == build(None, DATA[kind])[1]()


def test_saving_in_the_background_is_exact_too(tmp_path):
    assert with_kills(tmp_path, None, 3, background=True) == build(None)[1]()


def test_a_generator_that_spans_epochs_resumes_where_it_was(tmp_path):
    class Limit:
        def setup(self, trainer):
            trainer.limit_train_batches = 5

    assert (
        with_kills(tmp_path, endless, 3, plugins=[Limit()])
        == build(None, endless, plugins=[Limit()])[1]()
    )


def test_stopped_after_three_samples_it_resumes_with_the_other_five(tmp_path):
    seen = []
    for limit in (3, None):
        trainer = tb.Trainer([Checkpoint(tmp_path, resume=True)], max_epochs=1, max_steps=limit)
        seen.append([])
        trainer.on("batch_start")(lambda batch: seen[-1].append(batch.item()))
        trainer.fit(Scalar(), DataLoader(range(8)))
    assert seen == [[0, 1, 2], [3, 4, 5, 6, 7]]


def test_resumed_at_an_epochs_end_it_equals_the_plain_loop(tmp_path):
    for epochs in (1, 3):
        model = Regressor(torch.optim.Adam, dropout=0.3)
        tb.Trainer([Checkpoint(tmp_path, resume=True)], max_epochs=epochs).fit(
            model, loader(shuffle=True)
        )
    net = network(0.3)
    assert_same_weights(
        model, plain_loop(net, torch.optim.Adam(net.parameters()), loader(shuffle=True), 3)
    )


@pytest.mark.parametrize(("kind", "reads"), [(StatefulDataLoader, 2), (DataLoader, 3 * 4 + 2)])
def test_a_resume_loads_only_the_batches_that_check_it(kind, reads, tmp_path):
    for saves in (5, 1):
        trainer, fit = build(tmp_path, lambda: kind(Augmented(), batch_size=4, shuffle=True))
        die_after(trainer, saves)
        counting = mock.patch.object(job.random, "random", wraps=job.random.random)
        with counting as loaded, pytest.raises(Killed):
            fit()
    assert loaded.call_count == reads


def test_with_workers_the_fast_way_is_an_option(tmp_path):
    class Logged(Augmented):
        def __getitem__(self, index):
            (tmp_path / f"read-{index}").touch()
            return self.items[index]

    def data():
        return StatefulDataLoader(Logged(), batch_size=4, num_workers=1)

    trainer, fit = build(tmp_path / "run", data, epochs=1)
    die_after(trainer, 4)
    with pytest.raises(Killed):
        fit()
    for path in tmp_path.glob("read-*"):
        path.unlink()
    outcome = build(tmp_path / "run", data, epochs=1, replay_workers=False)[1]()
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("read-*")) == list(range(16, 22))
    assert outcome == build(None, data, epochs=1)[1]()


def test_persistent_workers_that_draw_nothing_are_exact_with_no_warning(tmp_path):
    def data():
        return loader(22, shuffle=True, num_workers=1, persistent_workers=True)

    assert with_kills(tmp_path, data, 4) == build(None, data)[1]()


@pytest.mark.parametrize("saves", [8, 11])  # The second epoch's first window, and its end.
def test_persistent_workers_that_draw_get_a_warning(saves, tmp_path):
    def data():
        return DataLoader(Augmented(), 4, num_workers=1, persistent_workers=True)

    with pytest.warns(UserWarning, match="not exact.*persistent_workers=False"):
        with_kills(tmp_path, data, saves)


def test_a_changed_batch_size_gets_a_warning_and_goes_on_from_the_same_sample(tmp_path):
    tb.Trainer([Checkpoint(tmp_path)], max_steps=2).fit(
        Scalar(), DataLoader(range(8), batch_size=2)
    )
    trainer, seen = tb.Trainer([Checkpoint(tmp_path, resume=True)], max_epochs=1), []
    trainer.on("batch_start")(lambda batch: seen.append(batch.tolist()))
    with pytest.warns(UserWarning, match="batch size changed from 2 to 4"):
        trainer.fit(Scalar(), DataLoader(range(8), batch_size=4))
    assert seen == [[4, 5, 6, 7]]


def test_a_stream_that_shares_the_models_random_numbers_gets_a_warning(tmp_path):
    class Sampled(Unsized):
        def __iter__(self):
            return (self.items[torch.randint(6, ()).item()] for _ in range(6))

    with pytest.warns(UserWarning, match="both draw from the global torch random stream"):
        with_kills(tmp_path, lambda: Sampled(list(loader())), 4)


@pytest.mark.cuda
def test_dropout_on_a_gpu_resumes_exactly(tmp_path):
    def train(folder, steps):
        model = Regressor(torch.optim.Adam, dropout=0.3)
        tb.Trainer([Checkpoint(folder, resume=True)], max_steps=steps).fit(
            model, loader(shuffle=True)
        )
        return model

    train(tmp_path / "a", 4)
    assert_same_weights(train(tmp_path / "a", 9), train(tmp_path / "b", 9))


def child(folder, status, **options):
    done = run_python(
        job.__file__,
        folder,
        json.dumps(options),
        status=status,
        env={"PYTHONPATH": str(ROOT / "tests")},
    )
    return json.loads(done.stdout) if status == 0 else done


def steps_in(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("*.ckpt"))


@pytest.mark.slow
def test_real_kills_in_a_step_and_in_a_write_lose_nothing(tmp_path):
    child(tmp_path, -signal.SIGKILL, send=["SIGKILL"], at=4)
    assert steps_in(tmp_path) == [2, 3]
    child(tmp_path, -signal.SIGKILL, torn=5)
    assert (steps_in(tmp_path), len(list(tmp_path.glob(".*.partial")))) == ([6, 7], 1)
    assert child(tmp_path, 0) == build(None)[1]()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "step-00000010.ckpt",
        "step-00000011.ckpt",
    ]


def test_signals_finish_the_window_save_and_exit_with_their_number(tmp_path):
    options = {"every_steps": 1000, "workers": 1, "background": True, "metric": False}
    for name, at, status, step in [
        ("SIGTERM", 2, 143, 2),
        ("SIGUSR1", 7, 138, 7),
        ("Ctrl-C", 9, 130, 8),
    ]:
        done = child(tmp_path, status, send=[name], at=at, **options)
        assert (steps_in(tmp_path)[-1], "Traceback" in done.stderr) == (step, False)

    def data():
        return DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=1)

    assert build(tmp_path, data, metric=False)[1]() == build(None, data, metric=False)[1]()


def test_a_second_ctrl_c_stops_at_once_and_earlier_handlers_come_back(tmp_path):
    def mine(*_):
        raise AssertionError

    before = signal.signal(signal.SIGTERM, mine), signal.getsignal(signal.SIGINT)
    try:
        trainer = tb.Trainer([Checkpoint(tmp_path)], max_epochs=1)
        trainer.on("batch_start")(lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(Scalar(), [[1.0]])
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (
            mine,
            before[1],
        )
    finally:
        signal.signal(signal.SIGTERM, before[0])
    assert (trainer.progress.step, steps_in(tmp_path)) == (0, [])


def test_a_first_ctrl_c_can_be_caught_as_one_and_the_fit_carried_on(tmp_path):
    trainer, model, data = tb.Trainer([Checkpoint(tmp_path)], max_epochs=1), Scalar(), [[1.0]] * 5
    trainer.on("batch_start", every=3)(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, data)
    trainer.fit(model, data)
    assert (model.w.item(), steps_in(tmp_path)) == (-5, [3, 5])


def test_training_in_a_thread_works(tmp_path):
    trainer = tb.Trainer([Checkpoint(tmp_path)], max_epochs=1)
    thread = threading.Thread(target=trainer.fit, args=(Scalar(), [[1.0]] * 2))
    thread.start()
    thread.join()
    assert steps_in(tmp_path) == [2]


def test_a_shuffle_buffer_that_shares_the_models_random_numbers_is_found_not_exact(tmp_path):
    class Buffered(Stream):
        def __iter__(self):
            rows = list(Augmented(40).items)
            while rows:
                yield rows.pop(torch.randint(len(rows), ()).item())

    with pytest.warns(UserWarning, match="not exact: .* global torch random stream"):
        with_kills(tmp_path, lambda: DataLoader(Buffered(), 4), 4, epochs=1)


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)


class Transformed(Augmented):
    def __init__(self):
        super().__init__(11)
        self.steps = [Jitter()]

    def __getitem__(self, index):
        x, y = self.items[index]
        return x + self.steps[0].rng.random(), y


def test_generators_deep_inside_a_dataset_are_saved(tmp_path):
    def data():
        return DataLoader(Transformed() + Transformed(), batch_size=4, shuffle=True)

    assert with_kills(tmp_path, data, 4) == build(None, data)[1]()


def test_gradients_gathered_by_hand_and_unfrozen_weights_are_saved(tmp_path):
    class Model(Scalar):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.v = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

        def epoch_start(self):
            if self.trainer.progress.epoch == 1:
                self.v.requires_grad_(True)

        def training_step(self, batch, batch_idx):
            self.manual_backward((self.w + self.v) * batch)
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    for saves in (7, 0):  # the first run ends after the first batch of the third epoch
        model, trainer = (
            Model(),
            tb.Trainer([Checkpoint(tmp_path, every_seconds=1e-9, resume=True)], max_epochs=3),
        )
        die_after(trainer, saves)
        with contextlib.suppress(Killed):
            trainer.fit(model, [1, 10], optimizers=torch.optim.SGD([model.w, model.v], lr=1.0))
    assert (model.w.item(), model.v.item()) == (-33, -22)


def test_a_samplers_state_that_the_loader_does_not_save_gets_a_warning(tmp_path):
    class Rotating(list):
        def __iter__(self):
            self.append(self.pop(0))
            return super().__iter__()

    with pytest.warns(UserWarning, match="not exact.*`loader.sampler.0`"):
        with_kills(tmp_path, lambda: loader(22, sampler=Rotating(range(22))), 8)
