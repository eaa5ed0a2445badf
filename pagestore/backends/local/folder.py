"""A store's folder: what it may hold, where it may lie, and how far its file may be mapped."""

import os
import resource
import threading
from collections.abc import Mapping
from functools import cache

from pagestore.backends.durability import sync
from pagestore.backends.local.datafile import MAX_READERS
from pagestore.backends.mounts import DATA, SHARED
from pagestore.errors import BackendError, FormatError, NotFoundError

WRITERS, DRAFT = "writers.lock", "pages.lmdb.new"
LOCK = DATA + "-lock"
READ_TURN, WRITE_TURN = "read.turn", "write.turn"

_MIN_MAP_BYTES = 64 << 20
_ROOM_TO_GROW = 1 << 40
_LOCK_FILE_BYTES = 128 + 64 * MAX_READERS


class Folder:
    """An open folder. Its files are reached through its descriptor, since its path may come to mean another one."""

    def __init__(self, path: str, known_as: tuple[int, int]) -> None:
        self.path = path
        self.identity = known_as
        self._descriptors: dict[str, int] = {}
        self._lock = threading.RLock()

    def descriptor(self, name: str = ".", flags: int = os.O_RDONLY) -> int:
        """Of the folder, or of a file in it. It stays open until `close`."""
        with self._lock:
            if name not in self._descriptors:
                self._descriptors[name] = self._open_itself() if name == "." else self.open(name, flags)
            return self._descriptors[name]

    def open(self, name: str, flags: int) -> int:
        """A descriptor for the caller to close."""
        return os.open(name, flags, 0o666, dir_fd=self.descriptor())

    def require_in_place(self, files: Mapping[str, tuple[int, int]]) -> None:
        """Raise unless the path still leads to this folder, and these names in it to the same files."""
        for name, known_as in {".": self.identity, **files}.items():
            try:
                if identity(f"{self.path}/{name}") == known_as:
                    continue
            except (FileNotFoundError, NotADirectoryError):
                pass
            what = "the store" if name == "." else f"the file {name} of the store"
            raise BackendError(
                f"{what} {self.path!r} was moved, deleted or replaced while it was open, so nothing was changed; "
                "close every handle on the store, and open it where it is now"
            )

    def close(self, *names: str) -> None:
        """These descriptors, or all."""
        for name in names or list(self._descriptors):
            if (descriptor := self._descriptors.pop(name, None)) is not None:
                os.close(descriptor)

    def _open_itself(self) -> int:
        self.require_in_place({})
        return os.open(self.path, os.O_RDONLY)


def identity(file: str | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def prepare_for_new_store(folder: str, *, create: bool) -> None:
    """Make sure that `folder`, which has no store, is a place to create one."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise FormatError(f"{folder!r} is a file, not a store; a store is a folder")
    names = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    if DATA in names or SHARED in names:  # Another process has just created it.
        return
    if LOCK in names and not os.path.exists(os.path.join(folder, DATA)):
        raise FormatError(f"the store {folder!r} has lost its data file {DATA}; restore it from a copy")
    if not create:
        raise NotFoundError(f"there is no store at {folder!r}")
    harmless = {WRITERS, DRAFT, DRAFT + "-lock", LOCK, READ_TURN, WRITE_TURN, "lost+found", ".DS_Store"}
    harmless_starts = f"{SHARED}.", "._"  # the draft of a shared folder, and what macOS puts beside a file
    strangers = sorted(name for name in names - harmless if not name.startswith(harmless_starts))
    if strangers:
        raise FormatError(f"{folder!r} is not a store and holds other files ({strangers[0]!r}); name an empty folder")
    missing = []
    ancestor = folder
    while not os.path.exists(ancestor):
        missing.append(ancestor)
        ancestor = os.path.dirname(ancestor)
    os.makedirs(folder, exist_ok=True)
    for created in missing:
        sync(os.path.dirname(created))


def map_sizes(folder: str, file_bytes: int) -> list[int]:
    """Sizes to try, largest first. The first outlasts the disk, because a map cannot safely grow under readers."""
    room = max(_ROOM_TO_GROW, 3 * file_bytes)
    if disk_bytes := _disk_bytes(folder):
        room = min(room, disk_bytes)
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        room = min(room, limit // 4)
    rooms = [room >> shift for shift in range(0, 16, 2) if room >> shift > _MIN_MAP_BYTES] + [_MIN_MAP_BYTES]
    return [(file_bytes + room) >> 20 << 20 for room in rooms]


@cache
def _disk_bytes(folder: str) -> int:
    disk = os.statvfs(folder)
    return disk.f_blocks * disk.f_frsize


def reserve_lock_file(path: str) -> None:
    """Give the file its blocks before it is mapped: on a full disk, touching a hole in a map kills the process.

    Call it only while this process holds no POSIX lock on the file, since closing the file drops those.
    """
    if hasattr(os, "posix_fallocate") and not (
        os.path.exists(path) and os.stat(path).st_blocks * 512 >= _LOCK_FILE_BYTES
    ):
        with open(path, "ab") as file:
            os.posix_fallocate(file.fileno(), 0, _LOCK_FILE_BYTES)
