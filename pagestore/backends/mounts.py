"""Which kind of store a path holds or should get, and what its filesystem can be trusted with."""

import os
import re
from contextlib import suppress

from pagestore.errors import BackendError, FormatError

DATA = "pages.lmdb"  # the file of a local store
SHARED = "pages.shared"  # the directory of a shared folder

# One kernel sees every access to these, so their locks and maps can be trusted. "" is a mount that cannot be found.
_LOCAL = re.compile(
    r"|apfs|aufs|bcachefs|btrfs|cramfs|devtmpfs|ecryptfs|erofs|exfat|ext[234]|f2fs|ffs|fuseblk|hfs|hfsplus|iso9660|jffs2"
    r"|jfs|lxfs|msdos|nilfs2|ntfs3?|overlay|ramfs|reiserfs|rootfs|shiftfs|squashfs|tmpfs|ubifs|udf|ufs|vfat|wslfs|xfs"
    r"|zfs|(fuse\.)?(fuse-overlayfs|squashfuse(_ll)?)"
)
# These only imitate a rename, by a copy and a delete or in a cache, so two hosts could both succeed.
_BUCKETS = re.compile(r"davfs|webdav|fuse\.(blobfuse2?|gcsfuse|geesefs|goofys|mount-s3|ossfs|rclone|s3fs)")


def is_shared_folder(folder: str, wanted: bool | None, *, single_host: bool, readonly: bool) -> bool:
    """Whether the store there is a shared folder or, if there is none, should be. Raises if its filesystem is unfit."""
    kind = filesystem_type(folder)
    is_trusted = single_host or bool(_LOCAL.fullmatch(kind))
    if not is_trusted:
        look_again(f"{folder}/{SHARED}")
    shared = found_kind(folder)
    if shared is None:
        shared = not is_trusted if wanted is None else wanted
    if not shared and not is_trusted:
        raise BackendError(
            f"{folder!r} is on a filesystem that others may share ({kind}), where hosts would corrupt a local store. "
            "Use a shared folder, which `pagestore copy --single-host --shared` makes of an existing store; or pass "
            "single_host=True if only one host ever opens this one"
        )
    if shared and _BUCKETS.fullmatch(kind) and not (readonly or single_host):
        raise BackendError(
            f"{folder!r} is a mounted bucket ({kind}), where hosts would overwrite each other's commits. Open the "
            "bucket itself as s3://bucket/prefix, or pass single_host=True if only one host ever opens this store"
        )
    return shared


def found_kind(folder: str) -> bool | None:
    """True for a shared folder, False for a local store, and None if there is neither."""
    is_local, is_shared = os.path.isfile(f"{folder}/{DATA}"), os.path.isdir(f"{folder}/{SHARED}")
    if is_local and is_shared:
        raise FormatError(f"{folder!r} holds two stores, {DATA} and {SHARED}; move one to a folder of its own")
    return is_shared if is_local or is_shared else None


def look_again(path: str) -> None:
    """Prompt this host to ask the server about a name that it has cached. It changes nothing, and may not help."""
    parent = os.path.dirname(path)
    if not os.path.exists(parent):
        look_again(parent)
    with suppress(OSError):
        os.close(os.open(parent, os.O_RDONLY))  # NFS checks a directory whenever it is opened.
    with suppress(OSError):
        os.link(parent, path)  # Never allowed for a directory, but FUSE looks the name up anew first.


def filesystem_type(folder: str) -> str:
    """That of the folder, or of the place where it would be made."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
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
