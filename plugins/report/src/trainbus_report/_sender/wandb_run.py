"""One run in Weights & Biases."""

import html
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

_AXIS = "step"
_FINISH_SECONDS = 60.0
_EXIT_CODES = {"failed": 1, "interrupted": 1}


class Run:
    def __init__(
        self, target: Mapping[str, Any], identity: str, settings: Mapping[str, Any], fitting: bool
    ) -> None:
        if target["directory"] is not None:
            target["directory"].mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            target["entity"], target["project"], target["directory"], identity,
            name=target["run_name"], mode=target["mode"], resume="allow",
            # W&B would describe this process, and not the one that trains.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, init_timeout=30, finish_timeout=_FINISH_SECONDS
            ),
        )  # fmt: skip
        if fitting or not self._run.resumed:
            self._run.config.update(dict(settings), allow_val_change=True)
        # W&B's own step can never repeat, as ours does for a test after a fit.
        self._run.define_metric("*", step_metric=_AXIS)
        self._step, self._row = -1, self._run.step - 1
        folder = Path(self._run.dir).parent
        self.address = str(folder) if self._run.offline else self._run.url
        self._notes = folder.parent / f"trainbus-{identity}.json" if self._run.offline else None
        self._sent: dict[str, int] = {}
        if self._notes is not None and self._notes.exists():
            self._sent = json.loads(self._notes.read_bytes())
        elif self._notes is None and fitting:
            summary = self._run.summary
            self._sent = dict.fromkeys(summary.keys(), summary.get(_AXIS, -1))
        self._last = dict(self._sent) if fitting else {}

    def log_points(self, points: Sequence[tuple[int, float, Mapping[str, float]]]) -> None:
        for step, _time, values in points:
            named = {_allowed(name): value for name, value in values.items()}
            if new := {k: v for k, v in named.items() if step > self._last.get(k, -1)}:
                self._log(new, step)
                self._sent |= dict.fromkeys(new, step)
        if self._notes is not None:  # Offline there is nobody to ask what a resume may skip.
            (scratch := self._notes.with_suffix(".tmp")).write_text(json.dumps(self._sent))
            scratch.replace(self._notes)

    def log_media(self, name: str, media: Any, step: int) -> None:
        shown: object
        if isinstance(media, str):
            shown = wandb.Html(f"<pre>{html.escape(media)}</pre>", data_is_not_path=True)
        else:
            shown = wandb.Image(media)
        self._log({_allowed(name): shown}, step)

    def log_checkpoint(self, label: str, path: str) -> None:
        artifact = wandb.Artifact(f"checkpoint-{self._run.id}", "model")
        for part in Path(path).parent.glob(f"{Path(path).stem}*"):  # Shards lie beside the file.
            (artifact.add_dir if part.is_dir() else artifact.add_file)(str(part), name=part.name)
        logged = self._run.log_artifact(artifact, aliases=[label])
        if not self._run.offline:
            logged.wait()

    def close(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(_EXIT_CODES.get(status, 0))

    def _log(self, values: Mapping[str, object], step: int) -> None:
        if step != self._step:  # W&B merges what has the same row number, and drops lower ones.
            self._step, self._row = step, max(step, self._row + 1)
        self._run.log({**values, _AXIS: step}, step=self._row)


def _allowed(name: str) -> str:
    """Keep a metric apart from the axis, and from W&B's own names, which begin with `_`."""
    return f"{name} (logged)" if name == _AXIS or name.startswith("_") else name
