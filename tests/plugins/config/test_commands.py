"""`trainbus fit`, `validate`, `test` and `predict`, against a plain loop."""

import inspect
import json
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import yaml

import trainbus as tb
from plugins.test_options import REQUIRED
from support import assert_same_weights, plain_loop, run_python, write
from trainbus_checkpoint import load_model

JOB = '''
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import trainbus as tb

    BUILT = []


    class Net(tb.Module):
        """A small network.

        Args:
            hidden: The width of its middle.
        """

        def __init__(
            self, hidden: int = 8, lr: float = 0.1, label: str = "", act: nn.Module | None = None
        ):
            super().__init__()
            BUILT.append("model")
            self.net = nn.Sequential(nn.Linear(4, hidden), act or nn.Tanh(), nn.Linear(hidden, 1))
            self.lr = lr

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def test_step(self, batch):
            self.log("test_loss", self.training_step(batch))

        def predict_step(self, batch):
            return self.net(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)


    def wide(hidden=64):
        return Net(hidden)


    def untyped(version, labels=None, code: str = "08", act=nn.LeakyReLU(0.3), **others):
        BUILT.append((version, labels, code, act.negative_slope, others))
        return Net()


    class Data:
        def __init__(self, batch_size: int = 4):
            BUILT.append("data")
            x = torch.randn(16, 4)
            self.rows = TensorDataset(x, x.sum(1, keepdim=True))
            self.train = DataLoader(self.rows, batch_size, shuffle=True)
            self.val = DataLoader(self.rows, 16)

        def test(self):
            return DataLoader(self.rows, 8)
'''
CONFIG = """\
seed: 3
model: {class_path: job.Net, init_args: {hidden: 37, lr: 1e-2}}
data: {class_path: job.Data}    # an object with `train`
trainer: {max_epochs: 2}
plugins:
  run-record: {directory: runs/a}
  checkpoint:
    directory: runs/a
"""
ELSEWHERE = ["--plugins.run-record.directory=runs/b", "--plugins.checkpoint.directory", "runs/b"]


def plain(job, seed=3, hidden=37, lr=1e-2):
    torch.manual_seed(seed)
    model, data = job.Net(hidden, lr), job.Data()
    return plain_loop(model, model.configure_optimizers(), data.train, epochs=2), data


def record(folder="runs/a"):
    return json.loads(Path(folder, "run.json").read_text())


def test_a_fit_equals_the_plain_loop_and_so_does_its_saved_config(trainbus, job):
    trainbus("fit", "config.yaml")
    assert_same_weights(load_model(job().Net, "runs/a"), plain(job())[0])
    assert record()["hyperparameters"].items() >= {"hidden": 37, "data.batch_size": 4}.items()
    assert record()["seed"] == 3
    trainbus("fit", "runs/a/config.yaml", *ELSEWHERE)
    assert_same_weights(load_model(job().Net, "runs/b"), plain(job())[0])


def test_files_merge_in_order_and_options_win(trainbus, job, tmp_path):
    write(tmp_path / "more.yaml", "seed: 5\nmodel: {init_args: {lr: 0.03, hidden: 2}}")
    trainbus("fit", "--model.hidden=53", "config.yaml", "more.yaml", "--model.label=007")
    assert_same_weights(load_model(job().Net, "runs/a"), plain(job(), 5, 53, 0.03)[0])
    assert record()["hyperparameters"]["label"] == "007"


def test_a_section_with_nothing_under_it_erases_nothing(trainbus, tmp_path):
    write(tmp_path / "more.yaml", "model: {init_args: }\ndata:\ntrainer:\nplugins: {checkpoint: }")
    alone = trainbus("fit", "config.yaml", "--print_config").out
    more = "more.yaml", "--plugins.run-record=true"
    assert trainbus("fit", "config.yaml", *more, "--print_config").out == alone


def test_text_stays_text_and_an_object_stays_the_default_in_the_saved_config(trainbus, job):
    given = "{version: '1.10', labels: {0: '1.0'}, tag: '1e3'}"
    Path("more.yaml").write_text(f"model: {{class_path: job.untyped, init_args: {given}}}")
    trainbus("fit", "config.yaml", "more.yaml", "--model.count=5")
    trainbus("fit", "runs/a/config.yaml", *ELSEWHERE)
    expected = "1.10", {0: "1.0"}, "08", 0.3, {"tag": "1e3", "count": 5}
    built = job().BUILT
    assert built == [expected, "model", "data"] * 2


