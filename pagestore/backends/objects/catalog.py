"""A head's index from page ids to stored forms: a few tiers, which commits merge like the digits of a counter.

A tier holds its newest entries itself, small forms included, and seals them into a block once they are enough.
For a sealed entry it keeps 12 bytes. So a cold reader fetches a handful of tiers and only the blocks that it needs,
and since blocks follow the order of writing, a delta chain lies in few of them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pagestore.backends.objects import layout
from pagestore.backends.objects.layout import SLOT_BITS, IndexBlock, IndexEntry, Ref, TierRecord
from pagestore.backends.objects.packs import PackError, Packs, PackWriter, Part
from pagestore.errors import FormatError
from pagestore.pages.form import parse_header
from pagestore.pages.page import PageId

BLOCK_BYTES = 512 << 10
INLINE_PAYLOAD_BYTES = 512

_SMALLEST_TIER_BYTES = 4096
_SLOT_MASK = (1 << SLOT_BITS) - 1

Numbers: TypeAlias = np.ndarray[Any, Any]


class SealedAt(NamedTuple):
    """Where a sealed entry is."""

    block: Ref
    slot: int


class IndexTier:
    """A tier record, ready for look-ups."""

    def __init__(self, record: TierRecord) -> None:
        self.packs = record.packs
        self.blocks = record.blocks
        self.loose = {entry.id: entry for entry in record.loose}
        self.prefixes: Numbers = np.frombuffer(record.prefixes, "<u8").astype(np.uint64, copy=False)
        self.places: Numbers = np.frombuffer(record.places, "<u4").astype(np.uint32, copy=False)
        # For one key at a time, bisect on a memoryview is several times faster than NumPy.
        self._prefixes: Sequence[int] = self.prefixes.data
        self._places: Sequence[int] = self.places.data

    def places_of(self, prefix: int) -> Iterator[SealedAt]:
        at = bisect_left(self._prefixes, prefix)
        while at < len(self._prefixes) and self._prefixes[at] == prefix:
            yield self.place(self._places[at])
            at += 1

    def place(self, number: int) -> SealedAt:
        return SealedAt(self.blocks[number >> SLOT_BITS], number & _SLOT_MASK)


class Catalog:
    """The pages of some tiers. Of several forms of a page it gives the one of lowest rank, so chains have no cycle."""

    def __init__(self, packs: Packs, refs: Iterable[Ref]) -> None:
        self.refs = tuple(dict.fromkeys(refs))
        self.faults: dict[Ref, PackError] = {}
        self._packs = packs
        self._tiers: dict[Ref, IndexTier] | None = None

    @property
    def tiers(self) -> dict[Ref, IndexTier]:
        """Those that can be read. The others are in `faults`."""
        if self._tiers is None:
            tiers = {}
            for ref, read in [(ref, self._packs.part(ref, _decode_tier)) for ref in self.refs]:
                try:
                    tiers[ref] = _as(IndexTier, ref, read.result())
                except PackError as fault:
                    self.faults[ref] = fault
            self._tiers = tiers
        return self._tiers

    def find(self, page_id: PageId) -> IndexEntry | None:
        """Raises `PackError` if the page may be in a part of the index that cannot be read."""
        best, fault, prefix = None, None, _prefix(page_id)
        for tier in self.tiers.values():
            if entry := tier.loose.get(page_id):
                best = preferred(best, entry)
            if tier.blocks:
                for place in tier.places_of(prefix):
                    try:
                        if (entry := self._entry(place)).id == page_id:
                            best = preferred(best, entry)
                    except PackError as error:
                        fault = error
        if best is None and self.faults:
            for ref in self.refs:
                fault = fault or self.faults.get(ref)
            if fault:
                raise PackError(fault.pack, fault.flaw)
        return best

    def expect(self, page_ids: Iterable[PageId]) -> None:
        """Begin to fetch, side by side, the blocks that looking for these pages will need."""
        if sealed := [tier for tier in self.tiers.values() if tier.blocks]:
            prefixes = np.fromiter(map(_prefix, page_ids), np.uint64)
            for tier in sealed:
                at = np.minimum(tier.prefixes.searchsorted(prefixes), len(tier.prefixes) - 1)
                for number in np.unique(tier.places[at[tier.prefixes[at] == prefixes]] >> SLOT_BITS):
                    if tier.blocks[number] not in self.faults:
                        self._packs.part(tier.blocks[number], _decode_block)

    def entries(self) -> Iterator[tuple[IndexEntry, Ref]]:
        """Every entry that can be read, oldest first, with the tier or block that holds it."""
        for ref, tier in self.tiers.items():
            ahead = 0
            for place in map(tier.place, np.sort(tier.places).tolist()):
                if ahead < len(tier.blocks) and place.block == tier.blocks[ahead]:
                    for block in tier.blocks[ahead : ahead + 16]:
                        self._packs.part(block, _decode_block)
                    ahead += 8
                try:
                    yield self._entry(place), place.block
                except PackError:
                    continue
            for entry in tier.loose.values():
                yield entry, ref

    def slots(self, block: Ref) -> int:
        """How many entries the block has, whichever tiers they belong to."""
        return len(self._block_entries(block))

    def pack_names(self) -> set[str]:
        """Every pack that the tiers need, those that they lie in too. Raises `PackError` rather than leave any out."""
        names = {pack for tier in self.tiers.values() for pack in tier.packs}
        for ref in self.refs:
            if ref in self.faults:
                raise self.faults[ref]
        return names | {ref.extent.pack for ref in self.refs}

    def extended(self, writer: PackWriter, entries: Sequence[IndexEntry]) -> tuple[Ref, ...]:
        """The tiers after adding the entries. Each is left larger than all later ones together, so they stay few."""
        start = len(self.refs)
        later = sum(entry.index_bytes for entry in entries)
        for number, ref in reversed(list(enumerate(self.refs))):
            if ref not in self.tiers:
                break
            if later and ref.size < max(later, _SMALLEST_TIER_BYTES):
                start = number
            later += ref.size
        if start == len(self.refs) and not entries:
            return self.refs
        return (*self.refs[:start], _merge(writer, [self.tiers[ref] for ref in self.refs[start:]], entries))

    def _block_entries(self, block: Ref) -> Sequence[IndexEntry]:
        return _as(IndexBlock, block, self._packs.part(block, _decode_block).result()).entries

    def _entry(self, place: SealedAt) -> IndexEntry:
        if self.faults and (fault := self.faults.get(place.block)):
            raise PackError(fault.pack, fault.flaw)
        try:
            entries = self._block_entries(place.block)
        except PackError as error:
            self.faults[place.block] = error
            raise
        if place.slot >= len(entries):
            raise PackError(place.block.extent.pack, "holds an index block that is shorter than its tier records")
        return entries[place.slot]


def preferred(first: IndexEntry | None, second: IndexEntry) -> IndexEntry:
    """Which of two forms of a page is read. It does not depend on their order, which merging changes."""
    if first is None or first == second:
        return second
    return min(first, second, key=lambda entry: (entry.header.rank, -entry.edition, repr(entry.extent), entry.form))


def store_form(writer: PackWriter, entry: IndexEntry, inline_up_to: int = INLINE_PAYLOAD_BYTES) -> IndexEntry:
    """Move the entry's form into a pack, unless its payload is small enough to stay in the index."""
    header_bytes = parse_header(entry.id, entry.form).header_bytes
    if len(entry.form) - header_bytes <= inline_up_to:
        return entry
    return IndexEntry(entry.id, entry.form[:header_bytes], writer.add_form(entry.form), entry.edition)


