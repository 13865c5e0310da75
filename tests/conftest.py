import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch._dynamo  # it reads `is_available` on import, so it goes before the patches below
from hypothesis import HealthCheck, settings

from ranks import Ranks

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=80, derandomize=True, **_COMMON)
settings.register_profile("soak", max_examples=10_000, print_blob=True, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

torch.set_num_threads(1)
_HAS_GPU = torch.cuda.is_available()  # CUDA counts its devices once, and tests hide them later.
_DATA_SETS = tempfile.TemporaryDirectory(prefix="trainbus-tests-")
os.environ.update(
    HF_DATASETS_CACHE=_DATA_SETS.name,
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)


def pytest_addoption(parser):
    parser.addoption("--device", help='run the tests in tests/device on "sim" or "cuda"')


def pytest_configure(config):
    if config.getoption("device") == "sim":
        import simulator  # noqa: F401, PLC0415 (it changes the process for good)


def pytest_ignore_collect(collection_path, config):
    return (
        collection_path == Path(__file__).parent / "device" and not config.getoption("device")
    ) or None


@pytest.fixture
def device(request):
    return request.config.getoption("device")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These take seconds on three ranks, and the default run has the same tests on two."""
    for item in items:
        if ("resume" in item.name or "counts_once" in item.name) and "3 ranks" in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Walking the imported libraries again and again took an eighth of the tests' time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not _HAS_GPU:
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def groups():
    """Process groups by size, each started on first use."""
    made = {size: Ranks(size) for size in (2, 3)}
    yield made
    for group in made.values():
        group.close()


@pytest.fixture(params=[2, 3], ids="{} ranks".format)
def ranks(request, groups):
    return groups[request.param]


@pytest.fixture
def pair(groups):
    return groups[2]


@pytest.fixture(autouse=True)
def _same_start(request, monkeypatch):
    """Seed each test, and keep `device="auto"` on the CPU, where the reference loops run."""
    torch.manual_seed(0)
    for name in ("TRAINBUS_DISABLE", "TRAINBUS_TRACE"):
        monkeypatch.delenv(name, raising=False)
    marked = any(map(request.node.get_closest_marker, ("cuda", "device")))
    if not marked and request.config.getoption("device") != "cuda":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
