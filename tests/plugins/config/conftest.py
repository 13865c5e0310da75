import sys

import pytest

from support import write
from trainbus_tools.command import main


@pytest.fixture(autouse=True)
def job(request, tmp_path, monkeypatch):
    """Work in a folder that has the test module's `JOB` as job.py, and its `CONFIG`."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "job.py", request.module.JOB)
    write(tmp_path / "config.yaml", request.module.CONFIG)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delitem(sys.modules, "job", raising=False)
    yield lambda: sys.modules["job"]
    sys.modules.pop("job", None)


@pytest.fixture
def trainbus(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        code, shown = main(list(map(str, words))), capsys.readouterr()
        assert code == status, shown.err
        return shown

    return run
