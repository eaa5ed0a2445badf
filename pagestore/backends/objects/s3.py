"""A prefix of an S3 bucket as a `BlobStore`: its requests, their retries, and the ways in which servers differ."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import botocore.session
from botocore import UNSIGNED, exceptions, handlers
from botocore.config import Config
from botocore.loaders import Loader, create_loader

from pagestore.backends.objects import s3_failures as failures
from pagestore.backends.objects.blobs import Listed, Stored, Swap, UnansweredError
from pagestore.backends.objects.requests import REQUESTS_AT_ONCE
from pagestore.errors import BackendError, FormatError, PagestoreError, UsageError
from pagestore.support.after_fork import now_and_after_fork
from pagestore.support.backoff import Backoff

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Result = TypeVar("Result")

WAIT_SETTING = "PAGESTORE_S3_WAIT_SECONDS"

_DEFAULT_WAIT_SECONDS = 300
_ATTEMPTS = 10
_ATTEMPTS_TO_CONNECT = 5
_ATTEMPTS_TO_DELETE = 5
_KEYS_PER_DELETE = 1000
_MAX_RECORD_BYTES = 256 << 20
_LOCATION = re.compile(r"s3://([A-Za-z0-9._-]+)((?:/[^/]+)*)/?")


class S3Blobs:
    """Keys are relative to the store's prefix, so nothing outside it can be named.

    Without a `client` it makes one from the standard AWS settings, which `server` overrides: an endpoint and a region.
    """

    def __init__(self, location: str, client: "S3Client | None" = None, server: tuple[str, str] | None = None) -> None:
        match = _LOCATION.fullmatch(location)
        if not match or not location.isprintable() or {".", ".."} & set(match[2].split("/")):
            raise UsageError(f"{location!r} is not an S3 location; give s3://bucket or s3://bucket/prefix")
        self.location = location.removesuffix("/")
        self._name = match[1]
        self._prefix = f"{match[2]}/"[1:]
        self._owns_client = client is None
        self._server = server
        self._wait_seconds = _wait_seconds()
        self._has_worked = False
        self._anonymous = False  # whether the client has no credentials, and reads as a stranger to a public bucket
        self._etag_quotes: tuple[str, ...] = ('"', "")  # Ceph wants none. The first that succeeds is kept.
        self._lists_whole_folders = False
        self._client: S3Client | None = None
        now_and_after_fork(self, S3Blobs._drop_connections)
        self._client = client

    def get(self, key: str) -> Stored | None:
        return self._retry("read", key, partial(self._get, key))

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        return self._retry("read", key, partial(self._get_range, key, offset, length))

    def put(self, key: str, body: bytes) -> None:
        self._retry("write", key, partial(self._put, key, body))

    def put_if(self, key: str, body: bytes, etag: str | None) -> Swap:
        unanswered = False

        def send(**condition: str) -> str | None:
            nonlocal unanswered
            try:
                return self._put(key, body, **condition)
            except exceptions.ClientError as error:
                unanswered |= bool(error.response.get("ResponseMetadata", {}).get("RetryAttempts"))
                if failures.status(error) == 412 or failures.code(error) == "NoSuchKey":
                    return None
                unanswered |= failures.may_have_been_applied(error)
                raise
            except failures.CUT as error:
                # A caller's client may have made attempts of its own, of which we see only the last.
                unanswered |= not (self._owns_client and isinstance(error, failures.NEVER_SENT))
                raise

        try:
            if etag is None:
                new_etag = self._retry("write", key, partial(send, IfNoneMatch="*"))
            else:
                for quote in self._etag_quotes:
                    if new_etag := self._retry("write", key, partial(send, IfMatch=quote + etag.strip('"') + quote)):
                        self._etag_quotes = (quote,)
                        break
        except PagestoreError as error:
            if unanswered:
                raise UnansweredError(str(error)) from None
            raise
        return Swap(new_etag, unanswered and not new_etag)

    def objects(self, start: str) -> Iterator[Listed]:
        following: dict[str, str] = {}
        while True:
            page = self._retry("list", start, partial(self._list, start, following))
            for item in page.get("Contents", ()):
                if (key := item["Key"].removeprefix(self._prefix)).startswith(start):
                    yield Listed(key, item["Size"], item.get("ETag", ""))
            if not page.get("IsTruncated"):
                return
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        refused: dict[str, str] = {}
        for at in range(0, len(keys), _KEYS_PER_DELETE):
            batch, backoff = keys[at : at + _KEYS_PER_DELETE], Backoff()
            while True:
                failed = self._retry("delete", batch[0], partial(self._delete, batch))
                is_last = backoff.pauses + 1 == _ATTEMPTS_TO_DELETE
                refused |= {key: code for key, code in failed.items() if is_last or code not in failures.TRY_AGAIN}
                batch = [key for key in failed if key not in refused]
                if not batch:
                    break
                backoff.pause()
        return refused

    def close(self) -> None:
        self._has_worked = False  # Requests under way stop waiting for the server.
        if self._owns_client and self._client is not None:
            self._client.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A client cannot be pickled, and its secrets should not be. A worker reaches its server with its own."""
        server = self._server
        if not self._owns_client:
            if not (meta := getattr(self._client, "meta", None)):
                raise UsageError(f"the client of {self.location!r} names no endpoint; open the store in each worker")
            server = meta.endpoint_url, meta.region_name
        return S3Blobs, (self.location, None, server)

    def _drop_connections(self) -> None:
        """A forked child must not speak on its parent's sockets."""
        if self._owns_client:
            self._client = None
        elif self._client is not None:
            self._client.close()  # It stays usable, and connects anew.

    def _connect(self, *, to_write: bool = False) -> "S3Client":
        if to_write and self._anonymous:
            self._forget_credentials()
        if (client := self._client) is None:
            try:
                client = self._client = new_client(self._server, anonymous=self._anonymous)
            except ValueError as error:
                raise BackendError(f"cannot connect to {self.location}: {error}; check the AWS settings") from None
        return client

    def _forget_credentials(self) -> None:
        """The next request looks for them again."""
        if self._owns_client:
            self._client, self._anonymous = None, False

    def _get(self, key: str) -> Stored | None:
        if (reply := self._get_object(key)) is None:
            return None
        if reply["ContentLength"] > _MAX_RECORD_BYTES:
            reply["Body"].close()
            raise FormatError(f"{self.location}/{key} is too large to be pagestore's; choose another prefix")
        return Stored(_body_of(reply), reply["ETag"])

    def _get_range(self, key: str, offset: int, length: int) -> bytes | None:
        try:
            reply = self._get_object(key, Range=f"bytes={offset}-{offset + length - 1}")
        except exceptions.ClientError as error:
            if failures.status(error) == 416:
                return b""
            raise
        if reply is None:
            return None
        body = _body_of(reply)
        # A server or a proxy may ignore the range, and send the whole object.
        is_whole = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") == 200 and not reply.get("ContentRange")
        return body[offset : offset + length] if is_whole else body

    def _get_object(self, key: str, **options: Any) -> Any:
        try:
            return self._connect().get_object(Bucket=self._name, Key=self._prefix + key, **options)
        except exceptions.ClientError as error:
            if failures.code(error) == "NoSuchKey":
                return None
            raise

    def _put(self, key: str, body: bytes, **condition: Any) -> str:
        client = self._connect(to_write=True)
        return client.put_object(Bucket=self._name, Key=self._prefix + key, Body=body, **condition)["ETag"]

    def _list(self, start: str, following: dict[str, Any]) -> Any:
        folder = start[: start.rfind("/") + 1]
        asked = folder if self._lists_whole_folders else start
        try:
            return self._connect().list_objects_v2(
                Bucket=self._name, Prefix=self._prefix + asked, Delimiter="/", **following
            )
        except exceptions.ClientError as error:
            if asked == folder or following or not failures.is_unsupported(error):
                raise
        self._lists_whole_folders = True  # S3 Express takes only a prefix that ends in a slash.
        return self._list(start, following)

    def _delete(self, keys: Sequence[str]) -> dict[str, str]:
        reply = self._connect(to_write=True).delete_objects(
            Bucket=self._name, Delete={"Objects": [{"Key": self._prefix + key} for key in keys], "Quiet": True}
        )
        return {error["Key"].removeprefix(self._prefix): error["Code"] for error in reply.get("Errors", ())}

    def _retry(self, verb: str, key: str, request: Callable[[], Result]) -> Result:
        backoff = Backoff()
        while True:
            try:
                result = request()
            except Exception as error:
                if not failures.is_failure(error):
                    raise
                if self._owns_client and verb in ("read", "list") and isinstance(error, exceptions.NoCredentialsError):
                    self._client, self._anonymous = None, True
                    continue
                if not self._is_worth_another(error, backoff):
                    failure = f"cannot {verb} {self.location}/{key}"
                    explained = failures.explain(error, failure, self._name, backoff, anonymous=self._anonymous)
                    if failures.may_pass(error):
                        self._has_worked = False  # So that tidying up after this failure does not wait all over again.
                    if self._anonymous or failures.is_about_credentials(error):
                        self._forget_credentials()
                    raise explained from None
                if failures.is_about_credentials(error):
                    self._forget_credentials()
            else:
                self._has_worked = True
                return result
            backoff.pause()

    def _is_worth_another(self, error: Exception, backoff: Backoff) -> bool:
        attempts = backoff.pauses + 1
        if failures.is_about_credentials(error):  # Those that have worked may have been renewed since.
            return self._has_worked and attempts < _ATTEMPTS and backoff.seconds < self._wait_seconds
        if not failures.may_pass(error):
            return False
        if self._has_worked:  # So the settings are right, and the server or the network is likely to come back.
            return backoff.seconds < self._wait_seconds
        return attempts < (_ATTEMPTS_TO_CONNECT if failures.is_about_connecting(error) else _ATTEMPTS)


