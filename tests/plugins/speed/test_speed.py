import json
import math
import time
import warnings
from unittest import mock

import pytest
import torch
import torchmetrics
from torch import nn

import trainbus as tb
from support import Manual, Regressor, assert_same_weights, batches, mse, network, plain_loop
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import DDP, FSDP, ZeRO
from trainbus_precision import Precision
from trainbus_speed import Compile, FusedOptimizer, Profile


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


class Graphs(list):
    """A backend that keeps what it is asked to compile."""

    __hash__ = object.__hash__

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph.forward


class Logging(Regressor):
    def training_step(self, batch, batch_idx):
        loss = mse(self.net, batch)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log_dict({"index": batch_idx, "parts": {"half": loss / 2}}, on_epoch=True)
        self.log("step", self.trainer.progress.step)
        loss += 0.01 * (batch_idx + self.trainer.progress.epoch) * self.net[0].bias.sum()
        return {"loss": loss, "loss_weight": len(batch[0])}

    def validation_step(self, batch):
        self.log("val_loss", mse(self.net, batch))


class Engine:
    name = "deepspeed"
    traits = tb.Traits(holds_weights=True)

    def fit_start(self):
        pass


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, lr=0.1, max_iter=2)


@pytest.mark.parametrize("configure", [torch.optim.Adam, lbfgs])
@pytest.mark.parametrize("others", [[], [Accumulate(4)], [Precision("bf16")]])
def test_one_whole_graph_serves_every_step_and_logs_the_same(configure, others):
    graphs, outcomes = Graphs(), []
    for plugins in ([], [Compile(backend=graphs, fullgraph=True, evaluation=True)]):
        model, trainer = Logging(configure), tb.Trainer([*others, *plugins], max_epochs=1)
        trainer.on("batch_end")(lambda trainer: trainer.log("other", 1.0))
        trainer.fit(model, batches(11), batches(2))
        trainer.max_epochs = 3
        outcomes.append((trainer.fit(model, batches(11), batches(2)), model))
    (expected, eager), (metrics, model) = outcomes
    assert len(graphs) == 2  # training's and validation's
    assert metrics == pytest.approx(expected, rel=1e-6)
    assert metrics["index_epoch"] == 5
    assert_same_weights(model, eager, 1e-6)


def test_a_torchmetrics_objects_count_of_updates_does_not_compile_again():
    class Scored(Regressor):
        def training_step(self, batch):
            self.error(self(batch).detach(), batch[1])
            self.log("error", self.error, on_step=True, on_epoch=True)
            return mse(self.net, batch)

    graphs, model = Graphs(), Scored(lambda parameters: torch.optim.SGD(parameters, lr=0.0))
    model.error = torchmetrics.MeanSquaredError()
    trainer = tb.Trainer([Compile(backend=graphs, fullgraph=True)], max_epochs=2)
    metrics = trainer.fit(model, batches(12))
    assert len(graphs) <= 2
    assert metrics["error_epoch"] == pytest.approx(mse(model.net, batches(1, 48)[0]).item())
    assert metrics["error_step"] == pytest.approx(mse(model.net, batches(12)[-1]).item())


@pytest.mark.slow
def test_inductor_trains_as_the_plain_loop_and_the_checkpoint_keeps_its_keys(tmp_path):
    model = Regressor()
    tb.Trainer([Compile(fullgraph=True), Checkpoint(tmp_path)], max_epochs=2).fit(model, batches())
    net = network()
    plain_loop(net, torch.optim.SGD(net.parameters(), lr=0.1), batches(), epochs=2)
    load_weights(loaded := Regressor(), tmp_path)
    assert_same_weights(loaded.net, net, 1e-6)


