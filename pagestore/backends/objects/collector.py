"""Collects a blob store beside writers, readers and other collectors, with no lock and no clock.

It marks, compacts, raises the epoch, stamps every head, and deletes the packs of earlier epochs that no stamp
holds. Killed at any point, it leaves only garbage for the next collection.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from pagestore.backends.objects import layout
from pagestore.backends.objects.catalog import Catalog
from pagestore.backends.objects.compaction import (
    FRUGAL,
    THOROUGH,
    Compaction,
    Effort,
    Marked,
    index_is_wasteful,
    live_entries,
    wasteful_packs,
)
from pagestore.backends.objects.heads import Heads, Version, emptied
from pagestore.backends.objects.layout import IndexEntry, Ref
from pagestore.backends.objects.pacing import collection_cost
from pagestore.backends.objects.packs import PackError, PackListing, Packs, pack_sizes
from pagestore.backends.objects.requests import in_parallel
from pagestore.errors import BackendError, DamageError
from pagestore.pages.backend import GcReport, NoRoomError, Progress
from pagestore.pages.page import PageId

_ATTEMPTS = 8

_log = logging.getLogger("pagestore")


class _Marking(NamedTuple):
    """What marking found."""

    versions: list[Version]
    marked: list[Marked]
    released: dict[IndexEntry, Ref]
    sizes: dict[str, int]


class Collector:
    """One collection. docs/blob-stores.md says why each step is safe."""

    def __init__(self, heads: Heads, progress: Progress) -> None:
        self._heads = heads
        self._blobs = heads.blobs
        self._packs = Packs(heads.blobs)  # A cache of its own, so that it sees only what the bucket holds now.
        self._progress = progress
        self.cost = 0  # of the last collection, in small commits

    def collect(self, effort: Effort, *, dry_run: bool, ignoring: str | None = None) -> GcReport:
        """Collect or, in a dry run, estimate. On a full disk it falls back to the least rewriting that frees space."""
        if dry_run:
            return self._collect(effort, dry_run=True, ignoring=ignoring)
        self._heads.check_writable()
        with suppress(NoRoomError):
            report = self._collect(effort, dry_run=False, ignoring=None)
            self._blobs.keep_reserve()
            return report
        with self._blobs.on_reserve():
            # A sweep takes back what the compaction had written, and may make room for a smaller one.
            freed, _ = self._sweep(self._heads.epoch())
            try:
                report = self._collect(FRUGAL, dry_run=False, ignoring=None)
            except NoRoomError:
                self._sweep(self._heads.epoch())  # Or half a new index would take the reserve's room.
                raise
            return replace(report, returned_bytes=report.returned_bytes + freed)

    def _collect(self, effort: Effort, *, dry_run: bool, ignoring: str | None) -> GcReport:
        attempt = 0
        while True:
            epoch = self._heads.epoch()
            versions = self._heads.read_all()
            try:
                if dry_run:
                    if ignoring:
                        versions = [_as_if_deleted(v) if v.record.name.startswith(ignoring) else v for v in versions]
                    return self._estimate(self._survey(versions, versions), effort)
                survey = self._survey(versions, self._stamp(versions, epoch, only_live=True))
                compaction = Compaction(self._heads, self._packs, survey.marked, epoch, self._progress)
                if all(head.version.record.stamp == epoch for head in survey.marked):
                    if effort is THOROUGH:
                        compaction.lighten()
                    compaction.run(survey.sizes, effort)
                break
            except (DamageError, PackError):
                # A version's packs can go only once the epoch is past its stamp. Until then, a loss is real.
                stamps = [version.record.stamp for version in versions] if dry_run else []
                attempt += 1
                if attempt == _ATTEMPTS or self._heads.epoch(newest=True) == min([epoch, *stamps]):
                    raise
        freed, stayed = self._sweep(epoch)
        report = _report(survey, compaction.compacted, stayed)
        self.cost = collection_cost(len(versions), report.live_pages)
        returned = max(freed - compaction.written_bytes, 0)
        return replace(report, returned_bytes=returned, reencoded_pages=compaction.reencoded_pages)

    def _sweep(self, epoch: int) -> tuple[int, set[str]]:
        """Return the bytes that were freed, and the dead packs that could not be deleted."""
        dead = self._dead_packs(self._heads.raise_epoch(epoch))
        stayed = self._delete(dead)
        return sum(size for pack, size in dead.items() if pack not in stayed), stayed

    def _stamp(self, versions: Sequence[Version], epoch: int, *, only_live: bool = False) -> list[Version]:
        def stamp(version: Version) -> Version:
            return version if only_live and version.record.value is None else self._heads.stamp(version, epoch)

        return in_parallel(stamp, versions)

    def _survey(self, as_found: Iterable[Version], versions: list[Version]) -> _Marking:
        marked = []
        for done, version in enumerate(versions):
            self._progress("marking", done, len(versions))
            if version.record.value is not None:
                marked.append(Marked(self._packs, version))
        listing = PackListing(self._blobs)  # After the heads were read, so that it has every pack that they name.
        for entry in live_entries(marked):
            try:
                if entry.extent:
                    listing.require(entry.extent)
            except PackError as fault:
                raise fault.about(entry.id) from None
        released = Catalog(self._packs, [tier for version in as_found for tier in version.record.released])
        return _Marking(versions, marked, dict(released.entries()), listing.sizes)

    def _dead_packs(self, epoch: int) -> dict[str, int]:
        """The packs that no head names, or ever can again. The epoch was raised before the heads are listed."""
        for _ in range(_ATTEMPTS):
            versions = self._stamp(self._heads.roll_call(epoch), epoch)
            fault = None
            try:
                if (kept := self._held(versions, epoch)) is not None:
                    packs, families = kept
                    return {
                        pack: size
                        for pack, size in pack_sizes(self._blobs).items()
                        if layout.epoch_of(pack) < epoch
                        and pack not in packs
                        and layout.family_of(pack) not in families
                    }
            except PackError as error:
                fault = error
            # Another collector has overtaken this one, which can go on under the newer epoch.
            newer = self._heads.epoch(newest=True)
            if newer == epoch:
                cause = fault or "a head's stamp is above the epoch"
                raise BackendError(f"gc of {self._blobs.location} deleted nothing: {cause}; run `pagestore verify`")
            epoch = newer
        raise BackendError(f"gc of {self._blobs.location} was overtaken by other collectors again and again; try later")

    def _held(self, versions: Sequence[Version], epoch: int) -> tuple[set[str], set[str]] | None:
        """The packs and families that the heads held when they were stamped with `epoch`.

        None if a later stamp has overwritten that.
        """
        if any(version.record.stamp > epoch for version in versions):
            return None
        held = [version.record.held for version in versions]
        packs = Catalog(self._packs, [tier for pack_set in held for tier in pack_set.tiers]).pack_names()
        return packs, {family for pack_set in held for family in pack_set.families}

    def _delete(self, packs: Collection[str]) -> set[str]:
        """Delete the packs, and return those that the server refused."""
        self._progress("sweeping", 0, len(packs))
        refused = self._blobs.delete([layout.pack_key(pack) for pack in packs])
        self._progress("sweeping", len(packs) - len(refused), len(packs))
        if refused:
            reasons = ", ".join(sorted(set(refused.values())))
            _log.warning("gc could not delete %d packs of %s (%s)", len(refused), self._blobs.location, reasons)
        return {pack for pack in packs if layout.pack_key(pack) in refused}

    def _estimate(self, survey: _Marking, effort: Effort) -> GcReport:
        """What a collection would report. It leaves out what re-encoding gains, and guesses the new index's size."""
        live = live_entries(survey.marked)
        doomed = wasteful_packs(live, survey.sizes, effort)
        pins = [pin for version in survey.versions for pin in version.record.pending]
        tiers = [tier for pin in pins for tier in pin.tiers]
        written = 0
        if doomed or index_is_wasteful(survey.marked, live, survey.sizes):
            moved = sum(entry.stored_bytes for entry in live if entry.extent and entry.extent.pack in doomed)
            written = moved + sum(entry.index_bytes for entry in live)
        else:
            tiers += [tier for head in survey.marked for tier in head.catalog.refs]
        kept = {entry.extent.pack for entry in live if entry.extent} - doomed
        kept |= Catalog(self._packs, tiers).pack_names() | _pending_packs(survey)
        freed = sum(size for pack, size in survey.sizes.items() if pack not in kept)
        return replace(_report(survey, set(survey.marked), ()), returned_bytes=max(freed - written, 0), dry_run=True)


