"""What a resume or a second fit does when the script has changed."""

import contextlib
import functools

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim import lr_scheduler as schedules
from torch.utils import data as td

import trainbus as tb
from plugins.resume.scripts import notices_of, rates_of, trainer_of
from support import Regressor, Scalar, assert_same_weights, batches, dataset, network, plain_loop
from trainbus_checkpoint import Checkpoint
from trainbus_lrfind import AutoLR
from trainbus_metrics import EarlyStopping
from trainbus_optim import ClipGradients
from trainbus_report import RunRecord

DATA = batches(4)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (torch.optim.SGD, {"lr": 0.05}),
        (functools.partial(torch.optim.SGD, momentum=0.9), {"nesterov": True}),
        (torch.optim.Adam, {"betas": (0.5, 0.9), "weight_decay": 0.1}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.RMSprop, {"momentum": 0.5}),
    ],
)
def test_a_changed_option_is_used_and_said_once(kind, change, tmp_path):
    said = []
    for epochs, options in ((1, {}), (2, change), (3, change)):
        said.append(notices_of(trainer := trainer_of(tmp_path, max_epochs=epochs)))
        trainer.fit(model := Regressor(functools.partial(kind, **options)), DATA)
    net = network()
    plain_loop(net, optimizer := kind(net.parameters()), DATA)
    optimizer.param_groups[0].update(change)
    for parameter, slots in optimizer.state.items():
        for name in ("max_exp_avg_sq", "momentum_buffer"):
            slots.setdefault(name, torch.zeros_like(parameter))
    assert_same_weights(model, plain_loop(net, optimizer, DATA, 2))
    assert [sum(f"{min(change)} changed" in text for text in each) for each in said] == [0, 1, 0]


class Flat(Scalar):
    def __init__(self, **options):
        super().__init__()
        self.options = {"lr": 1.0, "patience": 0, "weight_decay": 0.0} | options

    def validation_step(self):
        self.log("val_loss", 1.0)

    def configure_optimizers(self):
        lr, patience, decay = self.options.values()
        optimizer = torch.optim.SGD([self.w], lr, weight_decay=decay)
        plateau = schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"weight_decay": 0.1}, [0.25, 0.125, 0.0625]),
        ({"patience": 1}, [0.25, 0.25, 0.125]),
        ({"lr": 8.0}, [8.0, 4.0, 2.0]),
    ],
)
def test_a_plateaus_cuts_stay_unless_the_rate_is_changed(change, expected, tmp_path):
    trainer_of(tmp_path, max_epochs=3).fit(Flat(), [1.0], [0])
    rates = rates_of(trainer := trainer_of(tmp_path, max_epochs=6))
    trainer.fit(Flat(**change), [1.0], [0])
    assert rates == [[rate] for rate in expected]


class Falling(Scalar):
    """Its rate falls to 0 at the run's end, or after `length` steps."""

    def __init__(self, length=None, kind="linear"):
        super().__init__()
        self.length, self.kind, self.lr = length, kind, 1.0

    def configure_optimizers(self):
        optimizer, steps = (
            torch.optim.SGD([self.w], self.lr),
            self.length or self.trainer.total_steps,
        )
        scheduler = {
            "linear": lambda: schedules.LambdaLR(optimizer, lambda n: max(0, 1 - n / steps)),
            "cosine": lambda: schedules.CosineAnnealingLR(optimizer, steps),
            "cycle": lambda: schedules.OneCycleLR(optimizer, 1.0, total_steps=steps),
        }[self.kind]()
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "interval": "step"}


def made_longer(how, folder, build, stop_at=None):
    trainer, model = trainer_of(folder, max_epochs=1), build()
    trainer.on("step_end")(lambda: trainer.stop() if trainer.progress.step == stop_at else None)
    trainer.fit(model, [1.0] * 4)
    if how == "resume":
        trainer, model = trainer_of(folder), build()
    trainer.max_epochs, rates = 2, rates_of(trainer)
    trainer.fit(model, [1.0] * 4)
    return rates


@pytest.mark.parametrize("how", ["resume", "second fit"])
@pytest.mark.parametrize("kind", ["linear", "cosine", "cycle"])
def test_a_longer_run_gets_the_schedule_of_its_new_length(how, kind, tmp_path):
    expected = rates_of(whole := tb.Trainer(max_epochs=2))
    whole.fit(Falling(kind=kind), [1.0] * 4)
    assert made_longer(how, tmp_path, lambda: Falling(kind=kind)) == expected[4:]


