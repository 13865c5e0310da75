"""The engine's own log records: structlog, handed to the standard `trainbus` logger."""

import logging
import os
import sys

_LOGGER = logging.getLogger("trainbus")


def record(event: str, /, **fields: object) -> None:
    """Log at INFO. Values are written as reprs, so no text can pose as another record."""
    logged = _LOGGER.isEnabledFor(logging.INFO) and _LOGGER.hasHandlers()
    if not logged and os.environ.get("TRAINBUS_TRACE", "0") in ("", "0"):
        return
    import structlog  # noqa: PLC0415 (slow to import, and most runs have logging off)

    # Whoever asks for a trace must see it, and a library may not configure logging for them.
    logger = structlog.wrap_logger(
        _LOGGER if logged else structlog.PrintLogger(sys.stderr),
        processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
        wrapper_class=structlog.BoundLogger,
    )
    logger.info(event, **fields)
