"""Reads ranges of packs through a bounded cache, and uploads new packs in the background."""

import os
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import msgspec

from pagestore.backends.objects import layout
from pagestore.backends.objects.layout import PackRange, Ref
from pagestore.backends.objects.requests import BlobClient, in_background
from pagestore.errors import BackendError, CorruptPageError, DamageError, LimitError, MissingPageError, UsageError
from pagestore.pages import zstd
from pagestore.pages.page import Buffer, PageId
from pagestore.support.after_fork import now_and_after_fork
from pagestore.support.limits import memory_limit

Part = TypeVar("Part")

PACK_BYTES = 8 << 20
CACHE_SETTING = "PAGESTORE_S3_CACHE_MIB"

_DEFAULT_CACHE_MIB = 384
_MIN_CACHE_MIB = 64
_DECODED_GROWTH = 3
_UPLOADS_IN_FLIGHT = 8
_GAP_BYTES = 1 << 20  # Reading this much in vain costs about as much as a request.
_NEIGHBOURHOOD_BYTES = 128 << 10


class PackError(BackendError):
    """A pack is gone or damaged. Whether that matters depends on whether a head still names it."""

    def __init__(self, pack: str, flaw: str | None = None) -> None:
        super().__init__(pack, flaw)
        self.pack = pack
        self.flaw = flaw

    def __str__(self) -> str:
        return f"{layout.pack_key(self.pack)} {self.flaw or 'is not in the store'}"

    def about(self, page_id: PageId) -> DamageError:
        return (CorruptPageError if self.flaw else MissingPageError)(page_id, str(self))