def write_blocks(writer: PackWriter, entries: Iterable[IndexEntry]) -> Iterator[tuple[IndexEntry, SealedAt]]:
    """Seal the entries into blocks of about equal size, and yield where each went."""
    entries = list(entries)
    total = sum(entry.index_bytes for entry in entries)
    share = total / max(total // BLOCK_BYTES, 1)
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += entry.index_bytes
        if size >= share or end - start > _SLOT_MASK or end == len(entries):
            writer.send_if_full()
            block = writer.add_part(IndexBlock(tuple(entries[start:end])))
            yield from ((sealed, SealedAt(block, slot)) for slot, sealed in enumerate(entries[start:end]))
            start, size = end, 0


def write_tier(
    writer: PackWriter,
    sealed: Sequence[tuple[IndexEntry, SealedAt]],
    loose: Sequence[IndexEntry] = (),
    older: Sequence[IndexTier] = (),
) -> Ref:
    """A tier of the given entries, and of those that the older tiers have in blocks."""
    blocks: dict[Ref, int] = {}
    prefixes, places = [], []
    for tier in older:
        numbers = np.array([blocks.setdefault(block, len(blocks)) for block in tier.blocks], np.uint32)
        prefixes.append(tier.prefixes)
        places.append(numbers[tier.places >> SLOT_BITS] << SLOT_BITS | tier.places & _SLOT_MASK)
    prefixes.append(np.array([_prefix(entry.id) for entry, _ in sealed], np.uint64))
    places.append(np.array([blocks.setdefault(at, len(blocks)) << SLOT_BITS | slot for _, (at, slot) in sealed], "u4"))
    distinct_places, firsts = np.unique(np.concatenate(places), return_index=True)
    distinct_prefixes = np.concatenate(prefixes)[firsts]
    order = distinct_prefixes.argsort()
    packs = {pack for tier in older for pack in tier.packs} | {block.extent.pack for block in blocks}
    packs.update(entry.extent.pack for entry in (*loose, *(entry for entry, _ in sealed)) if entry.extent)
    record = TierRecord(
        tuple(sorted(packs)),
        tuple(blocks),
        distinct_prefixes[order].astype("<u8").tobytes(),
        distinct_places[order].astype("<u4").tobytes(),
        tuple(loose),
    )
    return writer.add_part(record, IndexTier)


def _merge(writer: PackWriter, tiers: Sequence[IndexTier], entries: Sequence[IndexEntry]) -> Ref:
    loose: dict[PageId, IndexEntry] = {}
    for group in (*(tier.loose.values() for tier in tiers), entries):
        for entry in group:
            loose[entry.id] = preferred(loose.get(entry.id), entry)
    if sum(entry.index_bytes for entry in loose.values()) < BLOCK_BYTES:
        return write_tier(writer, (), list(loose.values()), tiers)
    return write_tier(writer, list(write_blocks(writer, loose.values())), (), tiers)


def _prefix(page_id: PageId) -> int:
    return int.from_bytes(page_id[:8], "little")


def _decode_block(what: str, body: bytes) -> IndexBlock:
    return layout.decode(what, body, IndexBlock)


def _decode_tier(what: str, body: bytes) -> IndexTier:
    record = layout.decode(what, body, TierRecord)
    count = len(record.prefixes) // 8
    if (len(record.prefixes), len(record.places)) == (8 * count, 4 * count) and bool(count) == bool(record.blocks):
        tier = IndexTier(record)
        if np.all(tier.places >> SLOT_BITS < len(tier.blocks)) and np.all(tier.prefixes[:-1] <= tier.prefixes[1:]):
            return tier
    raise FormatError(f"{what} has a table that does not fit its blocks; restore the pack from a copy")


def _as(kind: type[Part], ref: Ref, part: object) -> Part:
    """The cache knows a part by its place alone, so it may hold it decoded as the other kind."""
    if not isinstance(part, kind):
        raise FormatError(f"{layout.pack_key(ref.extent.pack)} is named as holding a part of another kind")
    return part
