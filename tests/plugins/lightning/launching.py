"""Running a test's function in the shared pair of processes."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import cloudpickle


def in_ranks(pair, function):
    """Run `function` in this test's folder, as if torchrun had started the ranks."""
    folder = Path.cwd()
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])

    def run(rank):
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        ranks |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0}
        with mock.patch.dict(os.environ, {name: str(value) for name, value in ranks.items()}):
            os.chdir(folder)
            try:
                return function(rank)
            finally:
                os.chdir(tempfile.gettempdir())

    return pair(run)
