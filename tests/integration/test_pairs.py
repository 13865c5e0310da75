"""Every pair of our plugins trains to the plain loop's weights in both orders, or is refused."""

import itertools
import tomllib
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.distributed.sharded import Model, rows, whole
from support import ROOT

# By entry point: a function from the plugin's class and a folder to an instance.
PLUGINS = {
    "accumulate": lambda kind, folder: kind(2),
    "auto-lr": lambda kind, folder: kind(min_lr=1e-3, steps=14),
    "checkpoint": lambda kind, folder: kind(folder, every_steps=3),
    "clip-gradients": lambda kind, folder: kind(norm=0.1),
    "compile": lambda kind, folder: kind(backend="eager"),
    "csv-log": lambda kind, folder: kind(folder),
    "early-stopping": lambda kind, folder: kind("val_loss"),
    "fast-loader": lambda kind, folder: kind(),
    "fused-optimizer": lambda kind, folder: kind(),
    "json-log": lambda kind, folder: kind(folder),
    "loss-weight": lambda kind, folder: kind(lambda batch: len(batch[0])),
    "metrics": lambda kind, folder: kind(),
    "micro-batch": lambda kind, folder: kind(2),
    "mlflow": lambda kind, folder: kind(f"sqlite:///{folder.parent}/mlflow.db"),
    "optuna": lambda kind, folder: kind(
        pytest.importorskip("optuna").create_study().ask(), "val_loss"
    ),
    "run-record": lambda kind, folder: kind(folder),
    "wandb": lambda kind, folder: kind(mode="offline", directory=folder),
    "optim": lambda kind, folder: kind(),
    "precision": lambda kind, folder: kind("bf16"),
    "profile": lambda kind, folder: kind(),
    "progress": lambda kind, folder: kind(),
    "regroup": lambda kind, folder: kind(lambda batch: batch[0].isfinite()),
    "sanity-check": lambda kind, folder: kind(),
    "skip-non-finite": lambda kind, folder: kind(),
    "tensorboard": lambda kind, folder: kind(folder),
    "time-limit": lambda kind, folder: kind(3600),
    "weight-average": lambda kind, folder: kind(0.5),
}
STRATEGIES = dict.fromkeys(
    ("ddp", "zero", "fsdp", "deepspeed"), lambda kind, folder: kind(timeout=60)
)
NOT_LISTED = {"lightning", "lockstep"}  # a trainer, and a part of other plugins
NOT_LISTED |= {"resume"}  # It is in every pair.
# These need a transformers model, and have pairs in their own tests.
NOT_LISTED |= {"huggingface", "samples", "share-prefixes"}
REFUSED = {
    frozenset({"sanity-check", "deepspeed"}),
    *map(frozenset, itertools.combinations(STRATEGIES, 2)),
    frozenset({"auto-lr", "fsdp"}),
    frozenset({"fused-optimizer", "deepspeed"}),
    frozenset({"auto-lr", "deepspeed"}),
    frozenset({"micro-batch", "deepspeed"}),
    frozenset({"regroup", "deepspeed"}),
    frozenset({"skip-non-finite", "deepspeed"}),
}
BATCHING = {"fast-loader", "micro-batch", "regroup"}
TRACKERS = {"mlflow", "wandb"}
LATER = {
    *BATCHING,
    "json-log",
    "loss-weight",
    "optuna",
    "profile",
    "run-record",
    "tensorboard",
    "time-limit",
}
LATER |= {"fsdp", "zero"}
"""Most pairs with one of these run only among the slow tests."""
DATA = rows(24, torch.float32)


def test_every_plugin_takes_part():
    files = (tomllib.loads(file.read_text()) for file in ROOT.glob("plugins/*/pyproject.toml"))
    ours = {
        name
        for file in files
        for name in file["project"]["entry-points"].get("trainbus.plugins", ())
    }
    assert ours == {*PLUGINS, *STRATEGIES, *NOT_LISTED}


def train(names, folder, ranks):
    """Return the weights and the rate that was used, or the refusal."""
    model = Model(torch.float32)
    plugins = [{**PLUGINS, **STRATEGIES}[name](tb.load_plugin(name), folder) for name in names]
    if "compile" in names:
        torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loss was still falling|The (curve|loss|sweep)")
        trainer = None
        try:
            trainer = tb.Trainer(plugins, max_epochs=2)
            trainer.fit(model, DataLoader(DATA, 4 // ranks), DataLoader(DATA, 12))
        except tb.ConfigurationError as error:
            assert trainer is None or trainer.progress.batches.ready == 0
            return str(error)
    return whole(model), trainer.optimizers[0].param_groups[0]["lr"]


def plain(names, rate):
    model = Model(torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), rate if "auto-lr" in names else 0.05, eps=0.1)
    factor = 2 if "accumulate" in names else 1
    # In the smallest parts that any pair uses, since bf16 rounds each part's gradient.
    for x, y in [*DataLoader(DATA, 4 * factor)] * 2:
        optimizer.zero_grad()
        size = 2 if {*STRATEGIES, "micro-batch"} & {*names} else 4
        for part in zip(x.split(size), y.split(size), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled="precision" in names):
                loss = model.loss(part)
            (loss / (len(x) // size)).backward()
        if "clip-gradients" in names:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return whole(model)


def cases():
    for names in itertools.combinations([*PLUGINS, *STRATEGIES], 2):
        marks = pytest.mark.deepspeed if "deepspeed" in names else ()
        if TRACKERS & {*names}:
            marks = [pytest.mark.trackers, *filter(None, [marks])]
        if not marks and LATER & {*names} and not {*names} <= {*BATCHING, "precision"}:
            marks = pytest.mark.slow
        yield pytest.param(names, id="+".join(names), marks=marks)


@pytest.mark.parametrize("names", list(cases()))
def test_a_pair_trains_correctly_in_either_order_or_is_refused_clearly(names, pair, tmp_path):
    def both(ranks):
        return [train(names[::order], tmp_path / str(order), ranks) for order in (1, -1)]

    first, second = pair(lambda rank: both(2))[0] if STRATEGIES.keys() & names else both(1)
    if frozenset(names) in REFUSED:
        for said in (first, second):
            assert all(name in said.replace("learning-rate finder", "auto-lr") for name in names), (
                said
            )
        return
    assert not isinstance(first, str), first
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], plain(names, first[1]), rtol=0, atol=1e-5)
