"""A shared folder as a blob store. It needs no locks, no mmap and no clock, and trusts no cache for safety."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from pagestore.backends.mounts import SHARED
from pagestore.backends.objects import layout
from pagestore.backends.objects.blobs import Listed, Stored, Swap
from pagestore.backends.objects.folder_files import (
    NO_ROOM,
    NOT_ALLOWED,
    Files,
    Staleness,
    discard,
    discard_draft,
    draft_of,
    drafted,
    names_in,
    parent_of,
    prove_absent,
    require_in_place,
)
from pagestore.backends.objects.folder_records import FolderRecords
from pagestore.backends.objects.folder_reserve import RESERVE, keep_reserve, spend_reserve
from pagestore.backends.objects.folder_roster import DOORS, Roster
from pagestore.backends.objects.layout import EPOCH_KEY, FORMAT_KEY, HEADS, PACKS
from pagestore.backends.objects.requests import in_parallel
from pagestore.errors import BackendError, FormatError, PagestoreError
from pagestore.pages.backend import NoRoomError

_IDENTITY = "store-"
_FOLDERS = (HEADS.rstrip("/"), PACKS.rstrip("/"), DOORS)
_FILES_FOR_A_THREAD = 256


class FolderBlobs:
    """A `LaggingBlobStore`. A pack is a file, and a record a directory that `FolderRecords` swaps."""

    def __init__(self, files: Files, *, create: bool) -> None:
        self.location = files.root
        self._files = files
        self._records = FolderRecords(files)
        self._roster = Roster(files, self._records, SHARED)
        self._known_heads: set[str] | None = None
        with self._explained():
            if create:
                self._create()
            files.identity = self._find_identity()

    def get(self, key: str) -> Stored | None:
        with self._explained():
            stored = self._records.get(_path(key))
            if stored is None and layout.is_head_key(key) and self._was_enrolled(key):
                self._records.expect(_path(key))  # Or a run whose head is lost would start again from nothing.
                stored = self._records.get(_path(key))
            require_in_place(self._files)
            if stored and stored.body and key == FORMAT_KEY:
                self._records.expect(_path(EPOCH_KEY))  # The epoch is made before the format marker.
            return stored

    def get_newest(self, key: str) -> Stored | None:
        """Swapping a version for itself proves that it is current.

        A handle that cannot write goes without the proof, since it cannot act on what it reads either.
        """
        stored = self.get(key)
        with self._explained(), _unless_forbidden():
            while stored and stored.body and not self._files.readonly:
                if etag := self._records.put_if(_path(key), stored.body, stored.etag).etag:
                    return Stored(stored.body, etag)
                stored = self.get(key)
        return stored

    def put_if(self, key: str, body: bytes, etag: str | None) -> Swap:
        with self._explained():
            require_in_place(self._files)
            try:
                return self._records.put_if(_path(key), body, etag)
            except FileNotFoundError:
                self._restore_folders()
                return self._records.put_if(_path(key), body, etag)

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        staleness = Staleness(self._files, path := _path(key))
        with self._explained():
            with suppress(FileNotFoundError):
                return self._files.read(path, offset, length)
            self._files.look_again(path)
            while True:
                with suppress(FileNotFoundError):
                    return self._files.read(path, offset, length)
                if self._is_absent(path):
                    return None
                staleness.wait()

    def put(self, key: str, body: bytes) -> None:
        """The pack is written under another name first, so that no host ever caches the size of half a pack."""
        staleness = Staleness(self._files, path := _path(key))
        with self._explained():
            require_in_place(self._files)
            while True:
                draft = draft_of(path)
                try:
                    self._files.write(draft, body)
                    self._files.rename(draft, path)
                    return self._files.sync(parent_of(path))
                except OSError as error:
                    discard(self._files, draft)
                    if not isinstance(error, FileNotFoundError):
                        raise
                # The rename was sent twice, or a collector took the draft for garbage, or there is no directory.
                self._restore_folders()
                staleness.wait()

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        with self._explained():
            require_in_place(self._files)
            key_of = {_path(key): key for key in keys}
            for folder in {parent_of(path) for path in key_of}:
                for path in (f"{folder}/{name}" for name in names_in(self._files, folder)):
                    if key := key_of.get(drafted(path) or ""):
                        key_of[path] = key
        batches = in_parallel(self._unlink, _batches(list(key_of)))
        return {key_of[path]: reason for refused in batches for path, reason in refused.items()}

    def objects(self, start: str) -> Iterator[Listed]:
        """A pack that is still a draft is listed as empty, so that one that a killed writer left can be deleted."""
        folder = start[: start.rfind("/") + 1]
        with self._explained():
            require_in_place(self._files)
            keys = {folder + name for name in names_in(self._files, _path(folder))} - {*_FOLDERS, RESERVE}
            keys = {key for key in keys if key.startswith(start) and not key.startswith(_IDENTITY)}
            drafts = {final for key in keys if folder == PACKS and (final := drafted(key))} - keys
            yield from (Listed(key, 0) for key in sorted(drafts))
            for batch in _batches(sorted(key for key in keys if not drafted(key)), 16 * _FILES_FOR_A_THREAD):
                for listed in in_parallel(partial(self._measure, are_files=folder == PACKS), _batches(batch)):
                    yield from listed

    def head_keys(self, start: str) -> list[str]:
        with self._explained():
            require_in_place(self._files)
            listed = [HEADS + name for name in names_in(self._files, _path(HEADS))]
            return self._expected(key for key in (*listed, *self._enrolled()) if key.startswith(start))

    def enrol(self, key: str) -> int:
        with self._explained():
            require_in_place(self._files)
            return self._roster.enrol(key)

    def roll_call(self, epoch: int) -> list[str]:
        with self._explained():
            return self._expected(self._roster.roll_call(epoch, self.head_keys(HEADS)))

    def spend_reserve(self) -> None:
        with self._explained():
            require_in_place(self._files)
            spend_reserve(self._files, SHARED)

    def keep_reserve(self) -> None:
        with suppress(OSError, BackendError):
            require_in_place(self._files)
            keep_reserve(self._files, SHARED)

    def _enrolled(self) -> set[str]:
        with suppress(FormatError):  # Only a collector cannot do without the roster.
            return self._roster.enrolled()
        return set()

    def _was_enrolled(self, key: str) -> bool:
        """Absent heads are looked for often, and the roster can be long, so a handle reads it only once for this."""
        if self._known_heads is None:
            self._known_heads = self._enrolled()
        return key in self._known_heads

    def _expected(self, keys: Iterable[str]) -> list[str]:
        """These heads exist, so from now on one that cannot be found is not taken for a run that was never made."""
        found = sorted(set(filter(layout.is_head_key, keys)))
        for key in found:
            self._records.expect(_path(key))
        return found

    def _create(self) -> None:
        """The store appears whole, by a rename that the server refuses if another process was first."""
        draft = draft_of(SHARED)
        try:
            self._files.mkdir(draft)
            for folder in _FOLDERS:
                self._files.mkdir(f"{draft}/{folder}")
            self._files.write(f"{draft}/{_IDENTITY}{layout.nonce().hex()}", b"")
            self._files.sync(draft)
            self._files.rename(draft, SHARED)
        except OSError as error:
            discard_draft(self._files, draft)
            if error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
                raise
        self._files.sync("")
        keep_reserve(self._files, SHARED)

    def _find_identity(self) -> str:
        staleness = Staleness(self._files, SHARED)
        while not (names := names_in(self._files, SHARED)):
            staleness.wait()
        for name in names:
            if name.startswith(_IDENTITY):
                return _path(name)
        raise FormatError(
            f"the store {self.location!r} has lost files, as by a cleaner of old ones. To read what is left, make an "
            f"empty file {_path(_IDENTITY)}0 in it, and run `pagestore verify`"
        )

    def _restore_folders(self) -> None:
        """Some tools leave empty directories out of a copy."""
        require_in_place(self._files)
        for folder in _FOLDERS:
            self._files.mkdir(_path(folder))
        self._files.sync(SHARED)

    def _is_absent(self, path: str) -> bool:
        """Whether a pack is gone. `salvage` drops what a lost pack held, so a handle that can write demands proof."""
        require_in_place(self._files)
        if not self._files.readonly:
            with _unless_forbidden():
                try:
                    return prove_absent(self._files, path)
                except FileNotFoundError:
                    self._restore_folders()
                    return False
        return True

    def _unlink(self, paths: Sequence[str]) -> dict[str, str]:
        refused = {}
        for path in paths:
            try:
                self._files.unlink(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                refused[path] = error.strerror or repr(error)
        return refused

    def _measure(self, keys: Sequence[str], are_files: bool) -> list[Listed]:
        found = []
        for key in keys:
            with suppress(FileNotFoundError):
                path = _path(key)
                files = [path] if are_files else [f"{path}/{name}" for name in self._files.names(path)]
                found.append(Listed(key, sum(map(self._files.size, files))))
        return found

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise explain(self.location, error) from None


def explain(folder: str, error: OSError) -> PagestoreError:
    failure = f"cannot use the shared folder {folder!r}"
    if error.errno in NO_ROOM:
        return NoRoomError(
            f"{failure}: the disk is full, or a quota of bytes or of files is used up ({error.strerror}). Earlier "
            "commits are intact. `pagestore prune` or `delete`, and then `gc`, make room"
        )
    if error.errno == errno.EROFS:
        return BackendError(f"{failure}: its filesystem is mounted read-only. To read it, pass readonly=True")
    if error.errno in NOT_ALLOWED:
        return BackendError(
            f"{failure}: permission is denied ({error}). To read it, pass readonly=True. To let a group write to it, "
            "its owner runs `chgrp -R GROUP` and `chmod -R g+rwX` on it"
        )
    return BackendError(f"{failure}: {error}. Earlier commits are intact")


@contextmanager
def _unless_forbidden() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NOT_ALLOWED:
            raise


def _path(key: str) -> str:
    return f"{SHARED}/{key}".rstrip("/")


def _batches(items: Sequence[str], size: int = _FILES_FOR_A_THREAD) -> list[Sequence[str]]:
    return [items[at : at + size] for at in range(0, len(items), size)]