@pytest.mark.parametrize("stop_at", [None, 2])
@pytest.mark.parametrize("how", ["resume", "second fit"])
@pytest.mark.parametrize("kind", ["linear", "cosine", "cycle"])
def test_a_longer_run_whose_schedule_ends_at_the_old_end_is_refused(how, kind, stop_at, tmp_path):
    with pytest.raises(tb.ConfigurationError, match=r"over at the old end.*total_steps"):
        made_longer(how, tmp_path, lambda: Falling(4, kind), stop_at)


@pytest.mark.parametrize("how", ["resume", "second fit"])
def test_a_schedule_that_is_long_enough_just_goes_on(how, tmp_path):
    assert made_longer(how, tmp_path, lambda: Falling(8)) == [[0.5], [0.375], [0.25], [0.125]]


def test_a_second_fit_keeps_the_optimizer_objects_unless_the_model_asks_for_others():
    trainer, model = tb.Trainer(max_epochs=1), Falling(16)
    trainer.fit(model, [1.0] * 4)
    first, rates, trainer.max_epochs = trainer.optimizers[0], rates_of(trainer), 2
    trainer.fit(model, [1.0] * 4)
    assert trainer.optimizers[0] is first
    model.lr, trainer.max_steps, trainer.max_epochs = 4.0, 9, 3
    trainer.fit(model, [1.0] * 4)
    assert rates[-1] == [4.0 * (1 - 8 / 16)]


@pytest.mark.filterwarnings("ignore:The loss was still falling")
def test_a_longer_schedule_starts_from_the_rate_that_was_found(tmp_path):
    for epochs in (1, 2):
        finder = AutoLR(min_lr=1e-3, max_lr=0.1, steps=20, method="minimum")
        rates = rates_of(trainer := trainer_of(tmp_path, finder, max_epochs=epochs))
        trainer.fit(Falling(), [1.0] * 4)
    assert rates[0] == [pytest.approx(finder.lr / 2)]
    assert finder.lr < 0.1


def test_layers_that_are_unfrozen_between_fits_train_and_the_others_keep_their_moments():
    def adam(parameters):
        return torch.optim.Adam([p for p in parameters if p.requires_grad], 0.1)

    trainer, model, net = tb.Trainer(max_epochs=1), Regressor(adam), network()
    for each in (model.net, net):
        each[0].requires_grad_(False)
    trainer.fit(model, DATA)
    plain_loop(net, optimizer := adam(net.parameters()), DATA)
    optimizer.add_param_group({"params": net[0].requires_grad_(True).parameters()})
    trainer.max_epochs = 2
    trainer.fit(model.requires_grad_(True), DATA)
    assert_same_weights(model, plain_loop(net, optimizer, DATA))


class Penalized(Flat):
    def __init__(self, penalty=0, folder="a/b"):
        super().__init__()
        self.save_hyperparameters()


FINISHED = {
    "penalty changed from 0 to 1": {"model": lambda: Penalized(1)},
    "lr changed from 1.0 to 2.0": {"model": lambda: Flat(lr=2.0)},
    "fold changed from 0 to 1": {"fold": 1},
    "norm changed from 1.0 to 2.0": {"norm": 2.0},
}


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("message", FINISHED)
def test_a_finished_run_is_not_given_out_under_other_values(message, early, tmp_path):
    def start(model=Penalized, fold=0, norm=1.0):
        plugins = [RunRecord(tmp_path, hyperparameters={"fold": fold}), ClipGradients(norm=norm)]
        plugins += [EarlyStopping("val_loss", patience=1)] * early
        return trainer_of(tmp_path, *plugins, max_epochs=3).fit(model(), [1.0], [0])

    first = start()
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(tb.ConfigurationError, match=f"is finished.*{message}.*another folder"):
        start(**FINISHED[message])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    assert start(lambda: Penalized(folder="c/d")) == first


def test_a_second_model_is_not_given_the_first_ones_run(tmp_path):
    (trainer := trainer_of(tmp_path, max_epochs=1)).fit(Regressor(), DATA)
    with pytest.raises(tb.ConfigurationError, match="a folder of its own"):
        trainer.fit(Regressor(), DATA)


class Files(td.Dataset):
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return float(self.names[index].rpartition("/")[2])


