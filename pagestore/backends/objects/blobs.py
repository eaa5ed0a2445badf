"""The contract of a blob store: the six requests on which the packs, the heads and the collector are built."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from pagestore.errors import BackendError


class UnansweredError(BackendError):
    """For a `BlobStore.put_if` to raise when it got no answer: the swap may have been applied, or may yet be.

    pagestore then reads the record to find out, and raises `CommitUnknownError` if it cannot tell.
    """


class Stored(NamedTuple):
    """One version of a record, as `BlobStore.get` returns it.

    Attributes:
        body: The record's bytes.
        etag: Names this version. It is any text that is not empty and changes whenever `body` does.
    """

    body: bytes
    etag: str


class Listed(NamedTuple):
    """A blob, as `BlobStore.objects` lists it.

    Attributes:
        key: Its whole key.
        size: Its length in bytes.
        etag: A record's current etag, which saves a read now and then. It may be left out.
    """

    key: str
    size: int
    etag: str = ""


class Swap(NamedTuple):
    """What `BlobStore.put_if` returns.

    Attributes:
        etag: That of the new version, or None if the condition failed.
        resent: Whether the request was sent more than once, so that its own first copy may be why the condition failed.
    """

    etag: str | None
    resent: bool = False


@runtime_checkable
class BlobStore(Protocol):
    """Bytes by key. Give one to `pagestore.open`, and test it with `check_blob_store`.

    A key is up to 200 ASCII characters, with at most one slash. It names one of two kinds of blob. A *pack* is written
    once with `put`, read with `get_range` and removed with `delete`. A *record* is written with `put_if`, read with
    `get`, and never removed.

    A write must be durable when it returns, and seen by every request that begins after that, from any process.
    Requests come from many threads at once. One that fails must raise, and never pass for a missing blob.
    """

    @property
    def location(self) -> str:
        """Where the blobs are, for messages."""

    def get(self, key: str) -> Stored | None:
        """The record, or None if there is none."""

    def put_if(self, key: str, body: bytes, etag: str | None) -> Swap:
        """Replace the record if its version is `etag` or, if that is None, create it if there is none.

        The test and the write are one atomic step. Raise a `BackendError` if the record was certainly not written.
        `UnansweredError`, or any error that is not pagestore's, means that it may have been.
        """

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        """These bytes of the pack, fewer or none if it ends early, or None if there is no such pack."""

    def put(self, key: str, body: bytes) -> None:
        """Store a pack, under a key that has never held other bytes."""

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        """Remove these packs, of which some may be gone already. Return those that stayed, each with the reason."""

    def objects(self, start: str) -> Iterable[Listed]:
        """Each blob whose key begins with `start` and has no further slash, in any order."""


@runtime_checkable
class LaggingBlobStore(BlobStore, Protocol):
    """A blob store whose `get` and `objects` may be out of date, as those of a shared folder are.

    Two answers must still be true: whether a `put_if` succeeded, and a None from `get_range`. Wherever an old answer
    from `get` or `objects` could lose data, the commit or the collector uses the calls below instead.
    """

    def get_newest(self, key: str) -> Stored | None:
        """A version that was current at some moment of this call. That may cost a write."""

    def head_keys(self, start: str) -> Iterable[str]:
        """The keys under `heads/` that begin with `start`, as far as they can be seen, and those of lost heads."""

    def enrol(self, key: str) -> int:
        """Put a new head on the roster, which is the list of heads that collectors go by, and return an epoch.

        If some collector's `roll_call` leaves this head out, the result is at least that collector's epoch. So the
        head's packs are named too late for that collector to delete them.
        """

    def roll_call(self, epoch: int) -> Iterable[str]:
        """The keys of all heads on the roster."""

    def spend_reserve(self) -> None:
        """The disk is full: give up the room that was kept back for the writes that lead to freeing more."""

    def keep_reserve(self) -> None:
        """Take back as much of that room as there is. It never raises."""
