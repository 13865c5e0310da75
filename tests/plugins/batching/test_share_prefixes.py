"""SharePrefixes against the plain loop."""

import copy
import functools
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trainbus as tb
from plugins.batching import tries
from plugins.batching.tries import batches_of, fit, gap, model_of, plain, rows_of
from support import Killed
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch, Regroup, SharePrefixes, _paths
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP, FSDP
from trainbus_huggingface import HuggingFace, log_probs
from trainbus_precision import Precision
from trainbus_speed import Compile

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*fan_in_fan_out")
built = functools.cache(model_of)


def distinct_beginnings(rows):
    return len({tuple(ids[: at + 1]) for ids, _ in rows for at in range(len(ids))})


@st.composite
def random_tries(draw):
    """Each row continues some beginning of an earlier one, so some are equal or inside others."""
    rows = []
    for _ in range(draw(st.integers(1, 9))):
        start = draw(st.sampled_from([ids for ids, _ in rows] or [[]]))
        ids = start[: draw(st.integers(0, len(start)))] + draw(
            st.lists(st.integers(0, 5), max_size=9)
        )
        ids += [2] * (2 - len(ids))
        rows.append((ids, draw(st.integers(1, len(ids) - 1))))
    return rows


@settings(max_examples=settings().max_examples // 2)
@given(
    rows=random_tries(),
    kind=st.sampled_from(sorted(tries.KINDS)),
    size=st.integers(1, 5),
    window=st.integers(1, 3),
    left=st.booleans(),
    own_step=st.booleans(),
    beside=st.sampled_from([tuple, lambda: [Regroup(pass_cost=1)], lambda: [MicroBatch(2)]]),
)
def test_any_trie_gives_the_plain_loops_weights(rows, kind, size, window, left, own_step, beside):
    start, batches = built(kind), batches_of(rows, size, left=left)
    plugins = [SharePrefixes(), Accumulate(window), *([] if left else beside())]
    plugins += [] if own_step else [HuggingFace()]
    found, _ = fit(start, batches, plugins, tries.tokens if own_step else None)
    assert gap(found, plain(start, batches, window), start) < 1e-3


def test_each_shared_token_of_a_batch_is_computed_once():
    rows = rows_of(6)
    _, sizes = fit(built(), batches_of(rows, 6), [SharePrefixes()])
    assert sizes == [distinct_beginnings(rows)]


def test_related_rows_of_a_window_are_brought_together():
    rows = rows_of(12, prompts=3, prefix=200)
    batches = batches_of(rows, 3) * 2  # No batch has two rows of one prompt.
    found, sizes = fit(built(), batches, [HuggingFace(), SharePrefixes(), Accumulate(4)], None)
    assert distinct_beginnings(rows) in np.cumsum(sizes[::-1])
    assert max(sizes) <= max(batch["input_ids"].numel() for batch in batches)
    assert gap(found, plain(built(), batches, 4), built()) < 1e-4


class Peak(TorchDispatchMode):
    """The most bytes in new tensors. It begins after the checks, which run plain passes."""

    most = 0
    sizes = None

    def step_end(self, trainer):
        if trainer.progress.step == 2:
            self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if self.sizes is not None and storage.data_ptr() not in self.sizes:
                self.sizes[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage.data_ptr(), None)
                self.most = max(self.most, sum(self.sizes.values()))
        return result


def peak_bytes(model, batches, plugins, step):
    with Peak() as peak:
        fit(model, batches, [*plugins, peak], step)
    return peak.most


@pytest.mark.parametrize("own_step", [False, True])
@pytest.mark.parametrize("words", [40, 4000])
def test_no_pass_holds_more_than_the_plain_loops(own_step, words):
    model, batches = built(vocab_size=words), batches_of(rows_of(16, 1, 150), 2) * 3
    plugins = [SharePrefixes(), Accumulate(8), *([] if own_step else [HuggingFace()])]
    found = peak_bytes(model, batches, plugins, tries.tokens if own_step else None)
    assert 0 < found <= peak_bytes(model, batches, [Accumulate(8)], tries.tokens)


@pytest.mark.parametrize("score", [tries.scores, lambda *given: log_probs(*given).sum(1)])
def test_a_preference_loss_keeps_its_pairs_and_its_reference_shares_too(score):
    start, reference, seen = built(), model_of(initializer_range=0.2).eval(), []
    pairs = [
        rows_of(2, 1, 60, seed=seed % 2)[:1] + rows_of(4, 1, 60, seed % 2)[3:] for seed in range(8)
    ]
    batches = batches_of([row for pair in pairs for row in pair], 4)
    expected = plain(start, batches, 2, tries.preference(reference))
    reference.get_input_embeddings().register_forward_hook(
        lambda _, i, __: seen.append(i[0].numel())
    )
    plugins = [SharePrefixes(reference), Accumulate(2)]
    found, sizes = fit(start, batches, plugins, tries.preference(reference, score))
    assert gap(found, expected, start) < 1e-4
    assert sizes[-1] == seen[-1] == distinct_beginnings(pairs[-2] + pairs[-1])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_lora_and_activation_checkpointing(lora, checkpointing):
    start = tries.with_lora(model_of("window")) if lora else model_of("window")
    batches = batches_of(rows_of(8), 4)
    plugins = [HuggingFace(activation_checkpointing=checkpointing), SharePrefixes()]
    found, sizes = fit(start, batches, plugins, None)
    assert gap(found, plain(start, batches, 1), start) < 1e-4
    assert sizes[0] == distinct_beginnings(rows_of(4))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_as_close_to_float32_as_without_sharing(precision):
    start, batches = built(initializer_range=0.05), batches_of(rows_of(8), 4)
    expected = plain(start, batches, 1)
    usual, _ = fit(start, batches, [Precision(precision)])
    found, sizes = fit(start, batches, [Precision(precision), SharePrefixes()])
    assert gap(found, expected, start) < 2 * gap(usual, expected, start) < 0.1
    assert sizes[0] == distinct_beginnings(rows_of(4))


def test_evaluation_is_shared_and_predictions_are_not():
    model, rows, seen = model_of().eval(), rows_of(6), []
    batch = tries.collate(rows)
    expected = model(**batch)
    model.get_input_embeddings().register_forward_hook(lambda _, i, __: seen.append(i[0].numel()))
    trainer = tb.Trainer([HuggingFace(), SharePrefixes()], device="cpu")
    assert trainer.validate(model, [batch] * 2)["val_loss"] == pytest.approx(expected.loss.item())
    assert seen[-1] == distinct_beginnings(rows)
    assert torch.equal(trainer.predict(model, [batch])[0], expected.logits)
    tb.Trainer([HuggingFace(), SharePrefixes(evaluation=False)]).validate(model, [batch] * 2)
    assert seen[-1] == batch["input_ids"].numel()


def test_a_step_may_generate_and_the_model_is_left_as_it_was():
    model, batch, made = model_of(), tries.collate(rows_of(4), left=True), []
    prompts = {key: batch[key] for key in ("input_ids", "attention_mask")}
    expected = model.generate(**prompts, max_new_tokens=5)

    def step(model, batch):
        made.append(model.generate(**prompts, max_new_tokens=5))
        made.append(model.generate(**prompts, max_new_tokens=5, use_cache=False))
        return tries.tokens(model, batch)

    found, _ = fit(model, [batch], [SharePrefixes()], step)
    assert all(torch.equal(each, expected) for each in made)
    assert not [m for m in found.modules() if m._forward_pre_hooks]  # noqa: SLF001
    assert found(**batch).past_key_values.get_seq_length() == batch["input_ids"].shape[1]


def test_a_resume_with_dropout_is_bit_identical(tmp_path):
    start, batches = built(attention_dropout=0.3), batches_of(rows_of(24, 3, 100), 3)

    class Kill:
        def step_end(self, trainer):
            if trainer.progress.step == 2:
                raise Killed

    def run(*more):
        torch.manual_seed(1)
        return fit(start, batches, [HuggingFace(), SharePrefixes(), Accumulate(2), *more], None)[0]

    with pytest.raises(Killed):
        run(Checkpoint(tmp_path, every_steps=1), Kill())
    assert torch.equal(tries.flat(run(Checkpoint(tmp_path, resume=True))), tries.flat(run()))


@pytest.mark.parametrize(
    "strategy",
    [pytest.param(DDP, marks=pytest.mark.slow), pytest.param(FSDP, marks=pytest.mark.slow)],
)
def test_two_uneven_ranks_give_one_process_s_weights(strategy, pair):
    batches = batches_of(rows_of(21, 3, 100), 3)

    def run(rank):
        plugins = [HuggingFace(), SharePrefixes(), Accumulate(2), strategy(timeout=60)]
        model, trainer = model_of(), tb.Trainer(plugins, max_epochs=1)
        trainer.provide("configure_optimizers")(tries.sgd)
        metrics = trainer.fit(model, batches[rank::2], batches[rank::2])
        return tries.flat(model), metrics["val_loss"]

    expected = plain(built(), batches, 4)
    loss = expected(**tries.collate(rows_of(21, 3, 100))).loss.item()
    for weights, found in pair(run):
        assert gap(weights, expected, built()) < 1e-4
        assert found == pytest.approx(loss, 1e-5)


REFUSED = {
    "alibi": lambda: model_of("bloom"),
    "convolution": lambda: model_of("lfm2", layer_types=["conv", "full_attention"]),
    "recurrent": lambda: model_of("mamba", state_size=4),
    "balancing": lambda: model_of("mixtral", num_local_experts=4, output_router_logits=True),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_the_trie_would_change_is_refused(kind):
    with pytest.raises(tb.ConfigurationError, match=r"cannot run \w+ exactly.*Use Regroup"):
        fit(REFUSED[kind](), batches_of(rows_of(4), 4), [SharePrefixes()])


def test_a_window_longer_than_the_first_check_is_checked_when_a_row_reaches_it():
    start, batches = model_of("mistral", sliding_window=520), batches_of(rows_of(2, 1, 530), 2)
    found, sizes = fit(start, batches, [SharePrefixes()])
    assert gap(found, plain(start, batches, 1), start) < 1e-4
    assert sizes == [distinct_beginnings(rows_of(2, 1, 530))]


def test_other_models_and_compile_are_refused():
    with pytest.raises(tb.ConfigurationError, match="finds none in this Linear"):
        fit(built(), batches_of(rows_of(4), 4), [SharePrefixes(torch.nn.Linear(1, 1))])
    with pytest.raises(tb.ConfigurationError, match="would compile again"):
        fit(built(), batches_of(rows_of(4), 4), [SharePrefixes(), Compile(backend="eager")])


def test_a_loss_on_the_padding_is_right_or_refused():
    batches = batches_of(rows_of(4), 4)
    labelled = [batch | {"labels": batch["input_ids"]} for batch in batches]
    for plugins, step in ([], tries.tokens), ([HuggingFace()], None):
        found, _ = fit(built(), labelled, [SharePrefixes(), *plugins], step)
        assert gap(found, plain(built(), labelled, 1), built()) < 1e-4
    with pytest.raises(tb.ConfigurationError, match="depends on the padding"):
        fit(
            built(),
            labelled,
            [SharePrefixes()],
            lambda model, batch: tries.scores(model, batch).mean(),
        )


def test_a_step_that_needs_plain_rows_is_refused_before_its_first_update():
    def distilling(model, batch):
        with torch.no_grad():
            last = model(**batch).logits[:, -1]  # For a short row, that is the padding's.
        return model(**batch).loss * last.std()

    noisy = model_of()
    noisy.get_input_embeddings().register_forward_hook(
        lambda _, __, x: x + torch.randn_like(x) / x.shape[1] ** 0.5
    )
    for model, step in (built(), distilling), (noisy, tries.tokens):
        with pytest.raises(tb.ConfigurationError, match=r"changes this step|cannot run"):
            fit(model, batches_of(rows_of(4), 4), [SharePrefixes()], step)


def test_rows_so_wide_that_their_frequencies_change_run_as_they_are():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    start = model_of(rope_parameters=rope, max_position_embeddings=24)
    padding = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    narrow, other = batches_of(rows_of(8), 4)
    batches = [narrow, {key: F.pad(x, (0, 20), value=padding[key]) for key, x in other.items()}]
    found, _ = fit(start, batches, [HuggingFace(), SharePrefixes()], None)
    assert gap(found, plain(start, batches, 1), start) < 1e-4


def test_a_sanity_check_runs_beside_it_and_a_copy_has_no_hooks():
    batches, copies = batches_of(rows_of(8), 4), []

    class Copy:
        def step_end(self, model):
            copies.append(copy.deepcopy(model))

    plugins = [HuggingFace(), SharePrefixes(), "sanity-check", Copy()]
    found, _ = fit(built(), batches, plugins, None, batches)
    assert gap(found, plain(built(), batches, 1), built()) < 1e-4
    assert not [m for m in copies[0].modules() if m._forward_pre_hooks]  # noqa: SLF001


def test_an_evaluation_that_reads_the_padding_gets_it():
    batch = tries.collate(rows_of(4))
    batch["labels"] = batch["input_ids"]
    trainer = tb.Trainer([SharePrefixes()], device="cpu")
    trainer.provide("validation_step")(
        lambda model, batch: trainer.log("score", tries.scores(model, batch).mean())
    )
    expected = tries.scores(built(), batch).mean().item()
    assert trainer.validate(built(), [batch] * 2)["score"] == pytest.approx(expected)


def test_the_one_call_of_attention_gets_each_rows_own_keys(monkeypatch):
    """torch has the kernel on CUDA alone. This stands in for it, as its documentation describes."""

    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
        assert (window_size, cu_q.dtype) == ((-1, 0), torch.int32)
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        split = (
            x.transpose(0, 1).split(cu.diff().tolist(), 1)
            for x, cu in [(q, cu_q), (k, cu_k), (v, cu_k)]
        )
        parts = []
        for a, b, c in zip(*split, strict=True):
            mask = torch.ones(a.shape[1], b.shape[1]).tril(b.shape[1] - a.shape[1]).bool()
            parts.append(
                F.scaled_dot_product_attention(a, b, c, mask, scale=scale, enable_gqa=enable_gqa)
            )
        calls.append(len(parts))
        return torch.cat(parts, 1).transpose(0, 1)

    calls, batches = [], batches_of(rows_of(6), 6)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    assert _paths._one_call_works.__wrapped__(torch.device("cpu"), torch.float32, 8)  # noqa: SLF001
    monkeypatch.setattr(_paths, "_has_one_call", lambda *_: True)
    found, _ = fit(built(), batches, [SharePrefixes()])
    assert gap(found, plain(built(), batches, 1), built()) < 1e-4
    assert calls[-2:] == [6, 6]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("half", ["autocast", "weights"])
def test_in_bf16_a_thousand_rows_add_their_gradients_to_one_prefix_without_loss(half, device):
    start = tries.with_lora(model_of(head_dim=16, initializer_range=0.05).bfloat16(), ["v_proj"])
    prefix = rows_of(1)[0][0][:12]
    data = batches_of([([*prefix, 2, 2 + at % 32, 2 + at // 32], 12) for at in range(1024)], 1024)
    true = plain(whole := copy.deepcopy(start).float(), data, 1)
    model, plugins = (whole, [Precision("bf16")]) if half == "autocast" else (start, [])
    shared, alone = (
        gap(fit(model, data, [*plugins, *cut], device=device)[0], true, start)
        for cut in ([SharePrefixes()], [])
    )
    assert shared < 2 * alone < 0.1
