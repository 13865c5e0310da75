"""The code behind `trainbus.storage`."""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar

import attrs

from trainbus import ConfigurationError, options
from trainbus_helpers.credentials import NOT_AZURE

_PASSWORD = re.compile(rf"(?<=://)([^/:]*:(?!\d+(?:/|$)).*|{NOT_AZURE}[^/]*)@")
_COLLAPSED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|memory|s?ftp|https?):/")


@attrs.frozen(repr=False)
class URL:
    """A file or a folder behind fsspec, with methods like those of `Path`. Get one from `locate`.

    As text it leaves out any user name, password and query. Every failure is an `OSError`, and a
    store that does not answer is never taken for an empty one.

    Args:
        address: The URL up to any "?".
        query: The rest, from the "?" on.
    """

    _address: str
    _query: str = ""

    def __str__(self) -> str:
        return _PASSWORD.sub("", self._address)

    def __repr__(self) -> str:
        return f"URL({str(self)!r})"

    def __truediv__(self, name: str) -> "URL":
        return URL(f"{self._address.removesuffix('/')}/{name}", self._query)

    @property
    def name(self) -> str:
        """The last part of the URL."""
        return str(self).rpartition("/")[2]

    @property
    def stem(self) -> str:
        """The name without its suffix."""
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        """The name's extension, such as ".ckpt"."""
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "URL":
        """The folder that holds it."""
        return URL(self._address.rpartition("/")[0], self._query)

    def with_name(self, name: str) -> "URL":
        """Return the URL of `name` in the same folder."""
        return self.parent / name

    def with_suffix(self, suffix: str) -> "URL":
        """Return the same URL with another extension."""
        return self.with_name(self.stem + suffix)

    def absolute(self) -> "URL":
        """Return the URL itself, which is always absolute."""
        return self

    def resolve(self) -> "URL":
        """Return the URL without its credentials and query, for comparing it with another."""
        return URL(str(self))

    def exists(self) -> bool:
        """Return whether a file or a folder is there."""
        return bool(self._info())

    def is_file(self) -> bool:
        """Return whether a file is there."""
        return self._info().get("type") == "file"

    def is_dir(self) -> bool:
        """Return whether a folder is there."""
        return self._info().get("type") == "directory"

    def size(self) -> int:
        """Return the file's size in bytes."""
        with self._driver() as (system, path):
            return int(system.info(path)["size"])

    def iterdir(self) -> list["URL"]:
        """Return what the folder holds. In an object store, a missing folder is an empty one."""
        with contextlib.suppress(FileNotFoundError), self._driver() as (system, path):
            found = (entry.rstrip("/") for entry in system.ls(path, detail=False))
            inside = (entry for entry in found if entry.strip("/") != path.strip("/"))
            return [self / entry.rpartition("/")[2] for entry in inside]
        return []

    def files_within(self) -> list[str]:
        """Return the relative names of the files in this folder and its subfolders."""
        with self._driver() as (system, path):
            start = f"{path.strip('/')}/"
            found = (entry.strip("/") for entry in system.find(path))
            return [entry.removeprefix(start) for entry in found if entry.startswith(start)]

    @contextlib.contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        """Open the file. Only the parts that are read are fetched."""
        with self._driver() as (system, path):
            file = system.open(path, "rb")
        with file:
            yield file

    def read_bytes(self) -> bytes:
        """Return the file's contents."""
        with self._driver() as (system, path):
            return bytes(system.cat_file(path))

    def write_bytes(self, data: bytes, *, exclusive: bool = False) -> None:
        """Write the file. With `exclusive`, raise `FileExistsError` if it is there already."""
        with self._driver(writing=True) as (system, path):
            system.pipe_file(path, data, **({"mode": "create"} if exclusive else {}))

    def download(self, target: Path) -> None:
        """Copy the file to the local path `target`."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._driver() as (system, path):
            system.get_file(path, str(target))

    def upload(self, source: Path) -> None:
        """Copy the local file `source` to this URL."""
        with self._driver(writing=True) as (system, path):
            system.put_file(str(source), path)

    def rename(self, target: "URL") -> None:
        """Copy the file or the folder, and only then remove it. That is not one step."""
        for name in self.files_within() if self.is_dir() else [None]:
            old, new = (self, target) if name is None else (self / name, target / name)
            with local_copy(old) as copied:
                new.upload(copied)
        self.remove()

    replace = rename

    def unlink(self, *, missing_ok: bool = False) -> None:
        """Remove the file. With `missing_ok`, it is no error if there is none."""
        ignored = (FileNotFoundError,) if missing_ok else ()
        with contextlib.suppress(*ignored), self._driver() as (system, path):
            system.rm_file(path)

    def remove(self) -> None:
        """Remove the file, or the folder with all that it holds."""
        if not self.is_dir():
            self.unlink(missing_ok=True)
            return
        for name in self.files_within():
            (self / name).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError), self._driver() as (system, path):
            if not system.async_impl:  # A store with real folders still has the empty ones.
                system.rm(path, recursive=True)

    def _info(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError), self._driver() as (system, path):
            return dict(system.info(path))
        return {}

    @contextlib.contextmanager
    def _driver(self, *, writing: bool = False) -> Iterator[tuple[Any, str]]:
        import fsspec  # noqa: PLC0415 (slow to import, and most runs are local)

        try:
            system, path = fsspec.url_to_fs(self._address + self._query)
            system.invalidate_cache()  # Another process may have changed the folder.
            if writing and not system.async_impl:  # Object stores are async, and have no folders.
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield system, path
        except ImportError as error:
            raise _no_driver(self, error) from error
        except Exception as error:
            text = f"{self}: {error}" if isinstance(error, OSError) else f"{self}: {error!r}"
            hidden = [*_PASSWORD.findall(self._address), self._query[1:]]
            for secret in filter(None, (*hidden, hidden[0].partition(":")[2])):
                text = text.replace(secret, "***")
            known = (FileNotFoundError, FileExistsError, PermissionError)
            kind = next((kind for kind in known if isinstance(error, kind)), OSError)
            raise kind(text) from (None if any(hidden) else error)


Location = Path | URL
_L = TypeVar("_L", bound=Location)


def locate(given: object, name: str, *, of: str | None = None) -> Location:
    """Check an option that names a file or a folder, and return it as a `Path` or a `URL`.

    Args:
        given: A path, or a URL such as `s3://bucket/run`.
        name: The option's name, for the error message.
        of: The name of the class or function that has the option, for the error message.
    """
    if isinstance(given, URL):
        return given
    text = os.fspath(options.path(urls=True).check(given, name, of=of))  # type: ignore[call-overload]
    if _COLLAPSED_URL.match(text) and "://" not in text:
        raise ConfigurationError(
            f"`{name}` looks like a URL of which `Path` has dropped a slash. Give it as a string."
        )
    text = re.sub("^(file|local)://", "", text)
    if "://" not in text:
        return Path(text).expanduser()
    import fsspec  # noqa: PLC0415

    address, mark, query = text.partition("?")
    url = URL(address if address.endswith("://") else address.rstrip("/"), mark + query)
    try:
        for link in text.split("::"):
            if re.match(r"[\w+.-]+(://|$)", link):
                fsspec.get_filesystem_class(link.partition("://")[0])
    except (ImportError, ValueError) as error:
        raise _no_driver(url, error) from error
    return url


@contextlib.contextmanager
def local_copy(file: Location) -> Iterator[Path]:
    """Yield a path as it is, and for a URL a download that lasts as long as the block."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="trainbus-") as folder:
        file.download(copied := Path(folder, file.name))
        yield copied


def run_folder(trainer: Any) -> Location | None:
    """Return the `directory` of the plugin with the lowest `folder_rank`, if any has one."""
    holders = [p for p in trainer.plugins.values() if hasattr(p, "folder_rank") and p.directory]
    first = min(holders, key=lambda plugin: plugin.folder_rank, default=None)
    return None if first is None else locate(first.directory, "directory")


def unused_name(place: _L) -> _L:
    """Return a free name to move a file aside to: for `run.json`, `run.1.json` or `run.2.json`."""
    names: Any = (place.with_name(f"{place.stem}.{n}{place.suffix}") for n in itertools.count(1))
    free: _L = next(name for name in names if not name.exists())
    return free


def _no_driver(url: URL, error: Exception) -> ConfigurationError:
    advice = error if isinstance(error, ImportError) else f"{error}. Check the URL's first part"
    return ConfigurationError(f"fsspec has no driver installed for {url}. {advice}.")