def test_a_test_of_other_weights_goes_only_to_a_record_without_a_fit(trainbus):
    trainbus("fit", "config.yaml")
    trainbus("fit", "config.yaml", *ELSEWHERE, "--seed=4")
    before = record()
    assert "run-record will not be used" in trainbus("test", "config.yaml", "--weights=runs/b").err
    assert record() == before
    trainbus("test", "config.yaml", "--weights=runs/b", "--plugins.run-record.directory=scores")
    assert "test_loss" in record("scores")["final"]


def test_another_class_drops_the_earlier_arguments_and_may_be_a_function(trainbus):
    shown = trainbus("fit", "config.yaml", "--model=job.wide", "--print_config").out
    assert yaml.safe_load(shown)["model"] == {"class_path": "job.wide", "init_args": {"hidden": 64}}
    trainbus("fit", "config.yaml", "--model=job.wide", "--model.hidden=5")
    assert record()["hyperparameters"]["hidden"] == 5


def test_an_argument_may_be_a_class_with_arguments_of_its_own(trainbus, job):
    act = "--model.act={class_path: torch.nn.LeakyReLU}"
    trainbus("fit", "config.yaml", act, "--model.act.negative_slope=0.25")
    assert record()["hyperparameters"]["act"]["init_args"]["negative_slope"] == 0.25
    trainbus("fit", "runs/a/config.yaml", *ELSEWHERE)
    models = [load_model(job().Net, f"runs/{x}", act=torch.nn.LeakyReLU(0.25)) for x in "ab"]
    assert_same_weights(*models)


def test_the_evaluations_take_the_runs_checkpoint(trainbus, job):
    trainbus("fit", "config.yaml")
    model, data = plain(job())
    x, y = data.rows.tensors
    loss = torch.nn.functional.mse_loss(model(x), y).item()
    assert f"val_loss  {loss:.5g}" in trainbus("validate", "config.yaml").err
    trainbus("test", "config.yaml", "--plugins.checkpoint=false", "--weights", "runs/a")
    assert record()["final"]["test_loss"] == pytest.approx(loss)
    file = trainbus("predict", "config.yaml").out.strip()
    torch.testing.assert_close(torch.cat(torch.load(file)), model(x))
    assert "no checkpoint" in trainbus("test", "config.yaml", *ELSEWHERE, status=1).err


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--model.hiden=3", "`model.init_args.hiden` is unknown. Did you mean 'hidden'?"),
        ("--model.hidden=1.5", "`model.init_args.hidden` is 1.5, which has the wrong type"),
        ("--model={init_args: {hidden: }}", "model.init_args.hidden"),
        ("--trainer.max_epochs=many", "`trainer.max_epochs` is many"),
        ("--trainr={}", "`trainr` is unknown"),
        ("--trainer.disable=x", "`trainer.disable` is unknown"),
        ("--trainer=3", "`trainer` is 3"),
        ("--seed=-1", "seed=-1"),
        ("--plugins.acumulate.factor=2", "No plugin named 'acumulate'"),
        ("--plugins.accumulate.factr=2", "`plugins.accumulate.factr` is unknown"),
        ("--plugins.accumulate.factor=0", "factor"),
        ("--plugins.accumulate=2", "`plugins.accumulate` is 2"),
        ("--plugins.precision=true", "plugins.precision.mode"),
        ("--plugins.ddp.bucket_cap=1", "no option 'bucket_cap'"),
        ("--plugins=[ddp]", "`plugins` is ['ddp']"),
        ("--data=job.Missing", "`data.class_path` is 'job.Missing', which cannot be imported"),
        ("--data=null", "names no data"),
        ("--model.hidden", "has no value"),
        ("missing.yaml", "no config file missing.yaml"),
    ],
)
def test_a_mistake_is_named_before_anything_is_built(trainbus, option, said):
    assert said in trainbus("fit", "config.yaml", option, status=1).err
    assert not getattr(sys.modules.get("job"), "BUILT", None)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n# caf\xe9\n{text.replace('1e-2', '1E-2')}\n\n".encode(),
        lambda text: text.replace("37", "'37'").replace("1e-2", ".01").encode(),
        lambda text: json.dumps(yaml.safe_load(text.replace("1e-2", "0.01"))).encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_config(trainbus, save):
    Path("saved.yaml").write_bytes(save(CONFIG))
    clean, saved = (trainbus("fit", f, "--print_config").out for f in ("config.yaml", "saved.yaml"))
    assert saved == clean


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"seed: 1\nseed: 2", 'line 2, cannot be read as YAML: found duplicate key "seed"'),
        (b"trainer:\n\tmax_epochs: 2", "line 2"),
        (b"seed: !!python/object/apply:os.mkdir [made]", "could not determine a constructor"),
        ("# caf\xe9\nseed: 1".encode("cp1252"), "Save it as UTF-8"),
        (b"- seed", "holds a list"),
    ],
)
def test_a_file_that_is_ambiguous_or_unsafe_is_refused(trainbus, content, said):
    Path("bad.yaml").write_bytes(content)
    assert said in trainbus("fit", "config.yaml", "bad.yaml", status=1).err
    assert not Path("made").exists()