class _Shelf:
    """A cache of reads, finished or not. The least recently used go first, and a failed read counts as absent."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._reads: OrderedDict[PackRange, tuple[Future[Any], int]] = OrderedDict()
        self._by_pack: dict[str, set[PackRange]] = {}
        self._bytes = 0

    def covering(self, wanted: PackRange) -> tuple[PackRange, Future[Any]] | None:
        for extent in self._by_pack.get(wanted.pack, ()):
            if extent.offset <= wanted.offset and wanted.end <= extent.end:
                read = self._reads[extent][0]
                if not (read.done() and read.exception()):
                    self._reads.move_to_end(extent)
                    return extent, read
        return None

    def add(self, extent: PackRange, read: Future[Any], weight: int) -> None:
        if extent in self._reads:
            self._remove(extent)
        while self._reads and self._bytes + weight > self.capacity:
            self._remove(next(iter(self._reads)))
        self._reads[extent] = read, weight
        self._by_pack.setdefault(extent.pack, set()).add(extent)
        self._bytes += weight

    def _remove(self, extent: PackRange) -> None:
        self._bytes -= self._reads.pop(extent)[1]
        self._by_pack[extent.pack].remove(extent)
        if not self._by_pack[extent.pack]:
            del self._by_pack[extent.pack]


def pack_sizes(blobs: BlobClient) -> dict[str, int]:
    return {pack: size for key, size, _ in blobs.objects(layout.PACKS) if (pack := layout.pack_of(key))}


class PackListing:
    """Tells whether forms are stored, mostly without reading them."""

    def __init__(self, blobs: BlobClient) -> None:
        self._blobs = blobs
        self._sizes: dict[str, int] | None = None
        self._lost: set[str] = set()
        self._lock = threading.RLock()

    @property
    def sizes(self) -> dict[str, int]:
        """Of each pack. For one that the listing lacked, it is as much as is known to be there."""
        with self._lock:
            if self._sizes is None:
                self._sizes = pack_sizes(self._blobs)
            return self._sizes

    def has(self, extent: PackRange) -> bool:
        pack = extent.pack
        with self._lock:
            if extent.end > self.sizes.get(pack, 0) and pack not in self._lost:
                # The pack may be newer than the listing, or the listing out of date. Only a read can show a loss.
                last_byte = self._blobs.get_range(layout.pack_key(pack), extent.end - 1, 1)
                if last_byte:
                    self.sizes[pack] = extent.end
                elif last_byte is None:
                    self._lost.add(pack)
            return extent.end <= self.sizes.get(pack, 0)

    def require(self, extent: PackRange) -> None:
        if not self.has(extent):
            raise PackError(extent.pack, None if extent.pack in self._lost else "is cut short")


class Packs:
    """A handle's reads and uploads of packs, with its cache.

    Packs never change, so nothing in the cache is ever stale. Only damage makes it differ from the store.
    """

    def __init__(self, blobs: BlobClient) -> None:
        self.blobs = blobs
        self.era = 0  # raised when this handle has collected, so that its sources stop serving what is gone
        self._capacity = _cache_bytes()
        self._uploading: dict[str, bytes] = {}
        now_and_after_fork(self, Packs._restart)

    def _restart(self) -> None:
        """For a forked child, where the lock may be held and the reads under way will never finish."""
        self._lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        with self._lock:
            self._ranges = _Shelf(self._capacity * 2 // 3)
            self._parts = _Shelf(self._capacity // 3)

    @property
    def read_ahead_bytes(self) -> int:
        return self._ranges.capacity // 2

    def has(self, extent: PackRange) -> bool:
        with self._lock:
            return extent.pack in self._uploading or self._ranges.covering(extent) is not None

    def start(self, extent: PackRange, within: PackRange | None = None) -> Callable[[], memoryview]:
        """Begin to read a range, and return a function that waits for its bytes or raises `PackError`.

        If the range is not cached, the request fetches all of the larger range `within`.
        """
        if (unsent := self._uploading.get(extent.pack)) is not None:
            return lambda: memoryview(unsent)[extent.offset : extent.end]
        with self._lock:
            found = self._ranges.covering(extent)
            if found is None:
                span = within or extent
                found = span, in_background(partial(self._fetch, span))
                self._ranges.add(*found, span.length)
        return partial(_cut, extent, *found)

    def part(self, ref: Ref, decode: Callable[[str, bytes], Part]) -> Future[Part]:
        """A tier or a block, decoded."""
        with self._lock:
            if found := self._parts.covering(ref.extent):
                return found[1]
            read = in_background(partial(self._fetch_part, ref, decode))
            self._parts.add(ref.extent, read, ref.size * _DECODED_GROWTH)
            return read

    def remember_part(self, ref: Ref, part: object) -> None:
        with self._lock:
            self._parts.add(ref.extent, _finished(part), ref.size * _DECODED_GROWTH)

    def upload(self, pack: str, body: bytes, *, keep: bool) -> Future[None]:
        """Begin to upload a pack, which can be read from now on."""

        def send() -> None:
            try:
                self.blobs.put(layout.pack_key(pack), body)
            finally:
                del self._uploading[pack]

        self._uploading[pack] = body
        if keep:
            with self._lock:
                self._ranges.add(PackRange(pack, 0, len(body)), _finished(body), len(body))
        return in_background(send)

    def _fetch(self, extent: PackRange) -> bytes:
        data = self.blobs.get_range(layout.pack_key(extent.pack), extent.offset, extent.length)
        if data is None:
            raise PackError(extent.pack)
        return data

    def _fetch_part(self, ref: Ref, decode: Callable[[str, bytes], Part]) -> Part:
        frame = self._fetch(ref.extent)
        if layout.digest(frame) != ref.digest:
            raise PackError(ref.extent.pack, "holds an index that fails its checksum")
        try:
            body = zstd.decompress(frame, ref.size)
        except ValueError as error:
            raise PackError(ref.extent.pack, f"holds an index that cannot be decompressed: {error}") from None
        return decode(f"the index in {self.blobs.location}/{layout.pack_key(ref.extent.pack)}", body)


class PackWriter:
    """Fills and uploads the packs of one family, for one thread at a time."""

    def __init__(self, packs: Packs, family: str, first_number: int = 0) -> None:
        self.written_bytes = 0
        self._packs = packs
        self._family = family
        self._count = first_number
        self._pieces: list[Buffer] = []
        self._size = 0
        self._has_forms = False
        self._uploads: deque[Future[None]] = deque()

    def add_form(self, form: Buffer) -> PackRange:
        self._has_forms = True
        return self._add(form)

    def add_part(self, record: msgspec.Struct, decoded: Callable[[Any], object] = lambda record: record) -> Ref:
        body = msgspec.msgpack.encode(record)
        frame = zstd.compress(body)
        if max(len(body), len(frame)) > layout.MAX_PART_BYTES:
            raise LimitError("the run's index is past 1 GiB; prune the run and collect, or go on in a new run")
        ref = Ref(self._add(frame), len(body), layout.digest(frame))
        self._packs.remember_part(ref, decoded(record))
        return ref

    def send_if_full(self) -> None:
        if self._size >= PACK_BYTES:
            self.send()

    def send(self) -> None:
        """End the pack and begin its upload. This waits while too many are under way, which bounds memory."""
        if self._pieces:
            self._wait(_UPLOADS_IN_FLIGHT - 1)
            self._uploads.append(self._packs.upload(self._pack, b"".join(self._pieces), keep=self._has_forms))
            self.written_bytes += self._size
            self._count += 1
            self._pieces, self._size, self._has_forms = [], 0, False

    def finish(self) -> None:
        """Return once all that was added is durable."""
        self.send()
        self._wait(0)

    def abandon(self) -> None:
        """Wait for the uploads, whatever becomes of them."""
        for upload in self._uploads:
            upload.exception()

    @property
    def _pack(self) -> str:
        return f"{self._family}-{self._count}"

    def _add(self, data: Buffer) -> PackRange:
        extent = PackRange(self._pack, self._size, len(data))
        self._pieces.append(data)
        self._size += len(data)
        return extent

    def _wait(self, at_most: int) -> None:
        while len(self._uploads) > at_most:
            self._uploads[0].result()  # A failed upload stays in line, so that it fails every later call too.
            self._uploads.popleft()


def merge_ranges(extents: Iterable[PackRange]) -> dict[PackRange, PackRange]:
    """For each extent, the range to request: one that takes in its near neighbours too."""
    by_pack: dict[str, list[PackRange]] = defaultdict(list)
    for extent in extents:
        by_pack[extent.pack].append(extent)
    spans: dict[PackRange, PackRange] = {}
    for pack, members in by_pack.items():
        members.sort(key=lambda extent: extent.offset)
        groups = [[members[0]]]
        for extent in members[1:]:
            if extent.offset - groups[-1][-1].end > _GAP_BYTES or extent.end - groups[-1][0].offset > 2 * PACK_BYTES:
                groups.append([])
            groups[-1].append(extent)
        for group in groups:
            start, end = group[0].offset, group[-1].end
            if end - start < _NEIGHBOURHOOD_BYTES:
                # Small pages that were written together are mostly read together.
                start -= start % _NEIGHBOURHOOD_BYTES
                end += -end % _NEIGHBOURHOOD_BYTES
            spans |= dict.fromkeys(group, PackRange(pack, start, end - start))
    return spans


def _cut(extent: PackRange, span: PackRange, read: Future[bytes]) -> memoryview:
    data = memoryview(read.result())[extent.offset - span.offset : extent.end - span.offset]
    if len(data) != extent.length:
        raise PackError(extent.pack, "is cut short")
    return data


def _finished(result: Part) -> Future[Part]:
    future: Future[Part] = Future()
    future.set_result(result)
    return future


def _cache_bytes() -> int:
    setting = os.environ.get(CACHE_SETTING)
    if setting is None:
        return min(_DEFAULT_CACHE_MIB << 20, max(_MIN_CACHE_MIB << 20, memory_limit() // 8))
    if not setting.isdecimal() or int(setting) < _MIN_CACHE_MIB:
        raise UsageError(f"{CACHE_SETTING} is {setting!r}; give a whole number of MiB, at least {_MIN_CACHE_MIB}")
    return int(setting) << 20
