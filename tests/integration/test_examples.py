"""Each example, at a small size."""

import importlib.util
import itertools
import re
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import trainbus as tb
from plugins.batching.tries import gap
from plugins.huggingface import talk
from support import ROOT, Killed, run_python
from trainbus_checkpoint import Checkpoint

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(name, package=None):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if package and not module.DATA.is_dir():
        pytest.skip(f"{module.DATA} is missing; Debian's {package} has it")
    return module


def numbers(text, label):
    line = next(line for line in text.splitlines() if line.startswith(label))
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line)]


def last_state(folder):
    return torch.load(max(folder.glob("*.ckpt")), weights_only=True)["state"]


def test_every_example_has_a_test_and_a_result_in_the_manual():
    manual = (ROOT / "docs/examples.md").read_text()
    for path in EXAMPLES.glob("*.py"):
        assert any(name.startswith(f"test_{path.stem}_") for name in globals()), path.name
        assert path.name in manual


def test_digits_reaches_95_percent(capsys):
    load("digits").main()
    assert numbers(capsys.readouterr().out, "held-out accuracy")[0] >= 95


@pytest.mark.slow
def test_fashion_mnist_learns_and_logs_in_two_processes(tmp_path):
    load("fashion_mnist", "dataset-fashion-mnist")
    options = ["--images", 640, "--epochs", 5, "--processes", 2, "--folder", tmp_path]
    printed = run_python(EXAMPLES / "fashion_mnist.py", *options).stdout
    assert printed.count("test accuracy") == 1
    assert numbers(printed, "test accuracy")[0] >= 60
    state = last_state(tmp_path)
    assert (state["progress"]["step"], state["data"]["ranks"]) == (10 + 10 + 5 + 5 + 3, 2)
    chosen = state["optimizers"][0]["state"]["param_groups"][0]["initial_lr"]
    assert chosen == state["plugins"]["auto-lr"]["state"]["lr"] != 1e-3
    assert list(tmp_path.glob("events.out.tfevents*"))


@pytest.mark.slow
def test_embeddings_lowers_the_held_out_loss(capsys):
    load("embeddings", "fortunes").main(["--batch-size", "64", "--rows", "8", "--steps", "2"])
    before, after = numbers(capsys.readouterr().out, "held-out loss")
    assert after < before


