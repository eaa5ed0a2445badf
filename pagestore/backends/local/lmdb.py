"""The table in LMDB, with one environment a process for each store, however often it is opened.

Three kernel locks, all of which end with their process, say who is there: a shared lock on the folder for
having the store open, an exclusive one on the data file for collecting, and a byte of `writers.lock` a lease.
"""

import errno
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import lmdb

from pagestore.backends.local import folder as folders
from pagestore.backends.local.folder import DATA, DRAFT, WRITERS
from pagestore.backends.local.gate import Gate
from pagestore.backends.local.table import FORMAT_KEY, TOKEN_BYTES, Table
from pagestore.errors import BackendError, FormatError, PagestoreError, UsageError
from pagestore.pages.backend import FORMAT_VERSION
from pagestore.pages.page import Buffer

_FORMAT = b"pagestore %d" % FORMAT_VERSION
_PAUSES_FOR_A_SLOT = [0.001] * 100 + [0.01] * 100 + [0.1] * 100
_WRITES_PER_READER_CHECK = 64
_SETTINGS: dict[str, Any] = {"subdir": False, "mode": 0o666, "max_readers": 254, "meminit": False}
_LOCK_FILE_BYTES = 128 + 64 * _SETTINGS["max_readers"]

_databases: dict[tuple[int, int], "LmdbDatabase"] = {}
_databases_lock = threading.Lock()
_given_up: list["LmdbDatabase"] = []  # once for each handle that has ended, until `_databases_lock` is free


def open_database(path: str, *, create: bool, single_host: bool) -> "LmdbDatabase":
    folder = os.path.realpath(path)
    try:
        with _databases_lock:
            _release_handles()
            if not os.path.isfile(os.path.join(folder, DATA)):
                folders.prepare_for_new_store(folder, create=create, single_host=single_host)
                _create(folder)
            if not single_host:
                folders.refuse_network_filesystem(folder)
            status = os.stat(folder)
            identity = status.st_dev, status.st_ino
            database = _databases.get(identity) or LmdbDatabase(folder, identity)
            if database.was_replaced():
                raise BackendError(f"the files of {folder!r} were replaced while it was open; close it first")
            database.handles += 1
            _databases[identity] = database
            return database
    except (OSError, lmdb.Error) as error:
        raise _explain(folder, error) from None


def _release_handles() -> None:
    while _given_up:
        _given_up.pop().release_handle()


def _create(folder: str) -> None:
    """The data file appears complete or not at all, so a short one is always damage."""
    data, draft = os.path.join(folder, DATA), os.path.join(folder, DRAFT)
    with open(os.path.join(folder, WRITERS), "ab") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1)
        if os.path.exists(data):
            return
        with suppress(FileNotFoundError):
            os.unlink(draft)
        with lmdb.open(draft, lock=False, lib_version=0, **_SETTINGS) as environment:  # noqa: SIM117
            with environment.begin(write=True) as transaction:
                transaction.put(FORMAT_KEY, _FORMAT)
        os.rename(draft, data)
        folders.sync(folder)


