"""What a dataset holds for each row, such as a split's indices, a tensor or a list of files.

No row is loaded, so none of the dataset's code runs.
"""

import contextlib
import sys
import zlib
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from trainbus import nested
from trainbus.engine import length

_MOST_ROWS, _MOST_ITEMS, _WIDTH = 5_000_000, 200_000, 8


class Column(NamedTuple):
    """Something that has one entry for each row."""

    path: str
    rows: int
    numbers: Any = None
    """A tensor with a few numbers for each row, or None if the entries cannot be read."""
    are_indices: bool = False


Parts = Iterator[Column]


def columns(source: object) -> Parts:
    """Yield a loader's columns. Data may be stored in any way, and what cannot be read is left."""
    with contextlib.suppress(Exception):
        yield from _of_loader("data", source)


def _of_loader(path: str, loader: Any) -> Parts:
    if isinstance(parts := getattr(loader, "loaders", None), Mapping):
        for name, part in parts.items():
            yield from _of_loader(f"{path}[{name!r}]", part)
    elif not isinstance(loader, DataLoader):
        if isinstance(loader, (list, tuple, Tensor)):
            yield from _of_column(path, loader, None)
    elif not isinstance(loader.dataset, IterableDataset):
        yield from _of_dataset(f"{path}.dataset", loader.dataset, None, depth=6)
        if (indices := getattr(loader.sampler, "indices", loader.sampler)) is not None:
            yield from _of_column(f"{path}.sampler", indices, None, exact=True)


def _of_dataset(path: str, dataset: Any, rows: Tensor | None, *, depth: int) -> Parts:
    """`rows` are the dataset's rows that are in use, or None for all."""
    if not depth or (size := length(dataset)) is None:
        return
    if _is_column(dataset) or _package(dataset) in ("datasets", "pandas"):
        yield from _of_column(path, dataset, rows)
        return
    yield Column(path, size if rows is None else len(rows))
    if isinstance(dataset, Subset) and size <= _MOST_ROWS:
        chosen = torch.as_tensor(dataset.indices, dtype=torch.int64, device="cpu")
        if chosen.ndim != 1:
            return
        chosen = chosen if rows is None else chosen[rows]
        yield from _of_column(f"{path}.indices", chosen, None, exact=True)
        yield from _of_dataset(f"{path}.dataset", dataset.dataset, chosen, depth=depth - 1)
        return
    for name, value in _held_by(dataset):
        if length(value) == size:
            yield from _of_dataset(f"{path}.{name}", value, rows, depth=depth - 1)
        elif isinstance(dataset, ConcatDataset) and isinstance(value, Dataset) and rows is None:
            yield from _of_dataset(f"{path}.{name}", value, None, depth=depth - 1)


def _held_by(dataset: Any) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(dataset, "__dict__", {}).items():
        if "cache" in name.lower() or (type(value) is list and any(x is None for x in value)):
            continue
        few = isinstance(value, (list, tuple, Mapping)) and 0 < len(value) <= 64
        parts = (nested.parts(value) or {}) if few else {}
        grouped = isinstance(value, Mapping) or all(
            isinstance(part, (Tensor, Dataset)) for part in parts.values()
        )
        for key, part in parts.items() if few and grouped else ():
            yield from [(f"{name}.{key}", part)] if _may_hold_rows(part) else ()
        if _may_hold_rows(value) and not (few and grouped):
            yield name, value


def _may_hold_rows(value: object) -> bool:
    tables = "datasets", "pandas"
    return _is_column(value) or isinstance(value, Dataset) or _package(value) in tables


def _is_column(value: object) -> bool:
    return type(value) in (list, tuple, range, Tensor) or type(value).__name__ == "ndarray"


def _of_column(path: str, column: Any, rows: Tensor | None, *, exact: bool = False) -> Parts:
    if (size := length(column)) is None:
        return
    if not (_is_column(column) or _package(column) in ("datasets", "pandas")):
        return
    count, numbers = size if rows is None else len(rows), None
    if 0 < size <= _MOST_ROWS and count and (numbers := _numbers(column)) is not None:
        numbers = (numbers if rows is None else numbers[rows]).nan_to_num(0, 0, 0)
    yield Column(path, count, numbers, exact)