@pytest.mark.slow
def test_language_model_learns_and_resumes_to_the_same_weights(tmp_path, monkeypatch, capsys):
    example = load("language_model", "fortunes")
    # distilgpt2's tokenizer and design, but narrow: its own checkpoints take a gigabyte each.
    name = "distilbert/distilgpt2"
    example.AutoTokenizer.from_pretrained(name).save_pretrained("narrow")
    example.AutoModelForCausalLM.from_pretrained(
        name, n_embd=12, n_layer=1, ignore_mismatched_sizes=True
    ).save_pretrained("narrow")
    options = ["--model", "narrow", "--steps", "4", "--held-out", "8", "--folder"]
    example.main([*options, "whole"])
    before, after = numbers(capsys.readouterr().out, "held-out loss")
    assert after < before

    def kill(_self, trainer):
        if trainer.progress.step == 3:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Checkpoint, "step_end", kill, raising=False)
        example.main([*options, "cut"])
    example.main([*options, "cut"])
    assert re.search("Resuming from .* at step 2", capsys.readouterr().err)
    whole, resumed = (last_state(tmp_path / folder)["model"] for folder in ("whole", "cut"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.lora_example
def test_lora_is_killed_resumes_exports_and_generates(tmp_path, capsys):
    example, options = load("lora", "fortunes"), ["--steps", "4", "--held-out", "8", "--folder"]
    example.main([*options, "whole"])
    printed = capsys.readouterr().out
    before, after = numbers(printed, "held-out perplexity")
    assert after < before
    assert re.search(r"^Saying: A wise \w+", printed, re.MULTILINE)

    with subprocess.Popen([sys.executable, EXAMPLES / "lora.py", *options, "cut"]) as job:
        while job.poll() is None and not list(tmp_path.glob("cut/checkpoints/*.ckpt")):
            time.sleep(0.02)
        job.kill()
    example.main([*options, "cut"])
    resumed = capsys.readouterr()
    assert re.search(r"Resuming from .*, at step [123]\.", resumed.err)
    assert resumed.out == printed
    files = [tmp_path / run / "adapter-4/adapter_model.safetensors" for run in ("whole", "cut")]
    assert files[0].read_bytes() == files[1].read_bytes()
    # A checkpoint holds the adapter, AdamW's two moments, and the compressed tokenizer.
    size = max(tmp_path.glob("cut/checkpoints/*.ckpt")).stat().st_size
    assert size < 3 * files[0].stat().st_size + 1_000_000


@pytest.mark.slow
def test_gan_draws_the_digits_it_is_asked_for(capsys):
    load("gan").main(["--epochs", "60"])
    printed = capsys.readouterr().out
    assert numbers(printed, "read as")[0] >= 40  # chance is 10
    drawn, real = numbers(printed, "spread")
    assert drawn > real / 4


def test_black_body_finds_what_a_grid_search_finds(capsys):
    load("black_body").main([])
    wavenumber, brightness, uncertainty = np.loadtxt(EXAMPLES / "firas.txt").T
    temperatures = np.arange(2.7, 2.75, 2e-6)[:, None]
    # The radiation constants, for 1/cm and MJy/sr. The best emissivity has a closed form.
    shapes = 39.72891714 * wavenumber**3 / np.expm1(1.438776877 * wavenumber / temperatures)
    shapes, target = shapes / uncertainty, brightness / uncertainty
    emissivities = shapes @ target / np.square(shapes).sum(1)
    best = np.square(emissivities[:, None] * shapes - target).sum(1).argmin()
    expected = [temperatures[best, 0], emissivities[best]]
    assert numbers(capsys.readouterr().out, "temperature") == pytest.approx(expected, abs=1e-5)


def test_plain_module_explains_itself_and_beats_the_mean(capsys):
    load("plain_module").main(["--epochs", "10"])
    printed = capsys.readouterr().out
    assert re.search("training_step +done by learn", printed)
    assert numbers(printed, "held-out R2")[0] > 0.3


def killed_once(example, options, step, monkeypatch):
    """Run an example until it has saved `step`, and then again to its end."""
    save_point = Checkpoint.save_point

    def dying(self, trainer, epoch_done, stopping):
        save_point(self, trainer, epoch_done, stopping)
        if trainer.progress.step == step:
            raise Killed

    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "save_point", dying)
        with pytest.raises(Killed):
            example.main(options)
    return example.main(options)


@pytest.mark.parametrize(
    ("name", "options", "step", "label"),
    [
        ("head_then_backbone", ["--epochs", "3"], 100, "held-out accuracy"),
        ("adam_then_lbfgs", ["--adam-steps", "55", "--lbfgs-steps", "9"], 62, "largest error"),
    ],
)
def test_a_staged_example_resumes_in_its_second_stage(
    name, options, step, label, monkeypatch, capsys
):
    example = load(name)
    whole = example.main([*options, "--folder", "whole"])
    expected = capsys.readouterr().out
    resumed = killed_once(example, options, step, monkeypatch)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert capsys.readouterr().out.endswith(expected)
    assert label in expected


def test_head_then_backbone_gains_from_its_second_stage(capsys):
    load("head_then_backbone").main([])
    head, whole = numbers(capsys.readouterr().out, "held-out accuracy")
    assert head < 90 < whole


def test_adam_then_lbfgs_comes_close_to_the_solution(capsys):
    load("adam_then_lbfgs").main(["--adam-steps", "100", "--lbfgs-steps", "15"])
    printed = capsys.readouterr().out
    adam, lbfgs = (numbers(printed, f"largest error after {name}")[0] for name in ("Adam", "LBFGS"))
    assert lbfgs < min(0.01, adam / 10)


def test_dqn_is_killed_and_resumes_to_the_plain_loops_weights(tmp_path):
    example, command = load("dqn"), [EXAMPLES / "dqn.py", "--steps", "1500", "--folder", tmp_path]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not list(tmp_path.glob("*.ckpt")):
            time.sleep(0.005)
        job.kill()
    assert 0 < last_state(tmp_path)["progress"]["step"] < 1500
    assert "Warning" not in run_python(*command).stderr

    tb.seed_everything(0)
    agent = example.Agent()
    optimizer = agent.configure_optimizers()
    batches = example.experience(agent, example.CartPole(seed=0), example.Memory(10_000))
    for batch in itertools.islice(batches, 1500):
        optimizer.zero_grad()
        agent.training_step(batch).backward()
        optimizer.step()
        agent.step_end()
    torch.testing.assert_close(last_state(tmp_path)["model"], agent.state_dict(), rtol=0, atol=0)


def test_dpo_gives_the_weights_of_trl(tmp_path, capsys):
    datasets, trl = map(pytest.importorskip, ("datasets", "trl"))
    example, base = load("dpo"), str(talk.save_model(tmp_path / "base"))
    pairs, model = example.sums(12), example.pretrained(base)
    options = {"per_device_train_batch_size": 4, "learning_rate": 1e-3, "beta": example.BETA}
    peer = trl.DPOTrainer(
        example.pretrained(base),
        example.pretrained(base),
        trl.DPOConfig(tmp_path, **talk.TRL, **options),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=talk.tokenizer(),
    )
    peer.train()
    example.train(base, model, pairs, 1e-3)
    assert gap(model, peer.model, example.pretrained(base)) < 1e-4
    example.main(["--model", base, "--pairs", "16"])
    assert numbers(capsys.readouterr().out, "reward margin")[0] > 0


def test_grpo_shortens_the_answers(tmp_path, capsys):
    base = talk.save_model(tmp_path / "base", initializer_range=0.3)
    ratios = []
    for seed in "012":  # Three seeds of fifty draw too few end tokens to learn from.
        load("grpo").main(["--model", str(base), "--steps", "40", "--lr", "0.02", "--seed", seed])
        first, last = numbers(capsys.readouterr().out, "tokens in an answer")
        ratios.append(last / first)
    assert sorted(ratios)[1] < 0.8
