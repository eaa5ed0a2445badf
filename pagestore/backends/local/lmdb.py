"""The table in LMDB: one process's connection to a store.

Kernel locks, all of which end with their process, say who is there: a shared lock on the folder for having the store
open, an exclusive one on the data file for collecting, and those in `locks`.
"""

import fcntl
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import lmdb

from pagestore.backends.durability import sync
from pagestore.backends.local import datafile
from pagestore.backends.local import folder as folders
from pagestore.backends.local.failures import damaged, explain, truncated
from pagestore.backends.local.folder import DRAFT, LOCK, READ_TURN, WRITE_TURN, Folder
from pagestore.backends.local.gate import Gate
from pagestore.backends.local.lmdb_table import LmdbTable, require_known_format
from pagestore.backends.local.locks import Leases, Presence, Turn, semaphores_in
from pagestore.backends.local.opening_checks import Snapshots, can_look_up, confused_snapshots, renumber
from pagestore.backends.local.table import FORMAT_KEY, KeyValueTable
from pagestore.backends.mounts import DATA
from pagestore.errors import BackendError, FormatError, UsageError
from pagestore.support.backoff import Backoff

Result = TypeVar("Result")

_SECONDS_FOR_A_SLOT = 10
_WRITES_PER_READER_CHECK = 64
_SPARE_MAP_BYTES = 16 << 20


