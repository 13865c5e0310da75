"""A tiny model of any class in transformers' tables, and batches of uneven rows for it."""

import functools
import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

VOCABULARY, WINDOW = 96, 4
PARTS = slice(0, 1), slice(1, 4), slice(4, 6)
LAYERS = ("Linear", "Conv1D", "Conv2d")
TABLES = (
    "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT",
    "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION", "MULTIPLE_CHOICE", "QUESTION_ANSWERING", "CTC",
)  # fmt: skip
# A whole number in a configuration is cut down to the size of the first pattern that names it.
_SIZES = {
    r"num_feat_extract_layers|num_position_embeddings": 1000,
    r"attn_layer_period|expert_layer_period": 2,
    r"attn_layer_offset|expert_layer_offset": 1,
    r"d_latents|coordinate_size|shape_size|num_latents": 32,
    r"(.*_)?vocab_size(_.*)?|n_words": VOCABULARY,
    r"(.*_)?(num|n)_(key_value|kv|query|head_kv)(_heads|_groups)?|multi_query_group_num": 2,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 4,
    r"mamba_d_ssm|attention_hidden_size": 64,
    r"(.*_)?(num|n|attention)(_.*)?_heads?|n_head|heads": 2,
    r"(.*_)?(num|n)(_.*)?_(layers?|blocks)|(en|de)coder_layers|depth|layers": 2,
    r"(.*_)?experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|num_selected_experts": 2,
    r"(.*_)?(num|n)(_local|_routed)?_experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|mamba_n_groups": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*_lora_rank|.*state_size|mamba_d_state|ssm_state_size": 8,
    r".*head_dim|d_kv|d_head|kv_channels|mamba_d_head|.*head_size": 16,
    r".*(intermediate|ffn|_ff|inner|mlp|feed_?forward).*|d?ff_dim|dff": 32,
    r"(.*_)?(hidden|embed|embedding|emb|projection|model|proj)_(size|dim)(_.*)?|d_model|n_embd|dim"
    r"|d_embed|width|lru_width|true_hidden_size|intra_bottleneck_size|hidden": 32,
    r"sliding_window(_size)?|attention_window|attention_chunk_size": WINDOW,
    r"window_size|local_radius": WINDOW,
    r"(mamba_)?chunk_size": 8,
    r"(.*_)?max_(position_embeddings|seq_len|target_positions|seq_length)|n_positions": 64,
    r"image_size": 32,
    r"patch_size": 8,
    r"num_mel_bins|num_conv_pos_embeddings": 16,
    r"num_conv_pos_embedding_groups": 2,
}
_NOISE = re.compile(r".*(drop|jitter|noise|mask_(time|feature)_prob|stochastic).*")
_DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names", "_out_features")
# A default of None often stands for a value that every real configuration gives.
_UNSET = {
    "head_dim": 16, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "num_experts_per_tok": 2,
    "n_routed_experts": 4, "n_shared_experts": 1, "pad_token_id": 0, "decoder_start_token_id": 0,
    "attn_layer_indices": [1], "default_language": "en_XX",
}  # fmt: skip
_BY_TYPE = {
    "rwkv": {"attention_hidden_size": 32},
    "nystromformer": {"conv_kernel_size": 3},  # One longer than the rows crashes torch.
    "mamba2": {"num_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    **{kind: {"image_size": 128} for kind in ("swin", "donut-swin")},
    "wav2vec2-bert": {"vocab_size": VOCABULARY},
    "esmc": {"vocab_size": VOCABULARY},
}
_WIDTHS = ("hidden_sizes", "embed_dims", "conv_dim", "tdnn_dim", "neck_hidden_sizes")


@functools.cache
def classes():
    """Return the table of each class, by its name. The first table that lists it counts."""
    found = {}
    for table in TABLES:
        for entry in vars(modeling_auto)[f"MODEL_FOR_{table}_MAPPING_NAMES"].values():
            for name in [entry] if isinstance(entry, str) else entry:
                found.setdefault(name, table)
    return dict(sorted(found.items()))


def _shrunk(settings):
    layers = settings.get("num_hidden_layers", settings.get("num_layers"))
    small = {}
    for key, value in settings.items():
        if key in _DERIVED:
            continue
        size = next((size for rule, size in _SIZES.items() if re.fullmatch(rule, key)), None)
        if isinstance(value, dict):
            small[key] = _shrunk(value) if all(type(k) is str for k in value) else value
        elif value is None:
            small[key] = 0.0 if key.endswith("dropout") else _UNSET.get(key)
        elif re.fullmatch(r".*(token|pad|eos|bos|unk|mask)_(id|index)", key) and type(value) is int:
            small[key] = value if value < 4 else 3
        elif _NOISE.fullmatch(key) and isinstance(value, (int, float)):
            small[key] = type(value)(0)
        elif type(value) is int and size is not None:
            small[key] = min(value, size)
        elif key in _WIDTHS:
            small[key] = [min(width, 32) for width in value]
        elif key in ("depths", "num_heads"):
            small[key] = [1] * len(value)
        elif isinstance(value, list) and len(value) == layers and layers > 2:
            # A model with two kinds of layer keeps one of each.
            small[key] = [value[0], next((v for v in value if v != value[0]), value[-1])]
        else:
            small[key] = value
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small |= {"head_dim": small["qk_rope_head_dim"], "qk_head_dim": 16}
    if small.get("is_encoder_decoder"):
        small.setdefault("decoder_start_token_id", 0)
    rope, kind = small.get("rope_parameters") or {}, small.get("model_type", "")
    if "mrope_section" in rope or (rope and re.match("qwen2.*vl|glm4v|glm_ocr|paddleocr", kind)):
        half = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]
    return small | _BY_TYPE.get(kind, {})


