"""The strategies' options that need a GPU, over NCCL, on one GPU or two."""

import os

import pytest

from support import ROOT, run_python

pytestmark = pytest.mark.cuda
CASES = ["ddp-bf16", "ddp-fp16", "fsdp-bf16", "fsdp-offload", "fsdp-meta"]
CASES += ["deepspeed-1", "deepspeed-2", "deepspeed-3", "deepspeed-bf16", "deepspeed-offload"]


@pytest.mark.parametrize("case", CASES)
def test_a_strategy_resumes_to_the_plain_loops_result(case, tmp_path):
    if "deepspeed" in case:
        pytest.importorskip("deepspeed")
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    done = run_python(
        ROOT / "tests/on_gpu/strategy_job.py", case, tmp_path, env={"PYTHONPATH": path}
    )
    assert "agrees" in done.stdout
