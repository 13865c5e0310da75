"""Folding an adapter into its base, in float32: half precision would round much of it away."""

import copy
from typing import Any

import torch
from torch import nn

import trainbus as tb

_WITHOUT = "Export it without merging."


def merged(opened: Any) -> Any:
    """Return a plain model that gives the peft model's logits. The peft model is used up."""
    base = opened.float().eval().get_base_model()
    if base.main_input_name != "input_ids":
        raise tb.ConfigurationError(
            f"A merge is checked on text, which a {type(base).__name__} does not take. {_WITHOUT}"
        )
    ids = 4 + torch.arange(24).view(2, 12) * 7919 % (base.config.get_text_config().vocab_size - 4)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs |= {"decoder_input_ids": ids} if base.config.is_encoder_decoder else {}
    with torch.no_grad():
        expected = opened(**inputs)[0]
        _untie_if_adapted(base)
        try:
            model = opened.merge_and_unload(safe_merge=True)
        except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise tb.ConfigurationError(
                f"peft cannot merge this adapter ({error!s:.300}). {_WITHOUT}"
            ) from error
        gap = (model(**inputs)[0] - expected).norm() / expected.norm()
    if not gap < 1e-4:
        raise tb.ConfigurationError(
            f"Merging this adapter would change its logits by {gap:.2%}. {_WITHOUT}"
        )
    return model


def _untie_if_adapted(base: Any) -> None:
    """A change of the head alone must not reach the embeddings, nor the other way round."""
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    if layers[1] is None or not any(list(layer.children()) for layer in layers):
        return
    for module in layers[1].modules():
        if isinstance(vars(module)["_parameters"].get("weight"), nn.Parameter):
            module.weight = copy.deepcopy(module.weight)
    base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    base.all_tied_weights_keys = {}