@pytest.mark.parametrize("order", [1, -1])
def test_compile_sits_inside_ddp_in_either_order(pair, order):
    def train(rank):
        torch.compiler.reset()
        graphs, model = Graphs(), Regressor()
        plugins = [DDP(), Accumulate(2), Compile(backend=graphs, fullgraph=True)][::order]
        tb.Trainer(plugins, max_epochs=1).fit(model, batches(12)[rank::2])
        return len(graphs), model.net

    net = network()
    plain_loop(net, torch.optim.SGD(net.parameters(), lr=0.1), batches(3, 16))
    for count, trained in pair(train):
        assert count == 1
        assert_same_weights(trained, net, 1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Compile(speed=11), "no option 'speed'"),
        (lambda: tb.Trainer([Compile()], max_steps=1).fit(Manual(), batches()), "submodules"),
        (lambda: tb.Trainer([Compile(), Compile()], max_steps=1).fit(Regressor(), [0]), "twice"),
        (
            lambda: tb.Trainer([FusedOptimizer(), Engine()], max_steps=1).fit(Regressor(), [0]),
            "'deepspeed' keeps",
        ),
        (lambda: Profile(trace=True), "give a file"),
        (lambda: Profile(trace_steps=0), "1 or more"),
        (
            lambda: tb.Trainer([Profile(trace=__file__)], max_steps=1).fit(Regressor(), [0]),
            "exists",
        ),
    ],
)
def test_bad_input_is_refused(build, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        build()


@pytest.mark.parametrize(
    ("kind", "options", "kernel"),
    [
        (torch.optim.AdamW, {}, "_fused_adamw_"),
        (torch.optim.Adam, {"amsgrad": True}, "_fused_adam_"),
        (torch.optim.Adagrad, {}, "_fused_adagrad_"),
        (torch.optim.SGD, {"momentum": 0.9}, "_fused_sgd_"),
    ],
)
def test_the_fused_kernel_runs_and_gives_the_plain_loops_weights(kind, options, kernel):
    def build():
        net = network()
        net[0].bias.requires_grad_(False)  # it joins later, with no state
        return net, kind(net.parameters(), lr=0.01, **options)

    (net, optimizer), trainer = build(), tb.Trainer([FusedOptimizer()], max_epochs=2)
    trainer.provide("training_step")(lambda batch: mse(net, batch))
    trainer.on("epoch_end")(lambda: net.requires_grad_() and None)
    with mock.patch.object(torch, kernel, wraps=getattr(torch, kernel)) as fused:
        trainer.fit(net, batches(), optimizers=optimizer)
    expected, plain = build()
    plain_loop(expected, plain, batches())
    assert fused.call_count >= 12
    assert_same_weights(net, plain_loop(expected.requires_grad_(), plain, batches()), 1e-6)


@pytest.mark.parametrize(
    ("configure", "dtype", "reason"),
    [
        (torch.optim.RMSprop, torch.float32, "no fused kernel for it"),
        (torch.optim.Adam, torch.complex64, "complex64 on cpu"),
        (lambda p: torch.optim.Adam(p, fused=False), torch.float32, "its own `fused`"),
        (lambda p: torch.optim.SGD(p, momentum=0.5, dampening=0.1), torch.float32, "dampens"),
        (torch.optim.SGD, None, "sparse gradients"),
    ],
)
def test_what_cannot_be_fused_is_said_and_still_trains(configure, dtype, reason):
    net = nn.Linear(1, 2, dtype=dtype) if dtype else nn.Embedding(2, 2, sparse=True)
    trainer, before = tb.Trainer([FusedOptimizer()], max_steps=1), net.weight.clone()
    trainer.provide("training_step")(lambda batch: net(batch).abs().sum())
    with pytest.warns(UserWarning, match=f"runs unfused: .*{reason}"):
        trainer.fit(
            net, [torch.ones(1, dtype=dtype or torch.long)], optimizers=configure(net.parameters())
        )
    assert not torch.equal(net.weight, before)


FUSABLE = [
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
    lambda parameters: torch.optim.Adagrad(parameters, lr=0.01),
]


def convolving(configure, layout=torch.contiguous_format):
    model = Regressor(configure)
    model.net = nn.Sequential(
        nn.Linear(4, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 1, 3), nn.Flatten()
    )
    return model.to(memory_format=layout)


def steps_by(kernel):
    """Leave out the plugin's trial of the kernel, on a single number."""
    return sum(sum(map(torch.numel, call.args[0])) > 1 for call in kernel.call_args_list)


def trained_plainly(model, epochs=2):
    return plain_loop(model.net, model.configure_optimizers(), batches(), epochs)


@pytest.mark.parametrize("configure", FUSABLE)
@pytest.mark.parametrize(("order", "fused_epochs"), [(1, 2), (-1, 2), (1, 1)])
def test_a_fused_resume_may_change_the_memory_format(tmp_path, configure, order, fused_epochs):
    for epochs, layout in enumerate([torch.contiguous_format, torch.channels_last][::order], 1):
        fusing = [FusedOptimizer()] if epochs <= fused_epochs else []
        trainer = tb.Trainer([*fusing, Checkpoint(tmp_path, resume=True)], max_epochs=epochs)
        trainer.fit(model := convolving(configure, layout), batches())
    assert_same_weights(model.net, trained_plainly(convolving(configure)), 1e-6)


@pytest.mark.parametrize("configure", FUSABLE)
def test_a_gradient_that_is_laid_out_otherwise_is_fused_rightly(configure):
    model, trainer = Regressor(configure), tb.Trainer([FusedOptimizer()], max_epochs=2)

    @trainer.on("transform_gradients")
    def store_by_columns():
        model.net[0].weight.grad = model.net[0].weight.grad.T.contiguous().T

    trainer.fit(model, batches())
    assert_same_weights(model.net, trained_plainly(Regressor(configure)), 1e-6)


@pytest.mark.parametrize("strategy", [DDP, ZeRO, FSDP])
@pytest.mark.parametrize(("at", "kernel"), list(enumerate(["adamw", "sgd", "adagrad"])))
def test_fused_ranks_train_as_the_plain_loop(pair, strategy, at, kernel):
    configure, name = FUSABLE[at], f"_fused_{kernel}_"

    def train(rank):
        model, trainer = (
            Regressor(configure),
            tb.Trainer([FusedOptimizer(), strategy()], max_epochs=2),
        )
        with (
            mock.patch.object(torch, name, wraps=getattr(torch, name)) as fused,
            warnings.catch_warnings(record=True, action="always") as said,
        ):
            trainer.fit(model, batches(12, 2)[rank::2])
        weights = [getattr(p, "full_tensor", p.clone)().data for p in model.parameters()]
        return steps_by(fused), any("sharded" in str(one.message) for one in said), weights

    expected = list(trained_plainly(Regressor(configure)).parameters())
    fusable = strategy is not FSDP or kernel == "adamw"
    for rank, (count, warned, weights) in enumerate(pair(train)):
        assert (count, warned) == (12 * fusable, not (fusable or rank))
        torch.testing.assert_close(weights, expected, rtol=1e-6, atol=1e-6)


def test_a_parameter_with_gaps_is_not_fused():
    model, expected = Regressor(FUSABLE[0]), Regressor(FUSABLE[0])
    model.net[0].weight = nn.Parameter(model.net[0].weight.repeat_interleave(2, 1)[:, ::2])
    with pytest.warns(UserWarning, match="runs unfused: .*gaps"):
        tb.Trainer([FusedOptimizer()], max_epochs=2).fit(model, batches())
    assert_same_weights(model.net, trained_plainly(expected), 1e-6)


@pytest.mark.filterwarnings("ignore:No optimizer holds `")
def test_what_joins_in_mid_fit_is_fused_when_the_optimizer_runs_the_closure():
    def build():
        net = network()
        net[0].bias.requires_grad_(False)
        return net, FUSABLE[1](net[0].parameters())

    def widen(net, optimizer):
        net.requires_grad_().zero_grad()
        optimizer.add_param_group({"params": net[3].parameters()})

    (net, optimizer), trainer = build(), tb.Trainer([FusedOptimizer()], max_epochs=2)
    trainer.provide("training_step")(lambda batch: mse(net, batch))
    trainer.provide("optimizer_step")(lambda closure: optimizer.step(closure) is not None)
    trainer.on("epoch_start", every=2)(lambda: widen(net, optimizer))
    with mock.patch.object(torch, "_fused_sgd_", wraps=torch._fused_sgd_) as fused:
        trainer.fit(net, batches(), optimizers=optimizer)
    expected, plain = build()
    widen(plain_loop(expected, plain, batches()), plain)
    assert steps_by(fused) == 6 + 2 * 6
    assert [group["fused"] for group in optimizer.param_groups] == [None, None]
    assert_same_weights(net, plain_loop(expected, plain, batches()), 1e-6)


def test_the_profile_gives_each_second_to_whoever_spent_it(capsys):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    class Data:
        def __iter__(self):
            for batch in batches(3):
                spend(100)
                yield batch

    class Slow:
        name = "slow\x1b[2J"

        def after_backward(self):
            spend(7)

        @tb.hookimpl(wrapper=True)
        def training_step(self):
            spend(1)
            result = yield
            spend(2)
            return result

    class Model(Regressor):
        def training_step(self, batch):
            spend(20)
            return super().training_step(batch)

    with mock.patch.object(time, "perf_counter", side_effect=lambda: now[0]):
        profile, model = Profile(), Model()
        tb.Trainer([Slow(), profile], max_epochs=1).fit(model, Data(), Data())
    assert {key: taken for key, taken in profile.seconds.items() if taken} == {
        ("data", "waiting for batches"): 600,
        ("model", "training_step"): 60,
        (Slow.name, "after_backward"): 21,
        (Slow.name, "training_step"): 9,
    }
    shown = capsys.readouterr().err
    assert ("87.0%" in shown, "7,000,000.0" in shown, "\x1b" in shown) == (True, True, False)
    net = network()
    assert_same_weights(
        model.net, plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), batches(3))
    )


