"""The batching plugins and the labelled head, with the kernels and types that a GPU trains in."""

import copy
import itertools

import pytest
import torch

from trainbus_accumulate import Accumulate
from trainbus_batching import Regroup, _paths
from trainbus_precision import Precision

pytestmark = pytest.mark.cuda
pytest.importorskip("peft")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
CASES = [
    *itertools.product(["llama", "eager", "window", "capped", "lora"], ["float32", *HALF]),
    ("lora", "bf16 base"),
]


@pytest.fixture
def fused_rows(monkeypatch):
    """The number of queries in each call of torch's kernel for rows of many lengths."""
    rows, own = [], _paths._in_one_call  # noqa: SLF001
    monkeypatch.setattr(_paths, "_in_one_call", lambda *a: rows.append(a[1].shape[2]) or own(*a))
    return rows


@pytest.mark.parametrize(("kind", "mode"), CASES)
@pytest.mark.parametrize("cut", ["share-prefixes", "regroup"])
def test_the_update_is_as_near_to_the_cpus_as_the_plain_loops_is(kind, mode, cut, fused_rows):
    from plugins.batching import tries  # noqa: PLC0415 (it needs transformers)

    def step(model, batch):
        with torch.autocast("cuda", HALF.get(mode), mode in HALF):
            return tries.tokens(model, {name: field.cuda() for name, field in batch.items()})

    start = tries.model_of("llama" if kind == "lora" else kind, **SIZES)
    start = start.bfloat16() if mode == "bf16 base" else start
    start = tries.with_lora(start, ["q_proj", "k_proj"]) if kind == "lora" else start
    data = tries.batches_of(tries.rows_of(24, 2, 100), 4)
    plugins = ["huggingface", Regroup(pass_cost=1) if cut == "regroup" else cut, Accumulate(3)]
    plugins += (
        [Precision(mode, **({"init_scale": 256} if mode == "fp16" else {}))] if mode in HALF else []
    )
    found, sizes = tries.fit(start, data, plugins, None, device="cuda")
    true = tries.plain(copy.deepcopy(start).float(), data, 3)
    rounding = tries.gap(tries.plain(start.cuda(), data, 3, step), true, start)
    assert tries.gap(found, true, start) < max(3 * rounding, 1e-4) < 0.3
    if cut == "share-prefixes":
        assert sizes[-1] < 0.5 * sum(batch["input_ids"].numel() for batch in data[-3:])
        if kind in ("llama", "lora") and mode != "float32":
            assert max(fused_rows) > 100
