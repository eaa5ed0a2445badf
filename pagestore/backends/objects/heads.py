"""The objects that change, all by compare-and-swap: the heads and the epoch. Also the format marker."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from pagestore.backends.flips import with_one_bit_mended
from pagestore.backends.objects import layout
from pagestore.backends.objects.blobs import Stored
from pagestore.backends.objects.layout import EPOCH_KEY, FORMAT_KEY, EpochRecord, HeadRecord, PackSet
from pagestore.backends.objects.requests import BlobClient, in_parallel
from pagestore.errors import BackendError, FormatError, NotFoundError, UsageError
from pagestore.pages.backend import (
    FORMAT_VERSION,
    READABLE_VERSIONS,
    DamagedHeadError,
    Head,
    OnFault,
    reraise,
    unused_revision,
)
from pagestore.support.backoff import Backoff

MAX_SWAPS = 256

_MARKERS = {
    version: msgspec.json.encode({"format": "pagestore-s3", "version": version}) for version in READABLE_VERSIONS
}
_WRONG_ETAG = f'"{"0" * 32}"'
_PAUSES_FOR_A_COLLECTOR = 6  # They take up to about three seconds.
_SECONDS_BETWEEN_LOOKS = 30


@dataclass(frozen=True)
class Version:
    """A head's record as it was once stored. The ETag is None if there was no such object.

    Versions with equal records are equal. A reader of a shared folder swaps a record for itself to prove that it is
    current, and must not take the new ETag for a sign that a collector has moved the pages that it misses.
    """

    record: HeadRecord
    etag: str | None = field(compare=False)

    def as_head(self) -> Head:
        record = self.record
        return Head(record.name, record.value, record.roots, record.revision, self, bool(record.pending))


def stamped(record: HeadRecord, epoch: int) -> HeadRecord:
    """The record with a stamp of at least `epoch`. Stamping freezes what the head needs as `held`."""
    if record.stamp >= epoch:
        return record
    tiers = dict.fromkeys((*record.tiers, *(tier for pin in record.pending for tier in pin.tiers)))
    held = PackSet(tuple(tiers), tuple(pin.family for pin in record.pending))
    return replace(record, stamp=epoch, held=held, released=(), commits_since_stamp=0, bytes_since_stamp=0)


def emptied(record: HeadRecord) -> HeadRecord:
    """A tombstone. It keeps the stamp and `held`, on which a fork that is under way may rely."""
    return replace(record, value=None, tiers=(), generation=record.generation + 1, damaged=(), released=record.tiers)


class Heads:
    """Reads and swaps a store's records for one handle, and remembers the last version that it saw of each head.

    `on_damage` is called when a head is seen to list newly damaged pages.
    """

    def __init__(self, blobs: BlobClient, *, readonly: bool, on_damage: Callable[[], None]) -> None:
        self.blobs = blobs
        self.undo_commits = 0  # how many commits to undo heads this handle has tried
        self._readonly = readonly
        self._on_damage = on_damage
        self._probed = False
        self._marker = Stored(b"", "")
        self._deleted: dict[str, str | None] = {}  # by key, the ETags of heads that were seen without a value
        self._known_epoch = 0
        self._seen: dict[str, Version] = {}
        self._gave_way_to: bytes | None = None
        self._looked_at = time.monotonic()

    def open_store(self, *, create: bool) -> None:
        marker = self.blobs.get(FORMAT_KEY)
        if marker is not None:
            self._check_marker(marker)
        elif not create or self._readonly:
            raise NotFoundError(f"there is no store at {self.blobs.location}; check the location, or create one")
        else:
            # The epoch first: once there is a marker, a missing epoch is damage and not a new store.
            if self.blobs.put_if(EPOCH_KEY, layout.seal(EPOCH_KEY, EpochRecord(0, layout.nonce())), None).etag is None:
                self._read_epoch()
            if etag := self.blobs.put_if(FORMAT_KEY, _MARKERS[FORMAT_VERSION], None).etag:
                self._marker = Stored(_MARKERS[FORMAT_VERSION], etag)
            else:
                self.open_store(create=False)
            self.check_writable()

    def check_writable(self) -> None:
        """Before a handle's first write, mark the store with the present format and try the server's conditions."""
        if self._readonly:
            raise UsageError(f"the store {self.blobs.location!r} is open read-only; open it again to change it")
        if not self._probed:
            # A shared folder has no server whose conditions could be wrong, and was never of an earlier format.
            if not self.blobs.lagging:
                self._renew_marker()
                self._require_refusals()
            self._probed = True

    def read(self, name: str, *, newest: bool = False) -> Version:
        """On a store that lags, only `newest` is sure not to be out of date."""
        return self._read_key(layout.head_key(name), newest) or Version(HeadRecord(name), None)

    def read_all(self, prefix: str = "", on_fault: OnFault = reraise, *, deleted: bool = True) -> list[Version]:
        """Every head object, sorted by name. Unless `deleted`, those that are known to have no value are not read."""
        self.blobs.check_open()
        start = layout.head_key_start(prefix)
        if self.blobs.lagging:
            keys = list(self.blobs.lagging.head_keys(start))
        else:
            listed = [blob for blob in self.blobs.objects(start) if layout.is_head_key(blob.key)]
            keys = [key for key, _, etag in listed if deleted or self._deleted.get(key) != etag]
        return [version for version in self._read_keys(keys, on_fault) if version.record.name.startswith(prefix)]

    def roll_call(self, epoch: int) -> list[Version]:
        """The heads that a collector must stamp, once it has raised the epoch.

        Any head that is left out is so new that its own writer stamps it with this epoch or a later one.
        """
        return self._read_keys(list(self.blobs.lagging.roll_call(epoch))) if self.blobs.lagging else self.read_all()

    def version_of(self, head: Head) -> Version:
        """The last version that this handle saw of the head's revision. It costs no request if the head is ours."""
        seen = self._seen.get(head.name)
        if seen is not None and seen.record.revision == head.revision:
            return seen
        if isinstance(head.token, Version):
            return head.token
        return self.read(head.name) if head.revision else Version(HeadRecord(head.name), None)

    def swap(self, old: Version, record: HeadRecord) -> tuple[Version | None, bool]:
        """The new version, or None if `old` is not the current one. Also whether the request was resent."""
        record = replace(record, nonce=layout.nonce())
        key = layout.head_key(record.name)
        etag, resent = self.blobs.put_if(key, layout.seal(key, record), old.etag)
        return self._note(key, Version(record, etag)) if etag else None, resent

    def change(self, version: Version, edit: Callable[[HeadRecord], HeadRecord]) -> Version:
        """Swap until `edit` finds nothing left to do. So it is harmless if a swap's reply is lost."""
        for _ in range(MAX_SWAPS):
            record = edit(version.record)
            if record == version.record:
                return version
            if swapped := self.swap(version, record)[0]:
                return swapped
            version = self.read(record.name)
        raise self.too_busy(version.record.name)

    def stamp(self, version: Version, epoch: int) -> Version:
        return self.change(version, lambda record: stamped(record, epoch))

    def claim(self, version: Version) -> Version:
        """Create and stamp a head that has no commit yet, so that collectors know of it before it names any pack."""
        name = version.record.name
        if version.etag is None:
            version = self.swap(version, HeadRecord(name, stamp=self._known_epoch))[0] or self.read(name)
        # Only now: a collector that raises the epoch after this is sure to find the head in its roll call.
        lagging = self.blobs.lagging
        return self.stamp(version, lagging.enrol(layout.head_key(name)) if lagging else self.epoch())

    def clear(self, fault: DamagedHeadError) -> None:
        """Put the head's sound record in its place if there is one, and otherwise that of a deleted head."""
        self.check_writable()
        key = fault.key.decode()
        stored = self.blobs.get(key)
        if stored is None or layout.is_sealed(key, stored.body):
            return
        body = sound_record(key, stored.body)
        if body is None:
            # What it held is not known, so a collector that is under way must start again.
            stamp = self.raise_epoch(self.epoch(newest=True))
            body = layout.seal(key, HeadRecord(fault.name, layout.nonce(), unused_revision(), stamp=stamp))
        self.blobs.put_if(key, body, stored.etag)

    def epoch(self, *, newest: bool = False) -> int:
        return self._read_epoch(newest)[0].epoch

    def raise_epoch(self, above: int) -> int:
        """Make the epoch higher than `above`, unless another collector already has, and return it."""
        for _ in range(MAX_SWAPS):
            record, etag = self._read_epoch()
            if record.epoch > above:
                return record.epoch
            if self._swap_epoch(EpochRecord(above + 1, layout.nonce()), etag):
                return above + 1
        raise self.too_busy(EPOCH_KEY)

    def ask_for_pause(self, name: str | None) -> None:
        """Ask a head's writer to let a collector in. It is a courtesy, on which no page's safety depends."""
        record, etag = self._read_epoch()
        self._swap_epoch(EpochRecord(record.epoch, layout.nonce(), name), etag)

    def give_way(self, version: Version) -> Version:
        """Pause if a collector has asked this head's writer to, and return the head stamped with the current epoch.

        A busy writer does this now and then, since it could otherwise win every race against the collector's swap.
        """
        request = self._read_epoch()[0]
        name = version.record.name
        if request.waiting_for == name and request.nonce != self._gave_way_to:
            self._gave_way_to = request.nonce
            backoff = Backoff()
            while backoff.pauses < _PAUSES_FOR_A_COLLECTOR:
                backoff.pause()
                if self._read_epoch()[0] != request:
                    break
            version = self.read(name)
        return self.stamp(version, request.epoch)

    def look_for_deletion(self, version: Version) -> None:
        """Raise if the store has been deleted. It looks at most once in `_SECONDS_BETWEEN_LOOKS`.

        MinIO lets a swap succeed on a key that is gone, and its reply does not show that.
        """
        if self.blobs.lagging or time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        if version.etag and self.blobs.get(layout.head_key(version.record.name)) is None:
            raise BackendError(
                f"the store {self.blobs.location!r}, or the head of {version.record.name!r} in it, was deleted while "
                "it was open; save to a new store"
            )
        self._read_epoch()  # A commit since the last look may have put the head back.
        self._looked_at = time.monotonic()

    def too_busy(self, name: str) -> BackendError:
        return BackendError(f"{name!r} in {self.blobs.location} changed under {MAX_SWAPS} swaps in a row; try again")

    def _renew_marker(self) -> None:
        """Before anything new is stored, so that an earlier release refuses to open the store."""
        before = self._marker
        if self.blobs.put_if(FORMAT_KEY, _MARKERS[FORMAT_VERSION], before.etag).etag is None:
            self.open_store(create=False)
            if self._marker == before:
                raise BackendError(
                    f"the server of {self.blobs.location} refuses a conditional write whose condition holds, so no "
                    "commit could succeed; use one that honours If-Match, such as AWS S3 or MinIO"
                )
            if self._marker.body != _MARKERS[FORMAT_VERSION]:
                self._renew_marker()

    def _require_refusals(self) -> None:
        swap = partial(self.blobs.put_if, FORMAT_KEY, _MARKERS[FORMAT_VERSION])
        if any(answer.etag for answer in in_parallel(swap, [None, _WRONG_ETAG])):
            raise BackendError(
                f"the server of {self.blobs.location} ignores conditional writes, so writers could overwrite "
                "each other; use one that honours If-Match and If-None-Match, such as AWS S3 or MinIO"
            )

    def _read_keys(self, keys: list[str], on_fault: OnFault = reraise) -> list[Version]:
        def read(key: str) -> Version | DamagedHeadError | None:
            try:
                return self._read_key(key)
            except DamagedHeadError as error:
                return error

        versions = []
        for key, version in zip(keys, in_parallel(read, keys), strict=True):
            if version is None:
                raise BackendError(f"{self.blobs.location}/{key} is listed but is not there; try again")
            if isinstance(version, DamagedHeadError):
                on_fault(version)
            else:
                versions.append(version)
        return sorted(versions, key=lambda version: version.record.name)

    def _read_key(self, key: str, newest: bool = False) -> Version | None:
        stored = self.blobs.get(key, newest=newest)
        if stored is None:
            return None
        if not layout.is_sealed(key, stored.body):
            flaw = "fails its checksum" if stored.body else "is lost"
            raise DamagedHeadError(layout.head_name(key, stored.body), flaw, key.encode(), stored.body)
        return self._note(key, Version(layout.unseal(self.blobs.location, key, stored.body, HeadRecord), stored.etag))

    def _note(self, key: str, version: Version) -> Version:
        record = version.record
        before = self._seen.get(record.name)
        if record.damaged and before and not set(record.damaged) <= set(before.record.damaged):
            self._on_damage()
        self._seen[record.name] = version
        if record.value is None:
            self._deleted[key] = version.etag
        self._known_epoch = max(self._known_epoch, record.stamp)
        return version

    def _read_epoch(self, newest: bool = False) -> tuple[EpochRecord, str]:
        stored = self.blobs.get(EPOCH_KEY, newest=newest)
        if stored is None:
            raise FormatError(
                f"{self.blobs.location}/{EPOCH_KEY} is missing; unless the store was deleted, copy the runs out"
            )
        record = layout.unseal(self.blobs.location, EPOCH_KEY, stored.body, EpochRecord)
        self._known_epoch = max(self._known_epoch, record.epoch)
        return record, stored.etag

    def _swap_epoch(self, record: EpochRecord, etag: str) -> bool:
        return self.blobs.put_if(EPOCH_KEY, layout.seal(EPOCH_KEY, record), etag).etag is not None

    def _check_marker(self, marker: Stored) -> None:
        if marker.body not in _MARKERS.values():
            raise FormatError(
                f"{self.blobs.location}/{FORMAT_KEY} holds {marker.body[:80]!r}, which does not mark a store of a "
                f"format up to {FORMAT_VERSION}; upgrade pagestore, or choose another prefix"
            )
        self._marker = marker


def sound_record(key: str, stored: bytes) -> bytes | None:
    """The head's record, if it has only one flipped bit."""
    return with_one_bit_mended(stored, partial(layout.is_sealed, key))
