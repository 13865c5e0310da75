"""`around=`: a loss that couples rows gets the whole batch's update."""

import copy

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import trainbus as tb
from trainbus.testing import check_resume
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch, Regroup
from trainbus_distributed import DDP
from trainbus_lrfind import AutoLR
from trainbus_precision import Precision
from trainbus_speed import Compile


class Encoder(nn.Module):
    def __init__(self, words=20, dropout=0.0, pooled=True):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(words, 8), nn.Linear(8, 4)
        self.dropout, self.pooled, self.shapes = nn.Dropout(dropout), pooled, []

    def forward(self, input_ids, attention_mask):
        self.shapes.append(input_ids.shape)
        hidden = self.dropout(self.linear(self.embedding(input_ids)).tanh())
        return pool(hidden, attention_mask) if self.pooled else hidden


def pool(hidden, mask):
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def side(lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1, 20, mask.shape) * mask, "attention_mask": mask.long()}


def ranking(embed):
    def step(model, batch):
        queries, passages = (embed(model, part) for part in batch)
        return F.cross_entropy(queries @ passages.T, torch.arange(len(queries)))

    return step


def fit(model, data, step, plugins):
    trainer = tb.Trainer(plugins, max_epochs=1, device="cpu")
    trainer.provide("training_step")(step)
    trainer.fit(model, data, optimizers=torch.optim.SGD(model.parameters(), 0.5))
    return trainer


def assert_plain_update(model, data, step, plugins, window=1):
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for start in range(0, len(data), window):
        batches = data[start : start + window]
        optimizer.zero_grad()
        (sum(step(plain, batch) for batch in batches) / len(batches)).backward()
        optimizer.step()
    fit(model, data, step, [*plugins, Accumulate(window)])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-10)


BY_KEYWORDS = ranking(lambda model, part: model(**part))
LENGTHS = [9, 2, 1, 12, 3, 3, 7, 2]
CUTS = {
    "regroup": lambda m, n: [Regroup(around=m, pass_cost=n)],
    "tokens": lambda m, n: [Regroup(around=m, pass_cost=1, max_tokens=8 * n)],
    "rows": lambda m, n: [MicroBatch(n, around=m)],
    "both": lambda m, n: [MicroBatch(n, around=m), Regroup(around="", pass_cost=0)],
}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 12), min_size=2, max_size=9), min_size=1, max_size=3),
    st.sampled_from(list(CUTS)),
    st.integers(1, 5),
    st.integers(1, 2),
    st.booleans(),
)
def test_any_cut_gives_the_float64_loops_weights(batches, cut, size, window, pooled):
    torch.manual_seed(0)
    model = Encoder(pooled=pooled).double()
    outside = ranking(lambda model, part: pool(model(**part), part["attention_mask"]))
    data = [(side(lengths), side(lengths[::-1])) for lengths in batches]
    step = BY_KEYWORDS if pooled else outside
    assert_plain_update(model, data, step, CUTS[cut](model, size), window)


@pytest.mark.parametrize("cut", CUTS)
def test_a_transformers_model_with_a_large_embedding(cut):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    none = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=20_000, intermediate_size=16, **sizes, **none)
    model = transformers.BertModel(config).double()
    step = ranking(lambda m, part: pool(m(**part).last_hidden_state, part["attention_mask"]))
    assert_plain_update(model, [(side(LENGTHS), side(LENGTHS))] * 2, step, CUTS[cut](model, 3))
    assert "forward" not in vars(model)


@pytest.mark.parametrize("by_numpy", [False, True])
def test_passes_that_are_computed_again_have_the_same_dropout(by_numpy):
    def train(tokens):
        tb.seed_everything(0)
        model = Encoder(dropout=0.5)
        if by_numpy:  # The check would refuse this.
            model.dropout.forward = lambda x: x * torch.tensor(np.random.rand())  # noqa: NPY002
        plugin = Regroup(around=model, pass_cost=0, max_tokens=tokens, check=not by_numpy)
        fit(model, [(side([12, 6, 6, 4, 4, 4]),) * 2] * 3, BY_KEYWORDS, [plugin])
        return model

    kept, again = train(None), train(24)
    assert len(again.shapes) > len(kept.shapes)
    torch.testing.assert_close(again.state_dict(), kept.state_dict())


def test_the_limit_bounds_each_pass_and_what_is_held_for_backward():
    model, held = Encoder(), []

    def step(model, batch):
        held.append(0)

        def count(tensor):
            held[-1] += tensor.numel() * (tensor.ndim == 3 and tensor.is_floating_point())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            return BY_KEYWORDS(model, batch)

    data = [(side([6] * 64), side([6] * 64))] * 2
    fit(model, data, step, [MicroBatch(4, around=model)])
    assert max(rows for rows, _ in model.shapes) == 4
    assert held[1] == 4 * 6 * 4


def test_a_step_that_reads_the_trimmed_padding_is_refused_before_the_update():
    model = Encoder(pooled=False)
    before = copy.deepcopy(model.state_dict())
    step = ranking(lambda model, part: model(**part).mean(1))
    with pytest.raises(tb.ConfigurationError, match="depends on the padding"):
        fit(model, [(side(LENGTHS),) * 2], step, [Regroup(around=model, pass_cost=0)])
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("in_values", [True, False])
def test_a_module_that_couples_rows_is_refused(in_values):
    class Centred(Encoder):
        def forward(self, **batch):
            rows = super().forward(**batch)
            mean = rows.mean(0)
            return rows - (mean if in_values else mean - mean.detach())

    model = Centred()
    with pytest.raises(tb.ConfigurationError, match="treat each row alone"):
        fit(model, [(side(LENGTHS),) * 2], BY_KEYWORDS, [MicroBatch(4, around=model)])


