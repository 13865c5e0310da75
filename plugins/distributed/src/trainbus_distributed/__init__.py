"""Training on several processes, with the result of one."""

from trainbus_distributed._ddp import DDP

__all__ = ["DDP"]
