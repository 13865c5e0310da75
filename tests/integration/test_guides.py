"""The guides show what their scripts really print and draw.

To renew a guide's pictures, run its test with `--basetemp`, and copy the PNGs from there.
"""

import re
import runpy
import shlex
import warnings
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from support import ROOT, run_python
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_metrics import EarlyStopping
from trainbus_tools import command

GUIDES = ROOT / "docs/guides"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(guide):
    return (GUIDES / f"{guide}.md").read_text()


def first_block(guide, language):
    return next(code for kind, code in BLOCK.findall(read(guide)) if kind == language)


def outline(text):
    """Return the text without what depends on the machine: its folder, device and numbers."""
    text = text.replace(f"{Path.cwd()}/", "").replace("on cuda", "on cpu")
    text = re.sub(r"\d[\d,.]*", "0", text)
    # A rate of less than one step a second is printed the other way up.
    return " ".join(text.replace("0s/step", "0step/s").split())


def assert_printed(shown, printed):
    for line in shown.splitlines():
        if line.strip() != "...":
            assert outline(line) in outline(printed), f"{line!r} is not in:\n{printed}"


def follow(guide, capfd, languages=("python",), start=""):
    """Run a guide's code and `trainbus` commands, and compare each output with the block above."""
    text, names, printed = read(guide), {"__name__": "guide"}, ""
    for block in BLOCK.finditer(text, text.index(start)):
        language, code = block.groups()
        if language == "text":
            assert_printed(code, printed)
        elif language in languages:
            padding = "\n" * text.count("\n", 0, block.start(2))  # A traceback then finds the line.
            exec(compile(padding + code, GUIDES / f"{guide}.md", "exec"), names)
        elif code.startswith("trainbus "):
            assert command.main(shlex.split(code)[1:]) == 0
        printed = "".join(capfd.readouterr())
    for picture in re.findall(r"\(pictures/(.+?)\)", text):
        assert Path(picture).is_file(), f"The guide does not draw {picture}."
    return names


@pytest.mark.parametrize("guide", ["plain-loop", "resuming", "faster", "debugging"])
def test_a_guide_prints_and_draws_what_it_shows(guide, capfd):
    follow(guide, capfd)


def test_the_plain_loop_differs_if_its_validation_draws_from_the_global_generator():
    script = first_block("plain-loop", "python")
    models = []
    for code in (script, script.replace(", generator=torch.Generator()", "")):
        exec(code, names := {})
        models.append(names["plain_model"])
    assert not torch.equal(models[0][0].weight, models[1][0].weight)


class Regressor(tb.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(*plugins, val=None, **methods):
    model = type("Mistaken", (Regressor,), methods)()
    tb.Trainer(plugins, max_epochs=1).fit(model, [torch.ones(3, 2)] * 4, val)


def step_with_backward(self, batch):
    loss = Regressor.training_step(self, batch)
    loss.backward()
    return loss


def schedule_without_interval(self):
    optimizer = Regressor.configure_optimizers(self)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.total_steps)
    return {"optimizer": optimizer, "lr_scheduler": scheduler}


def resumed(folder, rows=2, lr=0.1):
    trainer, model = tb.Trainer([Checkpoint(folder, resume=True)], max_epochs=1), Regressor()
    trainer.fit(
        model, [torch.ones(3, 2)] * rows, optimizers=torch.optim.SGD(model.parameters(), lr)
    )


# These are in the order of the guide's table.
MISTAKES = [
    lambda: tb.Trainer().fit(Regressor(), [torch.ones(3, 2)]),
    lambda: tb.Trainer(max_epochs=1).fit(nn.Linear(2, 1), [torch.ones(3, 2)]),
    lambda: fit(training_step=lambda self, x: None),
    lambda: fit(validaton_step=lambda self, batch: None),
    lambda: fit(training_step=step_with_backward),
    lambda: fit(training_step=lambda self, batch: None),
    lambda: fit(training_step=lambda self, batch: self.net(batch).mean().detach()),
    lambda: fit(configure_optimizers=lambda self: Regressor().configure_optimizers()),
    lambda: fit(configure_optimizers=schedule_without_interval),
    lambda: fit(val=[torch.ones(3, 2)], validation_step=Regressor.training_step),
    lambda: fit(EarlyStopping("val_loss")),
    lambda: [resumed("split", rows=rows) for rows in (2, 3)],
    lambda: [resumed("finished", lr=lr) for lr in (0.1, 0.2)],
    lambda: [fit(Checkpoint("run")) for _ in range(2)],
]


def test_each_common_mistake_gives_the_message_that_the_guide_quotes():
    quotes = re.findall(r'^\| "(.+?)" \|', read("debugging"), re.MULTILINE)
    for quote, mistake in zip(quotes, MISTAKES, strict=True):
        with (
            warnings.catch_warnings(action="error", category=UserWarning),
            pytest.raises(Exception, match=re.escape(quote)),
        ):
            mistake()


@pytest.mark.slow
def test_the_speed_guide_holds_with_the_real_compiler(capfd):
    follow("faster", capfd, languages=("python", "py"))


@pytest.mark.slow
def test_the_hugging_face_guide_fine_tunes_and_exports_distilgpt2(capfd):
    from peft import AutoPeftModelForCausalLM  # noqa: PLC0415 (the default tests do not need it)

    runpy.run_module("this")
    Path("text.txt").write_text(capfd.readouterr().out)
    names = follow("huggingface", capfd, languages=("python", "py"), start="## From a script")
    adapter = AutoPeftModelForCausalLM.from_pretrained("my-adapter")
    for opened, trained in ((names["exported"], names["model"]), (adapter, names["adapted"])):
        torch.testing.assert_close(opened.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_cluster_guides_two_ranks_equal_a_plain_loop_over_batches_of_64():
    Path("train.py").write_text(first_block("cluster", "py"))
    done = run_python("train.py", env={"CUDA_VISIBLE_DEVICES": ""})

    def build():
        net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
        return nn.ModuleDict({"net": net})

    torch.manual_seed(0)
    expected, trained = build(), build()
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    dataset = TensorDataset(pixels[:1440].float() / 16, digits[:1440])
    loader = DataLoader(dataset, 64, shuffle=True, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.2, momentum=0.9)
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(expected["net"](images), labels).backward()
            optimizer.step()
    load_weights(trained, "runs/digits")
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    assert_printed(first_block("cluster", "text"), done.stderr)
