"""The system calls that a shared folder is built on. None of them locks or maps a file.

Only the success of a call that changes a directory is the server's own word. A listing, a "no such file" and an
"exists" may come from this host's cache, and a call that was sent twice may fail because its first copy succeeded.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from pagestore.backends.durability import flush, sync
from pagestore.backends.mounts import look_again
from pagestore.backends.objects import layout
from pagestore.errors import BackendError
from pagestore.support.backoff import Backoff

DRAFT = ".draft"
STALE_SECONDS = 90  # NFS clients keep what they know of a directory for up to 60.
NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Files:
    """Paths are relative to `root`. What is made gets the root's group and permissions, whatever the umask."""

    def __init__(self, root: str, *, readonly: bool) -> None:
        self.root = root
        self.readonly = readonly
        self.identity: str | None = None  # once the store is open, a file whose name no other store has
        self.was_replaced = False  # by an older copy of the store, which has that file too

    def names(self, folder: str) -> list[str]:
        with self._path(folder) as path:
            return os.listdir(path)

    def size(self, file: str) -> int:
        with self._path(file) as path:
            return os.stat(path).st_size

    def read(self, file: str, offset: int = 0, length: int = -1) -> bytes:
        with self._path(file) as path, open(path, "rb") as opened:
            opened.seek(offset)
            return opened.read(length)

    def write(self, file: str, body: bytes) -> None:
        """Make a file under a name that is new. Its bytes are durable on return, and its name after `sync`."""
        with self._removed_on_failure(file), self._path(file) as path, self._create(path, 0) as opened:
            opened.write(body)
            opened.flush()
            flush(opened.fileno())

    def occupy(self, file: str, filler: bytes = b"") -> None:
        """Make a file, which succeeds only if the server has nothing of this name. It is not made durable."""
        with self._path(file) as path:
            opened = self._create(path, os.O_EXCL)
            with self._removed_on_failure(file), opened:
                opened.write(filler)

    def mkdir(self, folder: str) -> None:
        with self._path(folder) as path:
            group, mode = self._access()
            try:
                os.mkdir(path, mode)
            except FileExistsError:
                if os.listdir(path):  # An empty one may be the work of this very call, if it was sent twice.
                    return
            _share(path, group, mode)

    def rename(self, old: str, new: str) -> None:
        with self._path(old) as path:
            os.rename(path, f"{self.root}/{new}")

    def unlink(self, file: str) -> None:
        with self._path(file) as path:
            os.unlink(path)

    def rmdir(self, folder: str) -> None:
        with self._path(folder) as path:
            os.rmdir(path)

    def sync(self, folder: str) -> None:
        with self._path(folder) as path:
            sync(path)

    def look_again(self, name: str) -> None:
        look_again(f"{self.root}/{name}")

    @contextmanager
    def _path(self, name: str) -> Iterator[str]:
        """Yield the full path, and give one error for all the ways in which a name can turn out to be gone."""
        try:
            yield f"{self.root}/{name}"
        except OSError as error:
            if error.errno in (errno.ESTALE, errno.ENOTDIR):
                raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None
            raise

    @contextmanager
    def _removed_on_failure(self, file: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self.unlink(file)
            raise

    def _create(self, path: str, flags: int) -> BinaryIO:
        group, mode = self._access()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, mode & 0o666)
        _share(descriptor, group, mode & 0o666)
        return open(descriptor, "wb")

    def _access(self) -> tuple[int, int]:
        """The root's group and mode as they are now, since its owner may share it while a job runs."""
        status = os.stat(self.root)
        return status.st_gid, stat.S_IMODE(status.st_mode) & ~stat.S_ISVTX  # Members must swap each other's heads.


def _share(made: str | int, group: int, mode: int) -> None:
    """Some filesystems have no owners or modes, and a user need not be in the root's group."""
    with suppress(OSError):
        status = os.stat(made)
        if status.st_gid != group:
            with suppress(OSError):
                os.chown(made, -1, group)
        if stat.S_IMODE(status.st_mode) != mode:
            os.chmod(made, mode)


class Staleness:
    """Waits for this host's view of a name to catch up with the server. Giving up is only ever an error."""

    def __init__(self, files: Files, name: str) -> None:
        self._files = files
        self._name = name
        self._backoff = Backoff(first_pause=0.001, longest_pause=1)

    def has_lasted(self, seconds: float = STALE_SECONDS) -> bool:
        return self._backoff.seconds >= seconds

    def wait(self) -> None:
        require_in_place(self._files)
        if self.has_lasted():
            raise BackendError(
                f"for {STALE_SECONDS} seconds this host has not seen {self._files.root}/{self._name} as it must be on "
                "the server. If it was deleted, run `pagestore salvage`. If an older copy has replaced the store, open "
                "it again. Otherwise mount it with shorter cache times"
            )
        if self._backoff.pauses > 2 and not self._files.readonly:
            # A client drops what it has cached of a directory when it changes that directory itself.
            for beside in (self._name, f"{self._name}/wake"):
                with suppress(OSError):
                    prove_absent(self._files, draft_of(beside))
        self._files.look_again(self._name)
        self._backoff.pause()


def require_in_place(files: Files) -> None:
    """Raise unless the path still leads to the store that was opened.

    The store's identity file is opened, because a client asks the server about that, but answers `stat` from its cache.
    """
    with suppress(FileNotFoundError):
        if files.identity:
            files.read(files.identity, 0, 0)
        if not files.was_replaced:
            return
    raise BackendError(
        f"the store {files.root!r} was moved, deleted or replaced while it was open; open it where it is now"
    )


def draft_of(name: str) -> str:
    """A new name in the same directory, under which to prepare `name`."""
    return f"{name}.{layout.nonce().hex()}{DRAFT}"


def drafted(name: str) -> str | None:
    """The name that this is a draft of, if it is one."""
    return name.rsplit(".", 2)[0] if name.endswith(DRAFT) else None


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]


def names_in(files: Files, folder: str) -> list[str]:
    try:
        return files.names(folder)
    except FileNotFoundError:
        return []


def prove_absent(files: Files, name: str) -> bool:
    """True only if the server has nothing of this name. Use it only for a name that will never be made again."""
    try:
        files.occupy(name)
    except (FileExistsError, IsADirectoryError):
        return False
    discard(files, name)
    return True


def discard(files: Files, *names: str) -> None:
    """Remove files and empty directories that nobody needs, as far as that works."""
    for name in names:
        with suppress(OSError):
            try:
                files.unlink(name)
            except (IsADirectoryError, PermissionError):  # The second is what macOS says of a directory.
                files.rmdir(name)


def discard_draft(files: Files, draft: str) -> None:
    """Remove a directory whose rename seemed to fail.

    If that rename did succeed, this host may still take the old name for the same directory. So rename it once more.
    """
    doomed = draft_of(drafted(draft) or draft)
    with suppress(OSError):
        files.rename(draft, doomed)
    with suppress(OSError):
        discard(files, *(f"{doomed}/{name}" for name in files.names(doomed)), doomed)
