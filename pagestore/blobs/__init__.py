"""A store in a place of your own: write a `BlobStore`, run `check_blob_store`, and give it to `pagestore.open`."""

from pagestore.backends.objects.blobs import BlobStore, Listed, Stored, Swap, UnansweredError
from pagestore.blobs.conformance import check_blob_store

__all__ = ["BlobStore", "Listed", "Stored", "Swap", "UnansweredError", "check_blob_store"]
