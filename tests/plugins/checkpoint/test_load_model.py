"""`save_hyperparameters`, and a model that is built again from its checkpoint."""

import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import trainbus as tb
from support import Regressor, assert_same_weights, batches
from trainbus_checkpoint import Checkpoint, load_model


class Base(Regressor):
    def __init__(self, width, sizes=(1,), **options):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, self.hparams.width), nn.Linear(width, 1))


class Doubled(Base):
    def __init__(self, width, *, note="a"):
        super().__init__(2 * width)


def saved(model, folder):
    tb.Trainer([Checkpoint(folder)], max_epochs=1).fit(model, batches(2))
    return model


def test_the_arguments_come_back_with_their_types(tmp_path):
    options = {"sizes": (2, 3), "where": Path("a"), "dtype": torch.float16, "pad_token": "<pad>"}
    model = saved(Base(5, **options), tmp_path)
    again = load_model(Base, tmp_path)
    assert again.hparams == {"width": 5, **options}
    assert not again.training
    assert_same_weights(again, model)
    assert load_model(Base, tmp_path, sizes=[9]).hparams.sizes == [9]


def test_a_subclass_is_built_with_its_own_arguments_and_its_base_reads_its_own(tmp_path):
    model = saved(Doubled(3, note="b"), tmp_path)
    assert model.hparams == {"width": 6, "sizes": (1,), "note": "b"}
    assert_same_weights(load_model(Doubled, tmp_path), model)


@pytest.mark.parametrize(
    "argument", [{"body": nn.ReLU()}, {"api_key": "hunter2"}, {"url": ["s3://a:hunter2@b/c"]}]
)
def test_an_object_or_a_credential_is_left_out_and_asked_for(tmp_path, argument):
    model = saved(Base(5, **argument), tmp_path)
    assert b"hunter2" not in next(tmp_path.glob("*.ckpt")).read_bytes()
    with pytest.raises(tb.ConfigurationError, match=f"Give it again.*{next(iter(argument))}="):
        load_model(Base, tmp_path)
    assert_same_weights(load_model(Base, tmp_path, **argument), model)


def test_a_checkpoint_without_arguments_says_what_to_give(tmp_path):
    model = saved(Regressor(), tmp_path)
    assert_same_weights(load_model(Regressor, tmp_path), model)
    with pytest.raises(tb.ConfigurationError, match=r"'width'.*save_hyperparameters"):
        load_model(Base, tmp_path)
    with pytest.raises(tb.ConfigurationError, match="call `load_weights`"):
        load_model(model, tmp_path)


def test_a_dataclass_may_call_it_after_its_constructor_and_copies_keep_the_values():
    @dataclasses.dataclass(eq=False)
    class Data(tb.Module):
        width: int
        secret: str = "x"

        def __post_init__(self):
            super().__init__()
            self.save_hyperparameters(ignore=["secret"])

    assert copy.deepcopy(Data(3)).hparams == {"width": 3}
    assert pickle.loads(pickle.dumps(Base(2).hparams)).width == 2


def test_a_call_outside_the_constructor_or_a_wrong_name_is_refused():
    class Typo(tb.Module):
        def __init__(self, backbone):
            super().__init__()
            self.save_hyperparameters(ignore="backbon")

    with pytest.raises(tb.ConfigurationError, match="running `__init__`"):
        Regressor().save_hyperparameters()
    with pytest.raises(tb.ConfigurationError, match=r"'backbon'.*\['backbone'\]"):
        Typo(None)
