import contextlib
import itertools
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import trainbus as tb
from plugins.checkpoint import job
from support import Killed, Regressor, Scalar, Unsized, batches, dataset, mse, network, plain_loop
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP
from trainbus_distributed._process_group import first_host
from trainbus_lrfind import lr_find
from trainbus_metrics import EarlyStopping
from trainbus_optim import ClipGradients, SkipNonFinite
from trainbus_precision import Precision
from trainbus_report import CSVLog


def trainer_of(*plugins, ddp=None, **limits):
    return tb.Trainer([*plugins, DDP(**(ddp or {}))], **{"max_epochs": 1, **limits})


def unshared(*plugins, ddp=None, **limits):
    """Return a trainer in which each rank runs all of its list, though the lists are alike."""
    return trainer_of(*plugins, ddp={"shard": False, **(ddp or {})}, **limits)


def doubles(rows):
    return TensorDataset(*(part.double() for part in dataset(rows).tensors))


def assert_all_close(results, net):
    for weights in results:
        torch.testing.assert_close(list(weights), list(net.parameters()), rtol=0, atol=1e-10)
        assert all(map(torch.equal, weights, results[0]))


def weights_of(model):
    return [p.detach() for p in model.parameters()]


class Manual(Regressor):
    automatic_optimization = False

    def training_step(self, batch):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := mse(self.net, batch))
            return loss

        self.optimizers().step(closure)


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, lbfgs])
@pytest.mark.parametrize(
    ("kind", "rows"), [(Regressor, 24), (Regressor, 25), (Regressor, 29), (Manual, 29)]
)
def test_the_weights_are_one_processs(ranks, kind, rows, optimizer):
    def train(rank):
        model = kind(optimizer).double()
        if rank:  # rank 0's weights and seed are the ones that count
            nn.init.normal_(model.net[0].weight)
        trainer_of(max_epochs=2).fit(model, DataLoader(doubles(rows), 4, shuffle=True))
        return weights_of(model)

    net = network().double()
    plain = optimizer(net.parameters())
    for batch in itertools.chain(*[DataLoader(doubles(rows), 4 * ranks.size, shuffle=True)] * 2):

        def closure(batch=batch):
            plain.zero_grad()
            (loss := mse(net, batch)).backward()
            return loss

        plain.step(closure)
    assert_all_close(ranks(train), net)


@pytest.mark.parametrize("rows", [1, 7, 13, 24])
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True}, {"shuffle": True, "num_workers": 1, "persistent_workers": True}],
)
def test_each_step_sees_the_samples_that_one_process_would(ranks, rows, options):
    def train(rank):
        trainer, seen = trainer_of(max_epochs=2), {}
        trainer.on("batch_start")(lambda batch: seen.update({trainer.progress.step: batch}))
        trainer.fit(Scalar(), DataLoader(range(rows), 2, collate_fn=list, **options))
        return seen, trainer.total_steps, trainer.batches("train")

    results = ranks(train)
    whole = DataLoader(range(rows), 2 * ranks.size, collate_fn=list, **options)
    expected = [*whole, *whole]
    assert [
        [x for seen, *_ in results for x in seen.get(step, ())] for step in range(len(expected))
    ] == expected
    assert [result[1:] for result in results] == [
        (len(expected), len(seen) / 2) for seen, *_ in results
    ]


def test_drop_last_and_custom_batches_are_respected(pair):
    def train(rank):
        seen = []
        for options in (
            {"batch_size": 2, "drop_last": True},
            {"batch_sampler": [[5], [0, 1, 2], [3, 4]]},
        ):
            trainer = trainer_of()
            trainer.on("batch_start")(lambda batch: seen.append(batch.tolist()))
            trainer.fit(Scalar(), DataLoader(range(7), **options))
        return seen

    assert pair(train) == [[[0, 1], [5], [3, 4]], [[2, 3], [0, 1, 2]]]


def test_a_distributed_sampler_is_kept_and_told_the_epoch(pair):
    def train(rank):
        trainer, seen, sampler = trainer_of(max_epochs=2), [], DistributedSampler(range(8))
        trainer.on("batch_start")(lambda batch: seen.append(batch.tolist()))
        trainer.fit(Scalar(), DataLoader(range(8), 4, sampler=sampler))
        return seen

    orders = [
        torch.randperm(8, generator=torch.Generator().manual_seed(e)).tolist() for e in (0, 1)
    ]
    assert pair(train) == [[order[rank::2] for order in orders] for rank in (0, 1)]


