"""DeepSpeed as the engine behind backward and step."""

from trainbus_deepspeed._deepspeed import DeepSpeed

__all__ = ["DeepSpeed"]
