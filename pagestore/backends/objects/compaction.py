"""Marks what heads reach, moves it out of wasteful packs, and swaps a smaller index into each head.

New packs are named with the collector's epoch. Every head here was seen with that epoch as its stamp, and is swapped
only while it still has it. So each of these heads may name the new packs, and the packs of the others.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pagestore.backends.objects import layout
from pagestore.backends.objects.catalog import Catalog, preferred, store_form, write_blocks, write_tier
from pagestore.backends.objects.heads import Heads, Version
from pagestore.backends.objects.layout import IndexEntry, PackRange, Ref
from pagestore.backends.objects.packs import PACK_BYTES, PackError, Packs, PackWriter, merge_ranges
from pagestore.backends.objects.source import FixedIndex, PackSource
from pagestore.pages.backend import Progress
from pagestore.pages.form import Header
from pagestore.pages.graph import Walk
from pagestore.pages.page import PageId
from pagestore.pages.ranks import refit
from pagestore.pages.reader import PageReader
from pagestore.pages.rebase import Replacements, lighter_forms, mended_forms, misranked


class Effort(NamedTuple):
    """How much rewriting a collection finds worth its while."""

    live_share: float  # of a pack, for it to stay as it is
    merges_small_packs: bool


# An automatic collection holds up a save, so it moves at most a byte for every three that it frees.
AUTOMATIC, PLAIN, THOROUGH = Effort(0.25, False), Effort(0.75, True), Effort(0.95, True)
FRUGAL = Effort(0, False)  # For a full disk: it moves nothing, and frees only the packs that are wholly dead.

_ROUNDS = 128
_ROUNDS_BEFORE_ASKING = 2
_PAGES_PER_CHECK = 64
_SHARED_TIERS = 12  # for one head; each costs a cold reader a request
_ENTRIES_WORTH_SHARING = 16


class Marked:
    """One version of a head, and the entries that it reaches, in the order in which they were written."""

    def __init__(self, packs: Packs, version: Version) -> None:
        self.version = version
        self.catalog = Catalog(packs, version.record.tiers)
        self.homes = dict(self.catalog.entries())  # dead entries too
        self._packs = packs
        found: dict[PageId, IndexEntry] = {}
        for entry in self.homes:
            found[entry.id] = preferred(found.get(entry.id), entry)
        self.mark(found, self.catalog.find)

    def mark(self, entries: Mapping[PageId, IndexEntry], otherwise: Callable[[PageId], IndexEntry | None]) -> None:
        """Set `live` to the entries that the head reaches, and raise if a page is missing.

        `otherwise` is asked about a page that `entries` lacks, so that it can raise an error that names the cause.
        """
        self.walk = Walk(
            PackSource(self._packs, FixedIndex(lambda page_id: entries.get(page_id) or otherwise(page_id)))
        )
        self.walk.add(self.version.record.roots)
        self.live = {page_id: entry for page_id, entry in entries.items() if page_id in self.walk.kept}


class Compaction:
    """Rewrites the packs and indexes of marked heads. `compacted` has the heads that took their new index."""

    def __init__(self, heads: Heads, packs: Packs, marked: Sequence[Marked], epoch: int, progress: Progress) -> None:
        self.reencoded_pages = 0
        self.written_bytes = 0
        self.compacted: set[Marked] = set()
        self._heads = heads
        self._packs = packs
        self._marked = marked
        self._epoch = epoch
        self._progress = progress
        self._forms = self._new_writer()

    def lighten(self) -> None:
        """Give all heads one form of each page, and re-encode the deltas whose bases are no one's content."""
        if any(head.version.record.damaged for head in self._marked):
            return  # One head's sound copy must not give way to another's bad one.
        mended = [self._mend(head) for head in self._marked]
        if not all(mended):
            return  # Choosing among forms by their ranks is safe only while all ranks are right.
        shared: dict[PageId, IndexEntry] = {}
        disputed: dict[PageId, None] = {}
        for entry in live_entries(self._marked):
            if entry.id in shared:
                disputed[entry.id] = None
            shared[entry.id] = preferred(shared.get(entry.id), entry)
        reader = PageReader(self._source(shared))
        to_check = list(disputed)
        for start in range(0, len(to_check), _PAGES_PER_CHECK):
            reader.read_many(to_check[start : start + _PAGES_PER_CHECK])  # Raises if the copy that stays is bad.
        walk = Walk(reader.source)
        roots = [root for head in self._marked for root in head.version.record.roots]
        deltas = {page_id: header for page_id, header in walk.visit(roots) if header.bases}
        self._replace(shared, lighter_forms(reader.source, deltas, walk.linked))
        if disputed or self.reencoded_pages:
            for head in self._marked:
                head.mark(shared, shared.get)

    def run(self, sizes: Mapping[str, int], effort: Effort) -> None:
        """If it pays, repack the live forms, write new indexes and install them. `sizes` has each pack's size."""
        live = live_entries(self._marked)
        doomed = wasteful_packs(live, sizes, effort)
        if not (doomed or self.reencoded_pages or index_is_wasteful(self._marked, live, sizes)):
            return
        moved = self._repack([entry for entry in live if entry.extent and entry.extent.pack in doomed])
        self._forms.finish()
        # The index has packs of its own, so that its next rewrite leaves the packs of forms fully live.
        writer = self._new_writer()
        sealed = write_blocks(writer, [moved.get(entry, entry) for entry in live])
        homes = dict(zip(live, sealed, strict=True))
        tiers: dict[Marked, list[Ref]] = {head: [] for head in self._marked if head.catalog.refs}
        for owners, entries in _tier_contents(self._marked):
            writer.send_if_full()
            tier = write_tier(writer, [homes[entry] for entry in entries])
            for head in owners:
                tiers[head].append(tier)
        writer.finish()
        self.written_bytes += self._forms.written_bytes + writer.written_bytes
        for done, (head, refs) in enumerate(tiers.items()):
            self._progress("compacting", done, len(tiers))
            self._install(head, tuple(sorted(refs, key=lambda ref: -ref.size)))

    def _mend(self, head: Marked) -> bool:
        """Replace the head's forms that break the rank rule. False if some remain, because their bytes are lost."""
        if not misranked(deltas := _deltas(head.live)):
            return True
        entries = dict(head.live)
        self._replace(entries, mended_forms(self._source(entries), deltas))
        self._forms.finish()  # They are read again before this compaction ends.
        head.mark(entries, entries.get)
        return not misranked(_deltas(head.live))

    def _replace(self, entries: dict[PageId, IndexEntry], batches: Iterable[Replacements]) -> None:
        for forms in batches:
            for page_id, form in forms.items():
                entries[page_id] = store_form(
                    self._forms, IndexEntry(page_id, form, edition=entries[page_id].edition + 1)
                )
                self._forms.send_if_full()
            self.reencoded_pages += len(forms)
            self._progress("re-encoding", self.reencoded_pages, None)

    def _source(self, entries: Mapping[PageId, IndexEntry]) -> PackSource:
        """The entries as they are now, whatever replaces them later."""
        return PackSource(self._packs, FixedIndex(dict(entries).get))

    def _new_writer(self) -> PackWriter:
        return PackWriter(self._packs, layout.new_family(self._epoch))

    def _repack(self, entries: Sequence[IndexEntry]) -> dict[IndexEntry, IndexEntry]:
        moved: dict[IndexEntry, IndexEntry] = {}
        for batch in _batches(entries, self._packs.read_ahead_bytes // 4):
            spans = merge_ranges(batch.values())
            for entry, read in [(entry, self._packs.start(extent, spans[extent])) for entry, extent in batch.items()]:
                try:
                    moved[entry] = replace(entry, extent=self._forms.add_form(bytes(read())))
                except PackError as fault:
                    raise fault.about(entry.id) from None
                self._forms.send_if_full()
            self._progress("repacking", len(moved), len(entries))
        return moved

    def _install(self, head: Marked, tiers: tuple[Ref, ...]) -> None:
        """Swap the tiers into the head, together with whatever its writer has come to need since the mark."""
        version, marked = head.version, head.version.record
        added: dict[PageId, IndexEntry] = {}
        asked = False
        for attempt in range(_ROUNDS):
            record = version.record
            if not self._may_replace(head, version):
                break
            writer = self._new_writer()
            if record.revision != marked.revision:
                added |= self._mark_new(head, version, added, writer)
            later = Catalog(self._packs, ()).extended(writer, list(added.values()))
            writer.finish()
            self.written_bytes += writer.written_bytes
            damaged = tuple(page_id for page_id in record.damaged if page_id in head.walk.kept)
            record = replace(record, tiers=tiers + later, generation=record.generation + 1, damaged=damaged)
            version = self._heads.swap(version, record)[0] or self._heads.read(record.name)
            if version.record.tiers[: len(tiers)] == tiers and version.record.generation == record.generation:
                self.compacted.add(head)
                break
            if attempt + 1 == _ROUNDS_BEFORE_ASKING:
                self._heads.ask_for_pause(record.name)
                asked = True
        if asked:
            self._heads.ask_for_pause(None)

    def _may_replace(self, head: Marked, version: Version) -> bool:
        """A newer stamp's collector may have deleted the new packs, and a newer generation voids the mark."""
        return version.record.stamp == self._epoch and version.record.generation == head.version.record.generation

    def _mark_new(
        self, head: Marked, version: Version, added: Mapping[PageId, IndexEntry], writer: PackWriter
    ) -> dict[PageId, IndexEntry]:
        """The entries that this very version reaches and no earlier one did. They may have been garbage until now."""
        catalog = Catalog(self._packs, version.record.tiers)
        found: dict[PageId, IndexEntry] = {}

        def find(page_id: PageId) -> IndexEntry | None:
            entry = head.live.get(page_id) or added.get(page_id) or catalog.find(page_id)
            if entry:
                found[page_id] = entry
            return entry

        source = head.walk.source = PackSource(self._packs, FixedIndex(find))
        new = {page_id: found[page_id] for page_id, _ in head.walk.visit(version.record.roots)}
        # Their writer ranked them over its own forms of their bases, and the new index may have another head's.
        for page_id, form in refit(_deltas(new), source):
            new[page_id] = store_form(writer, IndexEntry(page_id, form, edition=new[page_id].edition))
        return new


def _deltas(entries: Mapping[PageId, IndexEntry]) -> dict[PageId, Header]:
    return {page_id: header for page_id, entry in entries.items() if (header := entry.header).bases}


def live_entries(marked: Iterable[Marked]) -> list[IndexEntry]:
    return list(dict.fromkeys(entry for head in marked for entry in head.live.values()))


def live_bytes_by_pack(live: Iterable[IndexEntry]) -> Counter[str]:
    used: Counter[str] = Counter()
    for entry in live:
        if entry.extent:
            used[entry.extent.pack] += entry.extent.length
    return used


def wasteful_packs(live: Iterable[IndexEntry], sizes: Mapping[str, int], effort: Effort) -> set[str]:
    """The packs whose live forms should move: those with too much else in them, and small ones."""
    used = {pack: size for pack, size in live_bytes_by_pack(live).items() if pack in sizes}
    sparse = {pack for pack, size in used.items() if size < effort.live_share * sizes[pack]}
    small = {pack for pack in used if effort.merges_small_packs and sizes[pack] < PACK_BYTES // 2}
    return sparse | small if len(sparse | small) > 1 else sparse


def index_is_wasteful(marked: Sequence[Marked], live: Sequence[IndexEntry], sizes: Mapping[str, int]) -> bool:
    """Whether the indexes have an unreadable part, entries that no head needs, or dead weight in their packs."""
    if any(head.catalog.faults for head in marked):
        return True
    parts: dict[Ref, int] = {}
    for head in marked:
        for ref, tier in head.catalog.tiers.items():
            parts[ref] = len(tier.loose)
            parts |= {block: head.catalog.slots(block) for block in tier.blocks if block not in parts}
    used = live_bytes_by_pack(live)
    for ref in parts:
        used[ref.extent.pack] += ref.extent.length
    index_packs = {ref.extent.pack for ref in parts}
    return sum(parts.values()) > len(live) or any(used[pack] < sizes.get(pack, 0) for pack in index_packs)


def _tier_contents(marked: Sequence[Marked]) -> Iterator[tuple[Sequence[Marked], list[IndexEntry]]]:
    """Tiers, and the heads that get each. What forks have in common is listed once, in as few tiers as pays."""
    owners_of: dict[IndexEntry, list[Marked]] = defaultdict(list)
    for head in marked:
        for entry in head.live.values():
            owners_of[entry].append(head)
    groups: dict[tuple[Marked, ...], list[IndexEntry]] = defaultdict(list)
    for entry, heads in owners_of.items():
        groups[tuple(heads)].append(entry)
    shared_tiers: Counter[Marked] = Counter()
    own: dict[Marked, list[IndexEntry]] = defaultdict(list)
    for owners, entries in sorted(groups.items(), key=lambda group: -len(group[1]) * (len(group[0]) - 1)):
        sharers = {head: None for head in owners if shared_tiers[head] < _SHARED_TIERS}
        if len(sharers) > 1 and len(entries) >= _ENTRIES_WORTH_SHARING:
            shared_tiers.update(sharers.keys())
            yield list(sharers), entries
            owners = tuple(head for head in owners if head not in sharers)
        for head in owners:
            own[head] += entries
    yield from (([head], entries) for head, entries in own.items())


def _batches(entries: Iterable[IndexEntry], limit: int) -> Iterator[dict[IndexEntry, PackRange]]:
    batch: dict[IndexEntry, PackRange] = {}
    size = 0
    for entry in entries:
        if entry.extent:
            batch[entry] = entry.extent
            size += entry.extent.length
        if size >= limit:
            yield batch
            batch, size = {}, 0
    yield batch
