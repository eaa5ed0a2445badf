"""Gives a process one database for each store, however often that is opened, and carries them across a fork."""

import fcntl
import os
import threading
from contextlib import suppress

import lmdb

from pagestore.backends.durability import sync
from pagestore.backends.local import datafile
from pagestore.backends.local import folder as folders
from pagestore.backends.local.failures import explain
from pagestore.backends.local.folder import DRAFT, WRITERS
from pagestore.backends.local.lmdb import LmdbDatabase
from pagestore.backends.local.locks import semaphores_in
from pagestore.backends.local.table import FORMAT_KEY, FORMAT_MARKS
from pagestore.backends.mounts import DATA, found_kind
from pagestore.pages.backend import FORMAT_VERSION

_databases: dict[tuple[int, int], LmdbDatabase] = {}
_databases_lock = threading.Lock()
_given_up: list[LmdbDatabase] = []  # once for each handle that has ended, until `_databases_lock` is free


def open_database(folder: str, *, create: bool) -> LmdbDatabase:
    try:
        with _databases_lock:
            _release_handles()
            if not os.path.isfile(os.path.join(folder, DATA)):
                folders.prepare_for_new_store(folder, create=create)
                _create(folder)
                found_kind(folder)  # It raises if another process has made a shared folder here meanwhile.
            identity = folders.identity(folder)
            if database := _databases.get(identity):
                database.require_in_place()
            else:
                database = _databases[identity] = LmdbDatabase(folders.Folder(folder, identity), _give_up)
            database.handles += 1
            return database
    except (OSError, lmdb.Error) as error:
        raise explain(folder, error) from None


def _give_up(database: LmdbDatabase, wait: bool) -> None:
    _given_up.append(database)
    if _databases_lock.acquire(blocking=wait):
        try:
            _release_handles()
        finally:
            _databases_lock.release()


def _release_handles() -> None:
    while _given_up:
        database = _given_up.pop()
        database.handles -= 1
        if database.handles == 0:
            del _databases[database.folder.identity]
            database.shut_down()


def _create(folder: str) -> None:
    """The data file appears complete or not at all, so a short one is always damage."""
    data, draft = os.path.join(folder, DATA), os.path.join(folder, DRAFT)
    with open(os.path.join(folder, WRITERS), "ab") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1)
        if os.path.exists(data):
            return
        with suppress(FileNotFoundError):
            os.unlink(draft)
        folders.reserve_lock_file(draft + "-lock")
        with lmdb.open(draft, lib_version=0, **datafile.SETTINGS) as environment:  # noqa: SIM117
            with environment.begin(write=True) as transaction:
                transaction.put(FORMAT_KEY, FORMAT_MARKS[FORMAT_VERSION])
        with open(draft + "-lock", "rb") as lock_file:
            for turn in semaphores_in(lock_file.fileno()):  # So that even the first processes to open it take turns.
                open(os.path.join(folder, turn), "ab").close()
        os.unlink(draft + "-lock")
        os.rename(draft, data)
        sync(folder)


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
