"""The table that LMDB and memory provide, and how pages, heads and leases lie in it.

A key's first byte says what it holds: where in a slab a page's form is (`PAGE`), a large form (`LARGE`), a head, a
head's name (`REGISTER`), the pages that an open commit needs (`LEASE`), a note that a page is bad (`DAMAGE`), or a
slab.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

from pagestore.backends.local.slabs import NUMBER_BYTES, fill_slabs, pack_slab, slot_of
from pagestore.pages.backend import READABLE_VERSIONS
from pagestore.pages.form import Header, parse_header
from pagestore.pages.page import Buffer, PageId

PAGE, LARGE, HEAD, REGISTER, LEASE, DAMAGE = b"p", b"b", b"h", b"c", b"l", b"d"
SLAB = b"z"  # The last keys of all, so that a new slab is an append.
FORMAT_KEY, SWEEPS_KEY, COLLECTED_KEY = b"format", b"sweeps", b"gc"
FORMAT_MARKS = {version: b"pagestore %d" % version for version in READABLE_VERSIONS}
TOKEN_BYTES = 8

_LARGE_FORM_BYTES = 32 << 10
_STUB, _STUB_BYTES = 0xFF, 5


class Occupancy(NamedTuple):
    used_bytes: int  # of the table's entries, with its own overhead
    keys: int
    writes: int  # rises with each write, and may start again in a new file


class KeyValueTable(Protocol):
    """One transaction on the table. A write commits when its `with` block ends without an error."""

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...

    def get(self, key: bytes) -> Buffer | None: ...

    def put(self, key: bytes, value: bytes) -> None: ...

    def delete(self, key: bytes) -> None: ...

    def has(self, key: bytes) -> bool: ...

    def keys(self, prefix: bytes, start: bytes = b"") -> Iterator[bytes]:
        """The keys under `prefix`, in order, from `prefix + start` on. No value is read."""

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, Buffer]]:
        """The entries under `prefix`, in order and without it."""

    def purge(self, unwanted: Callable[[bytes, Buffer], bool]) -> None:
        """Delete entries by looking at each in turn, which also finds a damaged key that lies out of order."""

    def occupancy(self) -> Occupancy: ...

    def last_slab(self) -> bytes:
        """The highest key under `SLAB`, or else any lower one."""

    def form(self, page_id: PageId) -> Buffer | None:
        entry = self._entry(page_id)
        return self.get(LARGE + page_id) if entry and entry[0] == _STUB else entry

    def header(self, page_id: PageId) -> Header | None:
        entry = self._entry(page_id)
        if entry is None:
            return None
        if not entry or entry[0] != _STUB:
            return parse_header(page_id, entry)
        if not self.has(LARGE + page_id):
            return None
        return parse_header(page_id, entry[_STUB_BYTES:], _stored_bytes(entry))

    def stored_bytes(self, page_id: PageId) -> int:
        return _stored_bytes(self._entry(page_id) or b"")

    def put_forms(self, forms: Mapping[PageId, bytes]) -> None:
        """LMDB reads all of a value to return any of it, so a large form lies apart, with its header in the slab."""
        entries = dict(forms)
        for page_id, form in forms.items():
            if len(form) > _LARGE_FORM_BYTES:
                self.put(LARGE + page_id, form)
                header = form[: parse_header(page_id, form).header_bytes]
                entries[page_id] = bytes([_STUB]) + len(form).to_bytes(_STUB_BYTES - 1, "little") + header
        last = self.last_slab()
        first = int.from_bytes(last[len(SLAB) :], "big") + 1 if last.startswith(SLAB) else 0
        for number, slab in enumerate(fill_slabs(entries), first):
            name = number.to_bytes(NUMBER_BYTES, "big")
            self.put(SLAB + name, pack_slab(list(slab.values())))
            for slot, page_id in enumerate(slab):
                self.put(PAGE + page_id, name + slot.to_bytes(2, "little"))

    def delete_form(self, page_id: PageId) -> None:
        """Its slot stays until the collector thins the slab."""
        self.delete(PAGE + page_id)
        self.delete(LARGE + page_id)

    def _entry(self, page_id: PageId) -> Buffer | None:
        place = self.get(PAGE + page_id)
        slab = None if place is None else self.get(SLAB + place[:NUMBER_BYTES])
        return None if place is None or slab is None else slot_of(slab, int.from_bytes(place[NUMBER_BYTES:], "little"))

    def sweeps(self) -> int:
        """A counter that rises whenever a page is deleted."""
        return int.from_bytes(self.get(SWEEPS_KEY) or b"", "little")

    def note_sweep(self) -> None:
        self.put(SWEEPS_KEY, (self.sweeps() + 1).to_bytes(8, "little"))

    def damaged(self) -> set[PageId]:
        return {key[len(DAMAGE) :] for key in self.keys(DAMAGE)}


class Database(Protocol):
    """A table, and the locks that say who is using it."""

    def read(self) -> KeyValueTable: ...

    def write(self) -> KeyValueTable: ...

    def hold_lease(self) -> bytes:
        """A new token, which counts as held until it is released or this process ends."""

    def release_lease(self, token: bytes) -> None: ...

    def is_held(self, token: bytes) -> bool: ...

    def collecting(self, *, alone: bool, wait: bool = True) -> AbstractContextManager[bool]:
        """Take the collector's turn, and say whether it was had. With `alone`, refuse beside another process."""

    def try_to_be_alone(self) -> bool:
        """During the collector's turn: keep other processes out until it ends, if none has the store open."""

    def shrink(self) -> int:
        """While alone, give free space back, and return how many bytes."""

    def disk_bytes(self) -> int: ...

    def reusable_bytes(self) -> int: ...

    def check_structure(self) -> list[str]: ...

    def hides_last_commit(self) -> bool:
        """Whether damage makes the table show the state before its last write. The next write makes that final."""

    def can_show_last_commit(self) -> bool: ...

    def show_last_commit(self) -> None:
        """Undo that damage."""

    def close(self) -> None: ...

    def abandon(self) -> None:
        """`close` for a finaliser, which can run in any thread inside any lock, and so must never wait."""


def _stored_bytes(entry: Buffer) -> int:
    return int.from_bytes(entry[1:_STUB_BYTES], "little") if entry and entry[0] == _STUB else len(entry)
