"""The table that LMDB and memory provide, and how pages, heads and leases lie in it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol, Self

import msgspec
from blake3 import blake3

from pagestore.backends.local.slabs import NUMBER_BYTES, fill_slabs, pack_slab, slot_of
from pagestore.errors import FormatError
from pagestore.pages.backend import Head
from pagestore.pages.form import Header, parse_header
from pagestore.pages.page import Buffer, PageId

PAGE, LARGE, HEAD, LEASE, DAMAGE = b"p", b"b", b"h", b"l", b"d"
SLAB = b"z"  # The last keys of all, so that a new slab is an append.
FORMAT_KEY, SWEEPS_KEY = b"format", b"sweeps"
TOKEN_BYTES = 8

_CHECKSUM_BYTES = 16
_LARGE_FORM_BYTES = 32 << 10
_STUB, _STUB_BYTES = 0xFF, 5


class Table(Protocol):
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

    def damaged(self) -> set[PageId]:
        return {key[len(DAMAGE) :] for key in self.keys(DAMAGE)}

    def head(self, name: str) -> Head:
        record = self.get(HEAD + name.encode())
        return Head(name) if record is None else unpack_head(name.encode(), record, self.sweeps())


class Database(Protocol):
    """A table, and the locks that say who is using it."""

    def read(self) -> Table: ...

    def write(self) -> Table: ...

    def hold_lease(self) -> bytes:
        """A new token, which counts as held until it is released or this process ends."""

    def release_lease(self, token: bytes) -> None: ...

    def is_held(self, token: bytes) -> bool: ...

    def collecting(self, *, alone: bool) -> AbstractContextManager[None]:
        """Wait for other collectors. With `alone`, refuse if another process has the store open."""

    def shrink(self) -> int:
        """While alone, give free space back, and return how many bytes."""

    def reusable_bytes(self) -> int: ...

    def close(self) -> None: ...

    def abandon(self) -> None:
        """`close` for a finaliser, which can run in any thread inside any lock, and so must never wait."""


_head_decoder = msgspec.msgpack.Decoder(tuple[int, bytes | None, tuple[bytes, ...]])


def pack_head(head: Head) -> bytes:
    record = msgspec.msgpack.encode((head.revision, head.value, head.roots))
    return _checksum(head.name.encode(), record) + record


def unpack_head(name: bytes, stored: Buffer, sweeps: int = 0) -> Head:
    record = bytes(stored[_CHECKSUM_BYTES:])
    if _checksum(name, record) != stored[:_CHECKSUM_BYTES]:
        raise FormatError(f"the head {name.decode(errors='replace')!r} fails its checksum; restore it from a copy")
    try:
        revision, value, roots = _head_decoder.decode(record)
        return Head(name.decode(), value, roots, revision, sweeps)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise FormatError(f"the head {name!r} is not in a form that this release reads ({error})") from None


def _checksum(name: bytes, record: bytes) -> bytes:
    return blake3(name + b"\0" + record).digest(_CHECKSUM_BYTES)


def _stored_bytes(entry: Buffer) -> int:
    return int.from_bytes(entry[1:_STUB_BYTES], "little") if entry and entry[0] == _STUB else len(entry)
