"""Tensors' values in a file without a name. A frozen base may be too large to hold twice."""

import io
import tempfile
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from trainbus._errors import ConfigurationError


class OnDisk:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[Tensor, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def add(self, tensor: Tensor, values: Tensor) -> None:
        start = self._file.tell()
        try:
            torch.save(values, self._file)
            self._file.flush()
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second.
            raise ConfigurationError(
                f"The frozen weights cannot be kept in {tempfile.gettempdir()} during a trial run. "
                "Set TMPDIR to a folder with room for them."
            ) from error
        self._places[tensor] = start, self._file.tell() - start

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for tensor, (start, size) in self._places.items():
            self._file.seek(start)
            yield tensor, torch.load(io.BytesIO(self._file.read(size)), weights_only=True)
