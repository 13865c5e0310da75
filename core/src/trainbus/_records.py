"""The engine's own log records: structlog, handed to the standard `trainbus` logger."""

import logging

_LOGGER = logging.getLogger("trainbus")


def record(event: str, /, **fields: object) -> None:
    """Log at INFO. Values are written as reprs, so no text can pose as another record."""
    if not _LOGGER.isEnabledFor(logging.INFO):
        return
    import structlog  # noqa: PLC0415 (slow to import, and most runs have logging off)

    renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
    logger = structlog.wrap_logger(
        _LOGGER, processors=[renderer], wrapper_class=structlog.stdlib.BoundLogger
    )
    logger.info(event, **fields)
