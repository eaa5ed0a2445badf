"""The kernel locks that make LMDB's own locks safe to rely on, and those that say which leases count.

A process loses all its POSIX locks on a file when it closes any descriptor of that file, as copying the store's folder
does. Linux has locks that belong to one descriptor instead, which conflict with POSIX locks just the same.
"""

import fcntl
import os
import re
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pagestore.backends.local.folder import READ_TURN, WRITE_TURN, WRITERS, Folder
from pagestore.backends.local.table import TOKEN_BYTES
from pagestore.support.signals import refuse_inside_a_busy_handler

Result = TypeVar("Result")

_LOCKS_BY_DESCRIPTOR = sys.platform == "linux"
_SEMAPHORE_NAME = re.compile(rb"/MDB[rw][^\0]+")
_LOCK_HEADER_BYTES = 128


def _lock_byte(descriptor: int, at: int, kind: int) -> None:
    """It never waits. Raises `BlockingIOError` or `PermissionError` if someone else has the byte."""
    if sys.platform == "linux" and _LOCKS_BY_DESCRIPTOR:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, at, 1, 0))
    elif kind == fcntl.F_UNLCK:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, at)
    else:
        fcntl.lockf(descriptor, (fcntl.LOCK_SH if kind == fcntl.F_RDLCK else fcntl.LOCK_EX) | fcntl.LOCK_NB, 1, at)


class Leases:
    """A lease counts for as long as someone locks the byte at its token."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._held: set[bytes] = set()
        self._lock = threading.RLock()

    def hold(self) -> bytes:
        token = b"\1" + os.urandom(TOKEN_BYTES - 1)
        with self._lock:
            self._set(token, fcntl.F_WRLCK)
            self._held.add(token)
        return token

    def release(self, token: bytes) -> None:
        with self._lock:
            if token in self._held:
                self._held.remove(token)
                self._set(token, fcntl.F_UNLCK)

    def is_held(self, token: bytes) -> bool:
        with self._lock:
            if token in self._held:
                return True
            try:
                self._set(token, fcntl.F_WRLCK)
            except (BlockingIOError, PermissionError):
                return True
            self._set(token, fcntl.F_UNLCK)
            return False

    def _set(self, token: bytes, kind: int) -> None:
        _lock_byte(self._folder.descriptor(WRITERS, os.O_RDWR | os.O_CREAT), int.from_bytes(token, "big"), kind)


class Presence:
    """Stands in for the two POSIX locks on LMDB's lock file by which other processes know that this one is there.

    Without the first byte's, the next process to open the store would take itself for the only one and reset the write
    lock. Without the lock on the byte at this process's id, it would take our readers for dead.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, os.getpid())  # LMDB's own would conflict with ours.
        self._set(fcntl.F_RDLCK, fcntl.F_WRLCK)

    def renew(self) -> None:
        """Where there are only POSIX locks, take them again in case they were lost."""
        if not _LOCKS_BY_DESCRIPTOR:
            with suppress(BlockingIOError, PermissionError):  # A process that is just opening has the first byte.
                self._set(fcntl.F_RDLCK, fcntl.F_WRLCK)

    def end(self) -> None:
        """Closing the descriptor would not do, since a child that has yet to exec shares it."""
        self._set(fcntl.F_UNLCK, fcntl.F_UNLCK)

    def _set(self, first_byte: int, own_byte: int) -> None:
        _lock_byte(self._descriptor, 0, first_byte)
        _lock_byte(self._descriptor, os.getpid(), own_byte)


class Turn:
    """An exclusive `flock` around one of LMDB's locks, for builds in which those are named semaphores, as on macOS.

    A process that is killed keeps its semaphore for ever, but not its `flock`. A mark in the file tells the next holder
    that this has happened, and that one then frees the semaphore.
    """

    def __init__(self, folder: Folder, name: str, semaphore: bytes | None = None) -> None:
        refuse_inside_a_busy_handler()
        self._semaphore = semaphore
        self._file = open(folder.open(name, os.O_RDWR | os.O_CREAT), "r+b", buffering=0)  # noqa: SIM115
        self._has_marked = False

    def take(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        if self._semaphore:
            if self._file.read(1) == b"1":
                _free_semaphore(self._semaphore)
            os.pwrite(self._file.fileno(), b"1", 0)
            self._has_marked = True

    def end(self) -> None:
        """It may be called again, or without `take`, as after Ctrl-C."""
        if not self._file.closed:
            with self._file:
                if self._has_marked:
                    os.pwrite(self._file.fileno(), b"0", 0)

    def around(self, action: Callable[[], Result]) -> Result:
        with self._file:  # Closing it ends the turn, even if Ctrl-C comes just as `end` is called.
            try:
                self.take()
                return action()
            finally:
                self.end()


def semaphores_in(lock_file: int) -> dict[str, bytes]:
    """The names of LMDB's semaphores, each under the name of its turn. Empty where its locks end with their process."""
    names = _SEMAPHORE_NAME.findall(os.pread(lock_file, _LOCK_HEADER_BYTES, 0))
    return {WRITE_TURN if name.startswith(b"/MDBw") else READ_TURN: name for name in names}


def _free_semaphore(name: bytes) -> None:
    import ctypes

    libc = ctypes.CDLL(None)
    libc.sem_open.restype = ctypes.c_void_p
    semaphore = ctypes.c_void_p(libc.sem_open(name, 0))
    if semaphore.value not in (None, ctypes.c_void_p(-1).value):
        libc.sem_trywait(semaphore)  # Whether the dead process had got it or not, this leaves it taken once.
        libc.sem_post(semaphore)
        libc.sem_close(semaphore)
