import logging
import re

import pytest
import torch

import trainbus as tb
from support import Manual, Regressor, assert_same_weights, batches
from trainbus.testing import HookRecorder, Run, TinyModel
from trainbus_optim import ClipGradients
from trainbus_precision import Precision


def lines(text):
    """Return who runs in each hook."""
    found = (re.fullmatch(r" +(\w+)(?: \(.*\))?  +(.+)", line) for line in text.splitlines())
    return {match[1]: match[2] for match in found if match}


@pytest.mark.parametrize("manual", [False, True])
def test_it_lists_the_hooks_of_a_real_step_in_their_order(manual):
    run, recorder = Run(manual=manual, max_steps=1), HookRecorder()
    model, trainer = TinyModel(run), run.trainer([recorder])
    step, others = map(lines, trainer.explain(model).split("whenever they are emitted:"))
    trainer.fit(model, model.data(), model.data())
    names = recorder.names[recorder.names.index("epoch_start") :]
    ran = names[names.index("window_size") : names.index("should_stop") + 1]
    ran = [name for name in [*ran, "save_point"] if name not in others]
    if manual:  # the model decides where these go, and TinyModel has them in its closure
        inside = slice(ran.index("before_zero_grad"), ran.index("sync_gradients"))
        moved, ran[inside] = ran[inside], []
        ran[ran.index("optimizer_step") : ran.index("optimizer_step")] = moved
    assert list(step) == ran


def test_it_names_wrappers_the_provider_and_listeners_in_call_order():
    class Compiler:
        def wrap_step(self, step):
            return step

    trainer = tb.Trainer([ClipGradients(norm=1.0), Precision("bf16"), Compiler()])

    @trainer.on("transform_gradients")
    def centre():
        pass

    found = lines(trainer.explain(Regressor()))
    assert found["transform_gradients"] == "heard by clip-gradients, centre"
    assert found["scale_loss"] == "done by precision"
    assert found["training_step"] == (
        "wrapped by precision; through the wrap_step of Compiler; done by model"
    )
    assert "batch_start" not in found


def test_it_says_what_is_missing():
    assert "`explain(model)` adds them" in tb.Trainer().explain()
    assert lines(tb.Trainer().explain(torch.nn.Linear(1, 1)))["training_step"].startswith("NOTHING")
    assert "No plugin provides automatic" in tb.Trainer(autoload=False).explain(Regressor())
    assert "No plugin provides" not in tb.Trainer(autoload=False).explain(Manual())
    with pytest.raises(tb.ConfigurationError, match=r"takes a `torch\.nn\.Module`"):
        tb.Trainer().explain(Regressor)


def test_explaining_another_model_leaves_the_trainer_as_it_was():
    whole, model = Regressor(), Regressor()
    tb.Trainer(max_steps=4).fit(whole, batches())
    trainer, data = tb.Trainer(max_steps=2), batches()
    trainer.fit(model, data)
    before = trainer.explain()
    assert "Manual, under manual optimization" in trainer.explain(Manual())
    assert (trainer.explain(), trainer.model) == (before, model)
    trainer.max_steps = 4
    trainer.fit(model, data)
    assert_same_weights(model, whole)


def test_a_running_trainer_explains_only_its_own_model():
    trainer, seen = tb.Trainer(max_steps=1), []

    @trainer.on("batch_end")
    def look(model):
        seen.append(trainer.explain(model))
        trainer.explain(Manual())

    with pytest.raises(tb.ConfigurationError, match="explains its own model"):
        trainer.fit(Regressor(), batches())
    assert lines(seen[0])["batch_end"] == "heard by look"


def test_a_name_cannot_steer_the_terminal_and_a_prompt_shows_lines():
    plugin = type("Odd", (), {"name": "a\x1b[2J\nb", "batch_end": lambda self: None})()
    text = tb.Trainer([plugin]).explain()
    assert lines(text)["batch_end"] == r"heard by a\x1b[2J\nb"
    assert repr(text) == text


@pytest.mark.parametrize("level", [None, logging.WARNING, logging.INFO])
def test_a_trace_is_seen_once_however_logging_is_set_up(level, monkeypatch, capsys):
    logger = logging.getLogger("trainbus")
    handlers = [] if level is None else [logging.StreamHandler()]
    monkeypatch.setattr(logger, "propagate", False)  # away from pytest's handlers
    monkeypatch.setattr(logger, "handlers", handlers[:])
    monkeypatch.setenv("TRAINBUS_TRACE", "1")
    logger.setLevel(level or logging.NOTSET)
    try:
        tb.Trainer(max_epochs=1).fit(Regressor(), batches(3))
    finally:
        logger.setLevel(logging.NOTSET)
    printed = capsys.readouterr()
    assert printed.err.count("event='hook' hook='backward'") == 3
    assert (printed.err.count("event='run'"), printed.out, logger.handlers) == (1, "", handlers)


def test_without_a_trace_no_record_is_printed(capsys):
    tb.Trainer(max_epochs=1).fit(Regressor(), batches(3))
    assert "event=" not in capsys.readouterr().err
