"""Compare-and-swap on a shared folder, without locks.

A record is a directory with one empty file, `<version>.current`, and its bytes in `<version>.record`. A swap writes
the new bytes beside the old, and renames the first file. Only one rename can find the old name, and since a version
is a number and a random part, no name ever comes back.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from pagestore.backends.objects import layout
from pagestore.backends.objects.blobs import Stored, Swap, UnansweredError
from pagestore.backends.objects.folder_files import (
    NO_ROOM,
    NOT_ALLOWED,
    Files,
    Staleness,
    discard,
    discard_draft,
    draft_of,
    names_in,
    parent_of,
    prove_absent,
    require_in_place,
)
from pagestore.errors import BackendError, CommitUnknownError, FormatError
from pagestore.pages.backend import unused_revision

_CURRENT, _RECORD = ".current", ".record"
_VERSION = re.compile(r"[0-9]{1,20}-[0-9a-f]{16}")
_LOST = Stored(b"", "lost")  # It fails its checksum, and a swap of it succeeds only if the directory is gone or empty.
_SECONDS_TO_MISS = 3


class FolderRecords:
    """The records of one handle. A read may be out of date, but is never older than one that came before it."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._seen: dict[str, int] = {}  # for each record that is known to exist, the highest version number so far

    def expect(self, record: str, number: int = 0) -> None:
        """Note that the record exists, with at least this version number. If it is missed later, it counts as lost."""
        self._seen[record] = max(self._seen.get(record, 0), number)

    def get(self, record: str) -> Stored | None:
        staleness, missed = Staleness(self._files, record), None
        while True:
            names = self._names(record)
            if names is None and record not in self._seen:
                return None
            if version := self._current(record, self._undisputed(record, names or [])):
                file = f"{record}/{version}{_RECORD}"
                try:
                    return Stored(self._files.read(file), version)
                except FileNotFoundError:
                    if version != missed:  # Most likely it has just been replaced.
                        missed = version
                        continue
                    if staleness.has_lasted() and not self._files.readonly and prove_absent(self._files, file):
                        return Stored(b"", version)
                    self._files.look_again(file)
            elif not names and staleness.has_lasted(_SECONDS_TO_MISS) and self._is_lost(record, names is None):
                return _LOST
            elif names and not _versions(names, _CURRENT) and staleness.has_lasted():
                raise FormatError(
                    f"{self._files.root}/{record} has lost its {_CURRENT} file. While nothing uses the store, make an "
                    f"empty one, named like the {_RECORD} file with the lowest number"
                )
            elif names and staleness.has_lasted(_SECONDS_TO_MISS) and self._has_gone_back(record, names):
                self._files.was_replaced = True  # The wait raises now, and so does every later call.
            staleness.wait()

    def put_if(self, record: str, body: bytes, old: str | None) -> Swap:
        if old is None or old == _LOST.etag:
            # A record that was lost goes on above any number that a handle may have seen.
            return self._create(record, body, _new_version(0 if old is None else unused_revision()))
        if not _VERSION.fullmatch(old):
            return Swap(None)
        self.expect(record, _number(old))
        staleness = Staleness(self._files, record)
        while True:
            names = self._undisputed(record, names_in(self._files, record))
            current = self._current(record, names)
            if current is None and _versions(names, _CURRENT):  # The listing is out of date, or the store is.
                current = (self.get(record) or _LOST).etag
            if current not in (old, None) or self._seen[record] > _number(old):
                return Swap(None)
            new = _new_version(_number(old) + 1)
            try:
                self._files.write(f"{record}/{new}{_RECORD}", body)
                break
            except FileNotFoundError:  # A writer that is further on took the file for a leftover.
                staleness.wait()
        self._files.sync(record)  # Or a power cut could leave a current version that has no bytes.
        swap = self._rename(record, old, new, f"{record}/{old}{_CURRENT}", f"{record}/{new}{_CURRENT}")
        # Now no swap from a version before `old` can succeed, so files up to its number are of no use to anyone.
        spent = {old, *(version for version in _versions(names, _RECORD) if _number(version) <= _number(old))}
        discard(self._files, *(f"{record}/{version}{_RECORD}" for version in (sorted(spent) if swap.etag else [new])))
        return swap

    def _create(self, record: str, body: bytes, version: str) -> Swap:
        """The directory appears whole, by a rename that the server refuses if there is one with files in it."""
        draft = draft_of(record)
        contents = {f"{draft}/{version}{_RECORD}": body, f"{draft}/{version}{_CURRENT}": b""}
        try:
            self._files.mkdir(draft)
            for file, content in contents.items():
                self._files.write(file, content)
            self._files.sync(draft)
        except OSError:
            discard(self._files, *contents, draft)
            raise
        swap = self._rename(record, None, version, draft, record)
        if not swap.etag:
            discard_draft(self._files, draft)
        return swap

    def _rename(self, record: str, old: str | None, new: str, source: str, target: str) -> Swap:
        """Rename `source`, which decides the swap from version `old` to `new`.

        A failure proves nothing, since the call may have been sent twice. So it is tried again, which is harmless,
        until a later version than `old` is seen.
        """
        staleness, is_first = Staleness(self._files, record), True
        while True:
            try:
                self._files.rename(source, target)
                current: str | None = new
                break
            except OSError as error:
                if is_first and error.errno in (*NOT_ALLOWED, *NO_ROOM):
                    raise
                failure, is_first = error, False
            try:
                if (current := self._current(record, self._names(record) or ())) not in (old, None):
                    break
                self._files.look_again(source)
                staleness.wait()
            except (OSError, BackendError) as error:
                raise UnansweredError(f"cannot rename {self._files.root}/{source} ({failure}): {error}") from None
        try:
            self._files.sync(parent_of(target))  # Before the commit is acknowledged, and before old bytes are removed.
        except OSError as error:
            raise CommitUnknownError(
                f"a change of {self._files.root}/{record} may not have reached the disk ({error}); refresh() and look"
            ) from None
        if current == new:
            self.expect(record, _number(new))
            return Swap(new)
        return Swap(None, resent=_number(current or new) > _number(new))

    def _is_lost(self, record: str, seems_gone: bool) -> bool:
        """Whether the record's directory is really gone or empty. A handle that cannot write believes what it sees.

        The proof is to rename an empty directory to that name, which the server allows only if nothing is under it.
        """
        if self._files.readonly:
            return True
        require_in_place(self._files)
        draft = draft_of(record)
        try:
            self._files.mkdir(draft)
            self._files.rename(draft, record)
        except OSError as error:
            discard_draft(self._files, draft)
            return error.errno in (*NOT_ALLOWED, *NO_ROOM)
        if seems_gone:
            discard(self._files, record)
        return True

    def _has_gone_back(self, record: str, names: list[str]) -> bool:
        """Whether the server has an older version than this handle has seen, as when a backup is put in its place.

        A cache would show the same. Only swapping that version for itself, which changes no content, proves it current.
        """
        if self._files.readonly or not _versions(names, _CURRENT):
            return False
        seen, newcomer = self._seen[record], FolderRecords(self._files)
        with suppress(OSError):  # A user who may not write gets no proof, and waits as a reader does.
            stored = newcomer.get(record)
            if stored and stored.body and _number(stored.etag) < seen:
                return newcomer.put_if(record, stored.body, stored.etag).etag is not None
        return False

    def _undisputed(self, record: str, names: list[str]) -> list[str]:
        """The record's listing, once only one current version is really there.

        A listing during a swap may show two. Two that stay come from merging copies of the store, and are an error.
        """
        staleness = Staleness(self._files, f"{record}/{_CURRENT}")
        while len(rivals := _versions(names, _CURRENT)) > 1:
            if sum(self._opens(f"{record}/{version}{_CURRENT}") for version in rivals) < 2:
                break
            if staleness.has_lasted(_SECONDS_TO_MISS):
                raise FormatError(
                    f"{self._files.root}/{record} has {len(rivals)} {_CURRENT} files, as when a store is copied over "
                    "an earlier copy, and which is right cannot be told. Copy the store again, into an empty folder"
                )
            staleness.wait()
            names = names_in(self._files, record)
        return names

    def _opens(self, file: str) -> bool:
        try:
            self._files.read(file, 0, 0)
        except FileNotFoundError:
            return False
        return True

    def _names(self, record: str) -> list[str] | None:
        for is_first in (True, False):
            try:
                return self._files.names(record)
            except FileNotFoundError:
                if is_first:
                    self._files.look_again(record)
        return None

    def _current(self, record: str, names: Iterable[str]) -> str | None:
        """The current version in a listing, unless that is known to be out of date. One during a swap may show two."""
        version = max(_versions(names, _CURRENT), key=_number, default=None)
        if version is None or _number(version) < self._seen.get(record, 0):
            return None
        self.expect(record, _number(version))
        return version


def _versions(names: Iterable[str], ending: str) -> list[str]:
    return [stem for stem, found in map(os.path.splitext, names) if found == ending and _VERSION.fullmatch(stem)]


def _number(version: str) -> int:
    return int(version.partition("-")[0])


def _new_version(number: int) -> str:
    return f"{number}-{layout.nonce().hex()}"
