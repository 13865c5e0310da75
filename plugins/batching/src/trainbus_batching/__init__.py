"""The same update in faster or smaller passes, and faster batches from tensors in memory."""

from trainbus_batching._fast_loader import FastLoader
from trainbus_batching._micro_batch import MicroBatch
from trainbus_batching._regroup import Regroup

__all__ = ["FastLoader", "MicroBatch", "Regroup"]
