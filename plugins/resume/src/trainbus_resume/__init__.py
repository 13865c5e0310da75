"""The trainer's state: taking it, resuming from it exactly, and going back to it."""

from trainbus_resume._plugin import Resume

__all__ = ["Resume"]
