"""`Backend` over a blob store."""

from collections.abc import Callable, Collection, Container, Iterable
from itertools import islice
from typing import cast

import msgspec

from pagestore.backends.objects.collector import Collector
from pagestore.backends.objects.compaction import AUTOMATIC, PLAIN, THOROUGH
from pagestore.backends.objects.contribution import ObjectContribution, with_bases
from pagestore.backends.objects.damage import DamageRecorder
from pagestore.backends.objects.heads import Heads, sound_record
from pagestore.backends.objects.layout import HEADS, PACKS, IndexEntry, Ref
from pagestore.backends.objects.pacing import Pacer
from pagestore.backends.objects.packs import PackListing, Packs
from pagestore.backends.objects.requests import BlobClient, in_parallel
from pagestore.backends.objects.source import CheckedSource, FixedIndex, FollowingIndex, PackSource
from pagestore.backends.objects.transaction import ObjectTransaction
from pagestore.pages.backend import (
    Contribution,
    DamagedHeadError,
    Footprint,
    GcReport,
    Head,
    OnFault,
    Progress,
    no_progress,
    reraise,
)
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader

_OBJECTS_AT_A_GLANCE = 1000  # one request


class ObjectBackend:
    """A store on S3, in a shared folder or on a user's blob store. Each head has its own index of pages."""

    def __init__(self, blobs: BlobClient, *, create: bool, readonly: bool) -> None:
        self._blobs = blobs
        self._packs = Packs(self._blobs)
        # The cache may hold what the bucket has lost, and a writer must not take that for stored.
        self._heads = Heads(self._blobs, readonly=readonly, on_damage=self._packs.forget)
        self._damage = DamageRecorder(self._heads, self._packs)
        self._pacer = Pacer(self._blobs)
        self.location = blobs.location
        self.address = blobs.address
        self._heads.open_store(create=create)
        self._all_pages = self.source()

    def get(self, page_id: str | bytes) -> bytes:
        return PageReader(self._all_pages).get(page_id)

    def links(self, page_id: str | bytes) -> tuple[str, ...]:
        return PageReader(self._all_pages).links(page_id)

    def head(self, name: str) -> Head:
        return self._heads.read(name).as_head()

    def heads(self, prefix: str = "", on_fault: OnFault = reraise) -> list[Head]:
        versions = self._heads.read_all(prefix, on_fault, deleted=False)
        return [version.as_head() for version in versions if version.record.value is not None]

    def source(self, head: Head | None = None, *, cached: bool = True) -> PackSource:
        packs = self._packs if cached else Packs(self._blobs)
        return PackSource(packs, self._index(packs, head))

    def fresh_sources(self) -> Callable[[Head], CheckedSource]:
        packs, listing = Packs(self._blobs), PackListing(self._blobs)
        return lambda head: CheckedSource(packs, self._index(packs, head), listing)

    def begin(self, head: Head) -> ObjectTransaction:
        self._blobs.check_open()
        return ObjectTransaction(self._heads, self._packs, head)

    def contribute(self, invitation: bytes, earlier: Contribution | None) -> ObjectContribution:
        self._blobs.check_open()
        return ObjectContribution(self._packs, invitation, cast(ObjectContribution | None, earlier))

    def excerpt(self, head: Head, page_ids: Collection[PageId]) -> bytes:
        index = self._index(self._packs, head)
        index.expect(page_ids)
        return msgspec.msgpack.encode(with_bases(index.find, page_ids))

    def excerpt_source(self, excerpts: Iterable[bytes]) -> PackSource:
        entries = (entry for excerpt in excerpts for entry in msgspec.msgpack.decode(excerpt, type=list[IndexEntry]))
        return PackSource(self._packs, FixedIndex({entry.id: entry for entry in entries}.get))

    def damaged(self, head: Head) -> Collection[PageId]:
        return frozenset(self._heads.version_of(head).record.damaged)

    def record_damage(self, head: Head, page_ids: Collection[PageId]) -> None:
        if page_ids:
            self._damage.record(head.name, page_ids)

    def shares_pages(self) -> bool:
        return False

    def can_restore(self, fault: DamagedHeadError) -> bool:
        return sound_record(fault.key.decode(), fault.remains) is not None

    def clear(self, fault: DamagedHeadError) -> None:
        self._heads.clear(fault)

    def check_structure(self) -> list[str]:
        """Every object is read through a checksum of its own."""
        return []

    def collect(self, *, dry_run: bool, compact: bool, progress: Progress, ignoring: str | None = None) -> GcReport:
        effort = THOROUGH if compact else PLAIN
        report = Collector(self._heads, progress).collect(effort, dry_run=dry_run, ignoring=ignoring)
        self._forget_deleted(report)
        return report

    def collect_if_due(self, head: Head, least_bytes: int, *, urgent: bool) -> None:
        """Here even an urgent collection waits until commits have paid for it, unless the disk is full."""

        def collect() -> int:
            collector = Collector(self._heads, no_progress)
            self._forget_deleted(collector.collect(AUTOMATIC, dry_run=False))
            return collector.cost

        if urgent and not least_bytes:
            collect()
        else:
            self._pacer.run_if_due(head.name, self._heads.version_of(head).record, least_bytes, collect)

    def footprint(self, *, quick: bool) -> Footprint:
        limit = _OBJECTS_AT_A_GLANCE if quick else None
        folders = in_parallel(lambda start: list(islice(self._blobs.objects(start), limit)), ["", HEADS, PACKS])
        size = sum(listed.size for folder in folders for listed in folder)
        return Footprint(size, 0, is_complete=all(len(folder) != limit for folder in folders), is_small=False)

    def garbage_bytes(self, kept: Container[PageId]) -> int:
        """Which packs are garbage does not follow from the ids alone."""
        return self.collect(dry_run=True, compact=False, progress=no_progress).returned_bytes

    def close(self) -> None:
        self._blobs.close()
        self._packs.forget()
        self._all_pages = self.source()

    def _forget_deleted(self, report: GcReport) -> None:
        if not report.dry_run:
            self._packs.era += 1
            if report.deleted_pages:
                self._packs.forget()

    def _index(self, packs: Packs, head: Head | None) -> FollowingIndex:
        """The index of one head or, with None, of all. It follows the heads when a collector replaces their tiers."""
        heads = self._heads

        def current(newest: bool) -> list[Ref]:
            if head is None:
                versions = heads.read_all(on_fault=lambda _: None, deleted=False)
                versions = [heads.read(seen.record.name, newest=True) for seen in versions] if newest else versions
            else:
                versions = [heads.read(head.name, newest=newest)]
            return [tier for version in versions for tier in version.record.tiers]

        return FollowingIndex(packs, None if head is None else heads.version_of(head).record.tiers, current)
