"""Writing a file whole or not at all, and reading JSON within a limit."""

from trainbus_helpers.files import parse_json, replacing, sync, write_error

__all__ = ["parse_json", "replacing", "sync", "write_error"]
