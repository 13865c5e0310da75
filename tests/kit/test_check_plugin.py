"""`check_plugin` fails each kind of faulty plugin, and says how to mend it."""

import itertools
import random
import time
from pathlib import Path

import pytest
import torch

import trainbus as tb
from support import Regressor, batches, loader
from trainbus.testing import check_plugin


def gradients(optimizer):
    return [p.grad for group in optimizer.param_groups for p in group["params"]]


class Decay:
    """Its state changes training, and is not saved."""

    def __init__(self):
        self._updates = 0

    def transform_gradients(self, optimizer):
        self._updates += 1
        for gradient in gradients(optimizer):
            gradient.div_(self._updates)


class SavedDecay(Decay):
    before = ("clip-gradients",)

    def state_dict(self):
        return {"updates": self._updates}

    def load_state_dict(self, state):
        self._updates = state["updates"]


class LoadsNothing(SavedDecay):
    def load_state_dict(self, state):
        pass


class ResetsAtStart(SavedDecay):
    def fit_start(self):
        self._updates = 0


class Counter:
    """Its state has no bearing on training."""

    def __init__(self):
        self.batches = 0

    def batch_end(self):
        self.batches += 1


class LogsItsState:
    _batches = 0

    def batch_end(self, trainer):
        self._batches += 1
        trainer.log("seen", self._batches)


class OwnGenerator:
    def __init__(self):
        self._noise = torch.Generator().manual_seed(0)

    def transform_gradients(self, optimizer):
        for gradient in gradients(optimizer):
            gradient.add_(torch.rand((), generator=self._noise) / 100)


class GlobalState:
    calls = itertools.count(1)

    def transform_gradients(self, optimizer):
        gradients(optimizer)[0].div_(next(self.calls))


class SavesAFunction(SavedDecay):
    def state_dict(self):
        return {**super().state_dict(), "rule": lambda: None}


class SavesAnObject(SavedDecay):
    def state_dict(self):
        return {**super().state_dict(), "rule": slice(1)}


class MovesTheStep:
    def step_end(self, trainer):
        trainer.progress.step += 1


class RewindsATracker:
    def epoch_end(self, trainer):
        batches = trainer.progress.batches
        batches.ready = batches.started = batches.completed = 0


class CompletesEarly:
    def batch_start(self, trainer):
        trainer.progress.batches.completed += 1


class StepsAgain:
    def batch_end(self, trainer):
        trainer.optimizers[0].step()


class StepsTheScheduler:
    def window_end(self, trainer):
        trainer.schedulers[0].scheduler.step()


class ClearsGradients:
    def batch_start(self, trainer):
        trainer.optimizers[0].zero_grad()


class NeverRunsTheClosure:
    @tb.provides
    def optimizer_step(self):
        pass


class StepsInSecret:
    @tb.provides
    def optimizer_step(self, optimizer, closure):
        closure()
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad


class EmitsALoopHook:
    def window_end(self, trainer):
        trainer.hook.batch_end(None, 0, {})


class RefusesEverything:
    def setup(self):
        raise tb.ConfigurationError("Needs a TPU.")


class StopsAtOnce:
    def batch_end(self, trainer):
        trainer.stop()


FAULTS = {
    Decay: r"model\['layers.0.weight'\].*Decay._updates.*no `state_dict` and `load_state_dict`",
    Counter: r"Counter.batches = 8, but uninterrupted with 15.*no `state_dict`.*with `_`",
    LogsItsState: r"metrics\['seen'\] = 8.0.*15.0.*no `state_dict`",
    OwnGenerator: r"OwnGenerator._noise.*no `state_dict`",
    LoadsNothing: r"LoadsNothing._updates.*`load_state_dict` puts it all back",
    ResetsAtStart: r"`fit_start`, which follows it, resets none",
    GlobalState: r"Two runs from one seed trained differently.*class attribute",
    SavesAFunction: r"cannot be saved.*only tensors",
    SavesAnObject: r"cannot be saved.*\['rule'\] is a slice",
    MovesTheStep: r"`progress.step` is 2 after 1 windows.*only read it",
    RewindsATracker: r"`progress.batches` fell from \(5, 5, 5\) to \(0, 0, 0\)",
    CompletesEarly: r"`progress.batches` has ready=1, started=0 and completed=1",
    StepsAgain: r"attempted 2 updates in 1 windows.*Do not call `optimizer.step`",
    StepsTheScheduler: r"stepped 2 times for 1 applied updates",
    ClearsGradients: r"cleared 2 times.*provide `optimizer_zero_grad`",
    NeverRunsTheClosure: r"attempted 0 updates in 1 windows.*must run the closure",
    StepsInSecret: r"weights changed in an update that counts as skipped.*return True",
    EmitsALoopHook: r"`batch_end` was emitted 2 times.*Only the loop",
    RefusesEverything: r"unchecked. It refused them: Needs a TPU",
    StopsAtOnce: r"unchecked. It stopped them",
}


@pytest.mark.filterwarnings("ignore:SGD.step was called directly")
@pytest.mark.parametrize("faulty", FAULTS, ids=lambda kind: kind.__name__)
def test_a_fault_is_named_with_its_remedy(faulty):
    with pytest.raises(AssertionError, match=FAULTS[faulty]):
        check_plugin(faulty, examples=1)


