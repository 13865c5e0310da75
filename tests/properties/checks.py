"""The numbered properties that every run must have."""

import re

import torch

from trainbus_tools.testing._counters import check_readings

LETTERS = {
    "transfer_batch": "t",
    "batch_start": "[",
    "training_step": "f",
    "before_zero_grad": "y",
    "optimizer_zero_grad": "z",
    "before_backward": "a",
    "scale_loss": "l",
    "backward": "b",
    "after_backward": "c",
    "sync_gradients": "S",
    "prepare_gradients": "P",
    "transform_gradients": "T",
    "before_optimizer_step": "B",
    "optimizer_step": "O",
    "after_optimizer_step": "A",
    "batch_end": "]",
    "step_end": ".",
}
FIRST, LATER, GRADIENTS = "f(?:yz)+(?:albc)?", "f(?:albc)?", "S+(?:P*|P+T+B+)"
UPDATE = f"{GRADIENTS}(?:{FIRST}(?:{LATER})*{GRADIENTS})*(?:O?A)+"
OTHERS = f"(?:{FIRST}(?:{LATER})*{UPDATE})*"
WINDOW = rf"t\[{FIRST}(?:\]t\[{LATER})*{UPDATE}{OTHERS}\]\."


def check_trackers(subject):
    """1. Stages are ordered, never go back, and are equal between windows."""
    check_readings(subject.counts)


def check_hooks(subject, expected):
    """2. Each batch drawn starts and ends once, with the hooks in their order."""
    events = [(hook, index) for hook, stage, index in subject.events if stage == "train"]
    drawn = [index for window in expected.windows for index in window]
    for hook in ("batch_start", "batch_end"):
        assert [index for name, index in events if name == hook] == drawn, "property 2"
    spelled = re.findall(r"[^.]*\.|[^.]+", "".join(LETTERS.get(hook, "") for hook, _ in events))
    assert [word.count("[") for word in spelled] == list(map(len, expected.windows)), "property 2"
    assert all(re.fullmatch(WINDOW, word) for word in spelled), f"property 2: {spelled}"


def check_zeroings(subject, expected):
    """3. One zeroing for each window and optimizer, and one for each replay."""
    trainer = subject.trainer
    wanted = len(expected.windows) * len(trainer.optimizers) + expected.replays
    real = sum(optimizer.zeroings for optimizer in trainer.optimizers)
    assert trainer.progress.zero_grad.completed == real == wanted, "property 3"


def check_updates(subject, expected=None):
    """4. Attempts are applied or skipped; applied ones are the real steps and scheduler steps."""
    trainer = subject.trainer
    for counters, optimizer, schedule in zip(
        trainer.progress.optimizers, trainer.optimizers, trainer.schedulers, strict=True
    ):
        steps = counters.step
        assert steps.completed == steps.applied + steps.skipped, "property 4"
        assert steps.applied == optimizer.steps == schedule.scheduler.last_epoch, "property 4"
        if expected is not None:
            assert steps.completed == len(expected.windows), "property 4"
            assert steps.applied == trainer.progress.step == expected.steps, "property 4"


def check_weights(subject, expected):
    """5. The weights are the large-batch plain loop's."""
    torch.testing.assert_close(
        list(subject.model.w),
        list(expected.w),
        rtol=0,
        atol=1e-10,
        msg=lambda m: f"property 5: {m}",
    )


def check_all(subject, expected):
    check_trackers(subject)
    check_hooks(subject, expected)
    check_zeroings(subject, expected)
    check_updates(subject, expected)
    check_weights(subject, expected)
