"""pagestore and its peers on the S3 endpoint that AWS_ENDPOINT_URL names."""

import io
import os
import uuid
from typing import Any

from tests.servers import AWS_SETTINGS, BUCKET, s3_client
from tools.bench import peers


class Pagestore(peers.Pagestore):
    def __init__(self) -> None:
        self.location = f"s3://{BUCKET}/{uuid.uuid4().hex}"
        super().__init__(self.location)


class PickleZstd(peers.PickleZstd):
    """Through boto3's managed transfer. Its client stays warm, where pagestore makes a new one for each load."""

    def __init__(self) -> None:
        self._client = s3_client(os.environ["AWS_ENDPOINT_URL"])
        self._prefix = uuid.uuid4().hex

    def save(self, step: int, state: Any) -> None:
        buffer = io.BytesIO()
        self._dump(state, buffer)
        buffer.seek(0)
        self._client.upload_fileobj(buffer, BUCKET, f"{self._prefix}/{step}")

    def load(self, step: int) -> Any:
        buffer = io.BytesIO()
        self._client.download_fileobj(BUCKET, f"{self._prefix}/{step}", buffer)
        buffer.seek(0)
        return self._load(buffer)


class Icechunk(peers.Icechunk):
    def __init__(self) -> None:
        import icechunk

        icechunk.set_logs_filter("error")
        self._bucket = icechunk.s3_storage(
            bucket=BUCKET,
            prefix=uuid.uuid4().hex,
            region=AWS_SETTINGS["AWS_DEFAULT_REGION"],
            endpoint_url=os.environ["AWS_ENDPOINT_URL"],
            access_key_id=AWS_SETTINGS["AWS_ACCESS_KEY_ID"],
            secret_access_key=AWS_SETTINGS["AWS_SECRET_ACCESS_KEY"],
            allow_http=True,
            force_path_style=True,
        )
        self._repository = icechunk.Repository.create(self._bucket)
        self._snapshots: dict[int, str] = {}

    def load(self, step: int) -> Any:
        import icechunk
        import zarr

        session = icechunk.Repository.open(self._bucket).readonly_session(snapshot_id=self._snapshots[step])
        group = zarr.open_group(session.store, mode="r")
        return {key: group[key][...] if value is None else value for key, value in group.attrs["plain"]}
