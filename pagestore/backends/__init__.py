"""The places that hold pages and heads. Each fulfils `pagestore.pages.backend.Backend`."""

import re
from typing import Any

from pagestore.backends.local.backend import LocalBackend
from pagestore.backends.local.lmdb import open_database
from pagestore.backends.local.memory import MemoryDatabase
from pagestore.errors import NotFoundError, UsageError
from pagestore.pages.backend import Backend

MEMORY = "memory://"


def open_backend(location: str, *, create: bool, readonly: bool, single_host: bool, client: Any) -> Backend:
    if location.startswith("s3://"):
        from pagestore.backends.s3.backend import S3Backend  # Here, since importing boto3 takes long.

        return S3Backend(location, create=create, readonly=readonly, client=client)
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
    database = open_database(location, create=create, single_host=single_host)
    return LocalBackend(database.folder, database)
