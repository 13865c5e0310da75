"""Each plugin in examples/techniques against a plain loop, and through `check_plugin`."""

import ast
import contextlib
import re
import warnings

import pytest
import torch
from techniques.batch_ramp import BatchRamp
from techniques.curriculum import LengthCurriculum
from techniques.distillation import Distillation
from techniques.local_sgd import LocalSGD
from techniques.mixup import Mixup
from techniques.noise_scale import NoiseScale
from techniques.pruning import MagnitudePruning
from techniques.rollback import Rollback
from techniques.sharpness_aware import SharpnessAware
from techniques.token_budget import TokenBudget
from techniques.unfreezing import GradualUnfreezing
from techniques.weight_averaging import StochasticWeightAveraging

import technique_loops as plain
import trainbus as tb
from support import ROOT, Killed, Manual, Regressor, assert_same_weights, batches
from trainbus.testing import check_plugin
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import DDP, FSDP
from trainbus_precision import Precision

PLUGINS = {
    "mixup": lambda: Mixup(0.4),
    "distillation": lambda: Distillation(plain.network(seed=7), weight=3.0),
    "pruning": lambda: MagnitudePruning(0.5, steps=5, every=2),
    "curriculum": lambda: LengthCurriculum(1, 5, steps=5, fields=[0]),
    "sharpness_aware": lambda: SharpnessAware(0.3),
    "token_budget": lambda: TokenBudget(44, plain.tokens),
    "batch_ramp": lambda: BatchRamp(1, 3, steps=4),
    "noise_scale": NoiseScale,
    "unfreezing": lambda: GradualUnfreezing(["net.5", "net.0"], every=2, factor=0.5),
    "weight_averaging": lambda: StochasticWeightAveraging(plain.data(), start=2, every=2),
    "rollback": lambda: Rollback(every=4),
    "local_sgd": lambda: LocalSGD(every=4, start=1),
}


def each(*quick):
    """Run a test for each plugin. Only those that are named are in the default run."""
    cases = [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in PLUGINS]
    return pytest.mark.parametrize("name", cases)


def fit(name, folder, accumulate, bf16, rank=0, ranks=1, kill_at=None, **limits):
    """Return the model as `load_weights` gives it, the trained one, and the metrics."""
    plugins = [Checkpoint(folder, every_steps=kill_at, resume=True), PLUGINS[name]()]
    plugins += [Accumulate(accumulate)] * (accumulate > 1) + [Precision("bf16")] * bf16
    trainer = tb.Trainer(plugins + [DDP(timeout=60)] * (ranks > 1), max_epochs=2, **limits)
    model, loaded = (plain.Classifier(norm=name == "weight_averaging") for _ in range(2))

    @trainer.on("save_point")
    def kill():
        if trainer.progress.step == kill_at:
            raise Killed

    tb.seed_everything(rank)
    with warnings.catch_warnings(), contextlib.suppress(Killed):
        warnings.filterwarnings("ignore", "BatchNorm sees only")
        trainer.fit(model, plain.data(rank, spike=name == "rollback"))
    trainer.barrier()
    load_weights(loaded, folder)
    trainer.barrier()
    return loaded, model, trainer.metrics


def compare(name, folder, accumulate, bf16, rank=0, ranks=1):
    """Hold a whole run to the plain loop, and a killed and a lengthened one to the whole run."""
    accumulate = 1 if name in ("batch_ramp", "token_budget") else accumulate  # They do it.
    net = plain.network(norm=name == "weight_averaging")
    loop = plain.Loop(net, plain.data(rank, spike=name == "rollback"), accumulate, bf16, ranks)
    tb.seed_everything(rank)
    noise = getattr(plain, name)(loop)
    whole = fit(name, folder / "whole", accumulate, bf16, rank, ranks)
    assert_same_weights(whole[0].net, loop.net, 1e-5)
    assert whole[2].get("noise_scale") == (noise and pytest.approx(noise, rel=1e-3))
    for stop in ({"kill_at": 3}, {"max_steps": 4}, {}):
        resumed = fit(name, folder / "resumed", accumulate, bf16, rank, ranks, **stop)
    assert_same_weights(resumed[0], whole[0])
    assert_same_weights(resumed[1], whole[1])
    assert resumed[2] == whole[2]


@each()
def test_it_trains_as_the_plain_loop_and_resumes_exactly(name, tmp_path):
    compare(name, tmp_path, 1, False)


@each(*PLUGINS)
def test_it_does_so_with_accumulation_and_bf16(name, tmp_path):
    compare(name, tmp_path, 3, True)


@each("local_sgd")
def test_it_does_so_on_two_ranks(name, pair, tmp_path):
    pair(lambda rank: compare(name, tmp_path, 2, False, rank, 2))


def check(name, **options):
    check_plugin(
        PLUGINS[name],
        model=lambda: plain.Classifier(norm=name == "weight_averaging"),
        data=lambda: plain.data(spike=name == "rollback"),
        **options,
    )


@each("rollback")
def test_it_passes_check_plugin(name):
    check(name, examples=2)


@each()
def test_it_passes_check_plugin_on_two_ranks(name, pair):
    pair(lambda rank: check(name, examples=2, ranks=2))


@pytest.mark.parametrize(
    ("plugins", "model", "reason"),
    [
        ([BatchRamp(1, 2, 2), Accumulate(2)], Regressor, "window_size"),
        ([TokenBudget(9, len), Accumulate(2)], Regressor, "window_full"),
        ([BatchRamp(1, 2, 2)], Manual, "the trainer must do the steps"),
        ([TokenBudget(9, len)], Manual, "the trainer must do the steps"),
        ([SharpnessAware()], Manual, "automatic optimization"),
        ([SharpnessAware()], lambda: Regressor(torch.optim.LBFGS), "such as SGD"),
        ([SharpnessAware(), Precision("fp16")], Regressor, "Use bf16"),
        ([Distillation(torch.nn.Identity())], Regressor, '"logits"'),
        ([GradualUnfreezing(["net.0"], 1)], Regressor, "Leave the frozen layers out"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(plugins, model, reason):
    with pytest.raises(tb.ConfigurationError, match=reason):
        tb.Trainer(plugins, max_epochs=1).fit(model(), batches(2))


def test_those_that_need_whole_tensors_refuse_fsdp(pair):
    def refuse(rank):
        for name, reason in (("pruning", "sharded"), ("noise_scale", "whole gradients")):
            with pytest.raises(tb.ConfigurationError, match=reason):
                tb.Trainer([PLUGINS[name](), FSDP()], max_epochs=1).fit(Regressor(), batches(2))

    pair(refuse)


def test_each_is_tested_is_in_the_manual_and_uses_only_public_names():
    paths = list((ROOT / "examples/techniques").glob("*.py"))
    assert {path.stem for path in paths} == PLUGINS.keys()
    for path in paths:
        assert path.name in (ROOT / "docs/techniques.md").read_text()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert ast.unparse(node.value) == "self", ast.unparse(node)
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not re.search(r"[. ]_", ast.unparse(node))
