"""`install`, `python -m trainbus_lightning`, and the tools that build a trainer from a config."""

import copy
import os
import re
import sys
from pathlib import Path

import lightning
import lightning.pytorch as pl
import pytest
import pytorch_lightning as legacy
import yaml
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI

import trainbus_lightning
from plugins.lightning.subjects import Plain, Points, loader
from plugins.lightning.twins import QUIET
from support import assert_same_weights, run_python, write
from trainbus_lightning import Trainer, install, uninstall

THEIRS = pl.Trainer
TESTS = {"PYTHONPATH": str(Path(__file__).parents[2])}
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory"),
]


@pytest.fixture(autouse=True)
def _undone(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    yield
    uninstall()


def names():
    return [lightning.Trainer, pl.Trainer, pl.trainer.trainer.Trainer, legacy.Trainer]


def test_install_replaces_each_name_says_so_once_and_can_be_undone(capsys):
    before, environment = names(), dict(os.environ)
    assert Trainer not in before
    install()
    install()
    assert names() == [Trainer] * 4
    assert capsys.readouterr().err.count("now runs on the trainbus loop") == 1
    uninstall()
    assert (names(), dict(os.environ)) == (before, environment)
    assert type(pl.Trainer(**QUIET)) is THEIRS
    assert Trainer not in LightningCLI.__init__.__defaults__


def test_a_name_or_a_subclass_from_before_or_after_install_runs_on_our_loop():
    def subclass(base):
        class Short(base):
            def __init__(self, steps):
                super().__init__(max_steps=steps, **QUIET)
                self.own = True

        return Short

    early = subclass(pl.Trainer)
    install()
    late = subclass(pl.Trainer)
    for kind, made in ((THEIRS, THEIRS(max_steps=2, **QUIET)), (early, early(2)), (late, late(2))):
        made.fit(Plain(), loader())
        for each in (made, copy.deepcopy(made)):
            assert all(isinstance(each, k) for k in (kind, Trainer, THEIRS, legacy.Trainer))
            assert each.global_step == 2


class Model(Plain):
    def __init__(self, lr: float = 0.1):
        super().__init__(lr, dropout=0)


def cli(*arguments, **options):
    return LightningCLI(Model, Points, seed_everything_default=3, args=list(arguments), **options)


@pytest.mark.slow
def test_the_cli_fits_and_saves_its_config_as_with_lightnings_trainer():
    write(
        Path("given.yaml"),
        """
        trainer:
          max_epochs: 3
          enable_progress_bar: false
          enable_model_summary: false
          logger: {class_path: CSVLogger, init_args: {save_dir: logs}}
        optimizer: {class_path: Adam, init_args: {lr: 0.05}}
        """,
    )
    arguments = (
        "fit", "--config=given.yaml", "--trainer.callbacks+=EarlyStopping",
        "--trainer.callbacks.monitor=val_loss", "--trainer.callbacks+=LearningRateMonitor",
        "--trainer.plugins+=AsyncCheckpointIO", "--trainer.precision=32", "--trainer.devices=1",
    )  # fmt: skip
    theirs, ours = cli(*arguments), cli(*arguments, trainer_class=Trainer)
    assert type(ours.trainer) is Trainer
    assert_same_weights(ours.model, theirs.model)
    configs = [Path(run.trainer.log_dir, "config.yaml") for run in (ours, theirs)]
    assert yaml.safe_load(configs[0].read_text()) == yaml.safe_load(configs[1].read_text())

    install()
    best = f"--ckpt_path={ours.trainer.checkpoint_callback.best_model_path}"
    tested = cli("test", f"--config={configs[1]}", best)
    assert type(tested.trainer) is Trainer
    assert tested.trainer.callback_metrics.keys() == {"test_loss"}
    assert_same_weights(tested.model, theirs.model)


def test_the_cli_of_pytorch_lightning_takes_its_callbacks_and_a_trainbus_plugin():
    from pytorch_lightning.cli import LightningCLI  # noqa: PLC0415 (it changes the flags' types)

    from plugins.lightning.test_packages import Legacy  # noqa: PLC0415

    plugin = {"class_path": "trainbus_optim.ClipGradients", "init_args": {"norm": 0.5}}
    flags = {
        "callbacks": ["pytorch_lightning.callbacks.ModelSummary"],
        "plugins": [plugin],
        **QUIET,
    }
    made = LightningCLI(
        Legacy, trainer_class=Trainer, args={"trainer": flags}, run=False, seed_everything_default=0
    ).trainer
    assert type(made.callbacks[0]) is legacy.callbacks.ModelSummary
    assert [plugin.norm for plugin in made._session.plugins] == [0.5]  # noqa: SLF001


@pytest.mark.parametrize("target", ["trainbus_lightning.Trainer", "lightning.Trainer"])
def test_hydra_builds_it(target):
    install()
    stop = {"_target_": "lightning.pytorch.callbacks.EarlyStopping", "monitor": "val_loss"}
    flags = {"callbacks": [stop], "max_epochs": 1, "val_check_interval": {"seconds": 0}}
    made = instantiate({"_target_": target, **flags, **QUIET})
    made.fit(Plain(), Points())
    assert type(made) is trainbus_lightning.Trainer
    assert made.early_stopping_callback.best_score.isfinite()


@pytest.mark.slow
def test_an_import_patches_nothing_and_install_imports_nothing():
    code = """if True:
        import sys, trainbus_lightning
        trainbus_lightning.install()
        print("torch" in sys.modules)
        trainbus_lightning.uninstall()
        from trainbus_lightning import Trainer
        import lightning, pytorch_lightning
        print(Trainer in (lightning.Trainer, pytorch_lightning.Trainer))
    """
    assert run_python("-c", code).stdout.split() == ["False", "False"]


@pytest.mark.slow
def test_the_command_runs_a_script_whose_ranks_and_other_processes_get_our_trainer():
    write(Path("project/helper.py"), "DEVICES = 2")
    write(Path("site/sitecustomize.py"), "import builtins; builtins.site_ran = True")
    script = write(
        Path("project/train.py"),
        """
        import multiprocessing, os, sys
        import helper
        import lightning as L
        from plugins.lightning.subjects import Plain, loader

        def report(who):
            print(f"<{who} {L.Trainer.__module__} {site_ran}>", flush=True)

        if __name__ == "__main__":
            os.chdir("project")
            trainer = L.Trainer(accelerator="cpu", devices=helper.DEVICES, max_epochs=1)
            trainer.fit(Plain(), loader())
            report(f"rank {trainer.global_rank} step {trainer.global_step} {sys.argv[1:]}")
            if trainer.is_global_zero:
                child = multiprocessing.get_context("spawn").Process(target=report, args=["child"])
                child.start()
                child.join()
        """,
    )
    env = {"PYTHONPATH": os.pathsep.join([TESTS["PYTHONPATH"], str(Path("site").absolute())])}
    done = run_python("-m", "trainbus_lightning", script, "--help", "--", "-m", env=env)
    who = ["child", *(f"rank {rank} step 3 ['--help', '--', '-m']" for rank in (0, 1))]
    wanted = [f"{each} trainbus_lightning._facade._trainer True" for each in who]
    assert sorted(re.findall("<(.*?)>", done.stdout)) == wanted
    assert done.stderr.count("now runs on the trainbus loop") == 1


@pytest.mark.slow
def test_the_command_runs_a_module_and_passes_on_its_status():
    write(Path("job.py"), "import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    done = run_python("-m", "trainbus_lightning", "-m", "job", "fit", status=7)
    assert done.stdout.strip() == "__main__ ['fit']"
    assert "no file 'job'" in run_python("-m", "trainbus_lightning", "job", status=2).stderr
