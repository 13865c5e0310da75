"""A progress bar, and logs of a run's metrics."""

from trainbus_report._csv import CSVLog
from trainbus_report._json import JSONLog
from trainbus_report._progress import Progress
from trainbus_report._tensorboard import TensorBoard

__all__ = ["CSVLog", "JSONLog", "Progress", "TensorBoard"]
