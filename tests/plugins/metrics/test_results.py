import copy
import io
import pickle

import pytest
import torch
import torchmetrics

from trainbus_metrics import Results


def feed(results, metric, values):
    for value in torch.tensor(values, dtype=torch.float32, device=metric.device):
        metric(value)
        results.log("mean", value, on_step=True, batch_size=value)
        results.log("top", {"x": value}, reduce_fx="max")
        results.log("sum", metric)
    return results


def saved(thing, **options):
    buffer = io.BytesIO()
    torch.save(thing, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


def through_state(results):
    fresh = Results()
    fresh.load_state_dict(saved(results.state_dict(), weights_only=True))
    return fresh


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda r: pickle.loads(pickle.dumps(r)),
        lambda r: saved(r, weights_only=False),
        through_state,
    ],
)
def test_results_survive_in_mid_epoch_and_carry_on(clone, device):
    results = feed(Results(), torchmetrics.SumMetric(), [1, 3])
    twin = clone(results)
    assert twin == results
    assert twin.epoch_values() == {"mean_epoch": 2.5, "top/x": 3, "sum": 4}
    feed(twin, torchmetrics.SumMetric().to(device), [4])
    assert twin != results
    assert twin.epoch_values() == {"mean_epoch": 26 / 8, "top/x": 4, "sum": 8}


def test_the_state_holds_no_function_and_loading_keeps_the_live_one():
    class Own(torchmetrics.SumMetric):
        def __init__(self, reduction):
            super().__init__()
            self.add_state("extra", torch.zeros(()), reduction)

    def live(stack):
        return stack.sum()

    state = saved(
        feed(Results(), Own(lambda stack: stack.sum()), [1, 3]).state_dict(), weights_only=True
    )
    metric = Own(live)
    results = feed(Results(), metric, [50])
    results.load_state_dict(state)
    assert metric.compute() == 4
    assert metric._reductions["extra"] is live  # noqa: SLF001


def test_a_scope_is_reset_by_itself_and_the_repr_shows_the_values():
    results = Results()
    results.log("x", 1, on_step=True)
    results.log("x", 5, scope="validate")
    assert repr(results) == "Results(step={'x_step': 1.0}, epoch={'x_epoch': 1.0, 'x': 5.0})"
    results.reset("validate")
    assert results.epoch_values() == {"x_epoch": 1}
