"""Checkpoints without frozen weights, exports, and ending with the best weights."""

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch import nn

import trainbus as tb
from trainbus_checkpoint import Checkpoint, export, load_weights
from trainbus_distributed import FSDP
from trainbus_metrics import EarlyStopping
from trainbus_optim import WeightAverage
from trainbus_tools.command import main


class Tuned(tb.Module):
    """A large frozen body whose two layers are tied, and a small head."""

    def __init__(self, seed=0, kind=torch.optim.AdamW):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.1), nn.Linear(256, 256))
        self.body[2].weight = self.body[0].weight
        self.body.requires_grad_(False)
        self.head, self.kind, self.seen = nn.Linear(256, 1), kind, {}

    def training_step(self, batch):
        return self.head(self.body(batch)).square().mean()

    def validation_step(self):
        self.seen[self.trainer.progress.epoch] = self.head.weight.detach().clone()
        self.log("val_loss", [3.0, 1.0, 2.0, 4.0, 5.0][self.trainer.progress.epoch])

    def configure_optimizers(self):
        return self.kind(self.parameters(), 0.01)


def data():
    return list(torch.randn(4, 2, 256, generator=torch.Generator().manual_seed(0)))


def fit(model, *plugins, epochs=1, val=None):
    tb.Trainer(plugins, max_epochs=epochs).fit(model, data(), val)
    return model


def small(folder, **options):
    return Checkpoint(folder, frozen=False, resume=True, **options)


def assert_equal(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("averaged", [False, True])
def test_a_small_checkpoint_resumes_bit_for_bit_and_loads(averaged, tmp_path):
    def run(folder, epochs):
        averages = [WeightAverage(0.5)] * averaged
        return fit(Tuned(), small(tmp_path / folder), *averages, epochs=epochs, val=data()[:1])

    whole, _, resumed = run("whole", 2), run("cut", 1), run("cut", 2)
    assert_equal(resumed, whole)
    path = load_weights(loaded := Tuned(), tmp_path / "cut")
    assert torch.equal(loaded.head.weight, whole.seen[1])
    assert path.stat().st_size < 256 * 256 * 4 / 4


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[3, 5].copy_(w[3, 5].nextafter(torch.ones(()))),
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.neg_(),
    ],
    ids=["one bit", "order", "sign"],
)
def test_other_base_weights_are_refused_before_anything_is_loaded(change, tmp_path):
    fit(Tuned(), small(tmp_path))
    other = Tuned()
    change(other.body[0].weight)
    message = r"other values for 2 of them, such as body\.0\.weight"
    with pytest.raises(tb.ConfigurationError, match=message):
        fit(other, Checkpoint(tmp_path, resume=True), epochs=2)
    with pytest.raises(tb.ConfigurationError, match=message):
        load_weights(other, tmp_path)
    assert torch.equal(other.head.weight, Tuned().head.weight)


def test_a_frozen_weight_that_has_changed_is_saved_also_after_a_resume(tmp_path):
    class Changing(Tuned):
        def step_end(self):
            if self.trainer.progress.step == 1:
                self.body[0].bias.data += 1  # No version counter sees this.
                self.head.bias.requires_grad_(False)

    whole = fit(Changing(), epochs=3)
    for epochs in (1, 2, 3):
        resumed = fit(Changing(), small(tmp_path), epochs=epochs)
    assert_equal(resumed, whole)


def test_weights_trained_before_the_plugin_saw_them_are_saved(tmp_path):
    first, model = tb.Trainer(max_epochs=1), Tuned()
    first.fit(model, data())
    model.head.bias.requires_grad_(False)
    second = tb.Trainer([small(tmp_path)], max_epochs=2)
    second.load_state_dict(first.state_dict())
    second.fit(model, data())
    load_weights(loaded := Tuned(), tmp_path)
    assert_equal(loaded, model)


def test_safetensors_holds_every_name_of_a_tied_weight(tmp_path):
    model, out = fit(Tuned(), Checkpoint(tmp_path / "run")), tmp_path / "new/model.safetensors"
    assert main(["export", str(tmp_path / "run"), str(out), "--format", "safetensors"]) == 0
    (loaded := Tuned(seed=1)).load_state_dict(load_file(out))
    assert_equal(loaded, model)


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_others_may_read_an_export_as_they_may_any_new_file(kind, tmp_path):
    fit(Tuned(), Checkpoint(tmp_path / "run"))
    export(tmp_path / "run", tmp_path / "out", format=kind)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_the_export_of_a_small_checkpoint_says_what_it_lacks_unless_given_the_base(tmp_path):
    model = fit(Tuned(), small(tmp_path))
    with pytest.warns(UserWarning, match="lacks the 4 frozen parameters"):
        export(tmp_path, tmp_path / "part", format="safetensors")
    assert load_file(tmp_path / "part").keys() == {"head.weight", "head.bias"}
    export(tmp_path, tmp_path / "whole", base=Tuned())
    torch.testing.assert_close(torch.load(tmp_path / "whole"), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(tb.ConfigurationError, match="did not list the 'huggingface' plugin"):
        export(tmp_path, tmp_path / "folder", format="huggingface")


@pytest.mark.parametrize(
    ("kind", "averaged"),
    [(torch.optim.AdamW, False), (torch.optim.AdamW, True), (schedulefree.AdamWScheduleFree, True)],
)
def test_an_early_stop_ends_with_the_weights_that_validated_best(kind, averaged, tmp_path):
    saving = small(tmp_path, monitor="val_loss", load_best=True, background=True)
    plugins = [saving, EarlyStopping("val_loss", patience=2), *[WeightAverage(0.5)] * averaged]
    model = fit(Tuned(kind=kind), *plugins, epochs=5, val=data()[:1])
    assert len(model.seen) == 4
    assert torch.equal(model.head.weight, model.seen[1])
    assert not torch.equal(model.head.weight, model.seen[3])


def test_a_longer_resume_goes_on_from_the_last_weights_and_not_the_best(tmp_path):
    whole = fit(Tuned(), epochs=5, val=data()[:1])
    for epochs in (3, 5, 5):
        saving = Checkpoint(tmp_path, monitor="val_loss", load_best=True, resume=True)
        model = fit(Tuned(), saving, epochs=epochs, val=data()[:1])
        assert torch.equal(model.head.weight, whole.seen[1])
    load_weights(model, tmp_path, best=False)
    assert_equal(model, whole)


def test_every_rank_of_a_sharded_model_ends_with_the_best_weights(pair, tmp_path):
    def run(rank):
        saving = small(tmp_path, monitor="val_loss", load_best=True)
        model = fit(Tuned(), FSDP(timeout=60), saving, epochs=3, val=data()[:2])
        return model.head.weight.full_tensor().detach(), model.seen

    for weight, seen in pair(run):
        assert torch.equal(weight, seen[1])


def test_load_best_needs_a_monitor():
    with pytest.raises(tb.ConfigurationError, match="Give monitor="):
        Checkpoint("runs", load_best=True)
