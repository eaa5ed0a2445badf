"""Pages that another process adds to an open commit, and the parts of a head's index that it needs.

That process reads neither the head nor its index, and so does the same work however many others contribute. It is sent
the entries of its own pages, uploads packs of the family that the commit has pinned, and sends back their entries.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from pagestore.backends.objects import layout
from pagestore.backends.objects.catalog import INLINE_PAYLOAD_BYTES, store_form
from pagestore.backends.objects.layout import IndexEntry, PackRange
from pagestore.backends.objects.packs import PackError, Packs, PackWriter
from pagestore.backends.objects.source import FixedIndex, PackSource
from pagestore.errors import CorruptPageError
from pagestore.pages.backend import FormSource, another_store
from pagestore.pages.form import parse_header
from pagestore.pages.graph import Walk
from pagestore.pages.page import PageId

PACKS_FOR_A_CONTRIBUTOR = 10**7  # Each numbers its packs in a range of its own.


class Invitation(Struct, array_like=True, frozen=True):
    """What the committing process tells a contributor: how to name its packs, and where its old pages are."""

    family: str
    first_pack: int
    generation: int
    damaged: list[PageId]
    roots: list[PageId]
    entries: list[IndexEntry]
    is_complete: bool  # if not, the entries only correct those that the contributor has
    proof: PackRange | None  # something just uploaded, which only the same store has


class Receipt(Struct, array_like=True, frozen=True):
    """What a contributor sends back: the entries of the pages that it has uploaded."""

    generation: int  # The contributor's entries stay right for as long as the head's generation is this one.
    entries: list[IndexEntry]
    written_bytes: int


class ObjectContribution:
    def __init__(self, packs: Packs, invitation: bytes, earlier: "ObjectContribution | None") -> None:
        invited = msgspec.msgpack.decode(invitation, type=Invitation)
        if (proof := invited.proof) and not packs.blobs.get_range(layout.pack_key(proof.pack), 0, proof.length):
            raise another_store(packs.blobs.location)
        known = {} if earlier is None or invited.is_complete else earlier._entries
        known |= {entry.id: entry for entry in invited.entries}
        kept = reached(PackSource(packs, FixedIndex(known.get)), invited.roots)
        self._entries: dict[PageId, IndexEntry] = {page_id: known[page_id] for page_id in kept}
        self._new: list[IndexEntry] = []
        self._generation = invited.generation
        self._writer = PackWriter(packs, invited.family, invited.first_pack)
        self._lock = threading.Lock()
        self.source = PackSource(packs, FixedIndex(self._entries.get))
        self.damaged = frozenset(invited.damaged)

    def put(self, page_id: PageId, form: bytes) -> None:
        # An inline form travels to the committing process, so only small pages with links are kept inline.
        inline_up_to = INLINE_PAYLOAD_BYTES if parse_header(page_id, form).links else 0
        with self._lock:
            entry = store_form(self._writer, IndexEntry(page_id, form), inline_up_to)
            self._new.append(entry)
            self._entries.setdefault(page_id, entry)
            self._writer.send_if_full()

    def hand_over(self) -> bytes:
        self._writer.finish()
        return msgspec.msgpack.encode(Receipt(self._generation, self._new, self._writer.written_bytes))

    def close(self) -> None:
        self._writer.abandon()


def reached(source: FormSource, roots: Sequence[PageId]) -> list[PageId]:
    """The pages that the roots keep, as far as they can be found."""
    return [page_id for page_id, _ in Walk(source, on_fault=lambda _: None).visit(roots)]


def with_bases(find: Callable[[PageId], IndexEntry | None], page_ids: Iterable[PageId]) -> list[IndexEntry]:
    """The entries of these pages and of all their delta bases.

    An entry that cannot be read is left out. The error comes later, if someone reads that page.
    """
    found: dict[PageId, IndexEntry] = {}
    waiting = list(page_ids)
    while waiting:
        with suppress(PackError, CorruptPageError):
            if (page_id := waiting.pop()) not in found and (entry := find(page_id)):
                found[page_id] = entry
                waiting += entry.header.bases
    return list(found.values())
