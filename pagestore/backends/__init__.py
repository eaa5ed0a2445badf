"""The places that hold pages and heads. Each fulfils `pagestore.pages.backend.Backend`."""

import os
import re
from typing import Any

from pagestore.backends.local.backend import LocalBackend
from pagestore.backends.local.memory import MemoryDatabase
from pagestore.backends.local.opening import open_database
from pagestore.errors import NotFoundError, UsageError
from pagestore.pages.backend import Backend
from pagestore.signals import refuse_inside_a_busy_handler

MEMORY = "memory://"

# As scp and rsync write a path on another machine. A colon before a digit is more likely part of a time of day.
_REMOTE_PATH = re.compile(r"(?P<host>([\w.-]+@)?\w[\w.-]*):((?P<clearly>$|[/~\\])|(?!\d))")


def open_backend(location: str, *, create: bool, readonly: bool, single_host: bool, client: Any) -> Backend:
    refuse_inside_a_busy_handler()
    if location.startswith("s3://"):
        from pagestore.backends.objects.backend import ObjectBackend  # Here, since importing boto3 takes long.
        from pagestore.backends.objects.requests import Blobs
        from pagestore.backends.objects.s3 import S3Blobs

        return ObjectBackend(Blobs(S3Blobs(location, client), foreign=False), create=create, readonly=readonly)
    if client is not None:
        raise UsageError(f"client= is for s3:// stores, and {location!r} is not one")
    if location == MEMORY:
        if not create:
            raise NotFoundError("a memory:// store starts empty, so it cannot be opened without creating it")
        return LocalBackend(location, MemoryDatabase())
    if not location or re.match(r"(?i)(s3|gs|memory):|.*://", location) or "\0" in location:
        raise UsageError(
            f"{location!r} is not a store's location; give a folder, or as text, s3://bucket/prefix or memory://"
        )
    refuse_remote_path(location)
    database = open_database(location, create=create, single_host=single_host)
    return LocalBackend(database.folder.path, database)


def refuse_remote_path(location: str, *, strictly: bool = False) -> None:
    """`laptop:/data/x` would make a local folder. Only `strictly` is `laptop:x` refused, which may be meant as one."""
    match = _REMOTE_PATH.match(location)
    if not match or location.startswith(("s3://", MEMORY)) or os.path.isdir(location):
        return
    if strictly or match["clearly"] is not None or "@" in match["host"]:
        raise UsageError(
            f"{location!r} looks like a path on the machine {match['host']!r}, which pagestore cannot reach. Copy to a "
            "local folder and send that with rsync, or send the file that `pagestore pack` writes, or use s3://. "
            f"For a local folder of that name, write {'./' + location!r}"
        )
