"""The exceptions that users and plugins raise and catch."""


class ConfigurationError(ValueError):
    """The trainer was given something it cannot run. The message says what to change."""


class SkipUpdate(Exception):  # noqa: N818 (a request, not a failure)
    """Raise before the parameters change to drop one update.

    The update counts as skipped: `progress.step` and the schedulers do not move.
    """