def test_ranks_draw_different_random_numbers(ranks):
    def train(rank):
        trainer, drawn = unshared(), []
        tb.seed_everything(1)
        trainer.on("batch_start")(lambda: drawn.append(torch.rand(()).item()))
        trainer.fit(Scalar(), [[1.0]])
        return drawn[0]

    first = ranks(train)
    assert (len(set(first)), ranks(train)) == (ranks.size, first)


class Weighted(Scalar):
    def training_step(self, batch):
        if batch == "skip":
            raise tb.SkipUpdate
        value, weight = batch if isinstance(batch, tuple) else (batch, 1)
        return None if value is None else {"loss": self.w * value, "loss_weight": weight}


@pytest.mark.parametrize("wrap", [list, Unsized])
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": False}])
@pytest.mark.parametrize(
    ("shares", "factor", "total", "steps"),
    [
        ([[1, 1, 1], [3, 3, 3, 10, 20]], 1, 36, 5),
        ([[], [3, 4]], 1, 7, 2),
        ([[None, 2, None], [6, 4, None]], 1, 9, 2),
        ([[(10, 1)], [(1, 4), (1, 5)]], 2, 1.9, 1),
        ([[4, None], [1, 1]], 2, 2, 1),
        ([[1, "skip", 1], [3, 100, 3]], 1, 4, 2),
    ],
)
def test_the_update_is_the_weighted_mean_of_what_there_was(
    pair, shares, factor, total, steps, wrap, options
):
    def train(rank):
        trainer, model = trainer_of(Accumulate(factor), ddp=options), Weighted().double()
        trainer.fit(model, wrap(shares[rank]))
        return -model.w.item(), trainer.progress.step, trainer.progress.batches.completed

    assert pair(train) == [(pytest.approx(total, abs=1e-12), steps, len(share)) for share in shares]


@pytest.mark.parametrize("wrap", [list, Unsized])
def test_a_window_has_one_reduction_during_backward_and_two_messages(pair, wrap):
    def train(rank):
        calls = []

        def counting(state, bucket):
            calls.append(f"reduce in {trainer.current_hook}")
            return allreduce_hook(state, bucket)

        trainer = unshared(Accumulate(4), ClipGradients(norm=1.0), ddp={"comm_hook": counting})
        trainer.on("step_end")(lambda: calls.append("end"))
        with contextlib.ExitStack() as stack:
            for name in ("all_gather", "all_to_all_single", "broadcast", "barrier"):
                real = getattr(dist, name)
                spy = stack.enter_context(mock.patch.object(dist, name))
                spy.side_effect = lambda *a, real=real, **k: (
                    calls.append("message"),
                    real(*a, **k),
                )[1]
            trainer.fit(Regressor(), wrap(batches(12)))
        return calls[calls.index("end") + 1 :][:8]

    assert pair(train) == [["message", "message", "reduce in backward", "end"] * 2] * 2


@pytest.mark.parametrize("surprise", [(1, 9), (None, 1), (None, None)])
def test_after_steady_windows_other_weights_still_give_the_weighted_mean(pair, surprise):
    class Weighing(Scalar):
        def training_step(self, batch):
            value, weight = batch
            return weight and {"loss": self.w * value, "loss_weight": weight}

    def train(rank):
        trainer, model = trainer_of(), Weighing().double()
        steady = [(1.0, 1)] * 3
        trainer.fit(model, [*steady, ((10.0, 20.0)[rank], surprise[rank]), *steady])
        return -model.w.item(), trainer.progress.step

    mean = {(1, 9): 19, (None, 1): 20, (None, None): 0}[surprise]
    assert pair(train) == [(pytest.approx(6 + mean, abs=1e-12), 6 + bool(mean))] * 2


