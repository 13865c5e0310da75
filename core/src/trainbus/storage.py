"""Places to write to: a path on a mounted disk, or a URL that fsspec can open.

`locate` returns a `Path` or a `URL`. A `URL` has the methods of `Path` that make sense in an
object store. Retries and credentials are left to the store's own driver.
"""

from trainbus_helpers.storage import URL, local_copy, locate, run_folder, unused_name
from trainbus_helpers.storage import Location as Location  # noqa: PLC0414

__all__ = ["URL", "local_copy", "locate", "run_folder", "unused_name"]
