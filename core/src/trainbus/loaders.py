"""For a plugin whose `prepare_loader` returns a copy of the user's loader."""

from trainbus_helpers.loaders import following

__all__ = ["following"]