def test_a_fault_that_only_a_generated_run_shows_is_found_with_that_run():
    class OneOptimizerOnly(SavedDecay):
        def load_state_dict(self, state):
            self._loaded = state["updates"]

        def fit_start(self, trainer):
            if len(trainer.optimizers) == 1:
                self._updates = getattr(self, "_loaded", 0)

    with pytest.raises(AssertionError, match=r"(?s)Resumed at step.*optimizers=\('\w+', '"):
        check_plugin(OneOptimizerOnly)


def test_a_refusal_after_the_first_batch_is_a_failure():
    class Late:
        def epoch_end(self, model):
            if not model.automatic_optimization:
                raise tb.ConfigurationError("Too late.")

    with pytest.raises(tb.ConfigurationError, match=r"(?s)Too late.*manual=True"):
        check_plugin(Late, examples=1)


def test_sound_plugins_pass_and_leave_no_trace(tmp_path, monkeypatch):
    class Busy:
        """Times, files, global random numbers, skips and early refusals are all allowed."""

        requires = ("SavedDecay",)

        def setup(self, model):
            if not model.automatic_optimization:
                raise tb.ConfigurationError("Needs automatic optimization.")

        def batch_start(self, trainer):
            self.began = time.perf_counter()
            trainer.log("clock", self.began)
            Path("litter").touch()
            if random.random() < 0.2:
                raise tb.SkipUpdate("by chance")

    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state(), random.getstate()
    check_plugin(lambda: [SavedDecay(), Busy()], examples=3)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert (Path.cwd(), Path("litter").exists()) == (tmp_path, False)


def test_a_plugin_may_change_the_model_or_replace_one_of_the_runs_own():
    class AddsBias:
        def prepare_model(self, model):
            model.layers[0].bias = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    check_plugin(lambda: [AddsBias(), tb.load_plugin("precision")("bf16")], examples=4)


def test_what_would_make_the_check_empty_is_refused(monkeypatch):
    plugin = Decay()
    with pytest.raises(tb.ConfigurationError, match="needs a new plugin"):
        check_plugin(plugin)
    with pytest.raises(AssertionError, match="the same plugin twice"):
        check_plugin(lambda: plugin)
    with pytest.raises(AssertionError, match="implements no hook"):
        check_plugin(lambda: None, examples=1)
    with pytest.raises(tb.ConfigurationError, match="examples=0"):
        check_plugin(Decay, examples=0)
    monkeypatch.setenv("TRAINBUS_DISABLE", "Decay")
    with pytest.raises(AssertionError, match="TRAINBUS_DISABLE"):
        check_plugin(Decay)


class Doubles:
    def transform_gradients(self, optimizer):
        for gradient in gradients(optimizer):
            if gradient is not None:
                gradient.mul_(2)


def test_a_result_that_depends_on_the_place_beside_clipping_gets_a_warning():
    with pytest.warns(UserWarning, match=r"'Doubles' is listed before or .*`before = .*`after = "):
        check_plugin(Doubles, examples=1)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"after": ("clip-gradients",)}, marks=pytest.mark.slow),
        pytest.param({"traits": tb.Traits(order_free=True)}, marks=pytest.mark.slow),
        {"transform_gradients": lambda self: setattr(self, "_seen", time.perf_counter())},
    ],
)
def test_a_declared_order_or_one_that_does_not_matter_gets_no_warning(body, recwarn):
    check_plugin(type("Ordered", (Doubles,), body), examples=1)
    assert not recwarn.list


def test_the_authors_own_model_and_data_are_trained():
    class Forgetful:
        _seen = 0

        def transform_batch(self, model, batch):
            assert isinstance(model, Regressor)
            self._seen += 1
            return batch[0] / self._seen, batch[1]

    with pytest.raises(AssertionError, match=r"model\['net.0.weight'\].*Forgetful._seen"):
        check_plugin(Forgetful, examples=1, model=Regressor, data=lambda: loader(shuffle=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Regressor}, "Pass `data=`"),
        ({"model": torch.nn.Identity(), "data": batches}, "each run needs a new one"),
        ({"data": [1.0]}, "each run needs a new one"),
        ({"ranks": 0}, "ranks=0"),
    ],
)
def test_a_model_data_or_ranks_that_cannot_be_used_are_refused(options, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        check_plugin(Doubles, **options)


class RankNoise:
    def transform_gradients(self, optimizer):
        gradients(optimizer)[0].add_(torch.rand(()))


class SumsItsBatches:
    total = 0.0

    def batch_start(self, batch):
        self.total += batch[1].sum().item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.slow
def test_faults_that_only_ranks_show_are_named(pair):
    def check(rank):
        with pytest.raises(AssertionError, match=r"ranks end with different values of layers.0"):
            check_plugin(RankNoise, examples=1, ranks=2)
        check_plugin(SumsItsBatches, examples=1, ranks=2)

    pair(check)


@pytest.mark.slow
def test_ranks_are_started_if_there_are_none_and_their_errors_and_warnings_come_back():
    with pytest.raises(AssertionError, match=r"ranks end with different values"):
        check_plugin(RankNoise, examples=1, ranks=2)
    with pytest.warns(UserWarning, match="'Doubles' is listed before or after"):
        check_plugin(lambda: Doubles(), examples=1, ranks=2)
