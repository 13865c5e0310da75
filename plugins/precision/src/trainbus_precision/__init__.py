"""bf16 and fp16 mixed precision."""

from trainbus_precision._precision import Precision

__all__ = ["Precision"]
