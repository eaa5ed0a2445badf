"""pagestore and its peers on one S3 endpoint, each saving states of NumPy arrays and a step, and restoring them."""

import io
import pickle
import uuid
from typing import Any, Protocol

import numpy as np
import zstandard

import pagestore
from tests.servers import AWS_SETTINGS, BUCKET, s3_client

State = dict[str, Any]


class Contender(Protocol):
    name: str

    def save(self, state: State, step: int) -> None: ...

    def restore(self, step: int) -> State:
        """From a fresh handle, with nothing cached."""


class Pagestore:
    """It finds the endpoint as users' programs do, in AWS_ENDPOINT_URL."""

    name = "pagestore"

    def __init__(self, endpoint: str) -> None:
        self.location = f"s3://{BUCKET}/{uuid.uuid4().hex}"
        self.run = pagestore.open(self.location).run("bench")

    def save(self, state: State, step: int) -> None:
        self.run.save(state, step=step)

    def restore(self, step: int) -> State:
        with pagestore.open(self.location, create=False) as store:
            return store.run("bench", create=False).load(step=step)


class PickleZstd:
    """Protocol 5 and level 3 on two threads, through boto3's managed transfer. Its client stays warm."""

    name = "pickle + zstd"

    def __init__(self, endpoint: str) -> None:
        self._client = s3_client(endpoint)
        self._prefix = uuid.uuid4().hex

    def save(self, state: State, step: int) -> None:
        buffer = io.BytesIO()
        with zstandard.ZstdCompressor(level=3, threads=2).stream_writer(buffer, closefd=False) as stream:
            pickle.dump(state, stream, protocol=5)
        buffer.seek(0)
        self._client.upload_fileobj(buffer, BUCKET, f"{self._prefix}/{step}")

    def restore(self, step: int) -> State:
        buffer = io.BytesIO()
        self._client.download_fileobj(BUCKET, f"{self._prefix}/{step}", buffer)
        buffer.seek(0)
        return pickle.load(zstandard.ZstdDecompressor().stream_reader(buffer))


class Icechunk:
    """Whole arrays written with Zarr's default codecs and chunks, and one commit a step."""

    name = "Icechunk"

    def __init__(self, endpoint: str) -> None:
        import icechunk

        self._storage = icechunk.s3_storage(
            bucket=BUCKET,
            prefix=uuid.uuid4().hex,
            region=AWS_SETTINGS["AWS_DEFAULT_REGION"],
            endpoint_url=endpoint,
            access_key_id=AWS_SETTINGS["AWS_ACCESS_KEY_ID"],
            secret_access_key=AWS_SETTINGS["AWS_SECRET_ACCESS_KEY"],
            allow_http=True,
            force_path_style=True,
        )
        self._repository = icechunk.Repository.create(self._storage)
        self._snapshots: dict[int, str] = {}

    def save(self, state: State, step: int) -> None:
        import zarr

        session = self._repository.writable_session("main")
        group = zarr.open_group(session.store, mode="a")
        group.attrs["step"] = state["step"]
        for name, array in state.items():
            if isinstance(array, np.ndarray):
                group.require_array(name, shape=array.shape, dtype=array.dtype)[...] = array
        self._snapshots[step] = session.commit(str(step))

    def restore(self, step: int) -> State:
        import icechunk
        import zarr

        session = icechunk.Repository.open(self._storage).readonly_session(snapshot_id=self._snapshots[step])
        group = zarr.open_group(session.store, mode="r")
        return {"step": group.attrs["step"]} | {name: array[...] for name, array in group.arrays()}
