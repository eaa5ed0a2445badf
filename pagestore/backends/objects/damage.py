"""Notes in the heads which pages are bad, so that writers store them again."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from pagestore.backends.objects.catalog import Catalog
from pagestore.backends.objects.heads import Heads, Version
from pagestore.backends.objects.layout import HeadRecord, IndexEntry, PackRange
from pagestore.backends.objects.packs import PackError, PackListing, Packs
from pagestore.pages.page import PageId


class DamageRecorder:
    """Records damage in every head whose index lists a bad form.

    `verify` sees only the pages that a head reaches. The head's index, or a fork's, may list more pages of the same bad
    pack, and a writer would take those for stored.
    """

    def __init__(self, heads: Heads, packs: Packs) -> None:
        self._heads = heads
        self._packs = packs
        self._spread: set[PackRange] = set()  # bad forms of which all heads have been told

    def record(self, name: str, page_ids: Collection[PageId]) -> None:
        self._heads.check_writable()
        version = self._note(self._heads.read(name), page_ids)
        catalog = Catalog(self._packs, version.record.tiers)
        bad = {entry.extent for page_id in page_ids if (entry := _found(catalog, page_id)) and entry.extent}
        if not bad <= self._spread:
            listing = PackListing(self._heads.blobs)
            for other in self._heads.read_all(on_fault=lambda _: None, deleted=False):
                self._note(other, self._also_bad(other, bad, listing))
            self._spread |= bad

    def _also_bad(self, version: Version, bad: set[PackRange], listing: PackListing) -> list[PageId]:
        catalog = Catalog(self._packs, version.record.tiers)
        return [
            entry.id
            for entry, _ in catalog.entries()
            if entry.extent
            and (entry.extent in bad or not listing.has(entry.extent))
            and _found(catalog, entry.id) == entry  # If not, it has been repaired.
        ]

    def _note(self, version: Version, page_ids: Collection[PageId]) -> Version:
        def noted(record: HeadRecord) -> HeadRecord:
            damaged = tuple(sorted({*record.damaged, *page_ids}))
            if damaged == record.damaged or record.value is None:
                return record
            return replace(record, damaged=damaged, generation=record.generation + 1)

        return self._heads.change(version, noted)


def _found(catalog: Catalog, page_id: PageId) -> IndexEntry | None:
    with suppress(PackError):
        return catalog.find(page_id)
    return None
