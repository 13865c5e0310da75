"""Steps, a training recipe, data and an export format for transformers and peft models."""

from trainbus_huggingface._chats import Chats
from trainbus_huggingface._log_probs import log_probs
from trainbus_huggingface._plugin import HuggingFace
from trainbus_huggingface._pretrained import pretrained
from trainbus_huggingface._samples import Samples

__all__ = ["Chats", "HuggingFace", "Samples", "log_probs", "pretrained"]
