"""What the trackers share: one run at the service for one training, through resumes too."""

import importlib.util
import secrets
import time
import warnings
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import trainbus as tb
from trainbus import options
from trainbus.settings import without_credentials
from trainbus_report import hookspecs
from trainbus_report._outbox import Outbox, Point
from trainbus_report._rows import Row, RowWriter, writes
from trainbus_report._settings import flat_settings, settings_of, status_of


class Tracker(RowWriter):
    """Sends rank 0's rows to a service, through a process of its own."""

    def __init__(
        self, package: str, target: Mapping[str, Any], checkpoints: bool, every: int, name: str
    ) -> None:
        """`target` holds the options of the package's client, which say where the run goes."""
        super().__init__(every, name)
        kind = type(self).__name__
        self.checkpoints: bool = options.flag().check(checkpoints, "checkpoints", of=kind)
        # A folder of that name, such as the one that W&B writes, is a package with no origin.
        if getattr(importlib.util.find_spec(package), "origin", None) is None:
            raise tb.ConfigurationError(
                f"{kind} is not installed. Install trainbus with its `{package}` extra, or run "
                f"`pip install {package}`."
            )
        self._package, self._target = package, dict(target)
        self._id: str | None = None
        self._unsent: list[Point] = []
        self._outbox: Outbox | None = None
        self._stage = "fit"
        self._fit_status: str | None = None  # A later evaluation leaves the run with this status.
        self._address: str | None = None
        self._warned = False

    def start_over(self) -> None:
        self._id, self._unsent, self._carried, self._address = None, [], {}, None
        self._fit_status = None

    def state_dict(self) -> dict[str, Any]:
        """A save does not wait for the service. It takes along the points that are unsent."""
        self._flush()
        return {
            "id": self._id,
            "names": self._names(),
            "unsent": list(self._unsent) if self._outbox is None else self._outbox.unsent(),
            "carried": dict(self._carried),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._carried = dict(state["carried"])
        if self._outbox is None:  # Under other names the training goes on as a new run.
            same = state["names"] == self._names()
            self._id, self._unsent = (state["id"], list(state["unsent"])) if same else (None, [])

    def setup(self, trainer: tb.Trainer, stage: str) -> None:  # type: ignore[override]
        super().setup(trainer)
        self._stage = stage

    def fit_start(self, trainer: tb.Trainer) -> None:
        super().fit_start(trainer)
        if self._writing:
            self._opened(trainer)

    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Row]) -> None:
        if writes(trainer):
            self._opened(trainer).add_points(_points(self._ready(rows)))
            self._after_sending(trainer)

    def media_ready(self, trainer: tb.Trainer, name: str, media: Any, step: int) -> None:
        _ = trainer.metrics  # That delivers the earlier steps' rows, which must go first.
        self._flush()
        self._opened(trainer).add_call("log_media", name, media, step)
        self._after_sending(trainer)

    def output_locations(self) -> dict[str, str]:
        return {} if self._address is None else {self.name: self._address}

    @tb.hookimpl(wrapper=True)
    def teardown(
        self, trainer: tb.Trainer, error: BaseException | None
    ) -> Generator[None, Any, Any]:
        """Close after the other plugins, by when the last checkpoint is written."""
        try:
            return (yield)
        finally:
            if self._outbox is not None and self.checkpoints and self._stage == "fit":
                for label, path in _checkpoints(trainer).items():
                    self._outbox.add_call("log_checkpoint", label, path)
            status = status_of(trainer, self._stage, error)
            if self._stage == "fit":
                self._fit_status = status
            self._close(status)

    def _names(self) -> list[Any]:
        return [self._target.get(key) for key in ("experiment", "project", "run_name")]

    def _opened(self, trainer: tb.Trainer) -> Outbox:
        if self._outbox is None:
            fitting = trainer.stage is not None and self._stage == "fit"
            self._id = self._id or secrets.token_hex(8)
            settings = flat_settings(settings_of(trainer))
            self._outbox = Outbox(self._package, (self._target, self._id, settings, fitting))
            self._outbox.add_points(self._unsent)
            self._unsent = []
        return self._outbox

    def _flush(self) -> None:
        if self._outbox is not None:
            self._outbox.add_points(_points(self._ready([], everything=True)))

    def _after_sending(self, trainer: tb.Trainer) -> None:
        if trainer.stage is None:
            self._close("finished")
        elif self._outbox is not None:
            self._warn_once(self._outbox.failure, "Training goes on, and it is tried again")

    def _close(self, status: str) -> None:
        self._flush()
        outbox, self._outbox = self._outbox, None
        if outbox is not None:
            outbox.close(self._fit_status or status)
            self._unsent = outbox.unsent()
            self._address = without_credentials(outbox.address) or self._address
            self._warn_once(outbox.failure, "Some of the run may be missing there")

    def _warn_once(self, failure: str | None, consequence: str) -> None:
        if failure is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(self).__name__} failed: {without_credentials(failure):.400}. "
                f"{consequence}. Check the service's address and your login.",
                stacklevel=2,
            )


def _points(rows: Sequence[Row]) -> list[Point]:
    now = time.time()
    return [(row["step"], now, dict(row["values"])) for row in rows]


def _checkpoints(trainer: tb.Trainer) -> dict[str, str]:
    """Return the local files by "best" and "latest". One at a URL is in a store already."""
    return {
        label.removesuffix(" checkpoint"): str(location)
        for locations in hookspecs.of(trainer).output_locations()
        for label, location in locations.items()
        if label.endswith(" checkpoint") and isinstance(location, Path)
    }
