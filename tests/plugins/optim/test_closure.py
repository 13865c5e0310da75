import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainbus as tb
from support import (
    Regressor,
    Scalar,
    TwoPass,
    assert_same_weights,
    batches,
    counting,
    loader,
    mse,
    network,
    plain_loop,
    record,
)


def returning(make):
    return type("Model", (Scalar,), {"training_step": lambda self, batch: make(self.w, batch)})()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_shuffling_dropout_adam_a_scheduler_and_validation_equal_the_plain_loop(device):
    def configure(parameters):
        optimizer = torch.optim.Adam(parameters, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

    model = Regressor(configure, dropout=0.3)
    tb.Trainer(max_epochs=5, device=device).fit(
        model, loader(22, shuffle=True), loader(shuffle=True)
    )
    net = network(0.3).to(device)
    (optimizer,), (scheduler,) = configure(net.parameters())
    for _ in range(5):
        moved = ([part.to(device) for part in batch] for batch in loader(22, shuffle=True))
        plain_loop(net, optimizer, moved)
        scheduler.step()
    assert_same_weights(model, net)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: counting(torch.optim.LBFGS)(p, max_iter=5),
        lambda p: counting(torch.optim.LBFGS)(p, max_iter=5, line_search_fn="strong_wolfe"),
        lambda p: counting(TwoPass)(p, lr=0.1),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_an_optimizer_that_reevaluates_equals_the_plain_loop(build, count):
    model, trainer = Regressor(build), tb.Trainer(max_epochs=2)
    calls = record(trainer, "training_step", "batch_end")
    trainer.fit(model, batches(count, 16))
    net = network()
    optimizer = build(net.parameters())
    for batch in batches(count, 16) * 2:

        @torch.enable_grad()
        def closure(batch=batch):
            loss = mse(net, batch)
            optimizer.zero_grad()
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_same_weights(model, net)
    assert optimizer.zeroings > 2 * count
    assert calls.count("training_step") == trainer.optimizers[0].zeroings == optimizer.zeroings
    assert trainer.progress.zero_grad.completed == optimizer.zeroings
    assert calls.count("batch_end") == trainer.progress.step == 2 * count


def test_logs_and_batch_end_count_the_first_evaluation_only():
    class Model(Scalar):
        def training_step(self):
            self.log("loss", loss := (self.w - 1) ** 2)
            return loss

    trainer, model, seen = tb.Trainer(max_steps=1), Model(), []
    trainer.on("log_value")(lambda value: seen.append(value.item()))
    trainer.on("batch_end")(lambda output: seen.append(output["loss"].item()))
    trainer.fit(model, [0], optimizers=torch.optim.LBFGS([model.w]))
    assert (seen, model.w.item()) == ([1.0, 1.0], 1.0)


def test_the_closure_runs_forward_zero_grad_backward_with_gradients_on():
    class NoGrad(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            closure()
            super().step()

    model, trainer = Scalar(), tb.Trainer(max_steps=1)
    calls = record(trainer, "backward", "optimizer_zero_grad", "training_step")
    with torch.no_grad():
        trainer.fit(model, [[2.0]], optimizers=NoGrad([model.w], lr=1.0))
    assert calls == ["training_step", "optimizer_zero_grad", "backward"]
    assert model.w.item() == -2


def test_an_optimizer_whose_step_takes_no_closure_trains():
    class Bare(torch.optim.SGD):
        def step(self):
            super().step()

    model = Scalar()
    tb.Trainer(max_steps=2).fit(model, [[2.0]], optimizers=Bare([model.w], lr=1.0))
    assert model.w.item() == -4


@pytest.mark.parametrize("window", [1, 4])
def test_the_users_loss_is_never_changed_in_place(window):
    kept = []
    model = returning(lambda w, _: kept.append(w * 0 + 8) or kept[-1])
    trainer = tb.Trainer(max_epochs=1)
    trainer.provide("window_size")(lambda: window)
    trainer.fit(model, range(4))
    assert [loss.item() for loss in kept] == [8] * 4


def test_a_mappings_other_keys_reach_batch_end():
    model, trainer, outputs = (
        returning(lambda w, b: {"loss": w * b, "tag": b}),
        tb.Trainer(max_epochs=1),
        [],
    )
    trainer.on("batch_end")(lambda output: outputs.append(output))
    trainer.fit(model, [1, 2])
    assert outputs == [{"loss": 0, "tag": 1}, {"loss": -2, "tag": 2}]
    assert not outputs[0]["loss"].requires_grad


def test_none_skips_the_batch_with_one_warning_and_nothing_advances():
    model, trainer = returning(lambda w, b: w * b if b % 2 else None), tb.Trainer(max_epochs=1)
    optimizer = counting(torch.optim.SGD)([model.w], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.warns(UserWarning, match="returned None") as caught:
        trainer.fit(
            model,
            range(6),
            optimizers=([optimizer], [{"scheduler": scheduler, "interval": "step"}]),
        )
    counted = trainer.progress.optimizer_step
    assert len(caught) == 1
    assert (trainer.progress.step, scheduler.last_epoch, optimizer.steps) == (3, 3, 3)
    assert (counted.ready, counted.started, counted.completed) == (6, 6, 6)
    assert (counted.applied, counted.skipped) == (3, 3)
    assert model.w.item() == -(1 + 3 / 2 + 5 / 4)


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (lambda w, _: {"cost": w}, 'a mapping without "loss"'),
        (lambda w, _: (w, w), "a tuple"),
        (lambda w, _: 1.0, "a float"),
        (lambda w, _: {"loss": 1.0}, "a float as its"),
        (lambda w, _: w * torch.ones(3), r"shape \(3,\)"),
        (lambda w, _: w.detach(), "no graph"),
    ],
)
def test_any_other_result_is_an_error_that_says_what_may_be_returned(make, found):
    with pytest.raises(tb.ConfigurationError, match=f"{found}.*may return a scalar loss.*None"):
        tb.Trainer(max_epochs=1).fit(returning(make), [0])


def test_a_provider_that_steps_without_the_closure_is_an_error():
    trainer = tb.Trainer(max_epochs=1)
    trainer.provide("optimizer_step")(lambda optimizer: optimizer.step())
    with pytest.raises(tb.ConfigurationError, match="without running the closure"):
        trainer.fit(Scalar(), [[1.0]])


def test_a_provider_that_updates_by_hand_says_so_by_returning_true():
    class Model(Scalar):
        def optimizer_step(self, closure):
            closure()
            self.w.data -= self.w.grad
            return True

    model = Model()
    tb.Trainer(max_steps=3).fit(model, [[2.0]])
    assert model.w.item() == -6


@pytest.mark.parametrize(
    "hook",
    [
        "batch_start",
        "training_step",
        "before_zero_grad",
        "before_backward",
        "after_backward",
        "sync_gradients",
        "prepare_gradients",
        "transform_gradients",
        "before_optimizer_step",
    ],
)
def test_skip_update_drops_one_update_and_ranks_still_exchange(hook):
    model, trainer = Scalar(), tb.Trainer(max_epochs=1)
    calls = record(trainer, "sync_gradients", "batch_end")

    @trainer.on(hook)
    def skip(batch_idx):
        if batch_idx == 1:
            raise tb.SkipUpdate

    trainer.fit(model, [[1.0], [10.0], [100.0]])
    assert (model.w.item(), trainer.progress.step, len(calls)) == (-101, 2, 6)


@pytest.mark.parametrize("hook", ["optimizer_step", "after_optimizer_step", "batch_end"])
def test_skip_update_after_the_parameters_moved_is_an_error(hook):
    trainer = tb.Trainer(max_epochs=1)

    @trainer.on(hook)
    def skip():
        raise tb.SkipUpdate

    with pytest.raises(tb.SkipUpdate, match="no update left to skip"):
        trainer.fit(Scalar(), [[1.0]])


def test_skip_update_in_a_replay_is_an_error():
    trainer = tb.Trainer(max_epochs=1)

    @trainer.on("before_optimizer_step", every=2)
    def skip():
        raise tb.SkipUpdate

    with pytest.raises(RuntimeError, match="already moved"):
        trainer.fit(Regressor(torch.optim.LBFGS), batches(1))


class Gan(tb.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = nn.Linear(2, 4), nn.Linear(4, 1)

    def loss(self, real, optimizer_idx):
        fake = self.critic(self.generator(torch.randn(len(real), 2)))
        if optimizer_idx == 0:
            return F.softplus(fake).mean() + F.softplus(-self.critic(real)).mean()
        return F.softplus(-fake).mean()

    def training_step(self, batch, optimizer_idx):
        return self.loss(batch[0], optimizer_idx)

    def configure_optimizers(self):
        critic = counting(torch.optim.SGD)(self.critic.parameters(), lr=0.1)
        return critic, counting(torch.optim.Adam)(self.generator.parameters(), lr=0.01)


@pytest.mark.parametrize("window", [1, 3])
def test_a_gan_equals_the_plain_loop(window):
    model, trainer = Gan(), tb.Trainer(max_epochs=2)
    trainer.provide("window_size")(lambda: window)
    calls = record(trainer, "batch_start", "batch_end")
    trainer.fit(model, batches())
    expected, data = Gan(), batches() * 2
    optimizers = expected.configure_optimizers()
    for start in range(0, 12, window):
        for index, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            for real, _ in data[start : start + window]:
                (expected.loss(real, index) / window).backward()
            optimizer.step()
    assert_same_weights(model, expected)
    assert calls == ["batch_start", "batch_end"] * 12


def test_the_other_optimizers_parameters_are_frozen_and_come_back_as_they_were():
    model, trainer, seen = Gan(), tb.Trainer(max_epochs=1), []
    model.critic.bias.requires_grad_(False)

    @trainer.on("after_backward")
    def look(optimizer_idx):
        seen.append([p.requires_grad for p in model.parameters()])
        assert optimizer_idx == 0

    with pytest.raises(AssertionError):
        trainer.fit(model, batches(1))
    assert seen == [[False, False, True, False], [True, True, False, False]]
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False]


def test_max_steps_counts_iterations_not_optimizers():
    trainer, outputs = tb.Trainer(max_steps=10), []
    trainer.on("batch_end")(lambda output: outputs.append(output))
    trainer.fit(Gan(), batches(20))
    assert [optimizer.steps for optimizer in trainer.optimizers] == [10, 10]
    assert [list(output["losses"]) for output in outputs] == [[0, 1]] * 10


def test_the_counters_follow_a_models_own_zero_grad():
    class Model(Gan):
        def optimizer_zero_grad(self, optimizer, optimizer_idx, batch_idx):
            if batch_idx % (2, 5)[optimizer_idx] == 0:
                optimizer.zero_grad()

    trainer = tb.Trainer(max_epochs=1)
    trainer.fit(Model(), batches(20))
    assert [optimizer.zeroings for optimizer in trainer.optimizers] == [10, 4]
    assert [c.zero_grad.completed for c in trainer.progress.optimizers] == [10, 4]


def test_the_counters_follow_a_models_own_step():
    class Model(Gan):
        def optimizer_step(self, optimizer, optimizer_idx, batch_idx, closure):
            if batch_idx % (2, 4)[optimizer_idx] == 0:
                closure()
                optimizer.step()

    trainer = tb.Trainer(max_epochs=1)
    trainer.fit(Model(), batches(8))
    assert [(o.steps, o.zeroings) for o in trainer.optimizers] == [(4, 4), (2, 2)]
    counted = [
        (c.step.completed, c.step.applied, c.zero_grad.completed)
        for c in trainer.progress.optimizers
    ]
    assert counted == [(4, 4, 4), (2, 2, 2)]
    assert trainer.progress.step == 4


def muon_and_adamw(parameters):
    parameters = list(parameters)
    matrices, rest = (
        [p for p in parameters if (p.dim() == 2) is wanted] for wanted in (True, False)
    )
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest)]


