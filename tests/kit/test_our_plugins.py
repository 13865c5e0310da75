"""Each plugin of this repository passes `check_plugin`."""

import tomllib
from importlib import metadata

import optuna
import pytest

import trainbus as tb
from ranks import Ranks
from support import ROOT
from trainbus.testing import check_plugin

# By entry point: a function from the plugin's class to an instance, or why it cannot be checked.
FACTORIES = {
    "accumulate": lambda kind: kind({0: 3, 1: 2}),
    "auto-lr": lambda kind: kind(min_lr=1e-3, steps=15),
    "checkpoint": lambda kind: kind("run", every_steps=4, resume=True),
    "clip-gradients": lambda kind: kind(norm=0.5, value=0.3),
    "compile": lambda kind: kind(backend="eager"),
    "deepspeed": "it trains only float32, and the kit's model is float64; see its own tests",
    "fast-loader": lambda kind: kind(),
    "fsdp": lambda kind: kind(),
    "fused-optimizer": lambda kind: kind(),
    "huggingface": "it needs a transformers model; its own tests use `check_resume`",
    "samples": "it needs a transformers model; its own tests show that it leaves no trace",
    "share-prefixes": "it needs a transformers model; its own tests resume it",
    "sanity-check": lambda kind: kind(),
    "lightning": "it is a trainer, and not listed in one",
    "lockstep": "it is a part of other plugins",
    "profile": lambda kind: kind(),
    "zero": lambda kind: kind(),
    "csv-log": lambda kind: kind("run"),
    "ddp": lambda kind: kind(),
    "early-stopping": lambda kind: kind("val_loss", min_delta=0.05, patience=2),
    "json-log": lambda kind: kind("run"),
    "loss-weight": "it refuses the kit's manual optimization; see its own tests",
    "metrics": lambda kind: kind(),
    # The kit's weights are not counts of rows, so the check would rightly refuse them.
    "micro-batch": lambda kind: kind(2, check=False),
    "regroup": lambda kind: kind(lambda batch: batch[0].isfinite()),
    "mlflow": "each run starts a process; its own tests resume it",
    "wandb": "each run starts a process; its own tests resume it",
    "optuna": lambda kind: kind(optuna.create_study().ask(), "val_loss"),
    "resume": lambda kind: kind(),
    "run-record": lambda kind: kind("run"),
    "optim": lambda kind: kind(),
    "precision": lambda kind: kind("fp16", growth_interval=2),
    "progress": lambda kind: kind(),
    "skip-non-finite": lambda kind: kind(),
    "tensorboard": lambda kind: kind("run"),
    "time-limit": lambda kind: kind(3600),
    "weight-average": lambda kind: kind(0.5),
}
# A process group must not outlive its test in this process, so these get another, of one rank.
IN_A_GROUP = {"ddp", "fsdp", "zero"}


@pytest.fixture(scope="module")
def lone_rank():
    group = Ranks(1)
    yield group
    group.close()


def test_every_plugin_has_a_row():
    ours = set()
    for file in ROOT.glob("plugins/*/pyproject.toml"):
        groups = tomllib.loads(file.read_text())["project"]["entry-points"]
        ours |= groups.get("trainbus.plugins", {}).keys()
    assert ours == FACTORIES.keys()
    assert ours <= metadata.entry_points(group="trainbus.plugins").names, "reinstall trainbus"


# On so tiny a model the finder has doubts about its curve.
@pytest.mark.filterwarnings("ignore:The loss was still falling")
@pytest.mark.filterwarnings("ignore:.* runs unfused")
@pytest.mark.parametrize("name", [name for name, row in FACTORIES.items() if callable(row)])
def test_the_plugin_keeps_the_counters_and_resumes_exactly(name, lone_rank):
    def check(_rank=None):
        check_plugin(lambda: FACTORIES[name](tb.load_plugin(name)), examples=3)

    if name in IN_A_GROUP:
        lone_rank(check)
    else:
        check()
