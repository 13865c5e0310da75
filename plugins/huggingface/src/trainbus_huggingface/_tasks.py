"""What each kind of model's loss is a mean of."""

from collections.abc import Mapping
from typing import Any

import attrs
from torch import Tensor, nn

from trainbus.inspection import uncompiled
from trainbus_huggingface._models import base_of, is_peft, library_class

IGNORED = -100

# These decoders are listed as causal, but compare each position with its own label.
UNSHIFTED = frozenset({
    "BartForCausalLM", "BigBirdPegasusForCausalLM", "BlenderbotForCausalLM",
    "BlenderbotSmallForCausalLM", "CpmAntForCausalLM", "MBartForCausalLM", "MarianForCausalLM",
    "MvpForCausalLM", "PLBartForCausalLM", "PegasusForCausalLM", "TrOCRForCausalLM",
    "WhisperForCausalLM", "XLMWithLMHeadModel", "XLNetLMHeadModel",
})  # fmt: skip
# These count in ways of their own: by codebook, by n-gram, or through the attention mask.
IRREGULAR = frozenset({
    "BioGptForTokenClassification", "DiaForConditionalGeneration",
    "FunAsrNanoForConditionalGeneration", "Gemma4AssistantForCausalLM",
    "Gemma4UnifiedAssistantForCausalLM", "GitForCausalLM",
    "KyutaiSpeechToTextForConditionalGeneration", "MraForTokenClassification",
    "MusicgenForCausalLM", "MusicgenMelodyForCausalLM", "ProphetNetForCausalLM",
    "ProphetNetForConditionalGeneration", "XLMRobertaXLForTokenClassification",
    "YosoForTokenClassification",
})  # fmt: skip


@attrs.frozen
class Task:
    """How a model's logits meet its labels."""

    language: bool
    """Whether the labels are tokens of a vocabulary, so that a perplexity makes sense."""
    shifted: bool = False
    """Whether each position predicts the next position's label."""

    def count(self, batch: Mapping[str, Any]) -> Tensor | int:
        """Return how many terms the loss is the mean of, without reading from the device."""
        labels = self._targets(batch)
        return len(labels) if labels.is_floating_point() else (labels != IGNORED).sum()

    def pairs(self, logits: Tensor, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels that count, with one row for each label."""
        labels = self._targets(batch)
        if labels.is_floating_point():
            return logits.float().reshape(labels.shape), labels
        if self.shifted:
            logits = logits[..., : labels.shape[-1], :]
        counted = labels != IGNORED
        return logits.reshape(*labels.shape, -1)[counted].float(), labels[counted]

    def _targets(self, batch: Mapping[str, Any]) -> Tensor:
        labels: Tensor = batch["labels"]
        return batch.get("shift_labels", labels[..., 1:]) if self.shifted else labels


CAUSAL = Task(language=True, shifted=True)
TOKENS = Task(language=True)
CLASSES = Task(language=False)


def task_of(model: nn.Module) -> Task | None:
    """Return None for a model whose loss is not known."""
    base = base_of(model)
    kind = library_class(base)
    if kind is None or type(base).forward is not kind.forward or "_loss_function" in vars(base):
        return None
    task = task_of_class(
        kind.__name__, encoder_decoder=getattr(base.config, "is_encoder_decoder", False)
    )
    # A learned prompt moves the labels along.
    prompted = is_peft(model) and uncompiled(model).active_peft_config.is_prompt_learning
    return None if prompted and task is CAUSAL else task


def task_of_class(name: str, *, encoder_decoder: bool) -> Task | None:
    if name in IRREGULAR:
        return None
    if _listed(name, "CAUSAL_LM"):
        return TOKENS if name in UNSHIFTED else CAUSAL
    if _listed(name, "MASKED_LM"):
        return TOKENS
    if _listed(name, "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"):
        return TOKENS if encoder_decoder else None
    classifiers = (f"{each}_CLASSIFICATION" for each in ("SEQUENCE", "TOKEN", "IMAGE", "AUDIO"))
    return CLASSES if _listed(name, "MULTIPLE_CHOICE", *classifiers) else None


def _listed(name: str, *tables: str) -> bool:
    """Return whether one of transformers' `AutoModelFor...` classes builds this class."""
    from transformers.models.auto import modeling_auto  # noqa: PLC0415 (it is an extra)

    entries = (
        e for t in tables for e in vars(modeling_auto)[f"MODEL_FOR_{t}_MAPPING_NAMES"].values()
    )
    return any(name == entry if isinstance(entry, str) else name in entry for entry in entries)
