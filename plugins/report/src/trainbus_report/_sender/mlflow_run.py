"""One run in MLflow. The limits are those of `mlflow.utils.validation`."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# The outbox tries again by itself, and MLflow's own retries would take minutes to give up.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

_MOST_NAME, _MOST_VALUE = 250, 6000
_MOST_FILE_NAME = 100  # MLflow adds about as much again to an image's name.
_ID_TAG = "trainbus.id"
_STATUSES = {"failed": "FAILED", "interrupted": "KILLED", "pruned": "KILLED"}


class Run:
    def __init__(
        self, target: Mapping[str, Any], identity: str, settings: Mapping[str, Any], fitting: bool
    ) -> None:
        client = self._client = MlflowClient(target["tracking_uri"])
        name = target["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        found = client.get_experiment_by_name(name)
        experiment = client.create_experiment(name) if found is None else found.experiment_id
        # MLflow chooses a run's id, perhaps after the first checkpoint, so a tag holds ours.
        if runs := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'"):
            run = runs[0]
            client.update_run(run.info.run_id, "RUNNING")
        else:
            tags = {_ID_TAG: identity}
            run = client.create_run(experiment, tags=tags, run_name=target["run_name"])
        self._id = run.info.run_id
        self._last = {m.key: m.step for m in run.data.to_proto().metrics} if fitting else {}
        if fitting or not runs:
            self._log_settings(settings, run.data.params)
        uri = client.tracking_uri.rstrip("/")
        self.address = f"run {self._id} in {uri}"
        if uri.startswith("http"):
            self.address = f"{uri}/#/experiments/{experiment}/runs/{self._id}"

    def _log_settings(self, settings: Mapping[str, Any], known: Mapping[str, str]) -> None:
        """A parameter can never change, so a resume's new value becomes a tag."""
        texts = {_allowed(name): str(value)[:_MOST_VALUE] for name, value in settings.items()}
        new = [Param(name, text) for name, text in texts.items() if name not in known]
        changed = [
            RunTag(_allowed(f"changed.{name}"), text)
            for name, text in texts.items()
            if known.get(name, text) != text
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def log_points(self, points: Sequence[tuple[int, float, Mapping[str, float]]]) -> None:
        """The client cuts them into requests. The store ignores a point that is sent twice."""
        metrics = [
            Metric(key, value, int(time * 1000), step)
            for step, time, values in points
            for name, value in values.items()
            if step > self._last.get(key := _allowed(name), -1)
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def log_media(self, name: str, media: Any, step: int) -> None:
        key = _allowed(name, r"[^a-zA-Z0-9_\-./ ]", _MOST_FILE_NAME)
        if isinstance(media, str):
            self._client.log_text(self._id, media, f"texts/{key}/step-{step:08}.txt")
        else:
            self._client.log_image(self._id, media, key=key, step=step, synchronous=True)

    def log_checkpoint(self, label: str, path: str) -> None:
        for part in Path(path).parent.glob(f"{Path(path).stem}*"):  # Shards lie beside the file.
            self._client.log_artifact(self._id, str(part), f"checkpoints/{label}")

    def close(self, status: str) -> None:
        self._client.set_tag(self._id, "trainbus.status", status, synchronous=True)
        self._client.set_terminated(self._id, _STATUSES.get(status, "FINISHED"))


def _allowed(name: str, forbidden: str = r"[^/\w.\- :]", most: int = _MOST_NAME) -> str:
    """Return a name that MLflow accepts. A checksum keeps names apart that had to change."""
    parts = re.sub(forbidden, "_", name).split("/")
    safe = "/".join(re.sub(r"^\.*", lambda dots: "_" * len(dots[0]), part) or "_" for part in parts)
    if safe == name and len(name) <= most:
        return name
    return f"{safe[: most - 9]}-{zlib.crc32(name.encode(errors='replace')):08x}"
