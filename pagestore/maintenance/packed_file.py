"""The bytes of a packed file: one run's head and its pages, under one checksum. docs/files.md gives the layout."""

import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, Self

from blake3 import blake3

from pagestore.errors import DamageError, FormatError, LimitError
from pagestore.pages.backend import FORMAT_VERSION, READABLE_VERSIONS, FormView, Progress, no_progress
from pagestore.pages.form import Header, parse_header
from pagestore.pages.page import ID_BYTES, PageId
from pagestore.support.records import Record, pack, unpack
from pagestore.support.user_files import FileName, file_errors, open_existing

MAGIC = b"\x89pagestore\r\n\x1a\n"
MAX_DESCRIPTION_BYTES = 16 << 20
MAX_FORM_BYTES = 128 << 20
MAX_PAGES = 1 << 24
DEFAULT_MAX_BYTES = 1 << 40

_START = struct.Struct(f"<{len(MAGIC)}sHIQ")  # magic, version, the description's length, the number of pages
_RECORD = struct.Struct(f"<{ID_BYTES}sI")  # a page's id, and its form's length
_CHECKSUM_BYTES = 32


class Description(Record):
    name: str
    timeline: bytes
    acknowledged: bytes | None  # which of the run's effects were delivered


def write_packed(stream: BinaryIO, description: Description, count: int, forms: Iterable[tuple[PageId, bytes]]) -> None:
    checksum = blake3()

    def write(*parts: bytes) -> None:
        for part in parts:
            checksum.update(part)
            stream.write(part)

    about = pack(description)
    if count > MAX_PAGES or len(about) > MAX_DESCRIPTION_BYTES:
        raise LimitError(f"the run is too large for a packed file, which holds {MAX_PAGES:,} pages; use `copy`")
    write(_START.pack(MAGIC, FORMAT_VERSION, len(about), count), about)
    for page_id, form in forms:
        write(_RECORD.pack(page_id, len(form)), form)
    stream.write(checksum.digest())


class PackedFile:
    """A file that `Store.pack` wrote, opened and checked, to give to `Store.unpack` or as `verify(repair_from=)`.

    Both take a path too. Open the file yourself to check it before making a store, or to use it more than once. Close
    it afterwards, or use `with`. Its `len` is its number of pages.

    Args:
        file: The file's path.
        max_bytes: The most that its pages may hold together, once they are decompressed. The default is 1 TiB.
        progress: Is called with the phase, the bytes that have been read, and the file's size.

    Attributes:
        path: The file's path.
        size: The file's size in bytes.

    Raises:
        NotFoundError: There is no such file.
        FormatError: It is not a packed file, is cut short or altered, or is of a later release.
        LimitError: It is larger than `max_bytes`, or than the format allows.
    """

    def __init__(self, file: FileName, *, max_bytes: int | None = None, progress: Progress = no_progress) -> None:
        self._contents = PackedContents(file, max_bytes, progress)
        self.path = self._contents.path
        self.size = self._contents.size

    def __len__(self) -> int:
        return len(self._contents.places)

    def close(self) -> None:
        """Let go of the file. `with` calls it."""
        self._contents.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def contents_of(packed: PackedFile) -> "PackedContents":
    """The way behind the handle, for pagestore's own use."""
    return packed._contents


class PackedContents:
    """The description and the forms in an open packed file, whose checksum and limits are checked. A `FormSource`."""

    def __init__(self, file: FileName, max_bytes: int | None, progress: Progress) -> None:
        self.path = Path(file)
        self._stream = open_existing(self.path)
        self.places: dict[PageId, tuple[int, int, int]] = {}  # offset, the header's length, the form's length
        self._checksum = blake3()
        try:
            with file_errors(self.path, "read"):
                self.size = os.fstat(self._stream.fileno()).st_size
                self.description = self._scan(DEFAULT_MAX_BYTES if max_bytes is None else max_bytes, progress)
        except BaseException:
            self.close()
            raise

    def view(self) -> AbstractContextManager[FormView]:
        return nullcontext(self)

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        """The kernel reads ahead."""

    def form(self, page_id: PageId) -> bytes | None:
        place = self.places.get(page_id)
        return None if place is None else self._read_at(place[0], place[2])

    def header(self, page_id: PageId) -> Header | None:
        place = self.places.get(page_id)
        return None if place is None else parse_header(page_id, self._read_at(*place[:2]), place[2])

    def refusal(self, problem: str) -> FormatError:
        return FormatError(f"{str(self.path)!r} {problem}; copy the file again, or pack the run again")

    def close(self) -> None:
        self._stream.close()

    def _read_at(self, offset: int, length: int) -> bytes:
        with file_errors(self.path, "read"):
            return os.pread(self._stream.fileno(), length, offset)

    def _take(self, length: int) -> bytes:
        if self._stream.tell() + length + _CHECKSUM_BYTES > self.size:
            raise self.refusal(f"is cut short or altered: it ends after {self.size:,} bytes")
        data = self._stream.read(length)
        self._checksum.update(data)
        return data

    def _require(self, what: str, size: int, limit: int) -> None:
        if size > limit:
            raise LimitError(f"{str(self.path)!r} is altered or over the limit: it claims {size:,} {what} of {limit:,}")

    def _scan(self, max_bytes: int, progress: Progress) -> Description:
        if not self.size or not MAGIC.startswith(self._read_at(0, len(MAGIC))):
            raise FormatError(f"{str(self.path)!r} is not a packed file; `pagestore pack` writes one")
        _, version, about_bytes, count = _START.unpack(self._take(_START.size))
        if version not in READABLE_VERSIONS:
            raise FormatError(f"{str(self.path)!r} is a packed file of version {version}; upgrade pagestore to read it")
        self._require("bytes of description", about_bytes, MAX_DESCRIPTION_BYTES)
        self._require("pages", count, MAX_PAGES)
        about, content = self._take(about_bytes), 0
        for _ in range(count):
            page_id, length = _RECORD.unpack(self._take(_RECORD.size))
            self._require("bytes for one page", length, MAX_FORM_BYTES)
            offset = self._stream.tell()
            try:
                header = parse_header(page_id, self._take(length))
            except DamageError as error:
                raise self.refusal(f"is altered: at byte {offset:,}, a page is corrupt ({error.cause})") from None
            if page_id in self.places:
                raise self.refusal(f"holds the page {page_id.hex()} twice")
            self.places[page_id] = offset, header.header_bytes, length
            content += header.body_bytes
            if content > max_bytes:
                raise LimitError(
                    f"{str(self.path)!r} holds more than {max_bytes:,} bytes once decompressed; "
                    "if you trust it, raise --max-bytes (max_bytes=)"
                )
            if len(self.places) % 64 == 0:
                progress("reading", offset, self.size)
        if self._stream.read(_CHECKSUM_BYTES + 1) != self._checksum.digest():
            raise self.refusal("is altered: it fails its checksum")
        return unpack(about, Description)
