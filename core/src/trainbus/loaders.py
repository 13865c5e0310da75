"""For a plugin that copies the user's loader, or has to know what it holds."""

from trainbus_helpers.digests import digest, excerpt
from trainbus_helpers.loaders import following, fullness, stream_stages
from trainbus_helpers.rows import columns

__all__ = ["columns", "digest", "excerpt", "following", "fullness", "stream_stages"]