@pytest.mark.parametrize("separate", [False, True])
def test_a_parameter_that_no_rank_used_keeps_no_gradient_and_does_not_move(pair, separate):
    def train(rank):
        net = nn.ParameterList(torch.ones((), dtype=torch.float64) for _ in range(4))
        trainer = trainer_of()
        step = lambda batch: None if batch is None else net[batch] * 2  # noqa: E731
        trainer.provide("training_step")(
            (lambda batch, optimizer_idx: net[3] * 1 if optimizer_idx else step(batch))
            if separate
            else step
        )
        optimizers = [torch.optim.AdamW(list(net)[:3], lr=0.1), torch.optim.SGD([net[3]], lr=0)]
        trainer.fit(net, [[0, None, 0], [1, 0]][rank], optimizers=optimizers)
        return weights_of(net), net[1].grad, net[2].grad

    net = nn.ParameterList(torch.ones((), dtype=torch.float64) for _ in range(4))
    optimizer = torch.optim.AdamW(net, lr=0.1)
    for used in ([0, 1], [0], [0]):
        optimizer.zero_grad()
        (sum(net[index] * 2 for index in used) / len(used)).backward()
        optimizer.step()
    results = pair(train)
    assert_all_close([weights for weights, *_ in results], net)
    assert [result[1:] for result in results] == [(None, None)] * 2


@pytest.mark.parametrize("hook", ["epoch_start", "batch_start"])
def test_a_parameter_unfrozen_in_mid_run_is_averaged_too(pair, hook):
    def train(rank):
        net = nn.ParameterList(torch.zeros(()) for _ in range(2))
        trainer = trainer_of(max_epochs=3)
        trainer.provide("training_step")(lambda batch: (net[0] + net[1]) * batch)
        trainer.on(hook)(lambda: net[1].requires_grad_(trainer.progress.epoch > 0))
        trainer.fit(net, [1 + 2 * rank], optimizers=torch.optim.SGD(net, lr=1.0))
        return [p.item() for p in net]

    assert pair(train) == [[-6, -4]] * 2


def test_sparse_gradients_are_averaged(pair):
    def train(rank):
        table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        trainer = trainer_of()
        trainer.provide("training_step")(lambda batch: table(torch.tensor(batch)).sum())
        trainer.fit(
            table, [[[0]], [[0, 1], [2]]][rank], optimizers=torch.optim.SGD(table.parameters(), 1.0)
        )
        return table.weight.flatten().tolist()

    assert pair(train) == [[-1, -0.5, -1]] * 2


def test_a_gan_equals_one_process(ranks):
    def losses(net, batch):
        fake = net[1](net[0](batch[0][:, :2]))
        return F.softplus(fake).mean() + F.softplus(-net[1](batch[0])).mean(), F.softplus(
            -fake
        ).mean()

    def build():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1)).double()
        return net, [torch.optim.Adam(net[n].parameters(), lr=0.01) for n in (1, 0)]

    def train(rank):
        (net, optimizers), trainer = build(), trainer_of(Accumulate(2))
        trainer.provide("training_step")(
            lambda batch, optimizer_idx: {
                "loss": losses(net, batch)[optimizer_idx],
                "loss_weight": len(batch[0]),
            }
        )
        trainer.fit(net, DataLoader(doubles(25), 2), optimizers=optimizers)
        return weights_of(net)

    net, optimizers = build()
    for batch in DataLoader(doubles(25), 4 * ranks.size):
        for index, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            losses(net, batch)[index].backward()
            optimizer.step()
    assert_all_close(ranks(train), net)


class ByHand(Scalar):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.w * batch)
        if batch:
            self.optimizers().step()


def test_the_first_manual_step_is_averaged(pair):
    def train(rank):
        trainer_of().fit(model := ByHand(), [rank + 1])
        return model.w.item()

    assert pair(train) == [-1.5] * 2


class OwnBackward(Manual):
    def training_step(self, batch):
        self.optimizers().zero_grad()
        mse(self.net, batch).backward()
        self.optimizers().step()


@pytest.mark.parametrize(("rows", "drop_last"), [(20, False), (19, True)])
def test_torchs_own_backward_trains_on_even_parts(pair, rows, drop_last):
    def train(rank):
        model = OwnBackward(torch.optim.AdamW).double()
        trainer_of().fit(model, DataLoader(doubles(rows), 4, drop_last=drop_last))
        return weights_of(model)

    plain = torch.optim.AdamW((net := network().double()).parameters())
    for batch in DataLoader(doubles(rows), 8, drop_last=drop_last):
        plain.zero_grad()
        mse(net, batch).backward()
        plain.step()
    assert_all_close(pair(train), net)


