"""The same update in faster or smaller passes, faster batches, and mixes of loaders."""

from trainbus_batching._fast_loader import FastLoader
from trainbus_batching._micro_batch import MicroBatch
from trainbus_batching._mix import Mix
from trainbus_batching._regroup import Regroup
from trainbus_batching._share_prefixes import SharePrefixes

__all__ = ["FastLoader", "MicroBatch", "Mix", "Regroup", "SharePrefixes"]
