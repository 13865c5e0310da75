"""Which of a run's checkpoints are the best, and which may be removed."""

import warnings
from collections.abc import Mapping
from typing import Any

import attrs

from trainbus import options
from trainbus.storage import Location
from trainbus_checkpoint import _files, _restoring, _run_folder


@attrs.define(eq=False)
class Keeper:
    """Knows the scores of the run's checkpoints. Every rank has an equal one."""

    folder: Location
    monitor: str | None
    keep: int | None
    mode: str | None
    settled: bool
    """Whether `mode` is certain. Until the metric is logged it may not be, and no score is lost."""
    scores: dict[int, float | None] = attrs.Factory(dict)
    """The files that may be removed, by step."""
    named: set[int] = attrs.Factory(set)
    """The steps of the files that were ever given as `resume=`."""
    elsewhere: dict[int, Location] = attrs.Factory(dict)
    """Files in the folder that the run was resumed from. The first save copies the best of them."""

    def ranked(self) -> list[int]:
        return _run_folder.ranked(self.scores, self.mode)

    def path(self, step: int) -> Location:
        return self.elsewhere.get(step) or _run_folder.path_for(self.folder, step)

    def is_among_best(self, step: int, score: float) -> bool:
        return step in _run_folder.ranked(self.scores | {step: score}, self.mode)[: self.keep]

    def locations(self) -> dict[str, Location]:
        steps = {"best": self.ranked(), "latest": sorted(self.scores, reverse=True)}
        return {f"{kind} checkpoint": self.path(each[0]) for kind, each in steps.items() if each}

    def with_saved(self, step: int, score: float | None) -> "Keeper":
        """Return what is kept after a save: the latest, and the best `keep`.

        Places that no score fills go to the newest.
        """
        scores = self.scores | {step: score}
        best = _run_folder.ranked(scores, self.mode)
        others = sorted(scores.keys() - {*best}, reverse=True)
        kept = {*(best + others)[: self.keep], max(scores), *self.named}
        scores = {k: v for k, v in scores.items() if k in kept or not (self.settled or v is None)}
        return attrs.evolve(self, scores=scores, elsewhere={})

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint says of the others, for the resume."""
        return {"scores": dict(self.scores), "named": sorted(self.named)}

    def forget_after(self, step: int) -> None:
        self.scores = {k: v for k, v in self.scores.items() if k <= step}
        self.named = {k for k in self.named if k <= step}

    def gone(self) -> list[int]:
        """Return the steps whose files someone has removed."""
        present = _run_folder.listing(self.folder).keys() | self.elsewhere.keys()
        return [step for step in self.scores if step not in present]

    def carry_on_from(self, path: Location, contents: Mapping[str, Any], *, ours: bool) -> None:
        """Take over the files of the run that `path` is from, and make sure of the best one."""
        step, record = contents["state"]["progress"]["step"], contents.get("kept")
        same_monitor = self.monitor is not None and contents["monitor"] == self.monitor
        # A file with no record may have the mode "min" only because none was given.
        if same_monitor and not self.settled and (record or self.mode is None):
            self.mode = contents["mode"]
        if ours:
            self.named |= set(record["named"] if record else ())
        elif same_monitor:
            beside = _restoring.scores_in(path.parent, self.monitor)
            for other, score in (beside | {step: contents["score"]}).items():
                if score is not None and (not record or record["scores"].get(other) == score):
                    self.scores[other] = score
                    self.elsewhere[other] = _run_folder.path_for(path.parent, other)
            self.elsewhere |= {step: path} if step in self.scores else {}
        self.forget_after(step)
        while (best := self.ranked()) and best[0] != step and not self._is_whole(best[0]):
            del self.scores[best[0]]

    def lost_best(self, path: Location, contents: Mapping[str, Any]) -> str | None:
        """Say so if the checkpoint that was the best when `path` was saved is not there."""
        scores = contents.get("kept", {}).get("scores", {})
        best = _run_folder.ranked(scores if contents["monitor"] == self.monitor else {}, self.mode)
        if not best or best[0] in self.scores:
            return None
        file = _run_folder.path_for(path.parent, best[0])
        if file.exists() or file.with_suffix(".damaged").exists():  # That has been said already.
            return None
        return (
            f"The run's best checkpoint, {file.name} with {self.monitor} at {scores[best[0]]:.6g}, "
            f"is not beside {path}. The best of the others takes its place."
        )

    def _is_whole(self, step: int) -> bool:
        path = self.path(step)
        try:
            _files.read(path)
        except _files.DamagedError as error:
            warnings.warn(f"{error} It was the best, and the next takes its place.", stacklevel=2)
            if step not in self.elsewhere:
                _restoring.mark_damaged(path)
            return False
        return True


def new_keeper(folder: Location, monitor: str | None, keep: int | None, mode: str | None) -> Keeper:
    likely = options.usual_mode(monitor) if monitor else "min"
    return Keeper(folder, monitor, keep, mode or likely, settled=bool(mode or not monitor))
