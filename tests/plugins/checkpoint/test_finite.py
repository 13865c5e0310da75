import contextlib
import math

import pytest
import torch
from torch import nn

import trainbus as tb
from support import Scalar
from trainbus.weights import FiniteCheck
from trainbus_checkpoint import Checkpoint

INF, NAN = math.inf, math.nan
causal = nn.Transformer.generate_square_subsequent_mask


@contextlib.contextmanager
def refused(reason):
    """Each save that is refused warns, and the fit raises because its last one was."""
    with pytest.warns(UserWarning, match=reason), pytest.raises(FloatingPointError, match=reason):
        yield


def saved_steps(folder, first, later, persistent=True):
    """Train two steps. The buffer is `first` at the start, and `later` from the second step on."""
    model = Scalar()
    model.register_buffer("held", first, persistent=persistent)
    trainer = tb.Trainer([Checkpoint(folder, every_steps=1)], max_epochs=1)
    trainer.on("step_end", every=2)(lambda: setattr(model, "held", later))
    trainer.fit(model, [[1.0]] * 2)
    return sorted(int(path.stem[5:]) for path in folder.glob("*.ckpt"))


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (None, causal(3)),
        (torch.empty(0), causal(3) + torch.rand(3, 3)),
        (causal(1), causal(4)),
        (causal(2), causal(4)),
        (torch.zeros(3, 3), causal(3)),
        (torch.tensor(INF), torch.tensor(INF)),
    ],
)
def test_a_mask_does_not_block_a_save(first, later, persistent, tmp_path):
    assert saved_steps(tmp_path, first, later, persistent) == [1, 2]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (None, torch.tensor([NAN])),
        (causal(2), causal(2) * 0),
        (torch.ones(2), torch.tensor([1, INF])),
        (torch.zeros(2), torch.tensor([0.3, -INF])),
        (torch.zeros(()), torch.tensor(-INF)),
        (None, torch.tensor([1, NAN]).to(torch.float8_e4m3fn)),
        (None, torch.tensor([1, INF]).to(torch.float8_e5m2)),
        (None, torch.tensor([complex(1, NAN)]).conj()),
        (None, torch.tensor([0, NAN]).to_sparse()),
    ],
)
def test_a_nan_or_an_overflow_blocks_it(first, later, tmp_path):
    with refused("held is not finite"):
        saved_steps(tmp_path, first, later)
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["step-00000001.ckpt"]


@pytest.mark.parametrize(
    "dtype",
    ["float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "uint16", "cfloat"],
)
def test_odd_dtypes_are_saved(dtype, tmp_path):
    held = torch.ones(8, dtype=torch.uint8).view(getattr(torch, dtype))
    assert saved_steps(tmp_path, held, held) == [1, 2]


def test_the_check_reads_from_the_device_once(tmp_path):
    reads = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "item", "__bool__", "__float__", "cpu"):
                reads.append(function.__name__)
            return function(*args, **(kwargs or {}))

    model = nn.Sequential(nn.Linear(2, 2).half(), nn.BatchNorm1d(2), nn.Linear(2, 2).double())
    model[1].running_var[0] = INF
    with Counting():
        assert FiniteCheck().spoilt(dict(model.named_parameters()), model) == ["1.running_var"]
    assert reads == ["tolist"]
