"""MiniLM on pairs with in-batch negatives, as ratios to a plain loop within one run.

The engines take turns after each update. An update is the tokenizing, the forward and backward
passes, and a step of SGD. The first has the set-up and the check, and is shown apart.
"""

import argparse
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch import Tensor, nn
from torch.nn import functional as F

import trainbus as tb
from text_jobs import MOST_TOKENS, fortunes
from trainbus_batching import Regroup
from turns import Turns, in_turns

Pairs = tuple[list[str], list[str]]


class Encoder(nn.Module):
    def __init__(self, peer: Any) -> None:
        super().__init__()
        self.bert, self.tokenizer = peer[0].auto_model, peer.tokenizer

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        mask = batch["attention_mask"][..., None]
        return F.normalize((self.bert(**batch)[0] * mask).sum(1) / mask.sum(1))

    def tokens(self, texts: list[str]) -> dict[str, Tensor]:
        options = {"truncation": True, "max_length": MOST_TOKENS, "return_tensors": "pt"}
        return dict(self.tokenizer(texts, padding=True, **options))

    def loss(self, pairs: Pairs) -> Tensor:
        queries, passages = (self(self.tokens(column)) for column in pairs)
        return F.cross_entropy(20 * queries @ passages.T, torch.arange(len(queries)))


def loop(peer: Any, data: Sequence[Pairs], turns: Turns, loss: Callable[[Pairs], Tensor]) -> None:
    optimizer = torch.optim.SGD(peer.parameters(), 0.01)
    for pairs in data:
        loss(pairs).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        turns.give_way()


def plain(peer: Any, data: Sequence[Pairs], turns: Turns) -> None:
    loop(peer, data, turns, Encoder(peer).loss)


def theirs(peer: Any, data: Sequence[Pairs], turns: Turns, rows: int | None, sort: bool) -> None:
    criterion: Any = losses.MultipleNegativesRankingLoss(peer)
    if rows is not None:
        criterion = losses.CachedMultipleNegativesRankingLoss(peer, mini_batch_size=rows)

    def loss(pairs: Pairs) -> Any:
        order = sorted(range(len(pairs[1])), key=lambda at: len(pairs[1][at]) * sort)
        return criterion([peer.preprocess([side[at] for at in order]) for side in pairs], None)

    loop(peer, data, turns, loss)


def ours(peer: Any, data: Sequence[Pairs], turns: Turns, tokens: int | None) -> None:
    model = Encoder(peer)
    plugin = Regroup(around=model, max_tokens=tokens)
    trainer = tb.Trainer([plugin], max_epochs=1, device="cpu", disable=["progress"])
    trainer.provide("training_step")(lambda batch: model.loss(data[batch]))
    trainer.on("step_end")(lambda: turns.give_way())  # noqa: PLW0108
    trainer.fit(model, range(len(data)), optimizers=torch.optim.SGD(model.parameters(), 0.01))


ENGINES: dict[str, Callable[[Any, Sequence[Pairs], Turns], None]] = {
    "plain": plain,
    "their loss": functools.partial(theirs, rows=None, sort=False),
    "cached, 8": functools.partial(theirs, rows=8, sort=False),
    "cached, 8, sorted": functools.partial(theirs, rows=8, sort=True),
    "around": functools.partial(ours, tokens=None),
    "around, 1024": functools.partial(ours, tokens=1024),
}


def run(engine: str, peer: Any, data: Sequence[Pairs], turns: Turns) -> None:
    peer[0].auto_model.encoder.register_forward_hook(lambda *_: turns.note_memory())
    # A pass that is computed again stops before its end.
    last = peer[0].auto_model.encoder.layer[-1].intermediate
    last.register_forward_hook(lambda *_: turns.note_memory() if turns.seconds else None)
    ENGINES[engine](peer, data, turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    first = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train()
    first.max_seq_length = MOST_TOKENS
    for module in first.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    texts, size = [text for text, _ in fortunes()], options.pairs
    passages = [texts[at * size : (at + 1) * size] for at in range(options.turns)]
    data = [([" ".join(text.split()[:8]) for text in rows], rows) for rows in passages]
    peers = {name: copy.deepcopy(first) for name in ("plain", *options.engines)}
    loops = {name: functools.partial(run, name, peer, data) for name, peer in peers.items()}
    clocks = in_turns(loops, torch.device("cpu"))
    masks = [Encoder(first).tokens(side)["attention_mask"] for pairs in data[1:] for side in pairs]
    limit = sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
    usual, flat = clocks["plain"].seconds, nn.utils.parameters_to_vector
    print(f"The plain loop takes {sum(usual[1:]) / len(usual[1:]):.2f} s; the limit is {limit:.2f}")
    expected = flat(peers["plain"].parameters()).detach()
    moved = (expected - flat(first.parameters()).detach()).norm()
    for name, clock in clocks.items():
        gap = (flat(peers[name].parameters()).detach() - expected).norm() / moved
        print(
            f"  {name:<20}{sum(clock.seconds[1:]) / sum(usual[1:]):.2f}, first turn "
            f"{clock.seconds[0] / usual[0]:.2f}, {clock.peak_bytes / 2**20:.0f} MiB, gap {gap:.1e}"
        )


if __name__ == "__main__":
    main()