def build(name, table, **options):
    kind = getattr(hf, name)
    settings = _shrunk(kind.config_class().to_dict())
    if table == "CAUSAL_LM" and "is_decoder" in settings:
        settings["is_decoder"] = True
    if table.endswith("CLASSIFICATION"):
        settings |= {"id2label": {at: str(at) for at in range(3)}, "label2id": None}
    config = kind.config_class.from_dict(settings | options)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in kind(config).parameters())
    if size > 3_000_000:
        raise MemoryError(f"it has {size:,} parameters")
    torch.manual_seed(0)
    return kind(config)


def batch_for(model, table):
    """Return six rows of different lengths, some longer than any window. Some begin alike."""
    draw, config = torch.Generator().manual_seed(1), model.config
    lengths = torch.tensor([[12], [5], [9], [12], [7], [10]])
    mask = torch.arange(12) < lengths
    ids = torch.randint(5, VOCABULARY, (6, 12), generator=draw)
    ids[[2, 3, 5], :6] = ids[0, :6]
    text = getattr(config, "text_config", None) or config
    pad, end = (getattr(text, f"{name}_token_id", None) for name in ("pad", "eos"))
    if table == "SEQUENCE_CLASSIFICATION" and isinstance(end, int) and end != pad:
        ids.scatter_(1, lengths - 1, end)
    tokens = ids.masked_fill(~mask | (torch.rand(6, 12, generator=draw) < 0.3), -100)
    tokens[:, 1] = ids[:, 1]
    batch = {"input_ids": ids.masked_fill(~mask, pad or 0), "attention_mask": mask.long()}
    if config.model_type == "paligemma":  # Without these it is causal only where it is padded.
        batch["token_type_ids"] = (torch.arange(12) > 0).long().repeat(6, 1)
    classes = torch.arange(6) % 3
    takes = inspect.signature(model.forward).parameters
    if table == "IMAGE_CLASSIFICATION" or ("pixel_values" in takes and "input_ids" not in takes):
        size = getattr(getattr(config, "vision_config", config), "image_size", 32)
        size = size if isinstance(size, int) else size[0]
        batch = {"pixel_values": torch.randn(6, 3, size, size, generator=draw)}
    elif table in ("SPEECH_SEQ_2_SEQ", "AUDIO_CLASSIFICATION", "CTC"):
        batch = {model.main_input_name: torch.randn(6, *_sound(model), generator=draw)}
        if table == "CTC":
            batch["attention_mask"] = torch.ones(batch[model.main_input_name].shape[:2]).long()
    if table == "QUESTION_ANSWERING":
        return batch | {"start_positions": classes, "end_positions": classes + 1}
    if table == "MULTIPLE_CHOICE":
        return {k: torch.stack([v, v.roll(1, 0), v.roll(2, 0)], 1) for k, v in batch.items()} | {
            "labels": classes
        }
    if table == "TOKEN_CLASSIFICATION":
        return batch | {"labels": torch.where(tokens < 0, tokens, tokens % 3)}
    if table.endswith("CLASSIFICATION"):
        return batch | {"labels": classes}
    if table == "CTC":
        return batch | {
            "labels": torch.where(torch.arange(3) <= classes[:, None], ids[:, :3] % 20 + 5, -100)
        }
    return batch | {"labels": tokens}


def _sound(model):
    config = model.config
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * config.max_source_positions
    if hasattr(config, "max_length") and hasattr(config, "num_mel_bins"):
        return config.max_length, config.num_mel_bins
    if model.main_input_name == "input_values":
        return (2600,)
    inner = getattr(config, "encoder_config", config)
    names = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    return 64, next(getattr(inner, name) for name in names if hasattr(inner, name))