class LmdbDatabase:
    """The `Database` that all of a process's handles on one store share.

    It calls `give_up(self, may_wait)` when one of those handles ends.
    """

    def __init__(self, folder: Folder, give_up: Callable[["LmdbDatabase", bool], None]) -> None:
        self.folder = folder
        self.handles = 0
        self._give_up = give_up
        self._data = os.path.join(folder.path, DATA)
        self._writes = 0
        self._closed = False
        self._confused: Snapshots | None = None
        self._structural_fault: str | None = None
        self._start_unconnected()
        try:
            self._connect()
        except BaseException:
            self.shut_down()
            raise

    def read(self) -> KeyValueTable:
        return LmdbTable(self, write=False)

    def write(self) -> KeyValueTable:
        return LmdbTable(self, write=True)

    def begin_reading(self) -> Any:
        environment = self._environment or self._connect()
        backoff = None
        while True:
            try:
                return self._among_readers(lambda: environment.begin(buffers=True))
            except lmdb.ReadersFullError:
                backoff = backoff or Backoff(first_pause=0.001, longest_pause=0.05)
                if backoff.seconds >= _SECONDS_FOR_A_SLOT:
                    raise
                if not self._among_readers(environment.reader_check):  # It frees the slots of dead processes.
                    backoff.pause()  # A living reader holds its slot only while it reads one page.

    def turn_to_write(self) -> Turn | None:
        self._environment or self._connect()
        return self._turn(WRITE_TURN)

    def begin_writing(self) -> Any:
        environment = self._environment or self._connect()
        self.require_in_place()
        if self._structural_fault:
            raise FormatError(self._structural_fault)
        self._writes += 1
        if self._writes % _WRITES_PER_READER_CHECK == 1:
            self._among_readers(environment.reader_check)  # A killed reader would keep free space from being reused.
        return environment.begin(write=True, buffers=True)

    def require_in_place(self) -> None:
        """A commit to a deleted file would not be durable, and one under a deleted lock file not be alone."""
        self.folder.require_in_place(self._files)

    def hold_lease(self) -> bytes:
        return self._leases.hold()

    def release_lease(self, token: bytes) -> None:
        self._leases.release(token)

    def is_held(self, token: bytes) -> bool:
        return self._leases.is_held(token)

    @contextmanager
    def collecting(self, *, alone: bool, wait: bool = True) -> Iterator[bool]:
        try:
            with ExitStack() as stack:
                has_turn = self._take_collectors_turn(stack, wait)
                if alone and not self._keep_others_out():
                    raise BackendError(
                        f"cannot rewrite the data file of {self.folder.path!r} while another process has it open; "
                        "close that one first. A gc without compaction runs beside it, and makes the space reusable"
                    )
                yield has_turn
        except (OSError, lmdb.Error) as error:
            raise explain(self.folder.path, error) from None

    def try_to_be_alone(self) -> bool:
        # This thread is inside a read if a signal handler is saving, and the file must not change under that read.
        return not self.gate.holds_this_thread() and self._keep_others_out()

    def shrink(self) -> int:
        draft, folder = os.path.join(self.folder.path, DRAFT), self.folder.descriptor()
        with self._closed_for_repair(), ExitStack() as stack:
            before = os.stat(self._data)
            self._remove_draft()
            stack.callback(self._remove_draft)
            with self.read() as table:
                room = table.occupancy().used_bytes * 5 // 4 + _SPARE_MAP_BYTES
                datafile.write_new(draft, table.scan(b""), room)
            os.chmod(draft, before.st_mode & 0o7777)
            with suppress(PermissionError):
                os.chown(draft, before.st_uid, before.st_gid)
            sync(draft)
            self.require_in_place()
            self._disconnect()
            os.replace(DRAFT, DATA, src_dir_fd=folder, dst_dir_fd=folder)
            sync(self.folder.path)
            return max(0, before.st_size - os.stat(self._data).st_size)

    def disk_bytes(self) -> int:
        with self.read():
            return sum(os.fstat(self.folder.descriptor(name)).st_size for name in self._files)

    def reusable_bytes(self) -> int:
        with self.read() as table:
            return max(0, os.fstat(self.folder.descriptor(DATA)).st_size - table.occupancy().used_bytes)

    def check_structure(self) -> list[str]:
        """If it finds a fault, this process writes no more: LMDB could crash on it, or overwrite what is sound."""
        with self.read():  # So that no page is reused meanwhile.
            self.require_in_place()
            faults = datafile.structural_faults(self._data) and self._faults_at_rest(self._connect())
        if faults:
            self._structural_fault = str(damaged(self.folder.path, faults[0]))
        return [self._structural_fault] if self._structural_fault else []

    def hides_last_commit(self) -> bool:
        if self._confused:  # Looked at again, in case another process was just writing what was read.
            with self.read():
                self._confused = confused_snapshots(self.folder.descriptor(DATA))
        return self._confused is not None

    def can_show_last_commit(self) -> bool:
        return self._confused is not None and self._confused.can_be_renumbered

    def show_last_commit(self) -> None:
        with self.collecting(alone=True), self._closed_for_repair():
            if self._confused:
                self._disconnect()
                with open(self.folder.open(DATA, os.O_RDWR), "r+b") as file:
                    renumber(file.fileno(), self._confused)
                sync(self._data)

    def close(self) -> None:
        self._give_up(self, True)

    def abandon(self) -> None:
        self._give_up(self, False)

    def shut_down(self) -> None:
        self.gate.shut()
        try:
            self._closed = True
            self._disconnect()
        finally:
            self.folder.close()
            self.gate.open()

    def forget_parent(self) -> None:
        """After a fork. Closing the inherited environment would release the parent's reader slots."""
        self.folder.close()
        self.folder = Folder(self.folder.path, self.folder.identity)
        self._start_unconnected()

    def _start_unconnected(self) -> None:
        self.gate = Gate()
        self.last_writes: dict[int, weakref.ref[LmdbTable]] = {}  # by thread
        self._environment: lmdb.Environment | None = None
        self._files: dict[str, tuple[int, int]] = {}  # the identities of those that the environment has open
        self._presence: Presence | None = None
        self._semaphores: dict[str, bytes] = {}
        self._leases = Leases(self.folder)
        self._is_counted = False  # as having the store open
        self._connection_lock = threading.RLock()
        self._collector_lock = threading.Lock()

    def _connect(self) -> lmdb.Environment:
        with self._connection_lock:
            if self._closed:
                raise UsageError(f"the store {self.folder.path!r} is closed; open it again")
            if self._environment is None:
                if not self._is_counted:
                    fcntl.flock(self.folder.descriptor(), fcntl.LOCK_SH)
                    self._is_counted = True
                self.folder.require_in_place({})
                environment = self._at_the_door(self._open_environment)
                try:
                    self._check_file(environment)
                except BaseException:
                    self._close(environment)
                    raise
                self._environment = environment
            return self._environment

    def _disconnect(self) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            self._close(environment)

    def _close(self, environment: lmdb.Environment) -> None:
        presence, self._presence, self._files = self._presence, None, {}
        if presence:
            presence.end()
        self._at_the_door(environment.close)
        self.folder.close(DATA, LOCK)

    def _at_the_door(self, action: Callable[[], Result]) -> Result:
        """Open or close the environment, in turn with other processes.

        The last process to close removes LMDB's semaphores, if it has any, and must not race one that opens.
        """
        has_turns = os.access(WRITE_TURN, os.W_OK, dir_fd=self.folder.descriptor())
        return Turn(self.folder, WRITE_TURN).around(action) if has_turns else action()

    def _among_readers(self, action: Callable[[], Result]) -> Result:
        """Run an action that locks LMDB's table of readers for a moment, with the locks that make this safe."""
        if self._presence:
            self._presence.renew()
        turn = self._turn(READ_TURN)
        return turn.around(action) if turn else action()

    def _turn(self, name: str) -> Turn | None:
        return Turn(self.folder, name, self._semaphores[name]) if self._semaphores else None

    def _open_environment(self) -> lmdb.Environment:
        size = os.stat(self._data).st_size
        if size < 8192:
            raise truncated(self.folder.path)
        writable = os.access(self._data, os.W_OK)
        lockable = writable or os.access(self._data + "-lock", os.W_OK)
        if writable:
            folders.reserve_lock_file(self._data + "-lock")
        for room in folders.map_sizes(self.folder.path, size):
            with suppress(lmdb.MemoryError):
                return lmdb.open(self._data, room, readonly=not writable, lock=lockable, **datafile.SETTINGS)
        for fault in datafile.structural_faults(self._data):  # Such as a size that it does not have.
            raise damaged(self.folder.path, fault)
        raise lmdb.MemoryError("mapping the data file")

    def _check_file(self, environment: lmdb.Environment) -> None:
        data = self.folder.descriptor(DATA)
        self._files = {DATA: folders.identity(data)}
        lock_file = self.folder.descriptor(LOCK, os.O_RDWR) if environment.flags()["lock"] else None
        if lock_file is not None:
            self._files[LOCK] = folders.identity(lock_file)
            self._semaphores = semaphores_in(lock_file)
        # Touching a mapped page past the file's end kills the process. A short file can also be healthy, when its
        # last pages are free, and only a full check tells which.
        expected = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        if os.fstat(data).st_size < expected and self._faults_at_rest(environment):
            raise truncated(self.folder.path)
        self._among_readers(environment.reader_check)
        with self._among_readers(environment.begin) as transaction:
            self._confused = confused_snapshots(data)
            # A second look, since another process may just have been writing what was read.
            if not any(can_look_up(data, transaction.id(), FORMAT_KEY) for _ in range(2)):
                raise damaged(self.folder.path, "a page at its top is malformed")
            require_known_format(self.folder.path, transaction.get(FORMAT_KEY))
        if lock_file is not None:
            self._presence = Presence(lock_file)  # Only now has LMDB taken the locks that it stands in for.

    def _faults_at_rest(self, environment: lmdb.Environment) -> list[str]:
        """A check beside writers can take their work for damage, so this one makes them hold still."""

        def check() -> list[str]:
            with environment.begin(write=not environment.flags()["readonly"]):
                return datafile.structural_faults(self._data)

        turn = self._turn(WRITE_TURN)
        return turn.around(check) if turn else check()

    def _take_collectors_turn(self, stack: ExitStack, wait: bool) -> bool:
        if not self._collector_lock.acquire(blocking=wait):
            return False
        stack.callback(self._collector_lock.release)
        with self.read():
            self._among_readers(self._connect().reader_check)
        # A descriptor of its own, since compaction closes the others. No other process can replace the file meanwhile.
        turn = stack.enter_context(open(self.folder.open(DATA, os.O_RDONLY), "rb", buffering=0))  # noqa: SIM115
        try:
            fcntl.flock(turn, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        stack.callback(fcntl.flock, turn, fcntl.LOCK_UN)
        stack.callback(fcntl.flock, self.folder.descriptor(), fcntl.LOCK_SH)  # In case it has kept others out.
        return True

    def _keep_others_out(self) -> bool:
        try:
            fcntl.flock(self.folder.descriptor(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # Even a refused upgrade gives up the shared lock. No other compaction can use that gap, because it is
            # still our turn.
            fcntl.flock(self.folder.descriptor(), fcntl.LOCK_SH)
            return False
        return True

    @contextmanager
    def _closed_for_repair(self) -> Iterator[None]:
        """Keeps this process's other threads out, while the caller may disconnect and change the data file."""
        self.gate.shut()
        try:
            self.require_in_place()
            yield
            self._connect()
        finally:
            self.gate.open()

    def _remove_draft(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(DRAFT, dir_fd=self.folder.descriptor())