def test_a_module_that_adds_to_its_mapping_returns_its_inputs_as_they_came():
    class Adding(Encoder):
        def forward(self, features):
            features["rows"] = super().forward(features["input_ids"], features["attention_mask"])
            return features

    def embed(model, part):
        output = model({**part, "input_ids": part["input_ids"] + (1 - part["attention_mask"])})
        return output["rows"] * output["input_ids"].double().mean(1, keepdim=True) / 9

    model = Adding().double()
    assert_plain_update(model, [(side(LENGTHS),) * 2] * 2, ranking(embed), CUTS["tokens"](model, 3))


@pytest.mark.parametrize("pooled", [True, False])
def test_predictions_are_the_uncut_ones(pooled):
    model, batch = Encoder(pooled=pooled), side(LENGTHS)
    trainer = tb.Trainer([Regroup(around=model, pass_cost=0, max_tokens=24)], device="cpu")
    trainer.provide("predict_step")(lambda model, batch: model(**batch))
    (found,) = trainer.predict(model, [batch])
    assert max(rows * width for rows, width in model.shapes[-3:]) <= 24
    torch.testing.assert_close(found, model(**batch))


def test_auto_halves_the_passes_inside_the_module():
    class Tight(Encoder):
        def forward(self, input_ids, attention_mask):
            if self.limited and len(input_ids) > 3:
                raise torch.OutOfMemoryError
            return super().forward(input_ids, attention_mask)

        @property
        def limited(self):
            return self is model

    model = Tight().double()
    plugin = MicroBatch(around=model)
    assert_plain_update(model, [(side(LENGTHS),) * 2] * 2, BY_KEYWORDS, [plugin])
    assert plugin.size == 2


def test_wrong_set_ups_are_named():
    model, data = Encoder(), [(side(LENGTHS),) * 2]
    with pytest.raises(tb.ConfigurationError, match=r"no module 'body'.*'linear'"):
        fit(model, data, BY_KEYWORDS, [Regroup(around="body")])
    with pytest.raises(tb.ConfigurationError, match="the same `around`"):
        fit(model, data, BY_KEYWORDS, [Regroup(around=model), MicroBatch(2)])
    with pytest.raises(tb.ConfigurationError, match="needs `around`"):
        Regroup(max_tokens=9)
    with pytest.raises(tb.ConfigurationError, match="around=module"):
        fit(model, data, BY_KEYWORDS, [MicroBatch(2)])


def test_auto_turns_on_activation_checkpointing_when_one_row_does_not_fit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, intermediate_size=8, use_cache=False, **sizes)
    model = transformers.LlamaModel(config)
    plain, data = copy.deepcopy(model), [torch.randint(20, (2, 5))] * 2

    def step(model, batch):
        if model is not plain and not model.layers[0].gradient_checkpointing:
            raise torch.OutOfMemoryError
        return model(batch).last_hidden_state[..., 0].square().mean()

    fit(plain, data, step, [])
    trainer = fit(model, data, step, [MicroBatch()])
    assert trainer.plugins["micro-batch"].state_dict() == {"found": 1, "recomputes": True}
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


def test_two_ranks_give_the_plain_loops_weights(pair):
    model, data = Encoder(words=40_000).double(), [(side(LENGTHS), side(LENGTHS)) for _ in range(4)]

    def run(rank):
        own = copy.deepcopy(model)
        fit(own, data[rank::2], BY_KEYWORDS, [DDP(), *CUTS["both"](own, 3)])
        return own.state_dict()

    results = pair(run)
    assert_plain_update(model, data, BY_KEYWORDS, [], window=2)
    torch.testing.assert_close(list(results), [model.state_dict()] * 2)


@pytest.mark.parametrize(
    "other",
    [
        lambda: Precision("bf16"),
        lambda: AutoLR(steps=20),
        pytest.param(lambda: Compile(backend="eager"), marks=pytest.mark.slow),
    ],
    ids=["precision", "finder", "compile"],
)
@pytest.mark.filterwarnings("ignore:The loss was still falling")
def test_other_plugins_give_what_they_give_uncut(other):
    def train(*plugins):
        torch.manual_seed(0)
        fit(model := Encoder(), [(side(LENGTHS),) * 2] * 2, BY_KEYWORDS, [other(), *plugins])
        return model.state_dict()

    found = train(Regroup(around="", pass_cost=0, max_tokens=24))
    torch.testing.assert_close(found, train(), rtol=0, atol=2e-2)


def test_a_resume_with_dropout_is_exact():
    def build():
        torch.manual_seed(0)
        model, data = Encoder(dropout=0.3), [(side(LENGTHS), side(LENGTHS)) for _ in range(3)]
        model.forward = model.forward  # The plugin must leave such an attribute in place.
        trainer = tb.Trainer([Regroup(around=model, pass_cost=0, max_tokens=24)], max_epochs=2)
        trainer.provide("training_step")(BY_KEYWORDS)
        trainer.provide("configure_optimizers")(lambda: torch.optim.Adam(model.parameters()))
        return trainer, model, data

    check_resume(build, at_steps=[2, 3])


@pytest.mark.parametrize(("cut", "expected"), [(Regroup, False), (MicroBatch, True)])
def test_cudnns_attention_is_off_only_while_the_widths_change(cut, expected):
    model, seen = Encoder(), set()
    model.linear.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    fit(model, [(side(LENGTHS),) * 2], BY_KEYWORDS, [cut(around=model)])
    assert seen == {expected}
    assert torch.backends.cuda.cudnn_sdp_enabled()
