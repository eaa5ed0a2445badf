"""The requests that a store makes under its prefix, with retries, and with every failure as a pagestore error."""

import os
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import botocore.session
from botocore import exceptions, handlers
from botocore.config import Config
from botocore.loaders import Loader, create_loader

from pagestore.errors import BackendError, FormatError, NotFoundError, PagestoreError, UsageError
from pagestore.pages.workers import start_work
from pagestore.signals import refuse_inside_a_busy_handler

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECTIONS = 16
_ATTEMPTS = 10
_ATTEMPTS_TO_CONNECT = 5
_KEYS_PER_DELETE = 1000
_MAX_RECORD_BYTES = 256 << 20
_LOCATION = re.compile(r"s3://([A-Za-z0-9._-]+)((?:/[^/]+)*)/?")

_TRY_AGAIN = {"SlowDown", "RequestTimeout", "InternalError", "ServiceUnavailable", "OperationAborted", "BadDigest"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_NEVER_SENT = (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError)
_CUT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)
_jitter = random.SystemRandom()  # The global generator may be a simulation's, and must not be advanced.


class UnansweredError(BackendError):
    """A conditional PUT got no answer. It may have been applied, and it may yet be."""


class Stored(NamedTuple):
    body: bytes
    etag: str


class Listed(NamedTuple):
    key: str
    size: int
    etag: str


class Swap(NamedTuple):
    """The answer to a conditional PUT."""

    etag: str | None  # None if the condition failed
    resent: bool = False  # if so, what failed the condition may be an earlier copy of this very request


class Bucket:
    """Keys are relative to the store's prefix, so nothing outside it can be named."""

    def __init__(self, location: str, client: "S3Client | None") -> None:
        match = _LOCATION.fullmatch(location)
        if not match or not location.isprintable() or {".", ".."} & set(match[2].split("/")):
            raise UsageError(f"{location!r} is not an S3 location; give s3://bucket or s3://bucket/prefix")
        self.location = location.removesuffix("/")
        self._name = match[1]
        self._prefix = f"{match[2]}/"[1:]
        self._owns_client = client is None
        self._client = client
        self._closed = False

    def get(self, key: str) -> Stored | None:
        return self._retry("read", key, partial(self._get, key))

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        """The bytes, fewer if the object ends early, or None if there is no such object."""
        stored = self._retry("read", key, partial(self._get, key, Range=f"bytes={offset}-{offset + length - 1}"))
        return None if stored is None else stored.body

    def put(self, key: str, body: bytes) -> None:
        self._retry("write", key, partial(self._put, key, body))

    def put_if(self, key: str, body: bytes, etag: str | None) -> Swap:
        """Replace the version that has `etag` or, if that is None, create the object."""
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        unanswered = False

        def send() -> Swap:
            nonlocal unanswered
            try:
                return Swap(self._put(key, body, **condition))
            except exceptions.ClientError as error:
                unanswered |= bool(error.response.get("ResponseMetadata", {}).get("RetryAttempts"))
                if _status(error) == 412 or _code(error) == "NoSuchKey":
                    return Swap(None, unanswered)
                unanswered |= _status(error) >= 500 and _code(error) not in ("SlowDown", "NotImplemented")
                raise
            except _CUT as error:
                # A caller's client may have made attempts of its own, of which we see only the last.
                unanswered |= not (self._owns_client and isinstance(error, _NEVER_SENT))
                raise

        try:
            return self._retry("write", key, send)
        except PagestoreError as error:
            if unanswered:
                raise UnansweredError(str(error)) from None
            raise

    def objects(self, start: str) -> Iterator[Listed]:
        """Each object whose key begins with `start` and has no further slash."""
        request: dict[str, Any] = {"Bucket": self._name, "Prefix": self._prefix + start, "Delimiter": "/"}
        while True:
            page = self._retry("list", start, lambda: self._connect().list_objects_v2(**request))
            for item in page.get("Contents", ()):
                yield Listed(item["Key"].removeprefix(self._prefix), item["Size"], item.get("ETag", ""))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        """Delete the objects. Return those that stayed, each with the server's reason."""
        refused: dict[str, str] = {}
        for at in range(0, len(keys), _KEYS_PER_DELETE):
            batch = keys[at : at + _KEYS_PER_DELETE]
            failed: dict[str, str] = {}
            for attempt in range(_ATTEMPTS_TO_CONNECT):
                back_off(attempt)
                failed = {key: code for key, code in failed.items() if code not in _TRY_AGAIN}
                failed |= self._retry("delete", batch[0], partial(self._delete, batch))
                batch = [key for key, code in failed.items() if code in _TRY_AGAIN]
                if not batch:
                    break
            refused |= failed
        return refused

    def drop_connections(self) -> None:
        """For a forked child, which must not speak on its parent's sockets."""
        if self._owns_client:
            self._client = None
        elif self._client is not None:
            self._client.close()  # It stays usable, and connects anew.

    def close(self) -> None:
        self._closed = True
        if self._owns_client and self._client is not None:
            self._client.close()

    def check_open(self) -> None:
        refuse_inside_a_busy_handler()
        if self._closed:
            raise UsageError(f"the store {self.location!r} is closed; open it again")

    def _connect(self) -> "S3Client":
        self.check_open()
        if self._client is None:
            try:
                self._client = new_client()
            except ValueError as error:
                raise BackendError(f"cannot connect to {self.location}: {error}; check the AWS settings") from None
        return self._client

    def _get(self, key: str, **options: Any) -> Stored | None:
        try:
            reply = self._connect().get_object(Bucket=self._name, Key=self._prefix + key, **options)
        except exceptions.ClientError as error:
            if _code(error) == "NoSuchKey":
                return None
            if _code(error) == "InvalidRange":
                return Stored(b"", "")
            raise
        if not options and reply["ContentLength"] > _MAX_RECORD_BYTES:
            reply["Body"].close()
            raise FormatError(f"{self.location}/{key} is too large to be pagestore's; choose another prefix")
        return Stored(reply["Body"].read(), reply["ETag"])

    def _put(self, key: str, body: bytes, **condition: Any) -> str:
        return self._connect().put_object(Bucket=self._name, Key=self._prefix + key, Body=body, **condition)["ETag"]

    def _delete(self, keys: Sequence[str]) -> dict[str, str]:
        reply = self._connect().delete_objects(
            Bucket=self._name, Delete={"Objects": [{"Key": self._prefix + key} for key in keys], "Quiet": True}
        )
        return {error["Key"].removeprefix(self._prefix): error["Code"] for error in reply.get("Errors", ())}

    def _retry(self, verb: str, key: str, request: Callable[[], Result]) -> Result:
        attempt = 0
        while True:
            try:
                return request()
            except (exceptions.ClientError, exceptions.BotoCoreError) as error:
                attempt += 1
                if attempt >= _attempts_for(error):
                    raise self._explain(error, f"cannot {verb} {self.location}/{key}", attempt) from None
            back_off(attempt)

    def _explain(self, error: Exception, failure: str, attempts: int) -> PagestoreError:
        code, status = (_code(error), _status(error)) if isinstance(error, exceptions.ClientError) else ("", 0)
        if code == "NoSuchBucket":
            return NotFoundError(f"there is no bucket {self._name!r}; create it, or check the name and the endpoint")
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            cause = "no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        elif code in _BAD_CREDENTIALS:
            cause = f"the server rejects the credentials ({code}); renew or correct them"
        elif code == "InvalidObjectState":
            cause = "the object is archived; restore it, and keep archiving lifecycle rules away from the store"
        elif status == 403:
            cause = (
                "access is denied; reading a store takes s3:GetObject and s3:ListBucket, "
                "writing also s3:PutObject, and gc also s3:DeleteObject"
            )
        elif status == 501:
            cause = f"the server lacks a feature ({error}); use one that has conditional writes, such as MinIO"
        elif attempts > 1:
            cause = f"{attempts} attempts failed ({error}); check the endpoint and the network, and try again"
        else:
            cause = f"{error}; check the AWS settings"
        return BackendError(f"{failure}: {cause}")


