"""A model on the meta device starts as its constructor would have made it, or is refused."""

import gc

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import trainbus as tb
from plugins.distributed.sharded import refusal, whole
from trainbus_distributed import FSDP

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = {**SIZES, "intermediate_size": 24}


def filled(build, rank=0, **options):
    with torch.device("meta"):
        model = build()
    torch.manual_seed(rank)
    trainer = tb.Trainer([FSDP(timeout=30, **options)])
    trainer.provide("predict_step")(lambda: 0)
    trainer.predict(model, [0, 1])
    return whole(model) | dict(model.named_buffers())


def constructed(build):
    torch.manual_seed(0)
    model = build()
    return whole(model) | dict(model.named_buffers())


def library(name, **config):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**config))


class Layers(nn.Module):
    def __init__(self, change=lambda self: None):
        super().__init__()
        self.words, self.norm = nn.Embedding(8, 4), nn.BatchNorm1d(4)
        self.attend, self.head = nn.MultiheadAttention(4, 2), nn.Linear(4, 8)
        change(self)


class Resetting(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 8)
        self.reset_parameters()

    def reset_parameters(self):
        self.head.weight.data.normal_()


class Unseen(Layers):
    def __init__(self):
        super().__init__()
        self.apply(self.set_up)

    def set_up(self, module):
        if type(module) is nn.Linear:
            module.bias.data.fill_(3)


RIGHT = {
    "torch's layers": Layers,
    "its own reset_parameters": Resetting,
    "lstm": lambda: nn.LSTM(4, 4, 2),
    "llama": library("LlamaForCausalLM", **WIDE),
    "tied llama": library("LlamaForCausalLM", **WIDE, tie_word_embeddings=True),
    "gpt2": library("GPT2LMHeadModel", **SIZES, bos_token_id=0, eos_token_id=0),
    "bert": library("BertForMaskedLM", **WIDE),
    "t5": library("T5ForConditionalGeneration", **SIZES, d_ff=24, d_kv=8),
}


@pytest.mark.parametrize("kind", RIGHT)
def test_the_values_are_the_constructors_for_rank_0s_seed(pair, kind):
    for found in pair(lambda rank: filled(RIGHT[kind], rank)):
        torch.testing.assert_close(found, constructed(RIGHT[kind]), rtol=0, atol=0)


def mask():
    return torch.ones(4, 4, dtype=torch.bool).triu(1)


def with_buffer(make):
    return lambda: Layers(lambda self: self.register_buffer("held", make()))


def set_held(make):
    return lambda module: isinstance(module, Layers) and setattr(module, "held", make())


def zero_head(module):
    return getattr(module, "out_features", 0) == 8 and nn.init.zeros_(module.weight)


def zeroed_llama():
    nn.init.zeros_((model := RIGHT["llama"]()).lm_head.weight)
    return model


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(1e-5 * torch.ones(4))

    def reset_parameters(self):
        nn.init.ones_(self.gain)


def adapted():
    return get_peft_model(RIGHT["llama"](), LoraConfig())


# Each has the name that the error must give, and an `init` that mends it.
DOUBTFUL = {
    "mask": (with_buffer(mask), "held", set_held(mask)),
    "positions": (with_buffer(lambda: torch.arange(4)), "held", set_held(lambda: torch.arange(4))),
    "plain attribute": (lambda: Layers(set_held(mask)), "held", set_held(mask)),
    "written again": (lambda: Layers(lambda self: zero_head(self.head)), "head.weight", zero_head),
    "written through data": (Unseen, "Unseen", lambda module: Unseen.set_up(None, module)),
    "replaced": (
        lambda: Layers(lambda self: setattr(self.head, "weight", nn.Parameter(torch.zeros(8, 4)))),
        "head.weight",
        zero_head,
    ),
    "tied": (
        lambda: Layers(lambda self: setattr(self.words, "weight", self.head.weight)),
        "words.weight",
        None,
    ),
    "zeroed in a stock model": (zeroed_llama, "lm_head.weight", None),
    "never reset": (Scaled, "gain", None),
    "adapter": (adapted, "q_proj", None),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_what_the_constructor_did_besides_is_refused_until_init_does_it(pair, kind):
    build, name, init = DOUBTFUL[kind]
    assert all(name in message for message in pair(lambda rank: refusal(filled, build)))
    if kind not in ("written through data", "never reset"):  # Any `init` is trusted with these.
        idle = pair(lambda rank: refusal(filled, build, init=lambda module: None))
        assert all(name in message for message in idle)
    if init is not None:
        for found in pair(lambda rank: filled(build, rank, init=init)):
            torch.testing.assert_close(found, constructed(build), rtol=0, atol=0)


def test_a_parent_may_not_draw_for_what_is_sharded_already(pair):
    found = pair(lambda rank: refusal(filled, Resetting, wrap=nn.Linear))
    assert all("already sharded" in message for message in found)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_unit_that_is_sharded_leaves_no_whole_copy_behind(pair, device):
    def whole_weights():
        found = (each for each in gc.get_objects() if type(each) is nn.Parameter)
        return sum(each.shape == (67, 67) and not each.is_meta for each in found)

    def run(rank):
        gc.collect()  # An earlier test's model may still be there.
        with torch.device(device):
            model = nn.Sequential(*(nn.Linear(67, 67) for _ in range(5)))
        counts = []
        model[-1].to = lambda _: counts.append(whole_weights())  # It is about to be sharded.
        tb.Trainer([FSDP(wrap=nn.Linear)]).predict(model, [torch.ones(1, 67)] * 2)
        return counts

    assert pair(run) == [[1], [1]]
