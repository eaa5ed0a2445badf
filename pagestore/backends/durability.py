"""Makes what was written survive a power cut."""

import errno
import fcntl
import os
from contextlib import suppress


def flush(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's own cache.
        with suppress(OSError):  # Not every filesystem has it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync(path: str) -> None:
    """A file's bytes, or a directory's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a directory, since its changes are the server's from the start.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS) or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)
