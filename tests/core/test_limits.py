"""A limit that a hook changes is obeyed from then on."""

import pytest

import trainbus as tb
from support import Regressor, Scalar, batches, record

DATA = [1.0, 1.0, 1.0]


def setting(trainer, hook, step, **limits):
    @trainer.on(hook)
    def change():
        for name, value in limits.items() if trainer.progress.step == step else ():
            setattr(trainer, name, value)


@pytest.mark.parametrize(
    ("hook", "step", "limits", "steps"),
    [
        ("setup", 0, {"max_epochs": 2}, 6),
        ("fit_start", 0, {"max_epochs": 2}, 6),
        ("step_end", 1, {"max_epochs": 2}, 6),
        ("epoch_end", 6, {"max_epochs": 2}, 6),
        ("save_point", 6, {"max_epochs": 2}, 6),
        ("step_end", 7, {"max_epochs": 2}, 7),
        ("epoch_end", 15, {"max_epochs": 6}, 18),
        ("step_end", 1, {"max_epochs": None, "max_steps": 20}, 20),
        ("step_end", 4, {"limit_train_batches": 2}, 3 + 4 * 2),
        ("step_end", 1, {"fast_dev_run": 2}, 2),
    ],
)
def test_training_ends_at_the_new_limit_with_a_last_save_point(hook, step, limits, steps):
    trainer, model, saves = tb.Trainer(max_epochs=5), Scalar(), []
    setting(trainer, hook, step, **limits)
    trainer.on("save_point")(lambda stopping: saves.append(stopping))
    trainer.fit(model, DATA)
    assert (trainer.progress.step, model.w.item(), saves[-1]) == (steps, -steps, True)


def test_max_epochs_that_is_lowered_in_the_epochs_last_save_point_starts_no_further_epoch():
    trainer, saves = tb.Trainer(max_epochs=5), []

    @trainer.on("save_point")
    def lower(epoch_done, stopping):
        saves.append(stopping)
        if epoch_done:
            trainer.max_epochs = 1

    trainer.fit(Scalar(), DATA)
    assert (trainer.progress.step, saves) == (3, [False] * 4 + [True])


@pytest.mark.parametrize(("before", "after", "seen"), [(0, 2, 4), (None, 0, 3), (1, None, 7)])
def test_validation_follows_its_new_limit(before, after, seen):
    trainer = tb.Trainer(max_epochs=3, limit_val_batches=before)
    setting(trainer, "step_end", 3, limit_val_batches=after)
    calls = record(trainer, "eval_batch_end")
    trainer.fit(Regressor(), batches(2), batches(3))
    assert len(calls) == seen


def test_total_steps_follows_the_limits():
    trainer, totals = tb.Trainer(max_epochs=5), []
    setting(trainer, "step_end", 2, max_epochs=1)
    trainer.on("step_end")(lambda: totals.append(trainer.total_steps))
    trainer.fit(Scalar(), DATA)
    assert totals == [15, 3, 3]


@pytest.mark.parametrize("limits", [{"max_epochs": "2"}, {"limit_train_batches": 0.5}])
def test_a_bad_limit_is_refused_where_it_is_set(limits):
    trainer = tb.Trainer(max_epochs=5)
    setting(trainer, "step_end", 1, **limits)
    with pytest.raises(tb.ConfigurationError, match=f"{next(iter(limits))}=.* whole number"):
        trainer.fit(Scalar(), DATA)
