"""Tiny transformers models without dropout, batches of uneven rows, and the plain loop."""

import peft
import tokenizers
import torch
import transformers as hf

VOCABULARY = 24
BERT = {
    "vocab_size": VOCABULARY, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2,
    "num_attention_heads": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0,
    "max_position_embeddings": 16, "initializer_range": 0.2,
}  # fmt: skip


def gpt2(dropout=0.0):
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16, "initializer_range": 0.2}
    config = hf.GPT2Config(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=1, **sizes, **rates)
    return hf.GPT2LMHeadModel(config)


def with_lora(base, task="CAUSAL_LM", **options):
    options = options or {"target_modules": ["c_attn"], "fan_in_fan_out": True}
    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type=task, **options))


def _t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def _bart_decoder():
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    return hf.BartForCausalLM(hf.BartConfig(vocab_size=VOCABULARY, dropout=0.0, **sizes))


MODELS = {
    "causal": gpt2,
    "lora": lambda: with_lora(gpt2()),
    "masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
    "seq2seq": _t5,
    "sequence": lambda: hf.BertForSequenceClassification(hf.BertConfig(num_labels=3, **BERT)),
    "token": lambda: hf.BertForTokenClassification(hf.BertConfig(num_labels=3, **BERT)),
    "regression": lambda: hf.BertForSequenceClassification(hf.BertConfig(num_labels=1, **BERT)),
    "unshifted": _bart_decoder,
}


def build(kind, seed=0):
    torch.manual_seed(seed)
    return MODELS[kind]()


def rows(kind, count=14):
    generator, made = torch.Generator().manual_seed(1), []

    def draw(least, most, *shape):
        return torch.randint(least, most, shape, generator=generator)

    for _ in range(count):
        ids = draw(2, VOCABULARY, int(draw(2, 12)))
        hidden = draw(0, 2, len(ids)).bool().index_fill(0, torch.tensor(1), False)
        labels = {
            "masked": ids.masked_fill(hidden, -100),
            "seq2seq": draw(2, VOCABULARY, int(draw(1, 8))),
            "sequence": draw(0, 3),
            "token": (ids % 3).masked_fill(hidden, -100),
            "regression": ids.float().mean() / 10,
        }.get(kind, ids)
        made.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    return made


def collate(some):
    def joined(key):
        values = [row[key] for row in some]
        if not values[0].ndim:
            return torch.stack(values)
        return torch.nn.utils.rnn.pad_sequence(values, True, -100 if key == "labels" else 0)

    return {key: joined(key) for key in some[0]}


def batches(kind, size, count=14):
    made = rows(kind, count)
    return [collate(made[start : start + size]) for start in range(0, count, size)]


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)


def plain_loop(kind, size, count=14):
    """Return the model after an epoch of large batches, and their losses."""
    model, losses = build(kind).train(), []
    optimizer = sgd(model)
    for batch in batches(kind, size, count):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    return model, [loss.item() for loss in losses]


def flat(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def distance(found, expected, start):
    """Return the difference as a share of how far training has moved the weights."""
    return ((found - expected).norm() / (expected - start).norm()).item()


def tokenizer():
    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", *"abcdefghijklmnopqrstuv"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")
