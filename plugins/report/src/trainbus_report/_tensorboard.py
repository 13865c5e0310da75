"""A log for TensorBoard."""

import importlib.util
import os
import re
import shutil
import textwrap
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import trainbus as tb
from trainbus.files import sync
from trainbus.storage import unused_name
from trainbus_report._log import Log
from trainbus_report._rows import Row

_SUFFIX = ".trainbus"
_WAIT_SECONDS = 2


class TensorBoard(Log):
    """Writes each value as a scalar against the step. It takes what `log_media` is given, too.

    Args:
        directory: The run's folder, as a path or a URL.
        every: Write the rows of every so many steps. Epoch rows are all written.
        name: The name under which the state is saved.
    """

    folder_rank = 4

    def __init__(
        self, directory: str | os.PathLike[str], *, every: int = 1, name: str = "tensorboard"
    ) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise tb.ConfigurationError(
                "TensorBoard is not installed. Install trainbus with its `tensorboard` extra, or "
                "run `pip install tensorboard`."
            )
        super().__init__(directory, None, every, name)
        self._current = ""  # It is the name of the file that `writer` has open.
        self.writer: Any = None
        """torch's `SummaryWriter` while a run is writing, and else None."""

    def media_ready(self, trainer: tb.Trainer, name: str, media: Any, step: int) -> None:
        with self._opened(trainer):
            if isinstance(media, str):  # TensorBoard reads Markdown, in which an indent is code.
                self.writer.add_text(name, textwrap.indent(media, "    "), step)
            else:
                self.writer.add_image(name, media, step, dataformats="HWC")

    def _files(self) -> list[Path]:
        return sorted(self._local.glob(f"events.out.tfevents.*{_SUFFIX}"))

    def _belongs(self, name: str) -> bool:
        return re.fullmatch(rf"(earlier\.\d+/)?events\.(cut|out[^/]*\{_SUFFIX})", name) is not None

    def _is_missing(self) -> bool:
        return not any(file.name == self._current for file in self._files())

    def _identify(self) -> str | None:
        return next((file.name for file in self._files()), None)

    def _set_aside(self) -> Path | None:
        files, folder = self._files(), unused_name(self._local / "earlier")
        for file in files:
            folder.mkdir(exist_ok=True)
            file.rename(folder / file.name)
        return folder if files else None

    def _open(self, mark: Mapping[str, int] | None) -> None:
        # TensorBoard purges by step, which cannot tell an epoch's row from its last step's.
        files = self._files()
        if mark is not None and any(file.name in mark for file in files):
            for file in files:
                size = mark.get(file.name, 0)
                if file.stat().st_size > size:
                    # The removed events are kept under a name that TensorBoard ignores.
                    with file.open("rb") as old, (self._local / "events.cut").open("ab") as cut:
                        old.seek(size)
                        shutil.copyfileobj(old, cut)
                    os.truncate(file, size)
                if not size:
                    file.unlink()
        self._start_file()

    def _start_file(self) -> None:
        """Open a file whose name sorts last. TensorBoard reads by name, which holds the time."""
        writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        earlier = self._files()
        for waited in range(_WAIT_SECONDS + 1):
            self.writer = writer(self._local, filename_suffix=_SUFFIX, max_queue=1000)
            self._current = max(file.name for file in set(self._files()).difference(earlier))
            if self._files()[: len(earlier)] == earlier:
                return
            if waited < _WAIT_SECONDS:
                self._close()
                for file in set(self._files()).difference(earlier):
                    file.unlink()
                time.sleep(1)
        warnings.warn(
            f"This machine's clock is behind the time in the name of {earlier[-1]}, so TensorBoard "
            "will read the new rows before the old ones. Set the clock.",
            stacklevel=2,
        )

    def _append(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for name, value in row["values"].items():
                self.writer.add_scalar(name, value, row["step"])
        self.writer.flush()

    def _sync_to_disk(self) -> dict[str, int]:
        self.writer.flush()
        files = self._files()
        for file in files:
            sync(file)
        return {file.name: file.stat().st_size for file in files}

    def _close(self) -> None:
        writer, self.writer = self.writer, None
        if writer is not None:
            writer.close()
