"""The loop's properties when the batches are dealt out unevenly over real processes."""

import dataclasses

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from properties.checks import check_trackers, check_updates, check_weights, check_zeroings
from properties.runs import Expected, runs, windows
from properties.subject import Subject
from trainbus_distributed import DDP


def merged_windows(run, shares):
    """Each window of the whole job holds every rank's window at that place in the epoch."""
    for epoch in range(run.epochs):
        own = []
        for share in shares:
            local = dataclasses.replace(run, batches=tuple(share))
            before = len(list(windows(dataclasses.replace(local, epochs=epoch))))
            spans = list(windows(dataclasses.replace(local, epochs=epoch + 1)))[before:]
            own.append([[share[at] for at in span] for span in spans])
        for place in range(max(map(len, own))):
            yield [index for rank in own if place < len(rank) for index in rank[place]]


@pytest.mark.parametrize("size", [2, 3])
# No shrinking: each failure costs a new group of processes.
@settings(
    max_examples=settings().max_examples // 4, phases=[Phase.generate], report_multiple_bugs=False
)
@given(
    run=runs(),
    owners=st.lists(st.integers(0, 5), min_size=8, max_size=8),
    order=st.integers(0, 999),
)
def test_ranks_with_uneven_shares_do_what_the_plain_loop_does(groups, size, run, owners, order):
    shares = [
        [n for n in range(len(run.batches)) if owners[n] % size == rank] for rank in range(size)
    ]

    def train(rank):
        subject = Subject(run, order, [DDP()], indices=shares[rank])
        subject.fit()
        expected = Expected(run, plan=merged_windows(run, shares))
        for check in (check_zeroings, check_updates, check_weights):
            check(subject, expected)
        check_trackers(subject)
        mine = sum(index in shares[rank] for window in expected.windows for index in window)
        assert sum(event[0] == "batch_end" for event in subject.events) == mine
        return [p.detach() for p in subject.model.w]

    first, *others = groups[size](train)
    assert all(all(map(torch.equal, first, other)) for other in others)
