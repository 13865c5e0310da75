"""The core stays small, and works with no plugin."""

import ast
import importlib

import pytest
import torch

import trainbus as tb
from support import ROOT, Manual, assert_same_weights, batches, mse, network, plain_loop

CORE = ROOT / "core/src/trainbus"


def declared(module):
    found = vars(importlib.import_module(module)).items()
    return {name for name, spec in found if hasattr(spec, "trainbus_kind")}


def test_the_core_has_at_most_7000_lines():
    assert sum(len(file.read_bytes().splitlines()) for file in CORE.rglob("*.py")) <= 7000


def test_the_core_has_at_most_76_hooks():
    assert 50 < len(declared("trainbus.hookspecs")) <= 76


TYPED = {"trainbus.hookspecs": CORE / "_bus/hooks.py"}
TYPED |= {f"{f.parent.name}.hookspecs": f for f in ROOT.glob("plugins/*/src/*/hookspecs.py")}


@pytest.mark.parametrize("module", TYPED)
def test_each_hook_has_its_type_for_those_who_emit_it(module):
    tree = ast.parse(TYPED[module].read_bytes())
    typed = {
        line.targets[0].id: ast.unparse(line.value.args[0]).removeprefix("specs.")
        for kind in ast.walk(tree)
        if isinstance(kind, ast.ClassDef)
        for line in ast.walk(kind)
        if isinstance(line, ast.Assign)
    }
    assert typed == {name: name for name in declared(module)}


def alone(**limits):
    trainer = tb.Trainer(autoload=False, disable=["resume"], **limits)
    assert trainer.plugins == {}
    return trainer


def test_the_core_alone_trains_carries_on_and_evaluates():
    trainer, model, net, data = alone(max_steps=4), Manual(), network(), batches()
    trainer.fit(model, data, batches(2))
    trainer.max_steps = 12
    trainer.fit(model, data, batches(2))
    plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), data * 2)
    assert_same_weights(model.net, net)
    losses = []
    trainer.on("eval_batch_end")(lambda output: losses.append(output["output"]))
    trainer.test(model, data[:1])
    assert losses == [mse(net, data[0])]


@pytest.mark.parametrize(
    "call", [tb.Trainer.state_dict, lambda t: t.load_state_dict({}), lambda t: t.rewind({})]
)
def test_without_the_resume_plugin_its_methods_name_it(call):
    with pytest.raises(tb.ConfigurationError, match="trainbus-resume"):
        call(alone())