def test_the_help_and_the_printed_config_show_the_docstrings(trainbus):
    assert "--trainer.max_epochs" in trainbus("fit", "--help").out
    for switch in ("--help", "--print_config"):
        shown = " ".join(trainbus("fit", "config.yaml", switch).out.split())
        assert "The width of its middle." in shown
        assert "Save after every so many updates." in shown


def test_every_plugin_can_be_given_and_its_printed_config_reads_back(trainbus):
    names = metadata.entry_points(group="trainbus.plugins").names - {
        "lightning",
        "loss-weight",
        "optuna",
    }
    plugins = {}
    for name in sorted(names):
        options = inspect.signature(tb.load_plugin(name)).parameters.values()
        needed = [p.name for p in options if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        plugins[name] = {option: REQUIRED[option] for option in needed}
    Path("all.yaml").write_text(yaml.safe_dump({"plugins": plugins}))
    printed = trainbus("fit", "config.yaml", "all.yaml", "--print_config").out
    assert yaml.safe_load(printed)["plugins"].keys() == names
    Path("printed.yaml").write_text(printed)
    assert trainbus("fit", "printed.yaml", "--print_config").out == printed


def test_a_changed_config_keeps_the_earlier_one_and_neither_has_a_password(trainbus):
    resume = "--plugins.checkpoint.resume=true"
    trainbus("fit", "config.yaml", resume, "--model.label=https://me:hunter2@host/a")
    first = Path("runs/a/config.yaml").read_text()
    assert "hunter2" not in first + Path("runs/a/run.json").read_text()
    assert "--model.init_args.label=" in trainbus("fit", "runs/a/config.yaml", status=1).err
    trainbus("fit", "runs/a/config.yaml", "--trainer.max_epochs=3", "--model.label=again")
    assert Path("runs/a/config.1.yaml").read_text() == first
    assert [start["first_step"] for start in record()["starts"]] == [0, 8]


def test_a_saved_config_of_the_first_format_still_runs(trainbus, job):
    shutil.copy(Path(__file__).with_name("config-format-1.yaml"), "saved.yaml")
    trainbus("fit", "saved.yaml")
    assert_same_weights(load_model(job().Net, "runs/a"), plain(job())[0])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "processes"])
def test_two_ranks_train_as_one_with_twice_the_batch(trainbus, job, launcher):
    start = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    ddp = "--plugins.ddp=true" if launcher == "torchrun" else "--plugins.ddp.processes=2"
    words = [
        "-m",
        "trainbus",
        "fit",
        "config.yaml",
        ddp,
        "--data.batch_size=8",
        "--trainer.max_epochs=3",
    ]
    run_python(*start * (launcher == "torchrun"), *words, env={"GLOO_SOCKET_IFNAME": "lo"})
    trainbus("fit", "config.yaml", *ELSEWHERE, "--data.batch_size=16", "--trainer.max_epochs=3")
    assert_same_weights(*(load_model(job().Net, f"runs/{x}") for x in "ab"), 1e-6)
    assert (record()["ranks"], len(record()["starts"])) == (2, 1)
