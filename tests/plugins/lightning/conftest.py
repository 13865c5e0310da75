import logging
import os

import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, caplog):
    """Lightning's defaults write to the working folder, and its seeding to the environment."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.WARNING, logger="lightning.pytorch")
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