def test_torchs_own_backward_on_uneven_parts_is_refused_before_an_update(pair):
    def train(rank):
        with pytest.raises(tb.ConfigurationError, match=r"manual_backward.*drop_last=True"):
            trainer_of().fit(model := OwnBackward().double(), DataLoader(doubles(19), 4))
        return weights_of(model)

    assert_all_close(pair(train), network().double())


@pytest.mark.parametrize(
    ("shares", "wrap", "message"),
    [
        ([[1], [1, 1]], list, r"as many batches, but they have \[1, 2\]"),
        ([[1], [1, 1]], Unsized, "as many batches"),
        (
            [[1], [0]],
            list,
            "rank 0 waits for the step of optimizer 0; rank 1 waits for the next window",
        ),
    ],
)
def test_manual_ranks_that_differ_all_get_an_error(pair, shares, wrap, message):
    def train(rank):
        with pytest.raises(tb.ConfigurationError, match=message):
            trainer_of().fit(ByHand(), wrap(shares[rank]))
        return True

    assert all(pair(train))


def test_no_data_on_any_rank_is_an_error(pair):
    def train(rank):
        with pytest.raises(tb.ConfigurationError, match="is empty"):
            trainer_of().fit(Scalar(), [])
        return True

    assert all(pair(train))


@pytest.mark.parametrize(
    "hook", ["batch_start", "before_backward", "after_backward", "before_optimizer_step"]
)
def test_a_skip_on_one_rank_is_a_skip_on_all(ranks, hook):
    def train(rank):
        plugin = Precision("fp16", init_scale=2, growth_interval=1)
        trainer, model = unshared(plugin), Scalar()

        @trainer.on(hook)
        def skip(batch_idx):
            if (rank, batch_idx) == (1, 1):
                raise tb.SkipUpdate

        trainer.fit(model, [[3.0], [30.0], [300.0]])
        return round(model.w.item(), 3), trainer.progress.step, plugin.state_dict()["scale"]

    (outcome,) = set(ranks(train))
    assert outcome[:2] == (-303, 2)


@pytest.mark.parametrize("guard", [SkipNonFinite, lambda: Precision("fp16", init_scale=4)])
def test_an_overflow_on_one_rank_is_a_skip_on_all(pair, guard):
    def train(rank):
        trainer, model = trainer_of(guard()), Scalar()
        trainer.fit(model, [[1.0], [math.inf if rank else 1.0], [2.0]])
        return model.w.item(), trainer.progress.optimizer_step.skipped

    assert pair(train) == [(-3, 1)] * 2


@pytest.mark.parametrize(("asking", "steps"), [({0, 1, 2}, 3), ({0}, 4), ({1}, 4)])
@pytest.mark.parametrize("every_steps", [1, 100])
def test_all_ranks_stop_at_the_same_window(ranks, asking, steps, every_steps, tmp_path):
    def train(rank):
        trainer = unshared(Checkpoint(tmp_path, every_steps=every_steps, keep=1))
        trainer.on("step_end", every=3)(lambda: trainer.stop() if rank in asking else None)
        trainer.fit(Scalar(), [[1.0]] * 9)
        return trainer.progress.step

    assert ranks(train) == [steps] * ranks.size
    assert [path.name for path in tmp_path.iterdir()] == [f"step-{steps:08}.ckpt"]


class Evaluates(Scalar):
    def __init__(self):
        super().__init__()
        self.mean, self.first = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.pearson = torchmetrics.PearsonCorrCoef()

    def validation_step(self, batch):
        self.mean.update(batch)
        self.pearson.update(batch, batch**2)
        self.log_dict({"plain": batch.mean(), "object": self.mean, "pearson": self.pearson})
        self.log("top", batch.max(), reduce_fx="max")
        if self.trainer.rank == 1:
            self.first.update(7)
            self.log_dict({"only": 5.0, "only_object": self.first})

    def predict_step(self, batch):
        return batch.tolist()


@pytest.mark.parametrize("batch_size", [2, 3])
def test_evaluation_counts_each_sample_once_whoever_logs_it(ranks, batch_size):
    def evaluate(rank):
        with warnings.catch_warnings(action="ignore"):
            model = Evaluates()
        return trainer_of().validate(model, DataLoader(torch.arange(5.0), batch_size))

    x = torch.arange(5.0)
    pearson = torch.corrcoef(torch.stack([x, x**2]))[0, 1].item()
    expected = {
        "plain": 2,
        "object": 2,
        "top": 4,
        "only": 5,
        "only_object": 7,
        "pearson": pytest.approx(pearson),
    }
    assert ranks(evaluate) == [expected] * ranks.size


