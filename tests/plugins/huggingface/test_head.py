"""The head at the labelled positions only, and `log_probs`, against the model's plain call."""

import copy

import pytest
import torch
from torch.nn import functional as F

import trainbus as tb
from plugins.batching import tries
from plugins.huggingface import tiny
from trainbus_accumulate import Accumulate
from trainbus_huggingface import HuggingFace, _head, log_probs
from trainbus_precision import Precision

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
MODELS = {
    "llama": tries.model_of,
    "tied": lambda: tries.model_of(tie_word_embeddings=True),
    "capped": lambda: tries.model_of("capped"),
    "scaled": lambda: tries.model_of("cohere", logit_scale=0.3),
    "adapter on the head": lambda: tries.with_lora(tries.model_of()),
}
BATCHES = tries.batches_of(tries.rows_of(20), 10)


@pytest.fixture(params=[False, True], ids=["whole", "chunks"])
def chunks(request, monkeypatch):
    """With this, a chunk has as many positions as the model is wide."""
    if request.param:
        monkeypatch.setitem(_head._LOGITS_IN_A_CHUNK, "cpu", 1)  # noqa: SLF001
    return request.param


def watching_head(model):
    sizes = []
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, given, __: sizes.append(given[0][..., 0].numel()))
    return sizes


def plain_log_probs(model, batch, shifted=True):
    logits, labels = model(**batch).logits, batch["labels"]
    if not shifted:
        return -F.cross_entropy(logits.mT, labels, reduction="none")
    return F.pad(-F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none"), (1, 0))


@pytest.mark.parametrize("kind", MODELS)
def test_the_step_gives_the_plain_loops_weights_from_fewer_logits(kind, chunks):
    start = MODELS[kind]()
    expected, sizes = tries.plain(start, BATCHES, 1), watching_head(start)
    found, _ = tries.fit(start, BATCHES, [HuggingFace()], None)
    assert tries.gap(found, expected, start) < 1e-4
    labels = int((BATCHES[-1]["labels"] != -100).sum())
    assert max(sizes[-3:]) <= 17 if chunks else sizes[-1] == labels + 1


def test_a_masked_model_too_and_an_option_turns_it_off(chunks):
    start, batches = tiny.build("masked"), tiny.batches("masked", 7)
    expected, sizes = tiny.plain_loop("masked", 7)[0], watching_head(start)
    for only in True, False:
        model = copy.deepcopy(start)
        trainer = tb.Trainer([HuggingFace(labelled_only=only)], max_epochs=1)
        trainer.fit(model, batches, optimizers=tiny.sgd(model))
        assert tries.gap(model, expected, start) < 1e-4
        assert (sizes[-1] < batches[-1]["labels"].numel()) == only


def test_validation_gives_the_same_loss_and_perplexity(chunks):
    model, whole = MODELS["capped"](), tries.collate(tries.rows_of(20))
    found = tb.Trainer([HuggingFace()]).validate(model, BATCHES)
    assert found["val_loss"] == pytest.approx(model(**whole).loss.item())
    assert found["val_perplexity"] == pytest.approx(model(**whole).loss.exp().item(), 1e-5)


def test_fp16s_scale_reaches_the_chunks(monkeypatch):
    monkeypatch.setitem(_head._LOGITS_IN_A_CHUNK, "cpu", 1)  # noqa: SLF001
    start = tries.model_of(vocab_size=30_000, initializer_range=0.02)
    batches = tries.batches_of(tries.rows_of(80), 40)
    expected, gaps = tries.plain(start, batches, 2), []
    for only in False, True:
        plugins = [HuggingFace(labelled_only=only), Precision("fp16"), Accumulate(2)]
        found, _ = tries.fit(start, batches, plugins, None)
        gaps.append(tries.gap(found.lm_head, expected.lm_head, start.lm_head))
    assert gaps[1] < 1.5 * gaps[0] < 0.01


def test_a_balancing_loss_keeps_the_plain_call():
    start = tries.model_of("mixtral", num_local_experts=4, output_router_logits=True)
    start.config.router_aux_loss_coef = start.router_aux_loss_coef = 1.0
    found, _ = tries.fit(start, BATCHES, [HuggingFace()], None)
    assert tries.gap(found, tries.plain(start, BATCHES, 1), start) < 1e-4


@pytest.mark.parametrize("kind", [*MODELS, "masked", "seq2seq"])
def test_log_probs_have_the_plain_values_and_gradients(kind, chunks):
    causal = kind in MODELS
    model = MODELS[kind]() if causal else tiny.build(kind)
    batch = BATCHES[0] if causal else tiny.batches(kind, 10)[0]
    factors = torch.randn(batch["labels"].shape)
    found = log_probs(model, batch | {"advantages": factors})
    expected = plain_log_probs(model, batch, causal)
    torch.testing.assert_close(found, expected)
    assert not found[batch["labels"] == -100].any()
    weights = [p for p in model.parameters() if p.requires_grad]
    gradients = [torch.autograd.grad((each * factors).sum(), weights) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_log_probs_keep_no_logits_for_the_backward_pass(monkeypatch):
    monkeypatch.setitem(_head._LOGITS_IN_A_CHUNK, "cpu", 1)  # noqa: SLF001
    model, shapes = tries.model_of(vocab_size=77), []
    log_probs(model, BATCHES[0])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        log_probs(model, BATCHES[0])
    assert shapes
    assert not [shape for shape in shapes if 77 in shape]


def test_log_probs_of_no_labels_are_zeros_and_other_models_are_refused():
    batch = BATCHES[0] | {"labels": torch.full_like(BATCHES[0]["labels"], -100)}
    found = log_probs(tries.model_of(), batch)
    assert found.requires_grad
    assert torch.equal(found, torch.zeros(batch["labels"].shape))
    with pytest.raises(tb.ConfigurationError, match="needs a language model"):
        log_probs(tiny.build("sequence"), tiny.batches("sequence", 2)[0])


def _z_loss(_model, _inputs, output):
    if output.get("loss") is not None:
        output["loss"] = output["loss"] + 1e-4 * output["logits"].logsumexp(-1).square().mean()


@pytest.mark.parametrize("change", ["gradient hook", "forward hook", "items"])
def test_what_a_user_adds_to_the_loss_or_the_gradient_counts_once(change, chunks):
    found = []
    for only in True, False:
        model, batches = tries.model_of(), BATCHES
        if change == "gradient hook":
            model.lm_head.weight.register_hook(lambda gradient: gradient / 10)
        elif change == "forward hook":
            model.register_forward_hook(_z_loss)
        else:
            batches = [batch | {"num_items_in_batch": 7} for batch in batches]
        trainer = tb.Trainer([HuggingFace(labelled_only=only)], max_epochs=1)
        trainer.fit(model, batches, optimizers=tries.sgd(model))
        found.append(model)
    assert tries.gap(*found, tries.model_of()) < 1e-4


def test_log_probs_give_a_subclass_its_mask():
    class Own(type(tries.model_of())):
        def forward(self, input_ids, **others):
            return super().forward(input_ids, **others)

    model, batch = tries.model_of(), tries.collate(tries.rows_of(4), left=True)
    expected = plain_log_probs(model, batch)
    model.__class__ = Own
    torch.testing.assert_close(log_probs(model, batch), expected)
