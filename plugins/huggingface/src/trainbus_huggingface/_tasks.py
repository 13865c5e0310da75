"""What each kind of model's loss is a mean of, and which logit belongs to which label."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from trainbus_huggingface._models import adapter_config, base_of, library_class

Batch = Mapping[str, Any]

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
    """A loss that is a mean over the labels that are not ignored, or over rows of numbers."""

    language: bool = False
    """Whether the labels are tokens of a vocabulary, so that a perplexity makes sense."""
    shifted: bool = False
    """Whether each position predicts the next position's label."""
    prompted: bool = False
    """Whether a learned prompt comes first, so that the first label is predicted too."""
    summed: bool = False
    """Whether the loss is a sum over the rows, in place of a mean."""

    def count(self, batch: Batch) -> Tensor | int:
        """Return how many terms the loss is the mean of, without reading from the device."""
        labels = self.targets(batch)
        return len(labels) if labels.is_floating_point() else (labels != IGNORED).sum()

    def targets(self, batch: Batch) -> Tensor:
        labels: Tensor = batch["labels"]
        if not self.shifted or self.prompted:
            return labels
        return batch.get("shift_labels", labels[..., 1:])  # type: ignore[no-any-return]

    def aligned(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels, with one vector of logits for each label."""
        logits, labels = output["logits"], self.targets(batch)
        if labels.is_floating_point():
            return logits.reshape(labels.shape), labels
        if self.shifted:  # Positions that the model adds, for a prompt or an image, come first.
            end = logits.shape[-2] - ("shift_labels" not in batch)
            logits = logits[..., end - labels.shape[-1] : end, :]
        return logits.reshape(*labels.shape, -1), labels

    def pairs(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels that count, with one row for each label."""
        logits, labels = self.aligned(output, batch)
        if labels.is_floating_point():
            return logits.float(), labels
        counted = labels != IGNORED
        return logits[counted].float(), labels[counted]


@attrs.frozen
class Spans(Task):
    """Question answering. A position past the row's end says that the answer is elsewhere."""

    def count(self, batch: Batch) -> Tensor:
        length: int = batch.get("input_ids", batch.get("inputs_embeds")).shape[1]
        return (self.targets(batch) < length).sum() / 2

    def targets(self, batch: Batch) -> Tensor:
        return torch.cat([batch["start_positions"].flatten(), batch["end_positions"].flatten()])

    def aligned(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = torch.cat([output["start_logits"], output["end_logits"]])
        labels = self.targets(batch).clamp(min=0)
        return logits, labels.masked_fill(labels >= logits.shape[1], IGNORED)


@attrs.frozen
class Transcripts(Task):
    """Connectionist temporal classification, in which no logit belongs to one label."""

    def count(self, batch: Batch) -> int:
        return len(batch["labels"])

    def pairs(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        return output["logits"].float(), batch["labels"]


CAUSAL = Task(language=True, shifted=True)
TOKENS = Task(language=True)
CLASSES = Task()


def task_of(model: nn.Module) -> Task | None:
    """Return the task of the model's class, or None for a class whose loss is not known."""
    base, adapter = base_of(model), adapter_config(model)
    if (kind := library_class(base)) is None:
        return None
    task = task_of_class(
        kind.__name__, encoder_decoder=getattr(base.config, "is_encoder_decoder", False)
    )
    if isinstance(task, Transcripts):
        return Transcripts(summed=getattr(base.config, "ctc_loss_reduction", "mean") == "sum")
    # A learned prefix is only keys and values, and takes no position among the logits.
    prompted = adapter and adapter.is_prompt_learning and not learns_prefix(model)
    return attrs.evolve(task, prompted=True) if prompted and task is CAUSAL else task


def has_own_loss(model: nn.Module) -> bool:
    """Return whether the model may compute another loss than its class in transformers does."""
    base, adapter = base_of(model), adapter_config(model)
    overridden = type(base).forward is not getattr(library_class(base), "forward", None)
    return (
        overridden or "_loss_function" in vars(base) or bool(adapter and adapter.peft_type == "CPT")
    )


def learns_prefix(model: nn.Module) -> bool:
    adapter = adapter_config(model)
    return adapter is not None and adapter.peft_type in ("PREFIX_TUNING", "CARTRIDGE")


@functools.cache
def task_of_class(name: str, *, encoder_decoder: bool) -> Task | None:
    if name in IRREGULAR:
        return None
    decodes = TOKENS if encoder_decoder else None
    tasks = {
        "CAUSAL_LM": TOKENS if name in UNSHIFTED else CAUSAL,
        "MASKED_LM": TOKENS,
        "IMAGE_TEXT_TO_TEXT": decodes or CAUSAL,
        "SEQ_TO_SEQ_CAUSAL_LM": decodes,
        "SPEECH_SEQ_2_SEQ": decodes,
        "QUESTION_ANSWERING": Spans(),
        "CTC": Transcripts(),
        "MULTIPLE_CHOICE": CLASSES,
        **{f"{each}_CLASSIFICATION": CLASSES for each in ("SEQUENCE", "TOKEN", "IMAGE", "AUDIO")},
    }
    return next((task for table, task in tasks.items() if _listed(name, table)), None)


def _listed(name: str, table: str) -> bool:
    """Return whether one of transformers' `AutoModelFor...` classes builds this class."""
    from transformers.models.auto import modeling_auto  # noqa: PLC0415 (it is an extra)

    entries = vars(modeling_auto)[f"MODEL_FOR_{table}_MAPPING_NAMES"].values()
    return any(name == entry if isinstance(entry, str) else name in entry for entry in entries)
