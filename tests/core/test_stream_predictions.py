"""Predictions as a stream."""

import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from trainbus_distributed import FSDP


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5))


def test_it_yields_what_predict_returns_and_leaves_the_callers_grad_mode():
    model, trainer, data = network(), tb.Trainer(), list(torch.randn(3, 4, 2))
    expected = trainer.predict(model, data)
    for found, wanted in zip(trainer.stream_predictions(model, data), expected, strict=True):
        assert torch.equal(found, wanted)
        assert torch.is_grad_enabled()
        assert not found.requires_grad
    named = trainer.stream_predictions(model, {"a": data[:2], "b": data[:1]})
    assert [name for name, _ in named] == ["a", "a", "b"]


def test_endless_data_keeps_no_old_output_and_a_break_ends_the_run_normally():
    model, trainer, earlier, ends = network(), tb.Trainer(), [], []
    trainer.on("evaluation_end")(lambda stage: ends.append(stage))
    trainer.on("teardown")(lambda error: ends.append(error))
    for output in trainer.stream_predictions(model, (torch.ones(2) for _ in itertools.count())):
        assert not any(reference() is not None for reference in earlier)
        earlier.append(weakref.ref(output))
        if len(earlier) == 5:
            break
    assert (ends, trainer.stage, model.training) == (["predict", None], None, True)


def test_an_error_in_the_step_ends_the_run():
    trainer = tb.Trainer()
    with pytest.raises(RuntimeError, match="shapes"):
        next(trainer.stream_predictions(network(), [torch.ones(1, 5)]))
    with pytest.raises(tb.ConfigurationError, match="predict"):
        next(trainer.stream_predictions(network(), iter([])))
    assert trainer.stage is None


def test_each_rank_yields_its_share_and_one_may_stop_early(pair):
    rows = torch.randn(5, 2)

    def run(rank):
        model, trainer = network(), tb.Trainer([FSDP(timeout=60)])
        whole = list(trainer.stream_predictions(model, DataLoader(rows)))
        stream = trainer.stream_predictions(model, DataLoader(rows))
        some = list(itertools.islice(stream, 3 - 2 * rank))
        stream.close()
        return torch.cat(whole), len(some)

    (first, second), expected = pair(run), network().eval()(rows).detach()
    torch.testing.assert_close((first[0], second[0]), (expected[::2], expected[1::2]))
    assert (first[1], second[1]) == (3, 1)
