"""A saved config follows its run's folder, and leaves the original alone."""

import shutil
from pathlib import Path

import pytest

from plugins.config.test_evaluating import CONFIG, JOB, contents, loss, recorded

__all__ = ["CONFIG", "JOB"]
LONGER = "--trainer.max_epochs=2"
ELSEWHERE = "--plugins.run-record.directory=runs/c", "--plugins.checkpoint.directory=runs/c"


@pytest.fixture(params=["with a heading", "as the first release saved it"])
def fit(request, trainbus):
    def run(*options):
        trainbus("fit", "config.yaml", *options)
        if request.param != "with a heading":
            file = Path("runs/a/config.yaml")
            file.write_text(file.read_text().partition("\n")[2])

    return run


def steps(folder):
    return [int(path.stem[5:]) for path in sorted(Path(folder).glob("step-*.ckpt"))]


@pytest.mark.parametrize("inner", ["", "/checkpoints"])
def test_a_copy_is_tested_and_trained_in_its_own_folder(trainbus, fit, inner):
    fit(f"--plugins.checkpoint.directory=runs/a{inner}")
    shutil.copytree("runs/a", "runs/b")
    before = contents()
    trainbus("test", "runs/b/config.yaml")
    assert recorded("runs/b") == loss(1)
    trainbus("fit", "runs/b/config.yaml", LONGER)
    assert (steps(f"runs/b{inner}"), contents()) == ([2], before)


def test_a_moved_run_carries_on_where_it_is(trainbus, fit):
    fit()
    shutil.move("runs/a", "kept")
    assert "Resuming" in trainbus("fit", "kept/config.yaml", LONGER).err
    assert steps("kept") == [2]
    assert not Path("runs/a").exists()


def test_a_run_carries_on_from_another_working_directory(trainbus, fit, monkeypatch, tmp_path):
    fit("--plugins.checkpoint.directory=weights/a")
    monkeypatch.chdir("runs")
    assert "Resuming" in trainbus("fit", "a/config.yaml", LONGER).err
    assert steps(tmp_path / "weights/a") == [2]
    assert [path.name for path in Path().iterdir()] == ["a"]


def test_a_folder_that_was_not_copied_is_refused(trainbus, fit):
    fit("--plugins.checkpoint.directory=weights/a")
    shutil.copytree("runs/a", "runs/b")
    before = contents("weights/a")
    for command in ("fit", "test"):
        shown = trainbus(command, "runs/b/config.yaml", LONGER, status=1)
        assert "--plugins.checkpoint.directory=" in shown.err
    trainbus("fit", "runs/b/config.yaml", "--plugins.checkpoint.directory=weights/b")
    assert (steps("weights/b"), contents("weights/a")) == ([1], before)


def test_a_template_runs_once_every_folder_is_another(trainbus, fit):
    fit()
    shutil.copy("runs/a/config.yaml", "config.yaml")
    before = contents()
    shown = trainbus("fit", "config.yaml", ELSEWHERE[0], LONGER, status=1)
    assert "--plugins.checkpoint.directory=" in shown.err
    trainbus("fit", "config.yaml", *ELSEWHERE)
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace("runs/a\n", "runs/c\n"))
    trainbus("fit", "config.yaml", LONGER)
    assert (steps("runs/c"), contents()) == ([2], before)


def test_folders_that_are_edited_in_a_saved_config_are_used(trainbus):
    trainbus("fit", "config.yaml")
    file = Path("runs/a/config.yaml")
    file.write_text(file.read_text().replace("runs/a", "runs/c"))
    trainbus("fit", file, LONGER)
    assert (steps("runs/a"), steps("runs/c")) == ([1], [2])


def test_a_config_that_is_removed_during_the_fit_is_saved_again(trainbus):
    trainbus("fit", "config.yaml", "--model.remove=runs/a/config.yaml")
    assert "remove: runs/a/config.yaml" in Path("runs/a/config.yaml").read_text()
