import contextlib
import math

import pytest
import torch
from torch import nn

import trainbus as tb
from support import Manual, Regressor, Scalar, TwoPass, assert_same_weights, batches, mse, network
from trainbus_accumulate import Accumulate
from trainbus_optim import ClipGradients, SkipNonFinite
from trainbus_precision import Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [Regressor, Manual])
@pytest.mark.parametrize("mode", DTYPES)
def test_training_equals_torchs_recipe(mode, kind, fused, device):
    def configure(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, fused=fused)

    options = {"init_scale": 2.0**18, "growth_interval": 3}
    model, plugin = kind(configure), Precision(mode, **options)
    trainer = tb.Trainer([ClipGradients(norm=0.5), plugin], max_epochs=1, device=device)
    trainer.fit(model, batches(14))
    net = network().to(device)
    optimizer = configure(net.parameters())
    scaler = torch.amp.GradScaler(device, enabled=mode == "fp16", **options)
    for batch in batches(14):
        optimizer.zero_grad()
        with torch.autocast(device, DTYPES[mode]):
            loss = mse(net, [part.to(device) for part in batch])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(model, net)
    assert plugin.state_dict() == scaler.state_dict()
    assert (trainer.progress.optimizer_step.skipped > 0) is (mode == "fp16")


@pytest.mark.parametrize("mode", DTYPES)
def test_evaluation_runs_under_autocast(mode):
    trainer, model, seen = tb.Trainer([Precision(mode)]), Regressor(), []
    model.net.register_forward_hook(lambda module, given, output: seen.append(output.dtype))
    for run in (trainer.validate, trainer.test, trainer.predict):
        run(model, batches(1))
    assert seen == [DTYPES[mode]] * 3


@pytest.mark.parametrize("kind", [Regressor, Manual])
def test_only_the_forward_pass_runs_under_autocast(kind):
    trainer, seen = tb.Trainer([Precision("bf16")], max_steps=1), []
    for hook in ("backward", "transform_gradients", "optimizer_step"):
        trainer.on(hook)(lambda: seen.append(torch.is_autocast_enabled("cpu")))
    trainer.fit(kind(), batches())
    assert seen == [False] * 3


def test_a_manual_step_sees_the_weights_it_just_changed_and_its_closure_is_cast():
    outputs = []

    class Model(Manual):
        def training_step(self, batch):
            def closure():
                outputs.append(self(batch))
                self.manual_backward(outputs[-1].sum())

            self.optimizers().step(closure)
            outputs.append(self(batch))

    tb.Trainer([Precision("bf16")], max_steps=1).fit(Model(), batches())
    assert [output.dtype for output in outputs] == [torch.bfloat16] * 2
    assert outputs[1].sum() < outputs[0].sum()


class Half(Scalar):
    """`w * x` as a matrix product, so that it really runs in fp16."""

    def loss(self, x):
        return (torch.tensor([[float(x)]]) @ self.w.view(1, 1)).float().sum()

    def training_step(self, batch):
        return {"loss": self.loss(batch[0]), "loss_weight": batch[1]}


def test_an_overflow_is_a_skipped_update():
    model, plugin = Half(), Precision("fp16", init_scale=1024)
    optimizer = torch.optim.SGD([model.w], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = tb.Trainer([SkipNonFinite(), plugin], max_epochs=1)
    schedule = [optimizer], [{"scheduler": scheduler, "interval": "step"}]
    trainer.fit(model, [(1, 1), (4096, 1)] * 3, optimizers=schedule)
    assert (trainer.progress.step, scheduler.last_epoch, model.w.item()) == (3, 3, -1.75)
    assert plugin.state_dict()["scale"] == 128


@pytest.mark.parametrize(
    "weights", [(4000, 4000, 4000), (1, 50_000, 2), (50_000, 1, 1), (1, 1, 1e6)]
)
def test_token_counts_do_not_overflow(weights):
    model = Half()
    trainer = tb.Trainer([Precision("fp16", init_scale=2**15), Accumulate(3)], max_epochs=1)
    trainer.fit(model, [(1, weight) for weight in weights])
    assert -model.w.item() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("by_hand", [False, True])
def test_manual_clipping_sees_true_gradients(by_hand):
    class Model(Half):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            if by_hand:
                nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self.optimizers().step()

    model, clip = Model(), [] if by_hand else [ClipGradients(norm=1.0)]
    tb.Trainer([*clip, Precision("fp16", init_scale=1024)], max_epochs=1).fit(model, [5])
    assert model.w.item() == pytest.approx(-1, rel=1e-5)


def test_clipping_by_hand_cannot_hide_an_overflow():
    class Model(Half):
        automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            nn.utils.clip_grad_value_(self.parameters(), 2.0)
            self.optimizers().step()

    model = Model()
    tb.Trainer([Precision("fp16", init_scale=1024)], max_epochs=1).fit(model, [4096, 1])
    assert model.w.item() == -1


def test_gradients_gathered_by_hand_stay_right_while_the_scale_changes():
    class Model(Half):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch) + self.v * batch)
            for optimizer in self.optimizers()[: 2 if batch_idx == 2 else 1]:
                optimizer.step()
                optimizer.zero_grad()

    model, plugin = Model(), Precision("fp16", init_scale=2, growth_interval=1)
    model.v = nn.Parameter(torch.zeros(()))
    optimizers = [torch.optim.SGD([p], lr=1.0) for p in (model.w, model.v)]
    tb.Trainer([plugin], max_epochs=1).fit(model, [1, 2, 4], optimizers=optimizers)
    assert (model.w.item(), model.v.item(), plugin.state_dict()["scale"]) == (-7, -7, 16)


