"""A progress bar, logs and trackers of a run's metrics, and a record of its settings."""

from trainbus_report._csv import CSVLog
from trainbus_report._history import history
from trainbus_report._json import JSONLog
from trainbus_report._media import log_media
from trainbus_report._plot import plot
from trainbus_report._progress import Progress
from trainbus_report._record import RunRecord
from trainbus_report._tensorboard import TensorBoard
from trainbus_report._trackers import MLflow, WandB

__all__ = [
    "CSVLog", "JSONLog", "MLflow", "Progress", "RunRecord", "TensorBoard", "WandB", "history",
    "log_media", "plot",
]  # fmt: skip