def test_a_profiled_wrapper_still_sees_exceptions():
    class Rescue:
        @tb.hookimpl(wrapper=True)
        def training_step(self, model, batch):
            try:
                return (yield)
            except KeyError:
                return mse(model.net, batch) * math.pi

    class Failing(Regressor):
        def training_step(self):
            raise KeyError

    trainer = tb.Trainer([Profile(), Rescue()], max_epochs=1)
    trainer.fit(Failing(), batches(2))
    assert trainer.progress.step == 2


def test_the_trace_labels_each_call_of_the_steps_asked_for(tmp_path):
    path = tmp_path / "traces/fit.json"
    tb.Trainer([Profile(trace=path, trace_steps=2)], max_epochs=1).fit(Regressor(), batches(8))
    names = [event.get("name") for event in json.loads(path.read_text())["traceEvents"]]
    assert [names.count(n) for n in ("model: training_step", "core: backward")] == [2, 2]


def test_a_fit_that_ends_with_the_warm_up_says_so_and_writes_no_empty_trace(tmp_path, capsys):
    tb.Trainer([Profile(trace=tmp_path / "fit.json")], max_steps=3).fit(Regressor(), batches())
    assert "too short for a trace" in capsys.readouterr().err
    assert not (tmp_path / "fit.json").exists()
