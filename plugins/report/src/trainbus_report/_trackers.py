"""The `mlflow` and `wandb` plugins."""

import os
from pathlib import Path

from trainbus import options
from trainbus_report._tracker import Tracker

_OPTIONAL_TEXT = options.text(optional=True)
_MODE = options.Rule(
    lambda v: v is None or v in ("online", "offline"), '"online" or "offline"', True
)
_PROJECT = options.Rule(
    lambda name: isinstance(name, str) and 0 < len(name) <= 128 and not set(name) & set("/\\#?%:"),
    "a name of up to 128 characters, without any of /\\#?%:",
    optional=True,
)


class MLflow(Tracker):
    """Logs the settings, the metrics and the final status to MLflow. A resume continues the run.

    Args:
        tracking_uri: A server's address or a database's, such as `sqlite:///mlflow.db`. By default
            MLflow chooses, as by `MLFLOW_TRACKING_URI`.
        experiment: The experiment's name. It is created if need be. By default it is
            `MLFLOW_EXPERIMENT_NAME`, or else "Default".
        run_name: The run's name. By default MLflow makes one up.
        checkpoints: Whether to upload the best and the latest checkpoint when the fit ends.
        every: Send the rows of every so many steps. Epoch rows are all sent.
        name: The name under which the state is saved.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        checkpoints: bool = False,
        every: int = 1,
        name: str = "mlflow",
    ) -> None:
        target = {"tracking_uri": tracking_uri, "experiment": experiment, "run_name": run_name}
        for option, value in target.items():
            _OPTIONAL_TEXT.check(value, option, of="MLflow")
        self.tracking_uri: str | None = tracking_uri
        self.experiment: str | None = experiment
        self.run_name: str | None = run_name
        super().__init__("mlflow", target, checkpoints, every, name)


class WandB(Tracker):
    """Logs the settings, the metrics and the final status to W&B. A resume continues the run.

    Where an option is None, W&B's own settings and environment variables decide.

    Args:
        project: The project's name.
        entity: The user or the team that owns the project.
        run_name: The run's name.
        mode: "offline" only writes files, for `wandb sync` to upload later.
        directory: Where W&B keeps its folder `wandb`.
        checkpoints: Whether to upload the best and the latest checkpoint when the fit ends.
        every: Send the rows of every so many steps. Epoch rows are all sent.
        name: The name under which the state is saved.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        run_name: str | None = None,
        mode: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        checkpoints: bool = False,
        every: int = 1,
        name: str = "wandb",
    ) -> None:
        self.project: str | None = _PROJECT.check(project, "project", of="WandB")
        self.entity: str | None = _OPTIONAL_TEXT.check(entity, "entity", of="WandB")
        self.run_name: str | None = _OPTIONAL_TEXT.check(run_name, "run_name", of="WandB")
        self.mode: str | None = _MODE.check(mode, "mode", of="WandB")
        options.path(optional=True).check(directory, "directory", of="WandB")
        self.directory: Path | None = None
        if directory is not None:
            self.directory = Path(directory).expanduser().absolute()
        target = {
            "project": project, "entity": entity, "run_name": run_name, "mode": mode,
            "directory": self.directory,
        }  # fmt: skip
        super().__init__("wandb", target, checkpoints, every, name)
