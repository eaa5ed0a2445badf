"""The contract between the store and the places that hold its pages.

A backend keeps stored forms by id, and named heads that say which pages are roots. It knows nothing of
states or runs, and the layers above it use nothing but what is declared here. The rule that makes commits safe beside
the collector is in `Transaction`. A new place to keep bytes needs only the much smaller `pagestore.blobs.BlobStore`.
"""

import os
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from pagestore.errors import BackendError, ConflictError, FormatError
from pagestore.pages.form import Header
from pagestore.pages.page import Buffer, PageId

FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)  # An older store is marked with the present version before its first change.
_ATTEMPTS = 20

Result = TypeVar("Result")

Progress: TypeAlias = Callable[[str, int, int | None], None]
"""Told the phase, how much of it is done, and its total if that is known."""


def no_progress(phase: str, done: int, total: int | None) -> None:
    """The default `Progress`."""


class DamagedHeadError(FormatError):
    """A head cannot be read. `key` is the backend's own name for it, and `remains` what is stored there."""

    def __init__(self, name: str, flaw: str, key: bytes, remains: bytes) -> None:
        super().__init__(name, flaw, key, remains)
        self.name = name
        self.flaw = flaw
        self.key = key
        self.remains = remains

    def __str__(self) -> str:
        what = f"the head {self.name!r}" if self.name else "the store"
        return f"{what} {self.flaw}; `pagestore salvage` restores it if it can, and otherwise drops what is lost"


OnFault: TypeAlias = Callable[[DamagedHeadError], object]


def reraise(error: Exception) -> None:
    raise error


class RetryError(BackendError):
    """Maintenance removed something that a transaction relied on. Nothing was committed: begin again."""


class NoRoomError(BackendError):
    """The disk, or the address space that maps it, is full. Nothing was committed."""


UNDO = "undo/"
"""The names of the heads that keep what a change has released, until the next collection, begin with this."""


def retrying(attempt: Callable[[], Result], before_again: Callable[[], None] = lambda: None) -> Result:
    """Call `attempt` until it does not raise `RetryError`, up to a limit, with `before_again` between the calls."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except RetryError:
            before_again()
    return attempt()


def conflict(head_name: str) -> ConflictError:
    kind, _, name = head_name.partition("/")
    return ConflictError(f"someone else changed {kind} {name!r} first, so nothing was committed; refresh() and retry")


def another_store(location: str) -> BackendError:
    return BackendError(
        f"{location!r} is not the same store here as in the process that commits; all must open one store, so across "
        "machines use a shared folder or S3, and not a local disk"
    )


class Head(NamedTuple):
    """One version of a named head."""

    name: str
    value: bytes | None = None  # None while the head does not exist
    roots: tuple[PageId, ...] = ()
    revision: int = 0  # raised by users' changes only, and never used twice for one name
    token: object = None  # the backend's own; it differs once a collection may have replaced or deleted forms
    pending: bool = False  # whether it keeps pages for a commit that may have been killed, until its next swap


def unused_revision() -> int:
    """For a head whose revision was lost with its record: one that no handle can be holding."""
    return (1 << 40) + int.from_bytes(os.urandom(5))


@dataclass(frozen=True)
class GcReport:
    """What `Store.gc` found and did or, in a dry run, would do.

    Attributes:
        live_pages: How many pages are kept, delta bases included.
        live_bytes: Their stored size.
        deleted_pages: How many pages were deleted.
        deleted_bytes: Their stored size.
        reusable_bytes: Space in a local store's file that is free for new pages, but not given back.
        returned_bytes: Space that went back to the filesystem or the bucket.
        pending_bytes: Space that is held for commits that are under way, or whose writer was killed.
        pending_heads: The heads, such as "run/NAME", whose next commit or deletion frees that space. A local store
            names none.
        reencoded_pages: How many pages `compact=True` has stored in a new form.
        dry_run: Whether nothing was changed.
    """

    live_pages: int
    live_bytes: int
    deleted_pages: int
    deleted_bytes: int
    reusable_bytes: int = 0
    returned_bytes: int = 0
    pending_bytes: int = 0
    pending_heads: tuple[str, ...] = ()
    reencoded_pages: int = 0
    dry_run: bool = False


class Footprint(NamedTuple):
    """What a store really takes on its disk or in its bucket."""

    disk_bytes: int
    reusable_bytes: int  # the part of that which is free for new pages
    is_complete: bool  # if not, counting was stopped early, and the store takes more
    is_small: bool  # whether walking all its pages takes no time to speak of


@runtime_checkable
class StatePageProvider(Protocol):
    """Reads pages by id, as `Store.pages` does. An id is given as 64 hex digits or 32 bytes.

    Both methods raise `UsageError` for a malformed id, `MissingPageError` for a page that is not stored, and
    `CorruptPageError` for one that is damaged.
    """

    def get(self, page_id: str | bytes) -> bytes:
        """The page's bytes, checked against its id. For an engine's own page they are the body that it stored."""

    def links(self, page_id: str | bytes) -> tuple[str, ...]:
        """The ids, in hex, of the pages that this page keeps alive."""


class FormView(Protocol):
    """Stored forms by id, for one thread and a short while."""

    def form(self, page_id: PageId) -> Buffer | None:
        """The form, valid until the view closes, or None if there is none."""

    def header(self, page_id: PageId) -> Header | None:
        """The form's header without its payload. Raises `CorruptPageError` if it is unreadable."""


