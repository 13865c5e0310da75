"""Steps, a training recipe and an export format for transformers and peft models."""

from trainbus_huggingface._log_probs import log_probs
from trainbus_huggingface._plugin import HuggingFace

__all__ = ["HuggingFace", "log_probs"]
