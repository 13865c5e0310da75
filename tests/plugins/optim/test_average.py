import copy
import gc
import math
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainbus as tb
from support import Regressor, Scalar, assert_same_weights, batches, network, plain_loop
from trainbus_checkpoint import Checkpoint
from trainbus_optim import WeightAverage

ONES = [[1.0]]
X = batches(1)


class Seen(Scalar):
    """Its weight is -1, -2, -3 after each step, and `predict` tells which weight was used."""

    def forward(self, batch):
        return self.w.clone()


def fitted(steps=3):
    model, plugin = Seen(), WeightAverage(0.5)
    trainer = tb.Trainer([plugin], max_steps=steps)
    trainer.fit(model, ONES)
    return trainer, model, plugin


def evaluated(trainer, model):
    return trainer.predict(model, ONES)[0].item()


def go_on(trainer, model, steps=2):
    trainer.max_steps += steps
    trainer.fit(model, ONES)
    return evaluated(trainer, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_averaged_in_float32(dtype):
    model, plugin = Seen().to(dtype), WeightAverage(0.9999)
    nn.init.constant_(model.w, 2)
    tb.Trainer([plugin], max_epochs=1).fit(model, [[1.0], [0.5], *[[0.0]] * 199])
    plugin.copy_to(wide := Seen())
    assert wide.w.item() == pytest.approx(0.5 + 0.5 * 0.9999**200, rel=1e-4)


LOADS = {
    "load_state_dict": lambda model: model.load_state_dict({"w": torch.tensor(10.0)}),
    "in place": lambda model: nn.init.constant_(model.w, 10),
    "through data": lambda model: model.w.data.fill_(10),
}


@pytest.mark.parametrize("how", LOADS)
def test_weights_loaded_after_a_fit_are_evaluated_and_then_averaged_afresh(how, capsys):
    trainer, model, plugin = fitted()
    LOADS[how](model)
    assert (evaluated(trainer, model), plugin.state_dict()) == (10, {})
    assert "have changed since the last fit" in capsys.readouterr().err
    assert go_on(trainer, model) == (9 + 8) / 2


@pytest.mark.parametrize(
    ("hook", "how"), [*(("fit_end", how) for how in LOADS), ("epoch_end", "load_state_dict")]
)
def test_weights_that_a_hook_loads_are_evaluated(hook, how):
    trainer, model = tb.Trainer([WeightAverage(0.5)], max_epochs=1), Seen()
    trainer.on(hook)(lambda: LOADS[how](model) and None)
    trainer.fit(model, ONES * 3)
    assert evaluated(trainer, model) == 10


def test_an_edit_after_each_step_is_part_of_training():
    trainer, model = tb.Trainer([WeightAverage(0.5)], max_steps=3), Seen()
    trainer.on("step_end")(lambda: model.w.detach().clamp_(min=-1) is None or None)
    trainer.fit(model, ONES)
    assert evaluated(trainer, model) == -1.75


def test_reordered_weights_are_other_weights():
    trainer, model = tb.Trainer([WeightAverage(0.5)], max_epochs=1), Regressor()
    trainer.fit(model, batches())
    model.net[0].bias.data = model.net[0].bias.flip(0)
    assert torch.equal(trainer.predict(model, X)[0], model(X[0]))


@pytest.mark.parametrize("cast", [nn.Module.double, nn.Module.half, nn.Module.bfloat16])
def test_a_cast_model_keeps_its_average(cast):
    trainer, model = tb.Trainer([WeightAverage(0.5)], max_steps=2), Seen()
    trainer.fit(model, [[0.1]])
    assert evaluated(trainer, cast(model)) == pytest.approx(-0.15, rel=0.01)


def test_a_second_fit_carries_on_with_the_average_also_after_copy_to():
    trainer, model, _ = fitted()
    assert go_on(trainer, model) == (-2.25 / 2 - 4 / 2) / 2 - 5 / 2
    trainer, model, plugin = fitted()
    plugin.copy_to(model)
    assert go_on(trainer, model) == (-2.25 / 2 - 3.25 / 2) / 2 - 4.25 / 2


def test_copy_to_gives_the_best_steps_average_under_load_best(tmp_path):
    model, plugin = Seen(), WeightAverage(0.5)
    model.validation_step = lambda batch: model.log("val_loss", (model.w + 1.5).abs(), batch_size=1)
    best = Checkpoint(tmp_path, monitor="val_loss", load_best=True)
    tb.Trainer([plugin, best], max_epochs=4).fit(model, ONES, ONES)
    plugin.copy_to(other := Seen())
    plugin.copy_to(model)
    assert model.w.item() == other.w.item() == (-1 - 2) / 2


def test_a_state_that_is_loaded_after_a_fit_brings_its_average():
    trainer, model, _ = fitted()
    state = copy.deepcopy(trainer.state_dict())
    go_on(trainer, model)
    trainer.load_state_dict(state)
    assert evaluated(trainer, model) == -2.25
    LOADS["through data"](model)
    assert evaluated(trainer, model) == 10


def test_the_released_form_of_the_state_loads():
    average = AveragedModel(nn.ParameterList([nn.Parameter(torch.zeros(()))]))
    average.update_parameters(nn.ParameterList([nn.Parameter(torch.tensor(7.0))]))
    plugin, model = WeightAverage(0.5), Seen()
    plugin.load_state_dict(average.state_dict())
    trainer = tb.Trainer([plugin], max_steps=0)
    assert evaluated(trainer, model) == 7
    assert go_on(trainer, model, 1) == 3


def test_the_plugin_does_not_keep_the_model_alive():
    trainer, model, plugin = fitted()
    references = [weakref.ref(model), weakref.ref(model.w)]
    del trainer, model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    plugin.copy_to(other := Seen())
    assert other.w.item() == -2.25


def test_a_parameter_is_averaged_only_once_it_trains_and_to_torchs_result():
    model, net, plugin, sizes = Regressor(), network(), WeightAverage(0.8), []
    for each in (model.net, net):
        each[0].requires_grad_(False)
    trainer = tb.Trainer([plugin], max_epochs=2)
    trainer.on("epoch_end")(lambda: sizes.append(sum("module" in k for k in plugin.state_dict())))
    trainer.on("epoch_start")(
        lambda: model.net[0].weight.requires_grad_(bool(sizes)) is None or None
    )
    trainer.fit(model, batches(), X)
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for _ in range(2):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        plain_loop(net, optimizer, batches(), after_step=lambda: average.update_parameters(net))
        net[0].weight.requires_grad_(True)
    plugin.copy_to(model)
    assert sizes == [2, 3]
    assert_same_weights(model, average.module)


NORMS = {
    "spectral": parametrizations.spectral_norm,
    "old spectral": nn.utils.spectral_norm,
    "chained": lambda layer: parametrizations.spectral_norm(parametrizations.weight_norm(layer)),
}


def normed(norm, plugins):
    model = Regressor(lambda parameters: torch.optim.Adam(parameters, 0.2))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        norm(model.net[0])
    trainer, seen = tb.Trainer(plugins, max_epochs=3), []
    trainer.on("eval_batch_end")(lambda: seen.append(model.net[0].weight.clone()))
    trainer.fit(model, batches(), X)
    return model, seen


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_spectral_norm_holds_for_the_average_and_training_is_unchanged(norm, buffers):
    model, seen = normed(NORMS[norm], [plugin := WeightAverage(0.9, buffers=buffers)])
    assert_same_weights(model, normed(NORMS[norm], [])[0])
    plugin.copy_to(model.eval())
    norms = torch.linalg.matrix_norm(torch.stack([*seen, model.net[0].weight]), 2)
    assert norms.tolist() == pytest.approx([1] * 4, abs=0.01)


def test_old_weight_norms_cached_weight_follows_the_average():
    model, seen = normed(nn.utils.weight_norm, [plugin := WeightAverage(0.9)])
    assert not torch.equal(model.net[0].weight, seen[-1])
    plugin.copy_to(model)
    assert torch.equal(model.net[0].weight, seen[-1])


def test_lazy_parameters_are_averaged():
    model = Regressor()
    model.net[0] = nn.LazyLinear(8)
    tb.Trainer([plugin := WeightAverage()], max_steps=2).fit(model, batches())
    assert plugin.state_dict()["module.0"].shape == (8, 4)


def test_an_averaged_mask_stays_a_mask():
    model, plugin = Seen(), WeightAverage(0.5, buffers=True)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    tb.Trainer([plugin], max_steps=3).fit(model, ONES)
    plugin.copy_to(model)
    assert model.mask.tolist() == [0, -math.inf]


@pytest.mark.parametrize("saved", [False, True])
def test_a_resume_with_another_buffers_option_names_it(saved):
    model = Seen()
    model.register_buffer("statistic", torch.zeros(1))
    first = tb.Trainer([WeightAverage(buffers=saved)], max_steps=1)
    first.fit(model, ONES)
    second = tb.Trainer([WeightAverage(buffers=not saved)], max_steps=2)
    second.load_state_dict(first.state_dict())
    with pytest.raises(tb.ConfigurationError, match=f"Pass buffers={saved}"):
        second.fit(model, ONES)