class LmdbDatabase:
    def __init__(self, folder: str, identity: tuple[int, int]) -> None:
        self.folder = folder
        self.handles = 0
        self.gate = Gate()
        self.last_write: tuple[int, weakref.ref[_LmdbTable]] | None = None  # its thread, and its table
        self._identity = identity
        self._data = os.path.join(folder, DATA)
        self._environment: lmdb.Environment | None = None
        self._descriptors: dict[str, int] = {}
        self._held: set[bytes] = set()
        self._state_lock = threading.RLock()
        self._collector_lock = threading.Lock()
        self._writes = 0
        self._closed = False
        try:
            self._connect()
        except BaseException:
            self._disconnect()
            raise

    def read(self) -> Table:
        return _LmdbTable(self, write=False)

    def write(self) -> Table:
        return _LmdbTable(self, write=True)

    def begin(self, write: bool) -> Any:
        environment = self._environment or self._connect()
        self._writes += write
        if write and self._writes % _WRITES_PER_READER_CHECK == 1:
            environment.reader_check()  # A killed reader would keep free space from being reused.
        for pause in _PAUSES_FOR_A_SLOT:
            try:
                return environment.begin(write=write, buffers=True)
            except lmdb.ReadersFullError:
                if not environment.reader_check():
                    time.sleep(pause)  # A slot is held only while one page is read.
        return environment.begin(write=write, buffers=True)

    def hold_lease(self) -> bytes:
        token = b"\1" + os.urandom(TOKEN_BYTES - 1)
        with self._state_lock:
            self._lock_byte(token, fcntl.LOCK_EX)
            self._held.add(token)
        return token

    def release_lease(self, token: bytes) -> None:
        with self._state_lock:
            if token in self._held:
                self._held.remove(token)
                self._lock_byte(token, fcntl.LOCK_UN)

    def is_held(self, token: bytes) -> bool:
        with self._state_lock:
            if token in self._held:
                return True
            try:
                self._lock_byte(token, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return True
            self._lock_byte(token, fcntl.LOCK_UN)
            return False

    @contextmanager
    def collecting(self, *, alone: bool) -> Iterator[None]:
        with self._collector_lock:
            try:
                self._connect().reader_check()
                turn = self._descriptor(DATA, os.O_RDONLY)
                fcntl.flock(turn, fcntl.LOCK_EX)
                try:
                    if alone:
                        self._be_alone()
                    yield
                finally:
                    # Even a refused upgrade gives up the shared lock. No other compaction can use that gap,
                    # because it is still our turn.
                    fcntl.flock(self._descriptors["."], fcntl.LOCK_SH)
                    fcntl.flock(turn, fcntl.LOCK_UN)
                    os.close(self._descriptors.pop(DATA))
            except (OSError, lmdb.Error) as error:
                raise _explain(self.folder, error) from None

    def shrink(self) -> int:
        draft = os.path.join(self.folder, DRAFT)
        self.gate.shut()
        try:
            before = os.stat(self._data)
            with open(draft, "wb") as copy:
                self._connect().copyfd(copy.fileno(), compact=True)
                os.fchmod(copy.fileno(), before.st_mode & 0o7777)
                with suppress(PermissionError):
                    os.fchown(copy.fileno(), before.st_uid, before.st_gid)
                os.fsync(copy.fileno())
            self._connect().close()
            self._environment = None
            os.replace(draft, self._data)
            folders.sync(self.folder)
            return max(0, before.st_size - os.stat(self._data).st_size)
        finally:
            self.gate.open()
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def reusable_bytes(self) -> int:
        with self.read():
            counts = self._connect().stat()
        used = 2 + counts["branch_pages"] + counts["leaf_pages"] + counts["overflow_pages"]
        return max(0, os.path.getsize(self._data) - used * counts["psize"])

    def was_replaced(self) -> bool:
        return self._environment is not None and os.stat(self._data).st_ino != self._inode

    def close(self) -> None:
        _given_up.append(self)
        with _databases_lock:
            _release_handles()

    def abandon(self) -> None:
        _given_up.append(self)
        if _databases_lock.acquire(blocking=False):
            try:
                _release_handles()
            finally:
                _databases_lock.release()

    def release_handle(self) -> None:
        self.handles -= 1
        if self.handles == 0:
            del _databases[self._identity]
            self.gate.shut()
            self._closed = True
            self._disconnect()
            self.gate.open()

    def forget_parent(self) -> None:
        """After a fork. Closing the inherited environment would release the parent's reader slots."""
        self._environment = None
        self._disconnect()
        self.gate = Gate()
        self._state_lock = threading.RLock()
        self._collector_lock = threading.Lock()

    def _connect(self) -> lmdb.Environment:
        with self._state_lock:
            if self._closed:
                raise UsageError(f"the store {self.folder!r} is closed; open it again")
            if self._environment is None:
                if "." not in self._descriptors:
                    fcntl.flock(self._descriptor(".", os.O_RDONLY), fcntl.LOCK_SH)
                self._environment = self._open_environment()
            return self._environment

    def _open_environment(self) -> lmdb.Environment:
        status = os.stat(self._data)
        self._inode = status.st_ino
        if status.st_size < 8192:
            raise _truncated(self.folder)
        writable = os.access(self._data, os.W_OK)
        lockable = writable or os.access(self._data + "-lock", os.W_OK)
        if writable:
            folders.reserve(self._data + "-lock", _LOCK_FILE_BYTES)
        *larger, smallest = folders.map_sizes(self.folder, status.st_size)
        for size in larger:
            with suppress(lmdb.MemoryError):
                environment = lmdb.open(self._data, size, readonly=not writable, lock=lockable, **_SETTINGS)
                break
        else:
            environment = lmdb.open(self._data, smallest, readonly=not writable, lock=lockable, **_SETTINGS)
        try:
            self._check_file(environment)
        except BaseException:
            environment.close()
            raise
        return environment

    def _check_file(self, environment: lmdb.Environment) -> None:
        # Touching a mapped page past the file's end kills the process. A short file can also be healthy, when its
        # last pages are free, and only a full check tells which.
        expected = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        if os.path.getsize(self._data) < expected:
            from lmdb.verify import VerifyError, verify

            with environment.begin(write=not environment.flags()["readonly"]):  # Writers must hold still.
                try:
                    problems = verify(self._data, subdir=False)  # type: ignore[no-untyped-call]
                except VerifyError as error:
                    problems = [error]
            if problems:
                raise _truncated(self.folder)
        environment.reader_check()
        with environment.begin() as transaction:
            found = transaction.get(FORMAT_KEY)
        if found != _FORMAT:
            raise FormatError(f"{self.folder!r} has the format {found!r}, and this release reads {_FORMAT!r}")

    def _disconnect(self) -> None:
        if self._environment is not None:
            self._environment.close()
            self._environment = None
        self._held.clear()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _be_alone(self) -> None:
        try:
            fcntl.flock(self._descriptors["."], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BackendError(
                f"cannot compact {self.folder!r} while another process has it open; "
                "close that one, or collect without compacting, which makes the space reusable"
            ) from None

    def _descriptor(self, name: str, flags: int) -> int:
        if name not in self._descriptors:
            self._descriptors[name] = os.open(os.path.join(self.folder, name), flags, 0o666)
        return self._descriptors[name]

    def _lock_byte(self, token: bytes, operation: int) -> None:
        fcntl.lockf(self._descriptor(WRITERS, os.O_RDWR | os.O_CREAT), operation, 1, int.from_bytes(token, "big"))


class _LmdbTable(Table):
    def __init__(self, database: LmdbDatabase, write: bool) -> None:
        self._database = database
        self._write = write
        self._transaction: Any = None

    def __enter__(self) -> Self:
        try:
            self._database.gate.enter(self)
            if self._write:
                self._begin_writing()
            else:
                self._transaction = self._database.begin(False)
        except BaseException as error:
            self._transaction = None
            self._database.gate.leave(self)
            if isinstance(error, OSError | lmdb.Error):
                raise _explain(self._database.folder, error) from None
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._write and error is None:
                self._transaction.commit()
            else:
                self._transaction.abort()
        except lmdb.Error as failure:
            error = failure
        finally:
            self._transaction = None  # A forked child can drop the environment only if nothing refers to it.
            self._database.gate.leave(self)
        if isinstance(error, lmdb.Error):
            raise _explain(self._database.folder, error) from None

    def get(self, key: bytes) -> Buffer | None:
        return self._transaction.get(key)  # type: ignore[no-any-return]

    def put(self, key: bytes, value: bytes) -> None:
        self._transaction.put(key, value)

    def delete(self, key: bytes) -> None:
        self._transaction.delete(key)

    def has(self, key: bytes) -> bool:
        return bool(self._transaction.cursor().set_key(key))

    def keys(self, prefix: bytes, start: bytes = b"") -> Iterator[bytes]:
        cursor = self._transaction.cursor()
        if cursor.set_range(prefix + start):
            for key in map(bytes, cursor.iternext(values=False)):
                if not key.startswith(prefix):
                    return
                yield key

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, Buffer]]:
        cursor = self._transaction.cursor()
        if cursor.set_range(prefix):
            for key, value in cursor.iternext():
                if key[: len(prefix)] != prefix:
                    return
                yield bytes(key[len(prefix) :]), value

    def last_slab(self) -> bytes:
        cursor = self._transaction.cursor()
        return bytes(cursor.key()) if cursor.last() else b""

    def _begin_writing(self) -> None:
        """Writes never nest, so one that this thread still has open was cut off by Ctrl-C, and holds the lock."""
        thread, last = threading.get_ident(), self._database.last_write
        if last and last[0] == thread and (table := last[1]()) and table._transaction is not None:
            table._transaction.abort()
        self._transaction = self._database.begin(True)
        self._database.last_write = thread, weakref.ref(self)


