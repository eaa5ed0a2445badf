"""Opens a backend on each kind of blob store."""

from typing import Any

from pagestore.backends.local.folder import prepare_for_new_store
from pagestore.backends.mounts import found_kind
from pagestore.backends.objects.backend import ObjectBackend
from pagestore.backends.objects.blobs import BlobStore
from pagestore.backends.objects.folder import FolderBlobs, explain
from pagestore.backends.objects.folder_files import Files
from pagestore.backends.objects.requests import BlobClient
from pagestore.errors import FormatError, UsageError


def open_blobs(location: str | BlobStore, *, create: bool, readonly: bool, client: Any) -> ObjectBackend:
    """On S3, or on a blob store that the caller brings and remains free to use."""
    if isinstance(location, str):
        from pagestore.backends.objects.s3 import S3Blobs  # Here, since importing boto3 takes long.

        bucket = S3Blobs(location, client)
        blobs = BlobClient(bucket, on_close=bucket.close)
    elif not isinstance(location, BlobStore):
        raise UsageError(f"a store's location is text, a path or a pagestore.blobs.BlobStore, not {location!r}")
    elif client is not None:
        raise UsageError("client= is for s3:// stores, and a blob store is not one")
    else:
        blobs = BlobClient(location, foreign=True)
    try:
        return ObjectBackend(blobs, create=create, readonly=readonly)
    except BaseException:
        blobs.close()
        raise


def open_shared_folder(folder: str, *, create: bool, readonly: bool) -> ObjectBackend:
    try:
        is_new = found_kind(folder) is None
        if is_new:
            prepare_for_new_store(folder, create=create)
            if found_kind(folder) is False:
                raise FormatError(f"another process has just made a local store at {folder!r}; open it again")
        blobs = FolderBlobs(Files(folder, readonly=readonly), create=is_new and create)
        if is_new:
            found_kind(folder)  # It raises if another process has made a local store here meanwhile.
    except OSError as error:
        raise explain(folder, error) from None
    return ObjectBackend(BlobClient(blobs), create=create, readonly=readonly)