def test_summing_metrics_give_each_ranks_step_and_all_ranks_epoch(pair):
    def train(rank):
        total, trainer, model = torchmetrics.SumMetric(), unshared(max_epochs=2), Scalar()

        @trainer.on("batch_end")
        def log(batch):
            total(batch)
            trainer.log("a", total, on_step=True, on_epoch=True)

        return trainer.fit(model, range(5)), total.sum_value.item()

    assert pair(train) == [({"a_step": 4, "a_epoch": 20}, 0)] * 2


def test_predict_returns_everything_in_data_order(ranks):
    def predict(rank):
        return trainer_of().predict(nn.Identity(), DataLoader(range(7), 2, collate_fn=tuple))

    assert ranks(predict) == [[(0, 1), (2, 3), (4, 5), (6,)]] * ranks.size


def test_collectives_span_the_ranks(pair):
    def talk(rank):
        trainer = trainer_of()
        trainer.barrier()
        reduced = [trainer.reduce(rank + 1, op) for op in ("mean", "sum", "min", "max")]
        tensor = trainer.reduce(torch.tensor([rank, 1 - rank]), "max").tolist()
        return (
            reduced,
            tensor,
            trainer.broadcast("x" * 999 * rank, 1),
            trainer.all_gather([rank] * 300),
        )

    assert pair(talk) == [([1.5, 3, 1, 2], [1, 1], "x" * 999, [[0] * 300, [1] * 300])] * 2


def test_only_rank_0_prints_and_writes_and_early_stopping_is_agreed(pair, tmp_path):
    def train(rank):
        trainer, model = (
            unshared(
                CSVLog(tmp_path / str(rank)),
                EarlyStopping("x", mode="min", patience=1),
                max_epochs=9,
            ),
            Scalar(),
        )
        scores = [[3, 1, 0, 0], [3, 3, 9, 0]][rank]
        trainer.provide("validation_step")(lambda: trainer.log("x", scores[trainer.progress.epoch]))
        with mock.patch("sys.stderr") as stderr:
            stderr.isatty.return_value = False
            trainer.fit(model, [[1.0]], [0])
        return trainer.progress.epoch, stderr.write.called

    assert pair(train) == [(3, True), (3, False)]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_batchnorm_is_pointed_out_once_and_evaluation_uses_rank_0s_statistics(pair):
    def train(rank):
        net, trainer, means = nn.BatchNorm1d(1, momentum=1.0), unshared(max_epochs=2), []
        trainer.provide("training_step")(lambda batch: net(batch).sum())
        trainer.provide("validation_step")(lambda: means.append(net.running_mean.item()))
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(
                net,
                [torch.full((2, 1), rank + 1.0)],
                [0],
                optimizers=torch.optim.SGD(net.parameters()),
            )
        with pytest.raises(tb.ConfigurationError, match="needs CUDA"):
            unshared(ddp={"sync_batchnorm": True}).predict(net, [0])
        return sum("BatchNorm sees only" in str(w.message) for w in caught), means

    assert pair(train) == [(1, [1, 1]), (0, [1, 1])]


def test_the_finder_gives_one_processs_curve_on_every_rank(ranks):
    def sweep(trainer, size):
        with warnings.catch_warnings(action="ignore"):
            return lr_find(
                trainer, Regressor().double(), DataLoader(doubles(25), size, shuffle=True), steps=20
            )

    first, *others = ranks(lambda rank: sweep(trainer_of(), 4))
    assert others == [first] * (ranks.size - 1)
    assert first.raw_losses == pytest.approx(
        sweep(tb.Trainer(), 4 * ranks.size).raw_losses, abs=1e-10
    )


def killed_after(saves, folder, data=None, plugins=None, seed=0):
    trainer, fit = job.build(
        folder, data, plugins=[DDP()] if plugins is None else plugins, seed=seed, every_steps=1
    )
    passed = itertools.count(1)

    @trainer.on("save_point")
    def kill():
        if next(passed) == saves:
            trainer.barrier()
            raise Killed

    with contextlib.suppress(Killed):
        return fit()


