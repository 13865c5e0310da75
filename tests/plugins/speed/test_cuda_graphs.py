"""A CUDA graph returns the same memory from each call. This backend does that on the CPU."""

import torch

import trainbus as tb
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch
from trainbus_speed import Compile


def reusing(graph, _inputs, options):
    memory = {}

    def kept(at, value):
        if not torch.is_tensor(value) or value.requires_grad:
            return value
        return memory.setdefault((at, value.shape), value.clone()).copy_(value)

    return lambda *given: [kept(*each) for each in enumerate(graph(*given))]


def trainer_with(*plugins):
    graphs = Compile(evaluation=True, backend=reusing, options={"triton.cudagraphs": True})
    return tb.Trainer([*plugins, graphs], max_epochs=1)


class Model(tb.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        self.log("mean", batch.mean(), on_step=False, on_epoch=True)
        return {"loss": (batch * self.weight).mean(), "twice": batch * 2}

    def validation_step(self, batch):
        self.log("mean", batch.mean())

    def predict_step(self, batch):
        return batch * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_each_batch_of_a_window_keeps_its_own_output_and_logged_value():
    trainer, outputs = trainer_with(Accumulate(2), MicroBatch("auto")), []
    trainer.on("batch_end")(lambda output: outputs.append(output["twice"]))
    metrics = trainer.fit(Model(), [torch.full((1, 1), value) for value in (1.0, 4.0)])
    assert (metrics["mean"], [each.item() for each in outputs]) == (2.5, [2, 8])


def test_each_pass_of_an_evaluation_keeps_its_own_rows():
    rows = torch.arange(12.0)[:, None]
    assert torch.equal(trainer_with(MicroBatch(4)).predict(Model(), [rows])[0], rows * 2)
    assert trainer_with(MicroBatch(4)).validate(Model(), [rows])["mean"] == 5.5
