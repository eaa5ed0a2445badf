"""pagestore and its peers behind one interface. Every save is durable, and every load starts from a fresh handle."""

import gc
import importlib.util
import os
import pickle
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import zstandard

import pagestore
from tools.bench.measure import disk_bytes


class Peer:
    name: str

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def handles(state: Any) -> bool:
        return True

    def save(self, step: int, state: Any) -> None:
        raise NotImplementedError

    def load(self, step: int) -> Any:
        raise NotImplementedError

    def forget(self, step: int) -> None:
        """This step will not be loaded, so it may be removed as long as `size` still counts it."""

    def close(self) -> None:
        """Saving is over."""

    def size(self) -> int:
        return disk_bytes(self.folder)


class Pagestore(Peer):
    name = "pagestore"
    allow_pickle = False
    shared: bool | None = None

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._store = pagestore.open(folder, shared=self.shared)
        self._run = self._store.run("bench")

    def save(self, step: int, state: Any) -> None:
        self._run.save(state, step=step, allow_pickle=self.allow_pickle)

    def load(self, step: int) -> Any:
        with pagestore.open(self.folder) as store:
            return store.run("bench").load(step=step, allow_pickle=self.allow_pickle)

    def close(self) -> None:
        self._store.close()


class SharedPagestore(Pagestore):
    name = "pagestore, shared folder"
    shared = True


class TrustingPagestore(Pagestore):
    allow_pickle = True


class Pickle(Peer):
    name = "plain pickle"
    _forgotten = 0

    def save(self, step: int, state: Any) -> None:
        with open(self.folder / str(step), "wb") as file:
            self._dump(state, file)
            file.flush()
            os.fsync(file.fileno())

    def load(self, step: int) -> Any:
        with open(self.folder / str(step), "rb") as file:
            return self._load(file)

    def forget(self, step: int) -> None:
        self._forgotten += (self.folder / str(step)).stat().st_size
        (self.folder / str(step)).unlink()

    def size(self) -> int:
        return super().size() + self._forgotten

    def _dump(self, state: Any, file: Any) -> None:
        pickle.dump(state, file, 5)

    def _load(self, file: Any) -> Any:
        return pickle.load(file)


class PickleZstd(Pickle):
    name = "pickle + zstd"

    def _dump(self, state: Any, file: Any) -> None:
        with zstandard.ZstdCompressor(level=3, threads=2).stream_writer(file, closefd=False) as stream:
            pickle.dump(state, stream, 5)

    def _load(self, file: Any) -> Any:
        return pickle.load(zstandard.ZstdDecompressor().stream_reader(file))


class PausedPickleZstd(PickleZstd):
    """Pauses the cycle collector while it loads, as pagestore does."""

    name = "pickle + zstd"

    def _load(self, file: Any) -> Any:
        gc.disable()
        try:
            return super()._load(file)
        finally:
            gc.enable()


class PausedCloudpickleZstd(PausedPickleZstd):
    name = "cloudpickle + zstd"

    def _dump(self, state: Any, file: Any) -> None:
        with zstandard.ZstdCompressor(level=3, threads=2).stream_writer(file, closefd=False) as stream:
            cloudpickle.dump(state, stream, 5)


def durable_sqlite(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path)
    connection.execute("pragma journal_mode=wal")
    connection.execute("pragma synchronous=full")
    return connection


class Sqlite(Peer):
    name = "SQLite"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._connection = durable_sqlite(folder / "db")
        self._connection.execute("create table checkpoints (step integer primary key, state blob)")

    def save(self, step: int, state: Any) -> None:
        with self._connection:
            self._connection.execute("insert into checkpoints values (?, ?)", (step, pickle.dumps(state, 5)))

    def load(self, step: int) -> Any:
        with closing(sqlite3.connect(self.folder / "db")) as connection:
            return pickle.loads(
                connection.execute("select state from checkpoints where step = ?", (step,)).fetchone()[0]
            )

    def close(self) -> None:
        self._connection.close()


class Icechunk(Peer):
    """Whole arrays are written, since it is not told what changed either. Other values go in attributes."""

    name = "Icechunk"

    def __init__(self, folder: Path) -> None:
        import icechunk

        super().__init__(folder)
        icechunk.set_logs_filter("error")
        self._repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(folder)))
        self._snapshots: dict[int, str] = {}

    @staticmethod
    def handles(state: Any) -> bool:
        return bool(importlib.util.find_spec("icechunk")) and any(isinstance(v, np.ndarray) for v in state.values())

    def save(self, step: int, state: Any) -> None:
        import zarr

        session = self._repository.writable_session("main")
        group = zarr.open_group(session.store, mode="a")
        group.attrs["plain"] = [[key, None if isinstance(value, np.ndarray) else value] for key, value in state.items()]
        for key, value in state.items():
            if isinstance(value, np.ndarray):
                group.require_array(key, shape=value.shape, dtype=value.dtype)[...] = value
        self._snapshots[step] = session.commit(str(step))

    def load(self, step: int) -> Any:
        import icechunk
        import zarr

        repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(self.folder)))
        group = zarr.open_group(repository.readonly_session(snapshot_id=self._snapshots[step]).store, mode="r")
        return {key: group[key][...] if value is None else value for key, value in group.attrs["plain"]}


class Restic(Peer):
    """Backs up a plain pickle from its standard input. Its times include its start-up."""

    name = "restic"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._restic("init")

    @staticmethod
    def handles(state: Any) -> bool:
        return shutil.which("restic") is not None

    def save(self, step: int, state: Any) -> None:
        self._restic("backup", "--stdin", "--tag", str(step), data=pickle.dumps(state, 5))

    def load(self, step: int) -> Any:
        return pickle.loads(self._restic("dump", "--tag", str(step), "latest", "stdin"))

    def _restic(self, *arguments: str, data: bytes = b"") -> bytes:
        command = ["restic", "--repo", str(self.folder), "--no-cache", "--insecure-no-password", *arguments]
        return subprocess.run(command, input=data, capture_output=True, check=True).stdout
