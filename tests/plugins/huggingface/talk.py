"""A tiny chat model in a folder, with a tokenizer of bytes, and conversations for it."""

import json

import tokenizers
import torch
import transformers as hf

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TRL = {
    "report_to": "none", "use_cpu": True, "bf16": False, "gradient_checkpointing": False,
    "save_strategy": "no", "dataloader_pin_memory": False, "max_grad_norm": 0, "disable_tqdm": True,
    "train_sampling_strategy": "sequential", "num_train_epochs": 1,
}  # fmt: skip


def tokenizer(template=CHATML, more=(), **special):
    """As in many real ones, the pad token is the end token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>", "<s>", "</s>", *more])
    special = {"eos_token": "<|end|>", "pad_token": "<|end|>"} | special
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def save_model(folder, kind="llama", dtype=torch.float32, words=None, **options):
    words = tokenizer() if words is None else words
    ends = {"eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id}
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
        config = hf.T5Config(
            vocab_size=264, dropout_rate=0, decoder_start_token_id=256, **sizes, **ends
        )
        model = hf.T5ForConditionalGeneration(config)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
        config = hf.AutoConfig.for_model(
            kind, vocab_size=264, bos_token_id=None, **sizes | options, **ends
        )
        model = hf.AutoModelForCausalLM.from_config(config)
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def conversations(count=12):
    turns = [(f"say {n}", "no" * (1 + n % 3), "again", f"{n}!") for n in range(count)]
    return [{"messages": chat(*texts[: 2 + n % 2 * 2])} for n, texts in enumerate(turns)]


def write(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def answers(words, row):
    """Return the text of each run of labels."""
    runs = [[]]
    for token, label in zip(row["input_ids"], row["labels"], strict=True):
        assert label in (token, -100)
        runs += [[]] if label == -100 else []
        runs[-1] += [] if label == -100 else [token]
    return [words.decode(run) for run in runs if run]
