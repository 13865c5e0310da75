import contextlib
import os
import pty
import re
import subprocess
import sys
import termios

import nbclient
import nbformat
import pytest
import torch

import trainbus as tb
from support import ROOT, Scalar, Unsized
from trainbus_report import Progress


class Model(Scalar):
    def training_step(self, batch):
        self.log_dict({"shown\x1b[2J": batch}, prog_bar=True)
        self.log("hidden", 1)
        return self.w * 1


@pytest.mark.parametrize(
    ("wrap", "counts"), [(list, r"30/100 \[00:30<01:10"), (Unsized, r"30 \[00:30")]
)
def test_plain_lines_follow_the_clock_not_the_step(wrap, counts, capsys, monkeypatch):
    trainer = tb.Trainer([Progress(line_seconds=30)], max_epochs=1)
    monkeypatch.setattr("time.monotonic", lambda: float(trainer.progress.step))
    trainer.fit(Model(), wrap(range(1, 101)))
    summary, *lines, header, shown, hidden = capsys.readouterr().err.splitlines()
    assert summary == "Model: 1 parameters, on cpu. Plugins: metrics, optim, progress."
    assert re.fullmatch(
        rf"epoch 1/1: step {counts}, +1.00step/s, loss=-29, shown\\x1b\[2J=30\]", lines[0]
    )
    assert len(lines) == 4
    assert [header, shown, hidden] == [
        "metric        value",
        r"shown\x1b[2J  100",
        "hidden        1",
    ]


def test_disabled_it_prints_nothing(capsys):
    tb.Trainer(max_epochs=1, disable=["progress"]).fit(Model(), [1])
    assert capsys.readouterr() == ("", "")


def test_the_readmes_example_draws_a_live_bar_in_a_terminal(tmp_path):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, ROOT / "examples/digits.py"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, cwd=tmp_path):
        os.close(terminal)
        screen = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(reader, 4096):
                screen += chunk
    os.close(reader)
    text = screen.decode()
    assert re.search(r"\repoch 40/40: 100%\|.*1800/1800 .*step/s, loss=.*accuracy=", text)
    assert re.search(r"\nloss +[\d.e-]+\r\n.*accuracy +0\.9", text)


@pytest.mark.slow
def test_a_notebook_gets_a_widget(tmp_path):
    cell = nbformat.v4.new_code_cell(
        f"import runpy; runpy.run_path({str(ROOT / 'examples/digits.py')!r})['main']()"
    )
    notebook = nbformat.v4.new_notebook(cells=[cell])
    nbclient.execute(notebook, cwd=tmp_path)
    kinds = [kind for output in notebook.cells[0].outputs for kind in output.get("data", ())]
    assert kinds.count("application/vnd.jupyter.widget-view+json") >= 1


def test_a_step_that_calls_backward_itself_is_told_so_and_a_quick_run_says_that_it_is(capsys):
    net = torch.nn.Linear(1, 1)
    trainer = tb.Trainer(max_epochs=100, fast_dev_run=True)
    trainer.provide("training_step")(
        lambda batch: [loss := net(batch).square(), loss.backward()][0]
    )
    with pytest.raises(RuntimeError, match="the trainer calls `backward`"):
        trainer.fit(net, [torch.ones(1)], optimizers=torch.optim.SGD(net.parameters()))
    assert "fast_dev_run is on" in capsys.readouterr().err
