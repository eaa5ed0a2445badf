"""What S3 and the network can do to a request, and what the caller is then told."""

import io

import pytest
from botocore.exceptions import EndpointConnectionError, ReadTimeoutError, ResponseStreamingError

from pagestore.backends import open_backend
from pagestore.backends.objects import layout
from pagestore.backends.objects.s3 import new_client
from pagestore.errors import BackendError, CommitUnknownError, ConflictError, FormatError, NotFoundError, UsageError
from pagestore.pages.reader import PageReader
from tests.backends.s3.fake import refusal
from tests.backends.s3.pages import collect, commit, fork, noise, restore, retain, whole

TIMEOUT = ReadTimeoutError(endpoint_url="fake")


def open_location(location, **options):
    return open_backend(location, **{"create": True, "readonly": False, "single_host": False, "client": None} | options)


def failing(error, verb, start):
    def hook(request, send):
        if request.is_(verb, start):
            raise error
        return send()

    return hook


@pytest.mark.parametrize(
    ("error", "applied"),
    [
        (refusal(503, "SlowDown"), False),
        (refusal(409, "ConditionalRequestConflict"), False),
        (refusal(500, "InternalError"), False),
        (refusal(500, "InternalError"), True),
        (TIMEOUT, False),
        (TIMEOUT, True),
    ],
)
def test_every_request_may_fail_twice(bucket, small_packs, error, applied):
    failures = {}

    def hook(request, send):
        identity = repr(request)
        failures[identity] = failures.get(identity, 0) + 1
        if failures[identity] % 3 == 0:
            return send()
        if applied:
            send()
        raise error

    bucket.page_size = 1
    backend = bucket.open(hook)
    head = commit(backend, commit(backend, "run/a", whole(noise(0))), *(whole(noise(seed)) for seed in range(1, 9)))
    assert head.revision == 2
    fork(backend, head, "run/b")
    retain(backend, "run/a", None)
    retain(backend, "run/b", head.roots[:2])
    assert collect(backend).deleted_pages == 8
    assert restore(backend, "run/b") == [noise(0), noise(1)]


def test_a_body_that_is_cut_is_fetched_again(bucket, small_packs):
    class Cut(io.BytesIO):
        def read(self):
            raise ResponseStreamingError(error="reset")

    commit(bucket.open(), "run/a", whole(noise(0)))
    seen = set()

    def hook(request, send):
        first = repr(request) not in seen
        seen.add(repr(request))
        return send() | ({"Body": Cut()} if first else {})

    assert restore(bucket.open(hook), "run/a") == [noise(0)]


@pytest.mark.parametrize(
    ("applied", "followers", "outcome"),
    [(True, 0, None), (True, 5, None), (False, 5, ConflictError), (True, 40, CommitUnknownError)],
)
def test_a_lost_reply_is_settled_by_the_commit_ids(bucket, applied, followers, outcome):
    backend, other = bucket.open(), bucket.open()
    head = commit(backend, "run/a", whole(b"first"))

    def resent_by_botocore(request, send):
        if not request.is_("PUT", "heads/"):
            return send()
        backend.client.hook = None
        if applied:
            send()
        for step in range(followers):
            commit(other, "run/a", whole(b"%d" % step))
        raise refusal(412, "PreconditionFailed", retries=1)

    backend.client.hook = resent_by_botocore
    if outcome:
        with pytest.raises(outcome):
            commit(backend, head, whole(b"mine"))
    else:
        mine = commit(backend, head, whole(b"mine"))
        assert mine.revision == 2
        if followers:
            with pytest.raises(ConflictError):
                commit(backend, mine, whole(b"next"))
    assert restore(other, "run/a").count(b"mine") == applied


@pytest.mark.parametrize(
    ("error", "start", "outcome"),
    [
        (TIMEOUT, "heads/", CommitUnknownError),
        (TIMEOUT, "packs/", BackendError),
        (refusal(503, "SlowDown"), "heads/", BackendError),
        (refusal(403, "AccessDenied"), "heads/", BackendError),
    ],
)
def test_a_commit_is_unknown_only_if_it_could_still_land(bucket, error, start, outcome):
    backend = bucket.open()
    head = commit(backend, "run/a", whole(b"first"))
    backend.client.hook = failing(error, "PUT", start)
    with pytest.raises(outcome):
        commit(backend, head, whole(b"second"))
    backend.client.hook = None
    commit(backend, head, whole(b"third"))
    assert restore(backend, "run/a") == [b"first", b"third"]


def test_a_failed_upload_fails_a_large_commit_and_leaves_nothing_pinned(bucket, small_packs):
    backend = bucket.open()
    head = commit(backend, "run/a", whole(b"first"))

    def hook(request, send):
        if request.key.endswith("-1.pack"):
            raise refusal(403, "AccessDenied")
        return send()

    backend.client.hook = hook
    with pytest.raises(BackendError, match="denied"):
        commit(backend, head, *(whole(noise(seed)) for seed in range(20)))
    assert collect(bucket.open()).pending_bytes == 0
    assert bucket.size() < 2048
    assert restore(backend, "run/a") == [b"first"]


