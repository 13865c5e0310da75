"""The host runs far ahead of a busy GPU, and nothing is read early or overwritten."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from on_gpu.layers import Net, batches, fitted, plain, weights
from support import Scalar
from trainbus_checkpoint import Checkpoint, load_weights

pytestmark = pytest.mark.cuda


def keep_busy():
    torch.cuda._sleep(20_000_000)  # noqa: SLF001 (it spins for about 10 ms)


class Slow(Net):
    def loss(self, batch):
        keep_busy()
        return super().loss(batch)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_batches_and_logged_values_arrive_whole(pinned, workers):
    rows = TensorDataset(*batches(1, 640)[0])
    found, losses = fitted(
        Slow("linear"), DataLoader(rows, 16, pin_memory=pinned, num_workers=workers)
    )
    expected, own = plain(Net("linear"), list(DataLoader(rows, 16)))
    assert torch.equal(found, expected)
    assert losses == own


@pytest.mark.parametrize("form", ["tensor", "own to"])
@pytest.mark.parametrize("pinned", [False, True])
def test_data_may_fill_one_buffer_again_and_again(pinned, form):
    class Wrapped:
        def to(self, device, non_blocking=False):
            return buffer.to(device, non_blocking=non_blocking)

    class Last(Scalar):
        def training_step(self, batch):
            keep_busy()
            return self.w * batch[-1]

    def data():
        for number in range(20):
            buffer[-1] = number
            yield buffer if form == "tensor" else Wrapped()

    buffer, model = torch.zeros(2**25, pin_memory=pinned), Last()
    tb.Trainer(device="cuda", max_epochs=1).fit(model, data())
    assert -model.w.item() == sum(range(20))


def test_a_background_checkpoint_has_the_weights_of_its_step(tmp_path):
    saving = Checkpoint(tmp_path, every_steps=2, keep=None, background=True)
    fitted(Slow("linear"), batches(7), [saving])
    load_weights(found := Net("linear"), min(tmp_path.glob("*.ckpt")))
    assert torch.equal(weights(found), plain(Net("linear"), batches(7)[:2])[0])


def test_predictions_arrive_whole():
    class Doubling(torch.nn.Module):
        def forward(self, batch):
            keep_busy()
            return batch * 2

    data = list(torch.randn(8, 2**20))
    found = tb.Trainer(device="cuda").predict(Doubling(), data)
    assert torch.equal(torch.stack(found), torch.stack(data) * 2)
