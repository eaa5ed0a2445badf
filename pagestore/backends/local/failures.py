"""Turns a failure of LMDB or of the operating system into an error that names its cause and its cure."""

import errno
import os

import lmdb

from pagestore.backends.local.datafile import MAX_READERS
from pagestore.errors import BackendError, FormatError, PagestoreError
from pagestore.pages.backend import NoRoomError

_HOW_TO_FREE = (
    "`pagestore du` shows what takes the space. `pagestore prune` or `delete`, and then `gc`, make room inside the "
    "store; `gc --compact` gives it back; and a standing policy (`pagestore policy`) keeps a run from growing"
)


def explain(folder: str, error: Exception) -> PagestoreError:
    if isinstance(error, lmdb.InvalidError | lmdb.VersionMismatchError | lmdb.CorruptedError | lmdb.PageNotFoundError):
        return FormatError(f"the data file of {folder!r} is damaged or is not a store's; restore it from a copy")
    if cause := _lack_of_room(error):
        return NoRoomError(f"cannot use the store {folder!r}: {cause}. Earlier commits are intact. {_HOW_TO_FREE}")
    if isinstance(error, lmdb.ReadersFullError):
        cause = f"more than {MAX_READERS} threads have been reading it at once for ten seconds"
    elif isinstance(error, lmdb.ReadonlyError | PermissionError):
        cause = "permission is denied"
    elif isinstance(error, lmdb.Error) and os.strerror(errno.EAGAIN) in str(error):
        cause = (
            f"a process in another container has it open under the same process id ({os.getpid()}), and LMDB tells "
            "processes apart by id. Let the containers share their ids (Docker's --pid, Kubernetes' "
            "shareProcessNamespace), or give each a store of its own, or use S3"
        )
    elif isinstance(error, FileNotFoundError):
        cause = f"{error.filename} is not there, so the store was moved, deleted or replaced"
    else:
        cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
    return BackendError(f"cannot use the store {folder!r}: {cause}. Earlier commits are intact")


def damaged(folder: str, fault: str) -> FormatError:
    return FormatError(
        f"the data file of {folder!r} is damaged ({fault}); restore it from a copy, or move the runs that can still "
        "be read to a new store with `pagestore copy --run`"
    )


def truncated(folder: str) -> FormatError:
    return FormatError(f"the data file of {folder!r} is cut short, as by an unfinished copy; copy or restore it again")


def _lack_of_room(error: Exception) -> str | None:
    if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError | lmdb.MemoryError):
        return "it outgrew this process's address space; open it again, with a higher `ulimit -v` if one is set"
    if isinstance(error, lmdb.DiskError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full"
    if any(os.strerror(code) in str(error) for code in (errno.EIO, errno.EFBIG, errno.EDQUOT)):
        return "the disk is full, over a quota or failing"
    return None
