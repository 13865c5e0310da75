"""The objects that a Lightning project sees."""
