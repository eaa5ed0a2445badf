"""A commit on a blob store.

A small commit stays in memory, and is one PUT of a pack and one of the head. If a collector gets in between, it is
simply laid out again. A large one first pins what it needs in the head, and then uploads packs as they fill.
"""

import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache

import msgspec
from msgspec.structs import replace

from pagestore.backends.objects import layout
from pagestore.backends.objects.blobs import UnansweredError
from pagestore.backends.objects.catalog import INLINE_PAYLOAD_BYTES, Catalog, store_form
from pagestore.backends.objects.contribution import PACKS_FOR_A_CONTRIBUTOR, Invitation, Receipt, reached, with_bases
from pagestore.backends.objects.dependencies import CommitDependencies
from pagestore.backends.objects.heads import MAX_SWAPS, Heads, Version, emptied
from pagestore.backends.objects.layout import HeadRecord, IndexEntry, PackRange
from pagestore.backends.objects.packs import PACK_BYTES, PackError, Packs, PackWriter
from pagestore.backends.objects.source import FixedIndex, PackSource
from pagestore.errors import CommitUnknownError, PagestoreError
from pagestore.pages.backend import UNDO, Head, NoRoomError
from pagestore.pages.form import Header, is_delta
from pagestore.pages.page import PageId
from pagestore.pages.ranks import is_sound, refit

_INLINE_COMMIT_BYTES = 32 << 10
_COMMITS_REMEMBERED = 32
_COMMITS_BETWEEN_LOOKS = 32