class FormSource(Protocol):
    """Where stored forms are read from: a backend, an open transaction or a packed file."""

    def view(self) -> AbstractContextManager[FormView]:
        """Open a view, and close it soon: on a local store it is a read transaction."""

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        """A hint that these pages, and so their delta bases, are about to be read in this order."""


class PlacedSource(FormSource, Protocol):
    """A source that also knows where its forms are stored, which `verify` needs."""

    def place(self, page_id: PageId) -> bytes:
        """Equal for two heads exactly when they read the same stored form of the page."""

    def vanished(self) -> Collection[PageId]:
        """The pages that a writer would take for stored although their files are gone, reached by the head or not."""


class Transaction(Protocol):
    """One attempt to move a head.

    Every page that the commit names, as a root, a link or a base, is reached by the head that it replaces
    or by an adopted head, or was given to `put`, or was returned by `reuse`. The backend keeps all of those
    from the collector, so a writer never has to ask whether a page is garbage.
    """

    @property
    def source(self) -> FormSource:
        """The pages of the head and of adopted heads, and those put or reused so far."""

    @property
    def damaged(self) -> Collection[PageId]:
        """The pages that verification had found bad when the transaction began."""

    def put(self, page_id: PageId, form: bytes) -> None:
        """Make sure that the page is stored, from any thread and in bounded memory.

        A sound form that is already there stays, and a bad one gives way. The rank in `form` is only a guess: the
        backend passes it through `ranks.refit` against the forms that it really has.
        """

    def reuse(self, page_ids: Iterable[PageId]) -> set[PageId]:
        """Return those of the pages that are stored soundly, with all their delta bases, and keep them for this commit.

        The pages that they link to are neither checked nor kept.
        """

    def adopt(self, other: Head) -> None:
        """Let the commit name whatever `other` reaches. Raises `RetryError`, now or at commit, if that is gone."""

    def catch_up(self) -> None:
        """Make `source` show the forms that are stored now, if a compaction has replaced them since the head was read.

        It may cost what `secure` does, which then costs no more.
        """

    def secure(self) -> None:
        """Pin the bases of all that was put, so that no collection can make the commit raise `RetryError`."""

    def invite(self, roots: Sequence[PageId], earlier: bytes | None) -> bytes:
        """An invitation, which another process passes to `Backend.contribute` to add pages to this commit.

        That process may read and name the pages that `roots` reach, all of which the head must reach too. If it still
        has its contribution to the previous commit, `earlier` is that contribution's receipt, and the invitation then
        leaves out what the process already knows.
        """

    def include(self, receipt: bytes) -> None:
        """Treat the pages that a contribution has handed over as if they had been given to `put`."""

    def commit(self, value: bytes | None, roots: Sequence[PageId]) -> Head:
        """Durably swap the head, or delete it if `value` is None. Raises `ConflictError` if its revision moved."""

    def close(self) -> None:
        """Let go of whatever was not committed. Harmless after a commit."""