@pytest.mark.parametrize("start", ["format", "heads/", "packs/"])
@pytest.mark.parametrize(
    ("code", "words"), [("AccessDenied", "denied"), ("InvalidObjectState", "archived"), ("ExpiredToken", "credentials")]
)
def test_a_refused_read_is_never_taken_for_absence(bucket, start, code, words):
    commit(bucket.open(), "run/a", whole(b"page"))
    before = bucket.packs()
    for use in (lambda backend: restore(backend, "run/a"), collect):
        with pytest.raises(BackendError, match=words):
            use(bucket.open(failing(refusal(403, code), "GET", start)))
    assert bucket.packs() == before


def test_reading_and_a_dry_run_write_nothing(bucket):
    commit(bucket.open(), "run/a", whole(b"page"))
    backend = bucket.open()
    assert PageReader(backend.source()).read(backend.heads()[0].roots[0]).body == b"page"
    assert restore(backend, "run/a") == [b"page"]
    assert collect(backend, dry_run=True).live_pages == 1
    assert set(backend.client.counts()) == {"GET", "LIST"}
    with pytest.raises(UsageError, match="read-only"):
        commit(bucket.open(readonly=True), "run/a", whole(b"more"))


@pytest.mark.parametrize("header", ["IfMatch", "IfNoneMatch"])
def test_a_server_that_ignores_a_condition_is_refused(bucket, header):
    def hook(request, send):
        request.options.pop(header, None)
        return send()

    with pytest.raises(BackendError, match="ignores conditional writes"):
        bucket.open(hook)
    commit(bucket.open(), "run/a", whole(b"page"))
    before = dict(bucket.objects)
    backend = bucket.open(hook)
    for write in (
        lambda: commit(backend, "run/a", whole(b"more")),
        lambda: commit(backend, "run/b", whole(noise(0, 9 << 20))),
        lambda: collect(backend),
        lambda: backend.record_damage(backend.head("run/a"), [bytes(32)]),
    ):
        with pytest.raises(BackendError, match="ignores conditional writes"):
            write()
    assert bucket.objects == before
    assert restore(backend, "run/a") == [b"page"]


def test_a_missing_store_bucket_or_credential_is_named(new_location, monkeypatch):
    location = new_location("moto")
    with pytest.raises(NotFoundError, match="no store"):
        open_location(location, create=False)
    with pytest.raises(NotFoundError, match="no bucket 'absent'"):
        open_location("s3://absent/store")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(BackendError, match="no AWS credentials"):
        open_location(location)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(BackendError, match="absent"):
        open_location(location)


def test_a_wrong_secret_is_named(new_location, monkeypatch):
    location = new_location("minio")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the secret")
    with pytest.raises(BackendError, match="rejects the credentials"):
        open_location(location)


def test_an_endpoint_that_is_down_is_named(bucket):
    with pytest.raises(BackendError, match="check the endpoint"):
        bucket.open(failing(EndpointConnectionError(endpoint_url="fake"), "GET", ""))


def test_a_put_takes_one_round_trip_and_carries_a_checksum(new_location):
    location, client, headers = new_location("moto"), new_client(), []
    client.meta.events.register("before-send.s3.PutObject", lambda request, **_: headers.append(request.headers))
    open_location(location, client=client)
    assert headers
    assert all("Expect" not in sent and "x-amz-checksum-crc32" in sent for sent in headers)


@pytest.mark.parametrize("location", ["s3://", "s3:///x", "s3://a//b", "s3://a/../b", "s3://key:secret@a", "s3://a/\0"])
def test_a_malformed_location_is_refused(location):
    with pytest.raises(UsageError, match="not an S3 location"):
        open_location(location)


@pytest.mark.parametrize("setting", ["", "1", "-5", "1GB"])
def test_a_malformed_cache_size_is_refused(bucket, monkeypatch, setting):
    monkeypatch.setenv("PAGESTORE_S3_CACHE_MIB", setting)
    with pytest.raises(UsageError, match="PAGESTORE_S3_CACHE_MIB"):
        bucket.open()


@pytest.mark.parametrize("key", ["store/format", "store/epoch"])
def test_a_strangers_object_is_not_overwritten_to_make_a_store(bucket, key):
    bucket.objects[key] = b"someone else's"
    with pytest.raises(FormatError):
        bucket.open()
    assert bucket.objects == {key: b"someone else's"}


def test_a_head_is_decoded_strictly(bucket):
    backend = bucket.open()
    commit(backend, "run/a", whole(b"page"))
    key = layout.head_key("run/a")
    stored = bucket.objects[f"store/{key}"]
    longer = bytes([stored[16] + 1]) + stored[17:] + b"\0"  # one more field
    for body in (b"", stored[:-1], stored[:40] + b"?" + stored[41:], layout.digest(key.encode() + longer) + longer):
        bucket.objects[f"store/{key}"] = body
        with pytest.raises(FormatError):
            backend.head("run/a")
        with pytest.raises(FormatError):
            collect(backend)
    assert bucket.packs()
