import pytest
import schedulefree
import torch
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

import trainbus as tb
from support import Regressor, Scalar, assert_same_weights, batches, network, plain_loop

ONES = [[1.0]] * 3


def train(form, model=None, **limits):
    model = model or Scalar()
    optimizer = torch.optim.SGD([model.w], lr=1.0)
    scheduler = ExponentialLR(optimizer, 0.5)
    tb.Trainer(max_epochs=2, **limits).fit(model, ONES, optimizers=form(optimizer, scheduler))
    return -model.w.item()


def entry(optimizer, scheduler, **options):
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **options}}


@pytest.mark.parametrize(
    ("form", "rates"),
    [
        (lambda o, s: o, [1] * 6),
        (lambda o, s: [o], [1] * 6),
        (lambda o, s: ([o], []), [1] * 6),
        (lambda o, s: {"optimizer": o}, [1] * 6),
        (lambda o, s: ([o], [s]), [1, 1, 1, 0.5, 0.5, 0.5]),
        (lambda o, s: (o, s), [1, 1, 1, 0.5, 0.5, 0.5]),
        (lambda o, s: {"optimizer": o, "lr_scheduler": s}, [1, 1, 1, 0.5, 0.5, 0.5]),
        (lambda o, s: entry(o, s, monitor="unused"), [1, 1, 1, 0.5, 0.5, 0.5]),
        (lambda o, s: entry(o, s, frequency=2), [1] * 6),
        (lambda o, s: [entry(o, s, interval="step")], [0.5**n for n in range(6)]),
        (lambda o, s: entry(o, s, interval="step", frequency=2), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (lambda o, s: ([o], [{"scheduler": s, "interval": "step"}]), [0.5**n for n in range(6)]),
    ],
)
def test_each_form_steps_when_it_says(form, rates):
    assert train(form) == sum(rates)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda o, s: [], "no optimizer"),
        (lambda o, s: "adam", "Expected an optimizer"),
        (lambda o, s: s, "Expected an optimizer"),
        (lambda o, s: [o, o], "given twice"),
        (lambda o, s: {"optimizer": o, "scheduler": s}, "may have 'lr_scheduler'"),
        (lambda o, s: entry(o, s, intervall="step"), "may have 'interval'"),
        (lambda o, s: entry(o, s, interval="batch"), 'Use "step" or "epoch"'),
        (lambda o, s: entry(o, s, frequency=0), "frequency=0"),
        (lambda o, s: entry(o, "cosine"), "Expected a scheduler"),
        (lambda o, s: entry(o, ReduceLROnPlateau(o)), "needs a metric"),
        (lambda o, s: entry(torch.optim.SGD([torch.ones(1)]), s), "was not given"),
        (lambda o, s: entry(o, ReduceLROnPlateau(o), monitor="nope"), "monitors 'nope'"),
    ],
)
def test_a_bad_form_is_refused(form, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        train(form)


def test_schedulers_step_in_manual_mode_once_for_each_real_step():
    class Manual(Scalar):
        automatic_optimization = False

        def training_step(self, batch_idx):
            for _ in range(batch_idx):
                self.optimizers().zero_grad()
                self.manual_backward(self.w * 1)
                self.optimizers().step()

    total = train(lambda o, s: entry(o, s, interval="step"), Manual())
    assert total == sum(0.5**n for n in range(6))


def test_each_scheduler_follows_its_own_optimizer():
    class Model(Regressor):
        def training_step(self, batch, batch_idx, optimizer_idx):
            if optimizer_idx == 1 and batch_idx % 3:
                raise tb.SkipUpdate
            return super().training_step(batch)

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD(self.net[n].parameters()) for n in (0, 3)]
            return [entry(o, ExponentialLR(o, 0.5), interval="step") for o in optimizers]

    trainer = tb.Trainer(max_epochs=1)
    trainer.fit(Model(), batches(6))
    assert [schedule.scheduler.last_epoch for schedule in trainer.schedulers] == [6, 2]


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({}, {"max_epochs": 4}),
        ({"interval": "step", "frequency": 2}, {"max_steps": 8, "validate_every": 2}),
    ],
)
def test_plateau_reads_the_validation_that_just_ran(options, limits):
    scores, seen = iter([3.0, 2.0, 2.5, 1.0]), []

    class Spy(ReduceLROnPlateau):
        def step(self, metrics):
            seen.append(metrics)
            super().step(metrics)

    def configure(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        return entry(optimizer, Spy(optimizer, factor=0.5, patience=0), monitor="score", **options)

    trainer = tb.Trainer(**limits)
    trainer.on("evaluation_end")(lambda: trainer.metrics.update(score=next(scores)))
    trainer.fit(Regressor(configure), batches(3), batches(1))
    assert seen == [3.0, 2.0, 2.5, 1.0]
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.05


def test_plateau_does_not_count_one_validation_many_times():
    def configure(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        return entry(optimizer, ReduceLROnPlateau(optimizer, patience=1), monitor="score")

    trainer = tb.Trainer(max_epochs=12, validate_every=8)
    trainer.on("evaluation_end")(lambda: trainer.metrics.update(score=1 / trainer.progress.step))
    trainer.fit(Regressor(configure), batches(2), batches(1))
    assert trainer.schedulers[0].scheduler.last_epoch == 3
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.1


def schedule_free(parameters):
    return schedulefree.AdamWScheduleFree(parameters, lr=0.05)


def test_a_schedule_free_optimizer_is_evaluated_and_left_in_eval_mode():
    model, trainer, seen = Regressor(schedule_free), tb.Trainer(max_epochs=2, validate_every=3), []
    trainer.on("evaluation_start")(lambda: seen.append(model.net[0].weight.clone()))
    trainer.fit(model, batches(), batches(1))
    for steps, validated in zip((3, 6, 9, 12), seen, strict=True):
        net = network()
        optimizer = schedule_free(net.parameters())
        optimizer.train()
        plain_loop(net, optimizer, (batches() * 2)[:steps])
        optimizer.eval()
        assert torch.equal(validated, net[0].weight)
    assert_same_weights(model, net)


def step_sized(kind, optimizer, steps):
    made = torch.optim.lr_scheduler
    if kind == "closure":
        return made.LambdaLR(optimizer, lambda step: 1 - step / steps)
    if kind == "transformers":
        from transformers import get_constant_schedule_with_warmup  # noqa: PLC0415

        return get_constant_schedule_with_warmup(optimizer, steps // 3)
    parts = [made.LinearLR(optimizer, total_iters=1), made.CosineAnnealingLR(optimizer, steps - 1)]
    return made.SequentialLR(optimizer, parts, [1])


@pytest.mark.parametrize("kind", ["closure", "transformers", "sequence"])
@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_steps": 12}])
def test_any_schedule_in_steps_is_pointed_out_and_one_in_epochs_is_not(kind, limits):
    def fit(length):
        optimizer = torch.optim.SGD((model := Regressor()).parameters(), lr=0.1)
        given = [optimizer], [step_sized(kind, optimizer, length)]
        tb.Trainer(**limits).fit(model, batches(6), optimizers=given)

    fit(2)
    with pytest.raises(tb.ConfigurationError, match=r'laid out for .* steps.*"interval": "step"'):
        fit(12)


def test_a_schedule_in_steps_is_pointed_out_unless_it_is_stepped_so():
    def fit(**timing):
        def configure(parameters):
            optimizer = torch.optim.SGD(parameters, lr=1.0)
            decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
            return {"optimizer": optimizer, "lr_scheduler": decay, **timing}

        trainer = tb.Trainer(max_epochs=2)
        trainer.fit(Regressor(configure), [(torch.zeros(1, 4), torch.zeros(1, 1))] * 6)
        return trainer.schedulers[0].scheduler.last_epoch

    assert fit(interval="step") == 12
    with pytest.warns(UserWarning, match="laid out for 12 steps"):
        assert fit(interval="epoch") == 2