@pytest.mark.parametrize("kind", ["sharded", "stateful", "uneven"])
def test_a_resume_at_the_same_world_size_is_bit_identical(ranks, kind, tmp_path):
    def train(rank):
        data = {
            "sharded": lambda: DataLoader(job.Augmented(19), 2, shuffle=True),
            "stateful": lambda: StatefulDataLoader(job.Augmented(19), 2, shuffle=True),
            "uneven": lambda: Unsized(batches(3 * rank)),
        }[kind]
        attempts = (killed_after(2, tmp_path, data, seed=attempt) for attempt in range(30))
        return next(filter(None, attempts)), killed_after(0, None, data)

    for resumed, whole in ranks(train):
        assert resumed == whole


@pytest.mark.parametrize("then", [1, 3])
def test_a_checkpoint_resumes_at_another_world_size_and_says_what_is_not_exact(
    groups, then, tmp_path
):
    def train(plugins, size, steps):
        model = Regressor(torch.optim.Adam).double()
        trainer = tb.Trainer([*plugins, Checkpoint(tmp_path, resume=True)], max_steps=steps)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(model, DataLoader(doubles(36), size))
        return weights_of(model), [str(warning.message) for warning in caught]

    groups[2](lambda rank: train([DDP()], 3, 8))
    results = [train([], 6, 18)] if then == 1 else groups[3](lambda rank: train([DDP()], 2, 18))
    net = network().double()
    plain_loop(net, torch.optim.Adam(net.parameters()), DataLoader(doubles(36), 6), 3)
    assert_all_close([weights for weights, _ in results], net)
    assert any(f"from 2 ranks and this run has {then}" in text for text in results[0][1])


@pytest.mark.parametrize("own_sampler", [False, True])
@pytest.mark.parametrize("sizes", [(2, 3), (3, 2), (1, 3), (2, 1), (2, 3, 1)])
def test_a_mid_epoch_resume_with_other_ranks_sees_each_sample_once(
    groups, sizes, own_sampler, tmp_path
):
    def train(rank, size, steps):
        tb.seed_everything(size)
        rows = torch.arange(48.0)
        order = {"sampler": DistributedSampler(rows, size, rank)} if own_sampler else {}
        plugins = [*([DDP()] if size > 1 else []), Checkpoint(tmp_path, resume=True)]
        trainer, seen = tb.Trainer(plugins, max_epochs=2, max_steps=steps), []

        @trainer.on("batch_start")
        def note(batch):
            seen.extend((trainer.progress.epoch, row) for row in batch.tolist())

        with warnings.catch_warnings(action="ignore"):
            trainer.fit(Scalar(), DataLoader(rows, 2 + (size == 1), not own_sampler, **order))
        return seen

    seen = []
    for size, steps in zip(sizes, [*[5, 7][: len(sizes) - 1], None], strict=True):
        run = lambda rank, size=size, steps=steps: train(rank, size, steps)  # noqa: E731
        seen += itertools.chain(*(groups[size](run) if size > 1 else [run(0)]))
    assert sorted(seen) == [(epoch, row) for epoch in range(2) for row in range(48)]


def test_the_rank_and_the_world_size_are_right_before_fit(ranks, monkeypatch):
    def ask(rank):
        trainer = tb.Trainer([DDP()])
        return trainer.rank, trainer.world_size

    answers = ranks(ask)
    assert answers == [(rank, len(answers)) for rank in range(len(answers))]
    assert (tb.Trainer([DDP(processes=4)]).rank, tb.Trainer([DDP(processes=4)]).world_size) == (
        0,
        4,
    )
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert ask(None) == (5, 8)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DDP(processes=0), "give a count"),
        (lambda: DDP(timeout=-1), "give seconds"),
        (lambda: DDP(find_unused=True), "no option 'find_unused'.*find_unused_parameters"),
        (lambda: tb.Trainer([DDP(), DDP()]), "named 'ddp'"),
        (lambda: trainer_of().fit(Scalar(), [[1.0]]), "no other ranks to join.*processes=2"),
    ],
)
def test_bad_input_is_refused(build, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        build()


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("r[1-2]n[3,5]", "r1n3")],
)
def test_the_first_host_of_a_slurm_list(nodes, host):
    assert first_host(nodes) == host


