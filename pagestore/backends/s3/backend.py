"""`Backend` over a prefix of an S3 bucket."""

import os
import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pagestore.backends.s3.bucket import Bucket
from pagestore.backends.s3.collector import Collector
from pagestore.backends.s3.heads import Heads
from pagestore.backends.s3.layout import HeadRecord, Ref
from pagestore.backends.s3.packs import Listing, Packs
from pagestore.backends.s3.source import CheckedSource, FollowingIndex, Source
from pagestore.backends.s3.transaction import S3Transaction
from pagestore.pages.backend import GcReport, Head, OnFault, Progress, reraise
from pagestore.pages.page import PageId

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class S3Backend:
    def __init__(self, location: str, *, create: bool, readonly: bool, client: "S3Client | None") -> None:
        self._bucket = Bucket(location, client)
        self._packs = Packs(self._bucket)
        # The cache may hold what the bucket has lost, and a writer must not take that for stored.
        self._heads = Heads(self._bucket, readonly=readonly, on_damage=self._packs.forget)
        self.location = self._bucket.location
        try:
            self._heads.open_store(create=create)
        except BaseException:
            self._bucket.close()
            raise
        _open_backends.add(self)

    def head(self, name: str) -> Head:
        return self._heads.read(name).as_head()

    def heads(self, prefix: str = "", on_fault: OnFault = reraise) -> list[Head]:
        versions = self._heads.read_all(prefix, on_fault)
        return [version.as_head() for version in versions if version.record.value is not None]

    def source(self, head: Head | None = None, *, cached: bool = True) -> Source:
        packs = self._packs if cached else Packs(self._bucket)
        return Source(packs, self._index(packs, head))

    def fresh_sources(self) -> Callable[[Head], Source]:
        """Makes sources that trust nothing read before this call, but share what they read after it."""
        packs, listing = Packs(self._bucket), Listing(self._bucket)
        return lambda head: CheckedSource(packs, self._index(packs, head), listing)

    def begin(self, head: Head) -> S3Transaction:
        self._bucket.check_open()
        return S3Transaction(self._heads, self._packs, head)

    def damaged(self, head: Head) -> Collection[PageId]:
        return frozenset(self._heads.version_of(head).record.damaged)

    def record_damage(self, head: Head, page_ids: Collection[PageId]) -> None:
        def noted(record: HeadRecord) -> HeadRecord:
            damaged = tuple(sorted({*record.damaged, *page_ids}))
            if damaged == record.damaged or record.value is None:
                return record
            return replace(record, damaged=damaged, generation=record.generation + 1)

        if page_ids:
            self._heads.check_writable()
            self._heads.change(self._heads.read(head.name), noted)

    def shares_pages(self) -> bool:
        return False

    def collect(self, *, dry_run: bool, compact: bool, progress: Progress) -> GcReport:
        report = Collector(self._heads, progress).collect(dry_run=dry_run, compact=compact)
        if report.deleted_pages and not dry_run:
            self._packs.forget()
            self._packs.era += 1
        return report

    def close(self) -> None:
        _open_backends.discard(self)
        self._bucket.close()
        self._packs.forget()

    def _index(self, packs: Packs, head: Head | None) -> FollowingIndex:
        def newest() -> list[Ref]:
            versions = self._heads.read_all() if head is None else [self._heads.read(head.name)]
            return [tier for version in versions for tier in version.record.tiers]

        tiers = None if head is None else self._heads.version_of(head).record.tiers
        return FollowingIndex(packs, tiers, newest)

    def _after_fork(self) -> None:
        self._bucket.drop_connections()
        self._packs.restart()


_open_backends: weakref.WeakSet[S3Backend] = weakref.WeakSet()


def _after_fork() -> None:
    for backend in _open_backends:
        backend._after_fork()


os.register_at_fork(after_in_child=_after_fork)