class Wrapper(td.Dataset):
    def __init__(self, inner, read=lambda inner, index: inner[index]):
        self.inner, self.read = inner, read

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.read(self.inner, index)


VALUES = torch.arange(40.0).sin()
TABLE = functools.cache(lambda: datasets.Dataset.from_dict({"x": VALUES.tolist()}))
HOLDERS = {
    "subset": lambda rows: td.Subset(Wrapper(range(40)), rows),
    "wrapped subset": lambda rows: Wrapper(td.Subset(VALUES, rows)),
    "tensor": lambda rows: Wrapper(td.TensorDataset(VALUES[rows]), lambda d, i: d[i][0]),
    "array": lambda rows: Wrapper(VALUES.numpy()[rows]),
    "files": lambda rows: Files([f"/data/{row}" for row in rows]),
    "joined": lambda rows: td.ConcatDataset([td.Subset(VALUES, rows), Wrapper(VALUES)]),
    "table": lambda rows: Wrapper(TABLE().select(rows), lambda d, i: d[i]["x"]),
    "frame": lambda rows: Wrapper(pd.DataFrame({"x": VALUES}).iloc[rows], lambda d, i: d.x.iloc[i]),
}
LOADERS = {name: lambda r, kind=kind: td.DataLoader(kind(r), 8) for name, kind in HOLDERS.items()}
LOADERS["sampler"] = lambda rows: td.DataLoader(VALUES, 8, sampler=td.SubsetRandomSampler(rows))
LOADERS["list"] = lambda rows: [VALUES[row] for row in rows]


def split(seed):
    return np.random.default_rng(seed).permutation(40)[:32].tolist()


@pytest.mark.parametrize("kind", LOADERS)
def test_another_split_is_refused_unless_it_is_meant_and_another_order_is_not(kind, tmp_path):
    def start(rows, epochs, **saving):
        trainer = trainer_of(tmp_path, max_epochs=epochs, saving={"every_steps": None, **saving})
        trainer.fit(Scalar(), LOADERS[kind](rows))
        return trainer.progress.epoch

    start(split(0), 1)
    assert start(split(0)[::-1], 2) == 2
    with pytest.raises(tb.ConfigurationError, match=r"not the saved run's.*new_data=True"):
        start(split(1), 3)
    with pytest.raises(tb.ConfigurationError, match=r"is finished.*other data"):
        start(split(1), 2, new_data=True)
    assert start(split(1), 3, new_data=True) == 3
    assert start(split(1), 4) == 4


SAME_DATA = {
    "augmented with no seed": lambda start: Wrapper(
        VALUES, lambda values, index: values[index] + np.random.default_rng().random()
    ),
    "in another folder": lambda start: Files([f"/scratch/{start}/{row}" for row in range(40)]),
    "rounded otherwise": lambda start: Wrapper(VALUES.half().float() if start else VALUES),
}


@pytest.mark.parametrize("kind", SAME_DATA)
def test_the_same_data_never_stops_a_job(kind, tmp_path):
    for start, steps in enumerate((3, 9)):
        trainer = trainer_of(tmp_path, max_steps=steps)
        inexact = start and kind != "in another folder"
        with pytest.warns(UserWarning, match="not exact") if inexact else contextlib.nullcontext():
            trainer.fit(Scalar(), td.DataLoader(SAME_DATA[kind](start), 8, shuffle=True))
    assert trainer.progress.step == 9


def test_a_refusal_of_the_data_leaves_the_model_as_it_was(tmp_path):
    tb.Trainer([Checkpoint(tmp_path)], max_epochs=1).fit(Regressor(), td.DataLoader(dataset(), 4))
    with pytest.raises(tb.ConfigurationError, match="holds other values"):
        trainer_of(tmp_path, max_epochs=2).fit(model := Regressor(), td.DataLoader(dataset(24, 2)))
    assert_same_weights(model, network())


@pytest.mark.parametrize("keys", [["a", "b"], [(0, 1), (1, 0)], [70, 90]], ids=str)
def test_data_with_any_kind_of_key_resumes(keys, tmp_path):
    class Keyed(td.Dataset):
        def __init__(self):
            self.values = torch.ones(2)

        def __len__(self):
            return 2

        def __getitem__(self, key):
            return 1.0

    for epochs in (1, 2):
        data = td.DataLoader(td.Subset(Keyed(), keys))
        trainer_of(tmp_path, max_epochs=epochs).fit(model := Scalar(), data)
    assert model.w.item() == -4
