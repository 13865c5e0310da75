"""Training on several processes, with the result of one."""

from trainbus_distributed._ddp import DDP
from trainbus_distributed._fsdp import FSDP
from trainbus_distributed._lockstep import Lockstep
from trainbus_distributed._zero import ZeRO

__all__ = ["DDP", "FSDP", "Lockstep", "ZeRO"]
