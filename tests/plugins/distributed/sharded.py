"""Models, strategies and plain loops for the tests of ZeRO, FSDP and DeepSpeed."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import trainbus as tb
from support import dataset
from trainbus_deepspeed import DeepSpeed
from trainbus_distributed import FSDP, ZeRO


@dataclasses.dataclass(frozen=True)
class Kind:
    name: str
    stage: int | None = None

    @property
    def dtype(self):
        return torch.float32 if self.stage else torch.float64

    def __call__(self, config=None, **options):
        if self.stage:
            # Or stage 3 would keep these small parameters whole.
            zero = {"stage3_param_persistence_threshold": 0} if self.stage == 3 else {}
            config = {"zero_optimization": zero, **(config or {})}
            return DeepSpeed(stage=self.stage, config=config, timeout=60, **options)
        if self.name == "zero":
            return ZeRO(timeout=60, **options)
        return FSDP(**{"wrap": nn.Linear, "timeout": 60, **options})

    def assert_close(self, results, model, tolerance=None):
        for weights in results:
            torch.testing.assert_close(
                weights,
                whole(model),
                rtol=0,
                atol=tolerance or (1e-5 if self.stage else 1e-8),
            )


ZERO, FULLY = Kind("zero"), Kind("fsdp")
STAGES = [Kind("deepspeed", stage) for stage in (1, 2, 3)]


def each(*kinds):
    marks = {True: pytest.mark.deepspeed, False: ()}
    return pytest.mark.parametrize(
        "kind",
        [pytest.param(k, id=f"{k.name}{k.stage or ''}", marks=marks[bool(k.stage)]) for k in kinds],
    )


def adamw(parameters):
    # With a tiny epsilon Adam would hide a wrongly scaled gradient.
    return torch.optim.AdamW(parameters, lr=0.05, eps=0.1)


class Model(tb.Module):
    """Its steps call submodules directly, and use a parameter of its own."""

    def __init__(self, dtype=torch.float64, configure=adamw, middle=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 7), middle(), nn.Linear(7, 5), nn.Tanh())
        self.head, self.gain = nn.Linear(5, 1), nn.Parameter(torch.ones(1))
        self._configure = configure
        self.to(dtype)

    def loss(self, batch):
        return F.mse_loss(self.predict_step(batch), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def predict_step(self, batch):
        return self.head(self.body(batch[0])) * self.gain

    def configure_optimizers(self):
        return self._configure(self.parameters())


def rows(count, dtype):
    return TensorDataset(*(part.to(dtype) for part in dataset(count).tensors))


def split(sizes, dtype):
    x, y = rows(sum(sizes), dtype).tensors
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def joined(batches):
    return tuple(torch.cat(column) for column in zip(*batches, strict=True))


def plain(model, batches, clip=None, after_step=lambda: None):
    optimizer = model.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        model.loss(batch).backward()
        if clip:
            clip(model.parameters())
        optimizer.step()
        after_step()
    return model


def whole(model):
    """Return plain copies of the parameters. Where they are sharded, every rank must call it."""
    copies = {}
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "ds_id"):
            import deepspeed  # noqa: PLC0415

            with deepspeed.zero.GatheredParameters(parameter):
                copies[name] = parameter.detach().clone()
        else:
            copies[name] = getattr(parameter, "full_tensor", parameter.clone)().detach()
    return copies


def refusal(function, *arguments, **options):
    with pytest.raises(tb.ConfigurationError) as raised:
        function(*arguments, **options)
    return str(raised.value)
