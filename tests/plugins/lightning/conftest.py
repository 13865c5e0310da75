import functools
import os
from importlib import metadata

import pytest

pytest.register_assert_rewrite("plugins.lightning.twins")

_ENTRY_POINTS = functools.cache(metadata.entry_points)


@pytest.fixture(autouse=True)
def _read_entry_points_once(monkeypatch):
    """These tests build hundreds of trainers, and each would read every package's again."""
    monkeypatch.setattr(metadata, "entry_points", _ENTRY_POINTS)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Lightning's defaults write to the working folder, and its seeding to the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