def test_every_fit_starts_from_rank_0s_parameters_also_those_outside_the_model(pair):
    def train(rank):
        model, outside, trainer = Scalar(), nn.Parameter(torch.tensor(5.0 + rank)), unshared()
        trainer.fit(model, [[1.0]], optimizers=torch.optim.SGD([model.w, outside], lr=1.0))
        model.w.data += 10 * rank
        trainer.max_epochs = 2
        trainer.fit(model, [[1.0]])
        return model.w.item(), outside.item()

    assert pair(train) == [(-2, 5)] * 2


def test_ranks_draw_alike_between_fits_and_still_carry_on_exactly(pair):
    def train(rank, stops):
        model, trainer, data = Regressor(dropout=0.5), unshared(max_epochs=None), batches()
        for trainer.max_steps in stops:
            trainer.fit(model, data)
        return weights_of(model), torch.rand(()).item()

    cut, whole = pair(lambda rank: train(rank, [2, 5])), pair(lambda rank: train(rank, [5]))
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)
    assert cut[0][1] == cut[1][1]


def test_compute_is_local_in_a_step_and_global_at_the_end(pair):
    def evaluate(rank):
        model, trainer, seen = Scalar(), trainer_of(ddp={"timeout": 60}), []
        model.total = torchmetrics.SumMetric()
        trainer.provide("validation_step")(lambda batch: model.total.update(batch))
        for hook in ("eval_batch_end", "evaluation_end"):
            trainer.on(hook)(lambda: seen.append(model.total.compute().item()))
        trainer.on("evaluation_start")(lambda: setattr(model.total, "compute_with_cache", False))
        trainer.validate(model, [[1, 2], [10]][rank])
        return seen

    assert pair(evaluate) == [[1, 3, 13], [10, 13]]


def test_a_subclass_of_batch_sampler_keeps_its_batches_whole(pair):
    class Buckets(torch.utils.data.BatchSampler):
        def __iter__(self):
            yield from ([0, 1, 2, 3], [4])

    def train(rank):
        trainer, seen = trainer_of(), []
        trainer.on("batch_start")(lambda batch: seen.append(batch.tolist()))
        trainer.fit(Scalar(), DataLoader(range(5), batch_sampler=Buckets(range(5), 4, False)))
        return seen

    assert pair(train) == [[[0, 1, 2, 3]], [[4]]]


def test_caches_sparse_and_growing_buffers_are_left_to_each_rank(pair):
    def evaluate(rank):
        model, trainer = Scalar(), trainer_of()
        model.register_buffer("cache", torch.ones(rank + 1), persistent=False)
        model.register_buffer("graph", torch.eye(2).to_sparse())
        model.register_buffer("bank", torch.zeros(0))
        trainer.provide("test_step")(lambda: setattr(model, "bank", F.pad(model.bank, (0, 1))))
        for _ in range(2):
            trainer.test(model, [0] * (rank + 1))
        return len(model.cache), len(model.bank)

    assert pair(evaluate) == [(1, 2), (2, 4)]


@pytest.mark.parametrize("extra", ["kept", "added"])
def test_a_surprising_weight_does_not_rescale_what_else_is_in_the_gradient(pair, extra):
    class Weighing(Scalar):
        def training_step(self, batch):
            return {"loss": self.w * 1, "loss_weight": batch}

    def train(rank):
        trainer, model = unshared(), Weighing().double()
        if extra == "kept":
            trainer.provide("optimizer_zero_grad")(lambda: None)
        else:
            trainer.on("after_backward")(lambda: model.w.grad.add_(1) and None)
        trainer.fit(model, [1, 1, 1, 4])
        return -model.w.item()

    assert pair(train) == [{"kept": 1 + 2 + 3 + 4, "added": 2 * 4}[extra]] * 2


def test_a_step_with_its_own_collective_can_be_stopped_by_one_rank(pair):
    class Gathering(Scalar):
        def training_step(self, batch):
            dist.all_reduce(total := torch.tensor(batch))
            return self.w * total

    def train(rank):
        trainer, model = unshared(ddp={"timeout": 60}), Gathering()
        trainer.on("step_end", every=4)(lambda: trainer.stop() if rank else None)
        trainer.fit(model, [1.0] * 8)
        return -model.w.item()

    assert pair(train) == [2 * 5] * 2
