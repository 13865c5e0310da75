"""Generated training runs, and a plain-PyTorch model of what each should do."""

import dataclasses
import math

import torch
from hypothesis import strategies as st
from torch import nn

from support import counting


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: int
    weight: float | None  # None: the step returns a bare loss
    fate: str  # "trains", "skipped" (the step returns None) or "overflows"


@dataclasses.dataclass(frozen=True)
class Run:
    batches: tuple[Batch, ...]
    sized: bool
    epochs: int
    schedule: dict[int, int]
    optimizers: tuple[str, ...]
    separate: bool  # each optimizer has its own loss
    guard: str | None  # the plugin that turns an overflow into a skip
    clip: bool
    limit: int | None
    max_steps: int | None
    validate_every: int | None


@st.composite
def runs(draw):
    count = draw(st.integers(1, 3))
    separate = draw(st.booleans())
    kinds = ["sgd", "adam", "lbfgs"] if separate or count == 1 else ["sgd", "adam"]
    optimizers = tuple(draw(st.sampled_from(kinds)) for _ in range(count))
    guard = draw(st.sampled_from([None, "skip"] + ([] if "lbfgs" in optimizers else ["fp16"])))
    batch = st.builds(
        Batch,
        st.integers(1, 4),
        st.sampled_from([None, None, 0, 0.5, 1, 3, 40]),
        st.sampled_from(["trains"] * 5 + ["skipped"] + ["overflows"] * (guard is not None)),
    )
    return Run(
        batches=tuple(draw(st.lists(batch, min_size=1, max_size=8))),
        sized=draw(st.booleans()),
        epochs=draw(st.integers(1, 3)),
        schedule=draw(st.dictionaries(st.integers(0, 2), st.integers(1, 4), min_size=1)),
        optimizers=optimizers,
        separate=separate,
        guard=guard,
        # Clipped gradients ruin LBFGS's curvature estimate, and it then diverges chaotically.
        clip=draw(st.booleans()) and "lbfgs" not in optimizers,
        limit=draw(st.none() | st.integers(1, 8)),
        max_steps=draw(st.none() | st.integers(1, 10)),
        validate_every=draw(st.none() | st.integers(1, 3)),
    )


def tensors(index, rows):
    x = torch.randn(rows, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(index))
    return x[:, :3], x[:, 3]


def weights():
    return nn.ParameterList(torch.full((3,), n / 4, dtype=torch.float64) for n in (1, 2, 3))


def row_losses(w, x, y):
    # The ridge keeps the problem well conditioned, so that LBFGS does not magnify rounding.
    return (x @ w[0] + (x @ w[1]).tanh() + x @ w[2] / 2 - y).square() / 8 + sum(
        p @ p for p in w
    ) / 2


class FreshLBFGS(torch.optim.LBFGS):
    """Forgets its history between steps.

    Curvature taken across two different windows is noise. It sends the plain loop itself far off,
    where rounding errors grow without bound and no comparison means anything.
    """

    def step(self, closure):
        self.state.clear()
        return super().step(closure)


def configure(run, w):
    build = {
        "sgd": lambda p: counting(torch.optim.SGD)(p, lr=0.05, momentum=0.5),
        "adam": lambda p: counting(torch.optim.Adam)(p, lr=0.05, eps=1e-4),
        "lbfgs": lambda p: counting(FreshLBFGS)(p, lr=0.2, max_iter=2, max_eval=9, history_size=1),
    }
    count = len(run.optimizers)
    optimizers = [build[kind](list(w)[n::count]) for n, kind in enumerate(run.optimizers)]
    return optimizers, [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in optimizers]


def windows(run):
    """Yield the batch indices of each window, going by arithmetic alone."""
    length = min(len(run.batches), run.limit or math.inf)
    factor = 1
    for epoch in range(run.epochs):
        factor = run.schedule.get(epoch, factor)
        for start in range(0, length, factor):
            yield range(start, min(start + factor, length))


def weight_of(batch):
    return 0 if batch.fate == "skipped" else 1 if batch.weight is None else batch.weight


class Expected:
    """The plain loop, which trains on each window as one large batch."""

    def __init__(self, run, window_limit=math.inf, plan=None):
        self.run, self.w = run, weights()
        self.optimizers, self.schedulers = configure(run, self.w)
        self.windows, self.steps, self.replays = [], 0, 0
        for window in plan or windows(run):
            if self.steps == run.max_steps or len(self.windows) == window_limit:
                break
            self.windows.append(window)
            used = [index for index in window if weight_of(run.batches[index])]
            if used and all(run.batches[index].fate == "trains" for index in used):
                self.steps += 1
                self.update(used)

    def update(self, used):
        batches = [self.run.batches[index] for index in used]
        parts = [tensors(index, batch.rows) for index, batch in zip(used, batches, strict=True)]
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))
        shares = torch.tensor(
            [weight_of(b) / b.rows for b in batches for _ in range(b.rows)], dtype=x.dtype
        )
        groups = [[o] for o in self.optimizers] if self.run.separate else [self.optimizers]
        for first, *others in groups:
            own = [p for o in (first, *others) for p in o.param_groups[0]["params"]]

            def closure(own=own):
                self.replays += 1
                self.w.zero_grad()
                loss = row_losses(self.w, x, y) @ shares / shares.sum()
                loss.backward()
                if self.run.clip:
                    nn.utils.clip_grad_norm_(own, 2.0)
                return loss.detach()

            self.replays -= 1
            first.step(closure)
            for optimizer in others:
                optimizer.step()
        for scheduler in self.schedulers:
            scheduler.step()
