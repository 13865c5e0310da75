"""What the tests of resuming share."""

import contextlib
import itertools

import torch

import trainbus as tb
from support import Killed
from trainbus_checkpoint import Checkpoint


def trainer_of(folder, *plugins, die_at=None, saving=None, **limits):
    """Return a trainer that saves each step, and is killed when it has made the step `die_at`."""
    options = {"resume": True, "every_steps": 1, **(saving or {})}
    trainer = tb.Trainer([Checkpoint(folder, **options), *plugins], **limits)

    @trainer.on("save_point")
    def die(trainer):
        if trainer.progress.step == die_at:
            raise Killed

    return trainer


def killed_at(steps, script, folder):
    """Run `script(folder, die_at)` once for each of the steps, and then to its end."""
    for step in steps:
        with contextlib.suppress(Killed):
            script(folder, step)
            raise AssertionError(f"The script did not reach step {step}.")
    return script(folder, None)


def notices_of(trainer):
    said = []
    trainer.on("notice")(lambda message: said.append(message))
    return said


def rates_of(trainer):
    """Return a list that gets the rates of each update."""
    rates = []

    @trainer.on("before_optimizer_step")
    def note(optimizer):
        rates.append([group["lr"] for group in optimizer.param_groups])

    return rates


def take(batches, count):
    return list(itertools.islice(batches, count))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
