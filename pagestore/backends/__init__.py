"""The places that hold pages and heads. Each fulfils `pagestore.pages.backend.Backend`."""

import os
import re
from typing import TYPE_CHECKING, Any

from pagestore.backends.local.backend import LocalBackend
from pagestore.backends.local.failures import explain
from pagestore.backends.local.memory import MemoryDatabase
from pagestore.backends.local.opening import open_database
from pagestore.backends.mounts import is_shared_folder
from pagestore.errors import NotFoundError, UsageError
from pagestore.pages.backend import Backend
from pagestore.support.signals import refuse_inside_a_busy_handler

if TYPE_CHECKING:
    from pagestore.backends.objects.blobs import BlobStore

MEMORY = "memory://"

# As scp and rsync write a path on another machine. A colon before a digit is more likely part of a time of day.
_REMOTE_PATH = re.compile(r"(?P<host>([\w.-]+@)?\w[\w.-]*):((?P<clearly>$|[/~\\])|(?!\d))")


def open_backend(
    location: "str | BlobStore",
    *,
    create: bool = True,
    readonly: bool = False,
    shared: bool | None = None,
    single_host: bool = False,
    client: Any = None,
) -> Backend:
    """Choose the backend for a location, and open it. The arguments are those of `pagestore.open`."""
    refuse_inside_a_busy_handler()
    if not isinstance(location, str) or location.startswith("s3://"):
        from pagestore.backends.objects.opening import open_blobs  # Here, since most programs never need it.

        return open_blobs(location, create=create, readonly=readonly, client=client)
    if client is not None:
        raise UsageError(f"client= is for s3:// stores, and {location!r} is not one")
    if location == MEMORY:
        if shared:
            raise UsageError("a memory:// store lives in one process; shared=True is for a folder")
        if not create:
            raise NotFoundError("a memory:// store starts empty, so it cannot be opened without creating it")
        return LocalBackend(location, MemoryDatabase())
    if not location or re.match(r"(?i)(s3|gs|memory):|.*://", location) or "\0" in location:
        raise UsageError(
            f"{location!r} is not a store's location; give a folder, or as text, s3://bucket/prefix or memory://"
        )
    refuse_remote_path(location)
    folder = os.path.realpath(location)
    try:
        is_shared = is_shared_folder(folder, shared, single_host=single_host, readonly=readonly)
    except OSError as error:
        raise explain(folder, error) from None
    if is_shared:
        from pagestore.backends.objects.opening import open_shared_folder

        return open_shared_folder(folder, create=create, readonly=readonly)
    return LocalBackend(folder, open_database(folder, create=create))


def refuse_remote_path(location: str, *, strictly: bool = False) -> None:
    """Raise `UsageError` for a path such as `laptop:/data/x`, which would otherwise make a local folder.

    `laptop:x` may be meant as a local name, and is refused only `strictly`.
    """
    match = _REMOTE_PATH.match(location)
    if not match or location.startswith(("s3://", MEMORY)) or os.path.isdir(location):
        return
    if strictly or match["clearly"] is not None or "@" in match["host"]:
        raise UsageError(
            f"{location!r} looks like a path on the machine {match['host']!r}, which pagestore cannot reach. Copy to a "
            "local folder and send that with rsync, or send the file that `pagestore pack` writes, or use s3://. "
            f"For a local folder of that name, write {'./' + location!r}"
        )