def test_optimizers_that_share_a_loss_all_step_after_one_backward():
    model, trainer = Regressor(muon_and_adamw), tb.Trainer(max_epochs=1)
    calls = record(trainer, "backward")
    trainer.fit(model, batches())
    net = network()
    muon, adamw = muon_and_adamw(net.parameters())
    plain_loop(net, muon, batches(), after_step=lambda: (adamw.step(), adamw.zero_grad()))
    assert_same_weights(model, net)
    assert len(calls) == trainer.progress.step == 6


def test_a_skip_for_one_optimizer_drops_the_shared_update():
    model, trainer = Regressor(muon_and_adamw), tb.Trainer(max_epochs=1)

    @trainer.on("before_optimizer_step")
    def skip(optimizer_idx):
        if optimizer_idx == 1:
            raise tb.SkipUpdate

    with pytest.warns(UserWarning, match="no update"):
        trainer.fit(model, batches(2))
    assert_same_weights(model, network())


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, TwoPass])
def test_a_reevaluating_optimizer_cannot_share_a_loss(kind):
    def configure(parameters):
        first, *rest = parameters
        return kind([first]), torch.optim.SGD(rest)

    with pytest.raises(tb.ConfigurationError, match="`optimizer_idx`"):
        tb.Trainer(max_epochs=1).fit(Regressor(configure), batches())


def test_a_skip_from_batch_start_holds_for_every_optimizer():
    trainer = tb.Trainer(max_epochs=1)

    @trainer.on("batch_start", every=2)
    def skip():
        raise tb.SkipUpdate

    trainer.fit(Gan(), batches(6))
    assert [optimizer.steps for optimizer in trainer.optimizers] == [3, 3]