class Contribution(Protocol):
    """One process's share of a commit that another has begun. `source`, `damaged` and `put` are a `Transaction`'s."""

    @property
    def source(self) -> FormSource: ...

    @property
    def damaged(self) -> Collection[PageId]: ...

    def put(self, page_id: PageId, form: bytes) -> None: ...

    def hand_over(self) -> bytes:
        """Store all that was put, and return the receipt for `Transaction.include`.

        If this process dies and its pages are collected before the commit, that raises `RetryError`.
        """

    def close(self) -> None:
        """Call it once the commit has landed or failed."""


class Backend(StatePageProvider, Protocol):
    """All that the layers above ask of a store. As a `StatePageProvider`, it gives every page that a head reaches."""

    @property
    def location(self) -> str:
        """Where the store is, for people."""

    @property
    def address(self) -> object:
        """What another process passes to `pagestore.open` to reach this store. It is pickled on its way there."""

    def head(self, name: str) -> Head:
        """The newest version, whose value is None if there is no such head."""

    def heads(self, prefix: str = "", on_fault: OnFault = reraise) -> list[Head]:
        """The existing heads whose names start with `prefix`, sorted by name, less those given to `on_fault`."""

    def source(self, head: Head | None = None, *, cached: bool = True) -> FormSource:
        """The forms of at least the pages that `head` reaches or, with None, that any head does.

        Unless `cached`, all is read from the store again.
        """

    def fresh_sources(self) -> Callable[[Head], PlacedSource]:
        """Makes sources that trust nothing read before this call, and give a header only if its form is there too."""

    def begin(self, head: Head) -> Transaction:
        """Start a commit that replaces this version of the head. The caller must close it."""

    def contribute(self, invitation: bytes, earlier: Contribution | None) -> Contribution:
        """Join a commit that another process has begun. Raises `BackendError` if that process has another store open.

        `earlier` is the contribution whose receipt was given to `Transaction.invite`, if any.
        """

    def excerpt(self, head: Head, page_ids: Collection[PageId]) -> bytes:
        """What lets another process read just these pages of the head, without looking through all the others."""

    def excerpt_source(self, excerpts: Iterable[bytes]) -> FormSource:
        """At least the pages of these excerpts, until a collection moves them."""

    def damaged(self, head: Head) -> Collection[PageId]:
        """The pages, among those that `head` can see, that were found bad and not stored again since."""

    def record_damage(self, head: Head, page_ids: Collection[PageId]) -> None:
        """Make writers treat these pages, as `head` sees them, as absent."""

    def shares_pages(self) -> bool:
        """Whether all heads see one form for each id. If not, each head's copy needs its own check."""

    def can_restore(self, fault: DamagedHeadError) -> bool:
        """Whether `clear` would bring the head back as it was."""

    def clear(self, fault: DamagedHeadError) -> None:
        """Restore the damaged head if that can be done, and otherwise delete it."""

    def check_structure(self) -> list[str]:
        """What is wrong with the files that hold the pages and heads. Reading from them may crash until it is empty."""

    def collect(self, *, dry_run: bool, compact: bool, progress: Progress, ignoring: str | None = None) -> GcReport:
        """Delete what no head reaches, or raise and delete nothing if a reached page or a head is missing.

        A dry run counts as if the heads whose names start with `ignoring` had been deleted.
        """

    def collect_if_due(self, head: Head, least_bytes: int, *, urgent: bool) -> None:
        """After a commit to `head`: collect, if `least_bytes` or more may be garbage and the commits have paid for it.

        `urgent` says that much was just released or, with no `least_bytes`, that the disk is full.
        It never waits for another collector.
        """

    def footprint(self, *, quick: bool) -> Footprint:
        """With `quick`, it takes no longer for a large store than for a small one."""

    def garbage_bytes(self, kept: Container[PageId]) -> int:
        """What a collection would free, if `kept` has the pages that the heads keep."""

    def close(self) -> None:
        """Let go of the store. Later calls raise `UsageError`."""


def swap(backend: Backend, head: Head, value: bytes | None) -> Head:
    """Give a head a value that names no pages, or with None delete it."""
    with closing(backend.begin(head)) as transaction:
        return transaction.commit(value, ())