def _as_if_deleted(version: Version) -> Version:
    return Version(emptied(version.record), version.etag) if version.record.value is not None else version


def _pending_packs(survey: _Marking) -> set[str]:
    families = {pin.family for version in survey.versions for pin in version.record.pending}
    return {pack for pack in survey.sizes if layout.family_of(pack) in families}


def _report(survey: _Marking, compacted: Collection[Marked], stayed: Collection[str]) -> GcReport:
    """A page counts as deleted if no index has it any more, and the server did not refuse to delete its pack."""
    live = live_entries(survey.marked)
    live_ids = {entry.id for entry in live}
    indexed = live_ids | {entry.id for head in survey.marked if head not in compacted for entry in head.homes}
    deleted: dict[PageId, int] = {}
    homes: Mapping[IndexEntry, Ref]
    for homes in (survey.released, *(head.homes for head in survey.marked)):
        for entry, home in homes.items():
            if entry.id not in indexed and (entry.extent or home.extent).pack not in stayed:
                deleted[entry.id] = entry.stored_bytes
    return GcReport(
        live_pages=len(live_ids),
        live_bytes=sum(entry.stored_bytes for entry in live),
        deleted_pages=len(deleted),
        deleted_bytes=sum(deleted.values()),
        pending_bytes=sum(survey.sizes[pack] for pack in _pending_packs(survey)),
        pending_heads=tuple(version.record.name for version in survey.versions if version.record.pending),
    )