def new_client() -> "S3Client":
    """A client from the standard AWS settings. It never retries, so that we know what may have been applied."""
    session = botocore.session.get_session()
    session.register_component("data_loader", _service_models())
    config = Config(
        max_pool_connections=2 * _CONNECTIONS,
        retries={"total_max_attempts": 1},
        connect_timeout=10,
        s3={"payload_signing_enabled": False},  # Uploads carry a CRC, and SHA-256 would cost more than encoding.
    )
    client = cast("S3Client", session.create_client("s3", config=config))
    # Waiting for "100 Continue" adds a round trip to every PUT.
    client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
    return client


def back_off(attempt: int) -> None:
    """Wait before a repeated attempt, the first being number 0."""
    if attempt:
        time.sleep(min(0.025 * 2**attempt, 5) * _jitter.uniform(0.5, 1))


def in_background(request: Callable[[], Result]) -> Future[Result]:
    """Start a request, which must not wait for another one."""
    return start_work(_pool(), request)


def in_parallel(request: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [future.result() for future in [in_background(partial(request, item)) for item in items]]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_CONNECTIONS, "pagestore-s3")


os.register_at_fork(after_in_child=_pool.cache_clear)


@cache
def _service_models() -> Loader:
    """Shared by all sessions, since parsing the models is most of what a new client costs."""
    return create_loader()


def _attempts_for(error: Exception) -> int:
    if isinstance(error, exceptions.ClientError):
        passing = _code(error) in _TRY_AGAIN or _status(error) in (408, 409, 429, 500, 502, 503, 504)
        return _ATTEMPTS if passing else 1
    if isinstance(error, (*_NEVER_SENT, exceptions.SSLError)):
        return _ATTEMPTS_TO_CONNECT
    return _ATTEMPTS if isinstance(error, _CUT) else 1


def _code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
