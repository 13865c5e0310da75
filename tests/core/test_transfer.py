import collections
import dataclasses
import types

import pytest
import torch
from torch import nn

import trainbus as tb

Pair = collections.namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: object
    label: str
    derived: object = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "derived", torch.ones(1))


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


CONTAINERS = {
    "tuple": (lambda x: (x, "a"), lambda b: b[0]),
    "list": (lambda x: [None, x], lambda b: b[1]),
    "named tuple": (lambda x: Pair(x, "a"), lambda b: b.x),
    "dict": (lambda x: {"x": x, "n": 1}, lambda b: b["x"]),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda b: b["x"]),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda b: b["x"]),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
    "dataclass": (lambda x: Sample(x, "a"), lambda b: b.x),
    "object with to": (Graph, lambda b: b.x),
    "packed": (lambda x: nn.utils.rnn.pack_sequence([x]), lambda b: b.data),
    "nested": (lambda x: [{"a": Pair(Sample((x,), ""), "")}], lambda b: b[0]["a"].x.x[0]),
}


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_batch_moves_in_a_container_of_its_own_type_and_the_original_stays(kind, device):
    build, pick = CONTAINERS[kind]
    batch = build(torch.ones(2))
    moved = tb.Trainer(device=device).hook.transfer_batch(batch=batch, batch_idx=0)
    assert type(moved) is type(batch)
    assert (pick(moved).device.type, pick(batch).device.type) == (device, "cpu")


def test_a_dataclass_field_outside_init_moves_too():
    moved = tb.Trainer(device="meta").hook.transfer_batch(batch=Sample(1, "a"), batch_idx=0)
    assert (moved.derived.device.type, moved.label) == ("meta", "a")


@pytest.mark.parametrize(("device", "expected"), [("cuda", True), ("cpu", False), ("mps", False)])
def test_only_a_copy_to_cuda_is_asynchronous(device, expected):
    class Spy(torch.Tensor):
        def to(self, device, non_blocking):
            return non_blocking

    trainer = tb.Trainer()
    trainer.device = torch.device(device)
    assert trainer.hook.transfer_batch(
        batch=[torch.ones(1, device="meta").as_subclass(Spy)], batch_idx=0
    ) == [expected]