def new_client(server: tuple[str, str] | None = None, *, anonymous: bool = False) -> "S3Client":
    """A client from the standard AWS settings. It never retries, so that we know what may have been applied."""
    session = botocore.session.get_session()
    session.register_component("data_loader", _service_models())
    config = Config(
        max_pool_connections=2 * REQUESTS_AT_ONCE,
        retries={"total_max_attempts": 1},
        connect_timeout=10,
        s3={"payload_signing_enabled": False},  # Uploads carry a CRC, and SHA-256 would cost more than encoding.
    )
    if anonymous:
        config = config.merge(Config(signature_version=UNSIGNED))
    endpoint, region = server or (None, None)
    client = cast("S3Client", session.create_client("s3", region, config=config))
    # An endpoint is given only if it differs from the default, since boto3 finds AWS's special endpoints itself.
    if endpoint and endpoint != client.meta.endpoint_url:
        client = cast("S3Client", session.create_client("s3", region, endpoint_url=endpoint, config=config))
    # Waiting for "100 Continue" adds a round trip to every PUT.
    client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
    return client


def _body_of(reply: Any) -> bytes:
    """While a body is read, botocore lets through the errors of the libraries under it. All mean that it was cut."""
    try:
        return cast(bytes, reply["Body"].read())
    except MemoryError:
        raise
    except Exception as error:
        raise exceptions.ResponseStreamingError(error=error) from None


@cache
def _service_models() -> Loader:
    """Shared by all sessions, since parsing the models is most of what a new client costs."""
    return create_loader()


def _wait_seconds() -> int:
    setting = os.environ.get(WAIT_SETTING, str(_DEFAULT_WAIT_SECONDS))
    if not setting.isdecimal():
        raise UsageError(f"{WAIT_SETTING} is {setting!r}; give a whole number of seconds")
    return int(setting)
