"""Tiny causal models, rows that begin alike, steps as users write them, and the plain loop."""

import copy

import peft
import torch
import transformers as hf
from torch.nn import functional as F

import trainbus as tb

WORDS = 40
SIZES = {
    "vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "initializer_range": 0.3,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1,
}  # fmt: skip
_GPT2 = {
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 2,
    "attn_pdrop": 0,
    "embd_pdrop": 0,
    "resid_pdrop": 0,
}
KINDS = {
    "llama": ("llama", SIZES),
    "eager": ("llama", SIZES | {"attn_implementation": "eager"}),
    "window": ("mistral", SIZES | {"sliding_window": 3}),
    "capped": ("gemma2", SIZES | {"sliding_window": 3, "final_logit_softcapping": 2.0}),
    "gpt2": ("gpt2", _GPT2 | {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 1}),
}


def model_of(kind="llama", **options):
    name, settings = KINDS.get(kind, (kind, SIZES))
    settings = settings | options
    attention = settings.pop("attn_implementation", None)
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **settings)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def with_lora(model, targets=("q_proj", "k_proj", "lm_head")):
    config = peft.LoraConfig(
        r=2, task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def collate(rows, left=False):
    """A row is its tokens, and how many of them have no label."""
    side = "left" if left else "right"
    ids = [torch.tensor(tokens) for tokens, _ in rows]
    labels = [
        x.masked_fill(torch.arange(len(x)) < max(n, 1), -100)
        for x, (_, n) in zip(ids, rows, strict=True)
    ]
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(ids, True, 0, side),
        "attention_mask": pad([torch.ones_like(x) for x in ids], True, 0, side),
        "labels": pad(labels, True, -100, side),
    }


def rows_of(count, prompts=2, prefix=12, seed=0):
    """The rows take turns among the prompts, so related rows are in different batches."""
    draw = torch.Generator().manual_seed(seed)

    def words(size):
        return torch.randint(2, WORDS, (size,), generator=draw).tolist()

    starts = [[2 + at, *words(prefix - 1)] for at in range(prompts)]
    return [(starts[at % prompts] + words(2 + at * 3 % 7), prefix) for at in range(count)]


def batches_of(rows, size, **options):
    return [collate(rows[at : at + size], **options) for at in range(0, len(rows), size)]


def tokens(model, batch):
    count = (batch["labels"][:, 1:] != -100).sum()
    return {"loss": model(**batch).loss, "loss_weight": count}


def scores(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    targets = batch["labels"][:, 1:]
    return -F.cross_entropy(logits[:, :-1].mT, targets, reduction="none").sum(1)


def preference(reference, score=scores):
    """Neighbouring rows are a chosen and a rejected answer."""

    def step(model, batch):
        with torch.no_grad():
            base = score(reference, batch)
        chosen, rejected = (score(model, batch) - base).view(-1, 2).T
        return {"loss": -F.logsigmoid(chosen - rejected).mean(), "loss_weight": len(chosen)}

    return step


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05)


def plain(model, batches, window, step=tokens):
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    for at in range(0, len(batches), window):
        outputs = [step(model, batch) for batch in batches[at : at + window]]
        total = sum(output["loss_weight"] for output in outputs)
        sum(o["loss"] * o["loss_weight"] / total for o in outputs if o["loss_weight"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def fit(model, batches, plugins, step=tokens, val=None, **options):
    """Return the trained copy, and how many positions each of its training passes computed."""
    model, sizes = copy.deepcopy(model), []
    trainer = tb.Trainer(plugins, **{"max_epochs": 1, "device": "cpu"} | options)
    if step is not None:
        trainer.provide("training_step")(step)
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, i, __: seen.append(i[0].numel()))
    trainer.on("before_backward")(lambda: sizes.append(seen[-1]))
    trainer.fit(model, batches, val, optimizers=sgd(model))
    return model, sizes


def flat(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().cpu().float().flatten() for p in whole])


def gap(found, expected, start):
    """Return the difference as a share of how far training has moved the weights."""
    found, expected, start = (
        x if torch.is_tensor(x) else flat(x) for x in (found, expected, start)
    )
    return ((found - expected).norm() / (expected - start).norm()).item()
