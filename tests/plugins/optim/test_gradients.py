import math

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainbus as tb
from support import Regressor, Scalar, assert_same_weights, batches, network, plain_loop
from trainbus_optim import ClipGradients, Optimization, SkipNonFinite, WeightAverage


def two_sgds(parameters):
    first, *rest = parameters
    return [torch.optim.SGD([first], lr=0.1), torch.optim.SGD(rest, lr=0.1)]


@pytest.mark.parametrize("configure", [lambda p: torch.optim.SGD(p, lr=0.1), two_sgds])
@pytest.mark.parametrize("options", [{"norm": 0.1}, {"value": 0.02}, {"norm": 0.05, "value": 0.02}])
def test_clipping_equals_torchs_over_all_parameters_of_the_loss(options, configure):
    model, net = Regressor(configure), network()
    tb.Trainer([ClipGradients(**options)], max_epochs=1).fit(model, batches())

    def clip():
        nn.utils.clip_grad_value_(net.parameters(), options.get("value", math.inf))
        nn.utils.clip_grad_norm_(net.parameters(), options.get("norm", 1e9))

    plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), batches(), before_step=clip)
    assert_same_weights(model, net)


def test_sparse_gradients_are_checked_and_clipped():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    trainer = tb.Trainer([ClipGradients(norm=1.0), SkipNonFinite()], max_steps=1)
    trainer.provide("training_step")(lambda batch: table(batch).sum())
    data = [torch.tensor([0, 0, 0, 2, 2, 2, 2])]
    trainer.fit(table, data, optimizers=torch.optim.SGD(table.parameters(), lr=1.0))
    torch.testing.assert_close(table.weight.flatten(), torch.tensor([-0.6, 0, -0.8]))


@pytest.mark.parametrize(
    "build",
    [
        ClipGradients,
        lambda: ClipGradients(norm=0),
        lambda: ClipGradients(value="1"),
        lambda: ClipGradients(norm=math.nan),
        lambda: SkipNonFinite(patience=-1),
        lambda: WeightAverage(1.0),
    ],
)
def test_bad_options_are_refused(build):
    with pytest.raises(tb.ConfigurationError, match="Give"):
        build()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("length", [5, 400])
def test_a_non_finite_loss_fails_the_run_soon_and_names_the_first_bad_step(bad, length):
    data = [[1.0]] * length
    data[3] = [bad]
    trainer = tb.Trainer(max_epochs=2)
    with pytest.raises(FloatingPointError, match=r"at step 3 \(epoch 0, batch 3\)"):
        trainer.fit(Scalar(), data)
    assert trainer.progress.step <= min(length, 50)


def test_a_non_finite_last_step_in_mid_epoch_fails_too():
    with pytest.raises(FloatingPointError, match="at step 1"):
        tb.Trainer(max_steps=2).fit(Scalar(), [[1.0], [math.nan], [1.0]])


def test_an_error_that_follows_a_non_finite_loss_mentions_it():
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("batch_start")(lambda model: int(model.w.item()))
    with pytest.raises(ValueError, match="The loss was nan at step 0"):
        trainer.fit(Scalar(), [[math.nan], [1.0]])


def test_the_check_can_be_turned_off():
    model = Scalar()
    tb.Trainer([Optimization(check_finite=False)], max_epochs=1).fit(model, [[math.nan]])
    assert model.w.isnan()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "spoil", [lambda w: w * math.nan, lambda w: w + math.inf, lambda w: (w - w.detach()).sqrt()]
)
def test_skip_non_finite_drops_a_bad_loss_or_gradient_before_clipping_hides_it(spoil, order):
    class Model(Scalar):
        def training_step(self, batch):
            return spoil(self.w) if batch else self.w * 1

    model = Model()
    trainer = tb.Trainer([ClipGradients(value=5.0), SkipNonFinite()][::order], max_epochs=1)
    trainer.fit(model, [0, 1, 0])
    assert (model.w.item(), trainer.progress.optimizer_step.skipped) == (-2, 1)


def test_skip_non_finite_gives_up_in_the_end():
    with pytest.raises(FloatingPointError, match="3 updates in a row, from step 2"):
        tb.Trainer([SkipNonFinite(patience=2)], max_epochs=1).fit(
            Scalar(), [[x] for x in (1, math.nan, math.nan, 1, *[math.nan] * 3)]
        )


def averaged(steps):
    net = network()
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    plain_loop(
        net, optimizer, (batches() * 2)[:steps], after_step=lambda: average.update_parameters(net)
    )
    return net, average.module


@pytest.mark.parametrize("configure", [lambda p: torch.optim.SGD(p, lr=0.1), two_sgds])
def test_evaluation_uses_the_average_and_training_does_not(configure):
    model, plugin, seen = Regressor(configure), WeightAverage(0.8), []
    trainer = tb.Trainer([plugin], max_epochs=2, validate_every=4)
    trainer.on("evaluation_start")(lambda: seen.append(model.net[0].weight.clone()))
    trainer.fit(model, batches(), batches(1))
    torch.testing.assert_close(seen, [averaged(n)[1][0].weight for n in (4, 8, 12)], rtol=0, atol=0)
    net, average = averaged(12)
    assert torch.equal(trainer.predict(model, batches(1))[0], average(batches(1)[0][0]))
    assert_same_weights(model, net)
    plugin.copy_to(model)
    assert_same_weights(model, average)


def test_the_average_survives_a_resume_and_leaves_other_models_alone():
    first = tb.Trainer([WeightAverage(0.8)], max_steps=5)
    first.fit(Regressor(), batches())
    model, second = Regressor(), tb.Trainer([WeightAverage(0.8)], max_steps=12)
    second.load_state_dict(first.state_dict())
    second.fit(model, batches())
    x = batches(1)[0][0]
    assert torch.equal(second.predict(model, batches(1))[0], averaged(12)[1](x))
    assert torch.equal(second.predict(Regressor(), batches(1))[0], network()(x))


def test_averaging_can_start_late():
    model, plugin = Scalar(), WeightAverage(0.5, start_step=2)
    tb.Trainer([plugin], max_steps=4).fit(model, [[1.0]])
    plugin.copy_to(model)
    assert model.w.item() == -3.5


class ByHand(Scalar):
    automatic_optimization = False

    def __init__(self, careful):
        super().__init__()
        self.careful = careful

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.optimizers().zero_grad()
        self.manual_backward(loss) if self.careful else loss.backward()
        if not self.careful or self.w.grad.isfinite():
            self.optimizers().step()
        return loss


@pytest.mark.parametrize("plugins", [[], [SkipNonFinite]])
def test_a_bad_loss_that_the_user_does_not_step_on_is_no_failure(plugins):
    model = ByHand(careful=True)
    tb.Trainer([kind() for kind in plugins], max_epochs=1).fit(model, [[1.0], [math.nan], [2.0]])
    assert model.w.item() == -3


class EveryOther(Scalar):
    def optimizer_zero_grad(self, optimizer, batch_idx):
        if batch_idx % 2 == 0:
            optimizer.zero_grad()

    def optimizer_step(self, optimizer, closure, batch_idx):
        closure()
        if batch_idx % 2:
            optimizer.step()


@pytest.mark.parametrize("model", [lambda: ByHand(careful=False), EveryOther])
def test_a_bad_loss_that_reaches_the_weights_by_the_users_own_steps_fails(model):
    with pytest.raises(
        FloatingPointError, match=r"batch 2\), and the weights are no longer finite"
    ):
        tb.Trainer(max_epochs=1).fit(model(), [[1.0], [1.0], [math.nan], [1.0]])
