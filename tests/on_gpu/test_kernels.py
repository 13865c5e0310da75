"""What only a real GPU has: cuDNN, fused attention, TF32, compiled kernels and CUDA graphs."""

import pytest
import torch

import trainbus as tb
from on_gpu.layers import Net, batches, fitted, gap, plain, weights
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch
from trainbus_checkpoint import Checkpoint
from trainbus_lrfind import lr_find
from trainbus_metrics import SanityCheck
from trainbus_precision import Precision
from trainbus_speed import Compile

pytestmark = pytest.mark.cuda
each_kind = pytest.mark.parametrize("kind", ["linear", "convolution", "attention", "lstm"])


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@each_kind
def test_with_dropout_and_validations_a_fit_is_the_plain_loop_bit_for_bit(kind):
    found, _ = fitted(Net(kind, 0.3), batches(), [SanityCheck()], batches(2), max_epochs=2)
    assert torch.equal(found, plain(Net(kind, 0.3), batches(), epochs=2)[0])


@each_kind
def test_a_validation_that_draws_changes_no_mask(kind):
    class Noisy(Net):
        def validation_step(self, batch):
            super().validation_step([batch[0] + torch.randn_like(batch[0]), batch[1]])

    found, _ = fitted(Noisy(kind, 0.3), batches(), [], batches(2), max_epochs=2)
    assert torch.equal(found, plain(Net(kind, 0.3), batches(), epochs=2)[0])


@each_kind
@pytest.mark.parametrize("background", [False, True])
def test_a_resume_draws_the_same_masks(kind, background, tmp_path):
    def run(folder, steps):
        saving = Checkpoint(tmp_path / folder, resume=True, every_steps=2, background=background)
        return fitted(Net(kind, 0.3), batches(), [saving], max_steps=steps)[0]

    run("cut", 4)
    assert torch.equal(run("cut", 9), run("whole", 9))


@each_kind
@pytest.mark.filterwarnings("ignore:The (curve|loss|sweep)")
def test_a_sweep_changes_no_mask(kind):
    lr_find(tb.Trainer(device="cuda"), model := Net(kind, 0.3), batches(), max_lr=0.1, steps=14)
    assert torch.equal(fitted(model, batches())[0], plain(Net(kind, 0.3), batches())[0])


@each_kind
@pytest.mark.parametrize("mode", ["float32", "tf32", "bf16", "fp16"])
def test_a_cut_passes_its_check_and_gives_the_whole_batchs_update(kind, mode, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", mode == "tf32")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", mode != "float32")
    half = {"bf16": [Precision("bf16")], "fp16": [Precision("fp16", init_scale=256)]}.get(mode, [])
    found, _ = fitted(Net(kind), batches(), [MicroBatch(5), *half])
    rounding = {"float32": 1e-4, "bf16": 3e-2}.get(mode, 5e-3)
    assert gap(found, plain(Net(kind), batches())[0], kind) < rounding


@each_kind
@pytest.mark.parametrize("half", [[], ["bf16"]], ids=["float32", "bf16"])
def test_dropout_is_not_taken_for_a_coupling_of_rows(kind, half):
    found, losses = fitted(Net(kind, 0.3), batches(), [MicroBatch(4), *map(Precision, half)])
    assert len(losses) == 6
    assert not torch.equal(found, weights(Net(kind)))


@each_kind
@pytest.mark.parametrize("half", [[], ["bf16"]], ids=["float32", "bf16"])
def test_rows_that_are_coupled_are_refused(kind, half):
    class Centred(Net):
        def loss(self, batch):
            return super().loss([batch[0] - batch[0].mean(0), batch[1]])

    with pytest.raises(tb.ConfigurationError):
        fitted(model := Centred(kind), batches(), [MicroBatch(4), *map(Precision, half)])
    assert torch.equal(weights(model), weights(Net(kind)))


@each_kind
def test_auto_with_room_to_spare_is_the_plain_loop_bit_for_bit(kind):
    found, _ = fitted(Net(kind, 0.3), batches(), [MicroBatch("auto")])
    assert torch.equal(found, plain(Net(kind, 0.3), batches())[0])


@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores|The CUDA Graph is empty")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(("accumulate", "cut"), [(1, []), (3, []), (2, [8])])
def test_compiled_kernels_and_graphs_give_the_plain_weights_and_losses(mode, accumulate, cut):
    torch.compiler.reset()
    plugins = [Compile(mode=mode, evaluation=True), Accumulate(accumulate), *map(MicroBatch, cut)]
    found, losses = fitted(Net("linear"), batches(12), plugins, batches(3), max_epochs=2)
    expected, own = plain(Net("linear"), batches(12), 2, accumulate)
    assert gap(found, expected, "linear") < 1e-4
    assert losses == pytest.approx(own, rel=1e-4)


def test_flash_attentions_dropout_is_not_taken_for_a_coupling_of_rows():
    data = [(x.bfloat16(), y) for x, y in batches()]
    assert len(fitted(Net("attention", 0.3).bfloat16(), data, [MicroBatch(4)])[1]) == 6


@each_kind
def test_a_pass_that_is_computed_again_has_the_same_masks(kind):
    """The plain loop makes the same passes, and keeps their activations."""

    class InPasses(Net):
        def hidden(self, x):
            return torch.cat([Net.hidden(self, part) for part in x.split(4)])

    found, _ = fitted(Net(kind, 0.3), batches(), [MicroBatch(4, around="body")])
    assert gap(found, plain(InPasses(kind, 0.3), batches())[0], kind) < 1e-3


@pytest.mark.filterwarnings("ignore:The (curve|loss|sweep)")
def test_a_sweep_between_two_fits_changes_no_mask_of_cudnn():
    trainer = tb.Trainer(device="cuda", max_epochs=1)
    trainer.fit(model := Net("lstm", 0.3), batches())
    lr_find(trainer, model, batches(), max_lr=0.1, steps=14)
    trainer.max_epochs = 2
    trainer.fit(model, batches())
    assert torch.equal(weights(model), plain(Net("lstm", 0.3), batches(), epochs=2)[0])


def test_a_validation_that_draws_nothing_changes_no_mask_of_an_rnn_outside_the_model():
    def run(val):
        model, outside = Net("linear"), Net("lstm", 0.3).cuda().requires_grad_(False)
        model.hidden = lambda x: model.body(outside.body(x) if model.training else x)
        return fitted(model, batches(), [], val, max_epochs=2)[0]

    assert torch.equal(run(batches(2)), run(None))