class ObjectTransaction:
    """A `Transaction`. It is also the `Index` of its own source, which so finds the pages that were put."""

    def __init__(self, heads: Heads, packs: Packs, head: Head) -> None:
        self._heads = heads
        self._packs = packs
        self._dependencies = CommitDependencies(heads, packs, head)
        self._undo_commits_at_begin = heads.undo_commits
        self._lock = threading.RLock()
        self._own: dict[PageId, IndexEntry] = {}  # the pages that the catalog lacks
        self._waiting: list[PageId] = []  # those of them that are in no pack yet
        self._spare: dict[PageId, bytes] = {}  # forms of pages that the catalog has, but that no pin keeps yet
        self._borrowed: set[PageId] = set()  # pages that the pinned catalog has
        self._repaired: set[PageId] = set()
        self._buffered_bytes = 0
        self._contributors = 0
        self._proof: PackRange | None = None
        self._checked_against = self._dependencies.catalog
        self._writer: PackWriter | None = None
        self._source: weakref.ref[PackSource] | None = None

    @property
    def source(self) -> PackSource:
        # Held weakly, since the source refers to this transaction, and a cycle would keep its forms in memory.
        source = self._source() if self._source else None
        if source is None:
            source = PackSource(self._packs, self)
            self._source = weakref.ref(source)
        return source

    @property
    def damaged(self) -> Collection[PageId]:
        return self._dependencies.damaged

    def put(self, page_id: PageId, form: bytes) -> None:
        with self._lock:
            self._sort(IndexEntry(page_id, form))
            if self._buffered_bytes >= PACK_BYTES:
                writer = self._hold()
                self._place_waiting(writer, inline_up_to=0)
                writer.send()

    def reuse(self, page_ids: Iterable[PageId]) -> set[PageId]:
        wanted = set(page_ids)
        with self._lock:
            self.expect(wanted)
            if any(self._stored(page_id) for page_id in wanted if page_id not in self._own):
                self._hold()
            header = cache(self._header)  # The chains of a history's pages overlap.
            found = {page_id for page_id in wanted if is_sound(page_id, header)}
            self._borrowed.update(page_id for page_id in found if page_id not in self._own)
            return found

    def adopt(self, other: Head) -> None:
        with self._lock:
            self._dependencies.adopt(other)
            if self._dependencies.pin:
                self._hold()

    def catch_up(self) -> None:
        with self._lock:
            self._hold()

    def secure(self) -> None:
        with self._lock:
            self._hold()
            self._refit(self._own)

    def invite(self, roots: Sequence[PageId], earlier: bytes | None) -> bytes:
        with self._lock:
            writer, pin = self._hold(), self._dependencies.hold()
            generation = self._dependencies.version.record.generation
            receipt = None if earlier is None else msgspec.msgpack.decode(earlier, type=Receipt)
            if receipt is None and self._proof is None:
                self._proof = writer.add_form(b"?")
                writer.finish()
            if receipt and receipt.generation == generation:
                # The contributor assumes that its forms were stored, so tell it of those that were not.
                news, is_complete = [entry.id for entry in receipt.entries if self._stored(entry.id) != entry], False
            else:
                news, is_complete = reached(PackSource(self._packs, FixedIndex(self._stored)), roots), True
            self._contributors += 1
            first_pack, entries = self._contributors * PACKS_FOR_A_CONTRIBUTOR, with_bases(self._stored, news)
            invitation = Invitation(
                pin.family, first_pack, generation, list(self.damaged), list(roots), entries, is_complete, self._proof
            )
            return msgspec.msgpack.encode(invitation)

    def include(self, receipt: bytes) -> None:
        handed = msgspec.msgpack.decode(receipt, type=Receipt)
        with self._lock:
            self._hold().written_bytes += handed.written_bytes
            self.expect(entry.id for entry in handed.entries)
            for entry in handed.entries:
                self._sort(entry)

    def commit(self, value: bytes | None, roots: Sequence[PageId]) -> Head:
        with self._lock:
            self._heads.check_writable()
            is_for_undo = self._dependencies.version.record.name.startswith(UNDO)
            self._heads.undo_commits += is_for_undo
            try:
                return self._commit(value, roots)
            except NoRoomError:
                # Only commits that lead to freeing space may use a shared folder's reserve. Those are a deletion, the
                # commit that keeps a history for undo, and the prune or rewind that was open around that commit.
                frees_space = value is None or self._heads.undo_commits != self._undo_commits_at_begin
                if not (frees_space and self._heads.blobs.lagging):
                    raise
            with self._heads.blobs.on_reserve():
                return self._commit(value, roots)

    def close(self) -> None:
        with self._lock:
            if self._writer:
                self._writer.abandon()
            # The head's next commit clears a pin too, so a failure here only keeps some garbage for a while.
            with suppress(PagestoreError):
                self._dependencies.release()

    def find(self, page_id: PageId) -> IndexEntry | None:
        with self._lock:
            return self._own.get(page_id) or self._dependencies.catalog.find(page_id)

    def expect(self, page_ids: Iterable[PageId]) -> None:
        self._dependencies.catalog.expect(page_ids)

    def state(self) -> object:
        return self._dependencies.catalog

    def reload(self, *, newest: bool) -> None:
        with self._lock:
            self._dependencies.reload(newest=newest)
            self._sort_spare()

    def _commit(self, value: bytes | None, roots: Sequence[PageId]) -> Head:
        dependencies, commit_id = self._dependencies, layout.nonce()
        self._heads.look_for_deletion(dependencies.version)
        if (dependencies.version.record.revision + 1) % _COMMITS_BETWEEN_LOOKS == 0:
            dependencies.move_to(self._heads.give_way(dependencies.version))
        for _ in range(MAX_SWAPS):
            record = self._emptied() if value is None else self._upload()
            record = replace(
                record,
                revision=record.revision + 1,
                commits=(*record.commits, commit_id)[-_COMMITS_REMEMBERED:],
                value=value,
                roots=tuple(roots),
                pending=(),
            )
            if version := self._swap(record):
                dependencies.committed()
                return version.as_head()
        raise self._heads.too_busy(dependencies.version.record.name)

    def _stored(self, page_id: PageId) -> IndexEntry | None:
        """A page that cannot be found is absent, whatever the reason, and so is stored again."""
        try:
            return self.find(page_id)
        except PackError:
            return None

    def _undamaged(self, page_id: PageId) -> IndexEntry | None:
        return None if page_id in self.damaged and page_id not in self._own else self._stored(page_id)

    def _header(self, page_id: PageId) -> Header | None:
        return entry.header if (entry := self._undamaged(page_id)) else None

    def _sort(self, entry: IndexEntry) -> None:
        """Decide whether a page is new, a duplicate or a repair."""
        page_id, form = entry.id, entry.form
        if page_id in self._own or page_id in self._spare:
            return
        stored = self._stored(page_id)
        if stored is None and page_id not in self.damaged:
            self._add(entry)
        elif not is_sound(page_id, self._header):
            self._repaired.add(page_id)
            self._add(replace(entry, edition=stored.edition + 1 if stored else 1))
            self._refit([page_id])
        elif self._dependencies.pin:
            self._borrowed.add(page_id)
        else:
            self._spare[page_id] = form
            self._buffered_bytes += len(form)

    def _sort_spare(self) -> None:
        """Decide again about the duplicates. A compaction may have dropped their stored copies as garbage."""
        if self._dependencies.pin or self._checked_against is not self._dependencies.catalog:
            self._checked_against = self._dependencies.catalog
            spare, self._spare = self._spare, {}
            self._buffered_bytes -= sum(map(len, spare.values()))
            for page_id, form in spare.items():
                self._sort(IndexEntry(page_id, form))

    def _add(self, entry: IndexEntry) -> None:
        self._own[entry.id] = entry
        self._waiting.append(entry.id)
        self._buffered_bytes += len(entry.form)

    def _refit(self, page_ids: Iterable[PageId]) -> None:
        """Make these pages of its own obey the rank rule, over the forms that the catalog has now."""
        deltas = {page_id: self._own[page_id].header for page_id in page_ids if is_delta(self._own[page_id].form)}
        # Other deltas may stand on a page that is repaired, and only a whole form is sure to rank below them all.
        ceilings = dict.fromkeys(self._repaired & deltas.keys(), 0)
        source = PackSource(self._packs, FixedIndex(self._undamaged))  # Fixed, so that all is checked on one catalog.
        for page_id, form in list(refit(deltas, source, ceilings)):
            self._add(IndexEntry(page_id, form, edition=self._own[page_id].edition))

    def _hold(self) -> PackWriter:
        """Pin what the commit needs, if that is not done yet, and return the writer of its packs."""
        self._heads.check_writable()
        pin = self._dependencies.hold()
        self._writer = self._writer or PackWriter(self._packs, pin.family)
        self._sort_spare()
        return self._writer

    def _place_waiting(self, writer: PackWriter, inline_up_to: int) -> None:
        for page_id in dict.fromkeys(self._waiting):
            self._own[page_id] = store_form(writer, self._own[page_id], inline_up_to)
        self._waiting, self._buffered_bytes = [], 0

    def _upload(self) -> HeadRecord:
        """Store all that the commit adds, and return the head's record with the tiers that then cover it."""
        dependencies = self._dependencies
        dependencies.prepare()
        self._sort_spare()
        self._refit(self._own)
        inline_up_to = _INLINE_COMMIT_BYTES if self._buffered_bytes <= _INLINE_COMMIT_BYTES else INLINE_PAYLOAD_BYTES
        catalog = dependencies.catalog
        if self._writer:
            writer = self._writer
            self._place_waiting(writer, inline_up_to)
            entries = list(self._own.values())
            if dependencies.tiers_to_commit != catalog.refs:
                catalog = Catalog(self._packs, dependencies.tiers_to_commit)
                entries = self._dropped_from(catalog) + entries
        else:
            # Named with the stamp of the very version that the swap replaces, and so made anew for each attempt.
            writer = PackWriter(self._packs, layout.new_family(dependencies.version.record.stamp))
            entries = [store_form(writer, entry, inline_up_to) for entry in self._own.values()]
        tiers = catalog.extended(writer, entries)
        writer.finish()
        record = dependencies.version.record
        return replace(
            record,
            tiers=tiers,
            generation=record.generation + bool(self._repaired or dependencies.has_adopted),
            damaged=tuple(sorted(dependencies.damaged - self._repaired)),
            commits_since_stamp=record.commits_since_stamp + 1,
            bytes_since_stamp=record.bytes_since_stamp + writer.written_bytes,
        )

    def _dropped_from(self, compacted: Catalog) -> list[IndexEntry]:
        """The pinned entries that the commit relies on, and that a compaction took for garbage."""
        dropped = []
        seen = set(self._own)
        waiting = [*self._borrowed, *(base for entry in self._own.values() for base in entry.header.bases)]
        while waiting:
            page_id = waiting.pop()
            if page_id in seen:
                continue
            seen.add(page_id)
            try:
                pinned = self._dependencies.catalog.find(page_id)
            except PackError as fault:
                raise fault.about(page_id) from None
            kept = None
            with suppress(PackError):  # Then there has been another compaction, and the swap will fail.
                kept = compacted.find(page_id)
            if pinned and (kept is None or kept.header.rank > pinned.header.rank):
                dropped.append(pinned)
                waiting += pinned.header.bases
        return dropped

    def _emptied(self) -> HeadRecord:
        self._dependencies.move_to(self._dependencies.version)
        return emptied(self._dependencies.version.record)

    def _swap(self, record: HeadRecord) -> Version | None:
        """Swap the head, and return the committed version.

        None means that only maintenance got in the way, and that the commit can be tried on the head's new version.
        """
        unanswered: PagestoreError | None = None
        try:
            version, resent = self._heads.swap(self._dependencies.version, record)
            if version:
                return version
        except UnansweredError as error:
            unanswered, resent = error, True
        try:
            current = self._heads.read(record.name)
        except PagestoreError as error:
            if resent:
                raise _unknown(record.name, str(error)) from None
            raise
        behind = current.record.revision - record.revision
        if record.commits[-1] in current.record.commits:
            # An overtaken version's ETag is not known, but any that is out of date serves as well.
            return current if behind == 0 else Version(record, self._dependencies.version.etag or '"overtaken"')
        if unanswered and current.etag == self._dependencies.version.etag:
            raise _unknown(record.name, str(unanswered))
        if resent and behind >= len(current.record.commits):
            raise _unknown(record.name, f"a reply was lost, and {behind} commits have followed")
        self._dependencies.move_to(current)
        return None


def _unknown(name: str, cause: str) -> CommitUnknownError:
    return CommitUnknownError(f"the commit to {name!r} may or may not have been applied ({cause}); refresh() and look")