def test_a_model_that_keeps_old_gradients_gets_them_unscaled_once():
    class Model(Half):
        def optimizer_zero_grad(self):
            pass

    model = Model()
    tb.Trainer([Precision("fp16", init_scale=8)], max_epochs=1).fit(model, [(1, 1), (2, 1)])
    assert model.w.item() == -(1 + 3)


@pytest.mark.parametrize("separate", [False, True])
def test_each_of_several_optimizers_shows_true_gradients(separate):
    model, seen = Half(), []
    model.v = nn.Parameter(torch.zeros(()))
    trainer = tb.Trainer([Precision("fp16", init_scale=256)], max_epochs=1)
    step = (
        (lambda optimizer_idx: model.loss(3) + model.v * 5)
        if separate
        else lambda: model.loss(3) + model.v * 5
    )
    trainer.provide("training_step")(step)
    trainer.on("before_optimizer_step")(
        lambda optimizer: seen.append(optimizer.param_groups[0]["params"][0].grad.item())
    )
    optimizers = [torch.optim.SGD([p], lr=1.0) for p in (model.w, model.v)]
    trainer.fit(nn.ModuleList([model]), [0, 0], optimizers=optimizers)
    assert seen == [3, 5, 3, 5]


def test_the_scale_is_saved_and_a_fork_leaves_it_alone():
    first = tb.Trainer([Precision("fp16", init_scale=1024)], max_epochs=1)
    first.fit(Half(), [(4096, 1), (1, 1)])
    first.fork([], max_epochs=1).fit(Half(), [(4096, 1), (1, 1)])
    plugin = Precision("fp16")
    second = tb.Trainer([plugin], max_epochs=2)
    second.load_state_dict(first.state_dict())
    second.fit(Half(), [(1, 1), (1, 1)])
    assert (plugin.state_dict()["scale"], second.progress.step) == (512, 3)


def test_gradients_that_no_scale_can_save_fail_the_run():
    with pytest.raises(FloatingPointError, match="at step 1 are not finite at any loss scale"):
        tb.Trainer([Precision("fp16", init_scale=4)], max_epochs=1).fit(
            Half(), [(1, 1)] + [(math.nan, 1)] * 40
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Regressor(torch.optim.LBFGS), "LBFGS evaluates the loss several times.*bf16"),
        (lambda: Regressor().half(), "needs float32 parameters"),
    ],
)
def test_what_fp16_cannot_do_is_refused_up_front(model, message):
    trainer = tb.Trainer([Precision("fp16")], max_epochs=1)
    with pytest.raises(tb.ConfigurationError, match=message):
        trainer.fit(model(), batches())
    assert trainer.progress.batches.ready == 0


def test_an_optimizer_that_hides_its_replays_is_refused_at_the_first():
    with pytest.raises(tb.ConfigurationError, match="several times"):
        tb.Trainer([Precision("fp16", init_scale=1)], max_epochs=1).fit(
            Regressor(TwoPass), batches()
        )


@pytest.mark.parametrize(
    "options", [{"mode": 16}, {"mode": "16-mixed"}, {"init_scale": 1000}, {"growth_interval": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(tb.ConfigurationError, match=r"Use|Give"):
        Precision(**{"mode": "fp16", **options})


@pytest.mark.parametrize("support", ["native", "emulated", "none"])
def test_a_gpu_that_only_emulates_bf16_gets_a_warning(support, monkeypatch, recwarn):
    def is_supported(including_emulation=True):
        return support == "native" or (support == "emulated" and including_emulation)

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    trainer = tb.Trainer()
    trainer.device = torch.device("cuda")
    refused = pytest.raises(tb.ConfigurationError, match="no bf16")
    with refused if support == "none" else contextlib.nullcontext():
        Precision("bf16").setup(trainer, torch.nn.Linear(1, 1))
    assert ["emulates bf16" in str(w.message) for w in recwarn] == [True] * (support == "emulated")


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_weights_that_a_step_swaps_in_are_used(stage):
    class Swapping(Regressor):
        def training_step(self, batch):
            weight, loss = self.net[0].weight.data, mse(self.net, batch)
            weight.neg_()
            self.other = mse(self.net, batch).detach()
            weight.neg_()
            return loss

        validation_step = training_step

    trainer, data = tb.Trainer([Precision("bf16")], max_steps=1), batches(1)
    getattr(trainer, stage)(model := Swapping(), data)
    (net := network())[0].weight.data.neg_()
    with torch.autocast("cpu", torch.bfloat16):
        assert model.other == mse(net, data[0])
