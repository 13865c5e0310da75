"""Keeping a second writer away from a file or a folder.

On a disk that takes a lock of the operating system, which ends with its process. An object store
has no locks, and neither have some mounts, so there it takes a lease: a small file that names its
holder, who renews it.
"""

from trainbus_helpers.locks import Lock

__all__ = ["Lock"]
