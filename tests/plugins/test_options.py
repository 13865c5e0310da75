"""Every option of every plugin is checked when the plugin is built."""

import importlib
import inspect
import re

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

import trainbus as tb
from trainbus_distributed import DDP, FSDP, ZeRO
from trainbus_speed import Compile

PACKAGES = (
    "accumulate", "batching", "checkpoint", "deepspeed", "distributed", "huggingface", "lrfind",
    "metrics", "optim", "optuna", "precision", "report", "speed",
)  # fmt: skip
NOT_PLUGINS = {"Chats", "Mix", "Results", "Sweep"}
REQUIRED = {"count": len, "directory": "runs", "factor": 2, "mode": "bf16", "monitor": "loss"}
REQUIRED["trial"] = None
"""A good value for each option that has no default."""
TEXT = {"around", "attr", "directory", "monitor", "name", "resume", "trace"}
TEXT |= {"entity", "experiment", "project", "run_name", "tracking_uri"}
"""The options for which any text is a valid name or path."""
DDP_OPTIONS = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "bucket_cap_mb")
TORCH_OPTIONS = {
    DDP: DDP_OPTIONS,
    ZeRO: DDP_OPTIONS,
    FSDP: ("reshard_after_forward", "mp_policy", "offload_policy"),
    Compile: ("fullgraph", "dynamic", "disable", "options"),
}
"""The options that a plugin hands on to torch."""


def plugin_classes():
    for package in PACKAGES:
        module = importlib.import_module(f"trainbus_{package}")
        exported = (getattr(module, name) for name in module.__all__ if name not in NOT_PLUGINS)
        yield from filter(inspect.isclass, exported)


def parameters_of(plugin):
    return [p for p in inspect.signature(plugin).parameters.values() if p.kind != p.VAR_KEYWORD]


def build(plugin, **options):
    required = {p.name: REQUIRED[p.name] for p in parameters_of(plugin) if p.default is p.empty}
    if plugin.__name__ == "ClipGradients":  # It needs one of its two limits.
        options["norm"] = 1.0 if options.get("norm") is None else options["norm"]
    return plugin(**required | options)


OPTIONS = [
    pytest.param(plugin, name, id=f"{plugin.__name__}-{name}")
    for plugin in plugin_classes()
    for name in (*(p.name for p in parameters_of(plugin)), *TORCH_OPTIONS.get(plugin, ()))
]


@pytest.mark.parametrize("plugin", list(plugin_classes()))
def test_a_plugin_builds_with_its_defaults_written_out(plugin):
    defaults = {p.name: p.default for p in parameters_of(plugin) if p.default is not p.empty}
    assert isinstance(build(plugin, **defaults), plugin)


@pytest.mark.parametrize(("plugin", "name"), OPTIONS)
def test_a_value_of_the_wrong_type_gets_an_error_with_the_option_and_the_fix(plugin, name):
    wrong = [object(), [1], torch.ones(2), float("nan")]
    for value in wrong if name in TEXT else [*wrong, "false", "2"]:
        with pytest.raises(tb.ConfigurationError, match=rf"\b{name}\b") as caught:
            build(plugin, **{name: value})
        assert re.search(r"[Gg]ive |is a whole number", str(caught.value))


@pytest.mark.parametrize(
    ("plugin", "name", "value"),
    [
        (DDP, "comm_hook", allreduce_hook),
        (DDP, "comm_hook", (None, allreduce_hook)),
        (DDP, "bucket_cap_mb", 0.5),
        (FSDP, "reshard_after_forward", 2),
        (FSDP, "mp_policy", MixedPrecisionPolicy(torch.bfloat16)),
        (FSDP, "offload_policy", OffloadPolicy()),
        (FSDP, "offload_policy", CPUOffloadPolicy()),
        (Compile, "backend", lambda graph, _inputs: graph),
        (Compile, "dynamic", None),
        (Compile, "options", {"max_autotune": False}),
    ],
)
def test_a_value_that_torch_takes_is_kept(plugin, name, value):
    built = plugin(**{name: value})
    assert (vars(built) | built.options)[name] is value


@pytest.mark.parametrize("name", ["checkpoint", "early-stopping"])
def test_minimizing_an_accuracy_gets_a_warning(name):
    kind = tb.load_plugin(name)
    with pytest.warns(UserWarning, match="lowest 'val_acc'.*mode=\"max\""):
        build(kind, monitor="val_acc", mode="min")
    build(kind, monitor="val_acc")
    build(kind, monitor="val_acc", mode="max")
    build(kind, monitor="accuracy_loss")
