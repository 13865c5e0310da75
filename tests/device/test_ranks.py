import os

import pytest
import torch

from support import ROOT, run_python

pytestmark = pytest.mark.device


def test_ddp_zero_and_fsdp_resume_to_the_result_of_one_process_on_the_cpu(device, tmp_path):
    simulated = device == "sim"
    ranks = 2 if simulated else min(2, torch.accelerator.device_count())
    job = [ROOT / "tests/device/ranks_job.py", device, ranks, tmp_path]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    printed = run_python(*["-m", "simulator"] * simulated, *job, env={"PYTHONPATH": path}).stdout
    assert printed.count("agrees on rank") == 3 * ranks
