"""A store's folder: what it may hold, where it may lie, and how far its file may be mapped."""

import os
import re
import resource
from functools import cache

from pagestore.errors import BackendError, FormatError, NotFoundError

DATA, WRITERS, DRAFT = "pages.lmdb", "writers.lock", "pages.lmdb.new"

_NETWORK_FILESYSTEMS = re.compile(
    r"9p|afpfs|afs|beegfs|ceph|cifs|daos|davfs|dvs|fhgfs|gfs2|glusterfs|gpfs|lustre|nfs4?|ocfs2|orangefs|panfs|pvfs2"
    r"|smb3|smbfs|webdav|wekafs|fuse\.(blobfuse|ceph-fuse|daos|gcsfuse|glusterfs|juicefs|mount-s3|rclone|s3fs|sshfs)"
)
_MIN_MAP_BYTES = 64 << 20
_ROOM_TO_GROW = 1 << 40


def prepare_for_new_store(folder: str, *, create: bool, single_host: bool) -> None:
    """Make sure that `folder`, which has no data file, is a place to create one."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise FormatError(f"{folder!r} is a file, not a store; a store is a folder")
    names = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    if DATA in names:  # Another process has just created it.
        return
    if DATA + "-lock" in names and not os.path.exists(os.path.join(folder, DATA)):
        raise FormatError(f"the store {folder!r} has lost its data file {DATA}; restore it from a copy")
    if not create:
        raise NotFoundError(f"there is no store at {folder!r}")
    strangers = sorted(names - {WRITERS, DRAFT, DATA + "-lock", "lost+found", ".DS_Store"})
    if strangers:
        raise FormatError(f"{folder!r} is not a store and holds other files ({strangers[0]!r}); name an empty folder")
    missing = []
    ancestor = folder
    while not os.path.exists(ancestor):
        missing.append(ancestor)
        ancestor = os.path.dirname(ancestor)
    if not single_host:
        refuse_network_filesystem(ancestor)
    os.makedirs(folder, exist_ok=True)
    for created in missing:
        sync(os.path.dirname(created))


def refuse_network_filesystem(folder: str) -> None:
    kind = filesystem_type(folder)
    if _NETWORK_FILESYSTEMS.fullmatch(kind):
        raise BackendError(
            f"{folder!r} is on a network filesystem ({kind}), where hosts would corrupt each other's writes. Use S3, "
            "or a local disk plus `pagestore copy`; or pass single_host=True if only one host ever opens this store"
        )


def filesystem_type(folder: str) -> str:
    device = os.stat(folder).st_dev
    if device not in _filesystem_types:
        import psutil

        mounts = [
            mount
            for mount in psutil.disk_partitions(all=True)
            if (folder + "/").startswith(mount.mountpoint.rstrip("/") + "/")
        ]
        innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        _filesystem_types[device] = innermost.fstype if innermost else ""
    return _filesystem_types[device]


_filesystem_types: dict[int, str] = {}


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


def reserve(path: str, size: int) -> None:
    """Give a file its blocks before it is mapped: on a full disk, touching a hole in a map kills the process.

    Call it only while this process holds no POSIX lock on the file, since closing the file drops those.
    """
    if hasattr(os, "posix_fallocate") and not (os.path.exists(path) and os.stat(path).st_blocks * 512 >= size):
        with open(path, "ab") as file:
            os.posix_fallocate(file.fileno(), 0, size)


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