def _truncated(folder: str) -> FormatError:
    return FormatError(f"the data file of {folder!r} is cut short, as by an unfinished copy; copy or restore it again")


def _explain(folder: str, error: Exception) -> PagestoreError:
    if isinstance(error, lmdb.InvalidError | lmdb.VersionMismatchError | lmdb.CorruptedError | lmdb.PageNotFoundError):
        return FormatError(f"the data file of {folder!r} is damaged or is not a store's; restore it from a copy")
    if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError | lmdb.MemoryError):
        cause = "it outgrew this process's address space; open it again, with a higher `ulimit -v` if one is set"
    elif isinstance(error, lmdb.ReadersFullError):
        cause = f"more than {_SETTINGS['max_readers']} threads have been reading it at once for ten seconds"
    elif isinstance(error, lmdb.ReadonlyError | PermissionError):
        cause = "permission is denied"
    elif isinstance(error, lmdb.DiskError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        cause = "the disk is full; free some space, or prune and collect"
    elif any(os.strerror(code) in str(error) for code in (errno.EIO, errno.EFBIG, errno.EDQUOT)):
        cause = "the disk is full, over a quota or failing; free some space, or prune and collect"
    else:
        cause = str(error).rpartition(": ")[2]
    return BackendError(f"cannot use the store {folder!r}: {cause}. Earlier commits are intact")


def _before_fork() -> None:
    _databases_lock.acquire()
    for database in list(_databases.values()):
        database.gate.shut()


def _after_fork_in_parent() -> None:
    for database in list(_databases.values()):
        database.gate.open()
    _databases_lock.release()


def _after_fork_in_child() -> None:
    global _databases_lock
    _databases_lock = threading.Lock()
    for database in list(_databases.values()):
        database.forget_parent()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
