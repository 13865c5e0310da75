"""The state of a trainer: exact resume, rewind and rescue."""

from trainbus_resume._live import Live
from trainbus_resume._plugin import Resume
from trainbus_resume._saved import Saved

__all__ = ["Live", "Resume", "Saved"]