def _numbers(column: Any) -> Tensor | None:
    """Return a few numbers for each row, or None if the column is not one that can be read."""
    if _package(column) == "datasets":
        return _of_table(column)
    if _package(column) == "pandas":
        numeric = column.select_dtypes("number") if column.ndim == 2 else column
        column = (numeric if numeric.size else column.index).to_numpy()
    if type(column).__name__ == "ndarray" and column.dtype.kind in "biuf":
        flat = column.reshape(len(column), -1) if column.flags.c_contiguous else column
        few = flat[:, _spaced(flat.shape[1])] if flat.ndim > 1 and flat.size else flat
        return torch.from_numpy(few.astype("float64")).reshape(len(few), -1)
    if isinstance(column, Tensor):
        if not _is_readable(column):
            return None
        few = column.detach()
        while few.ndim > 2:
            few = few[:, few.shape[1] // 2]
        return (few[:, None] if few.ndim == 1 else few[:, _spaced(few.shape[1])]).double()
    if len(column) > _MOST_ITEMS:
        return None
    padded = [[*_of_item(item), *[0.0] * _WIDTH][:_WIDTH] for item in column]
    return torch.tensor(padded, dtype=torch.float64, device="cpu")


def _of_item(item: Any, depth: int = 3) -> Iterator[float]:
    if isinstance(item, Real):
        yield float(item)
    elif isinstance(item, str) or hasattr(item, "__fspath__"):
        # The same files may lie in another folder on another machine.
        yield zlib.crc32(str(item).rpartition("/")[2][-200:].encode(errors="replace")) / 2**32
    elif isinstance(item, Tensor) and _is_readable(item):
        yield from item.detach().flatten()[:: -(-item.numel() // 2)].tolist()
    elif type(item).__name__ == "ndarray" and item.size and item.dtype.kind in "biuf":
        yield float(item.flat[item.size // 2])
    elif depth and isinstance(item, (list, tuple, dict)):
        parts = [item[key] for key in sorted(item, key=str)] if isinstance(item, dict) else item
        for part in parts[:_WIDTH]:
            yield from _of_item(part, depth - 1)


def _of_table(table: Any) -> Tensor | None:
    """Describe a table of the library `datasets`, by its numbers and the lengths of its texts."""
    arrow, columns = sys.modules["pyarrow"], []
    for column in getattr(getattr(table, "data", None), "columns", ())[:_WIDTH]:
        kind = str(column.type).removeprefix("large_")
        if arrow.types.is_integer(column.type) or arrow.types.is_floating(column.type):
            columns.append(column)
        elif kind == "string" and len(column) <= _MOST_ITEMS:
            ends = arrow.compute.utf8_slice_codeunits(column, -200).to_pylist()
            columns.append(arrow.chunked_array([[next(_of_item(end or "")) for end in ends]]))
        elif kind == "string" and not any("/" in (x or "") for x in column[:8].to_pylist()):
            columns.append(arrow.compute.binary_length(column))
        elif kind.startswith("list"):
            columns.append(lengths := arrow.compute.list_value_length(column))
            shortest = arrow.compute.min(lengths).as_py()
            if shortest and arrow.types.is_integer(column.type.value_type):
                columns.append(arrow.compute.list_element(column, shortest // 2))
    values = [torch.from_numpy(column.to_numpy().astype("float64")) for column in columns]
    if (chosen := getattr(table, "_indices", None)) is not None:
        indices = torch.from_numpy(chosen.column(0).to_numpy().astype("int64"))
        values = [each[indices] for each in values]
    return torch.stack(values, 1) if values else None


def _is_readable(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    odd = tensor.is_complex() or tensor.is_quantized
    return plain and tensor.is_cpu and not odd and tensor.numel() > 0


def _spaced(size: int) -> slice:
    return slice(None, None, -(-size // _WIDTH))


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]
