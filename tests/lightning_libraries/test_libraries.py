"""Five public libraries, unmodified, each under Lightning's trainer and under ours.

Every job is an ordinary script that fits, resumes and predicts. Only its command line differs.
"""

from pathlib import Path

import pytest
import torch

from support import run_python

pytestmark = pytest.mark.lightning_libraries

JOBS = Path(__file__).with_name("jobs")
# Older releases of lightly look their version up on import, and Ray would report its use.
OFFLINE = {
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
}


@pytest.mark.parametrize(
    "library", ["darts", "pytorch_forecasting", "neuralforecast", "lightly", "pina"]
)
def test_a_fit_a_resume_and_a_prediction_are_bit_identical(library, tmp_path):
    results = []
    for command in ([], ["-m", "trainbus_lightning"]):
        (folder := tmp_path / str(len(command))).mkdir()
        env = OFFLINE | {"CUDA_VISIBLE_DEVICES": ""}
        run_python(*command, JOBS / f"with_{library}.py", cwd=folder, env=env, timeout=420)
        results.append(torch.load(folder / "result.pt"))
    theirs, ours = results
    assert theirs.pop("trainers") <= {"lightning", "pytorch_lightning"}
    assert ours.pop("trainers") == {"trainbus_lightning"}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    changed = (not value.equal(ours["resumed"][name]) for name, value in ours["fitted"].items())
    assert any(changed)
    assert ours["prediction"].isfinite().all()
