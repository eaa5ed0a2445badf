"""The ways in which servers, networks and credentials differ from the plain case."""

import io
import json
import pickle
import ssl
from types import SimpleNamespace

import pytest
import urllib3
from botocore.exceptions import EndpointConnectionError

import pagestore
from pagestore.backends.objects import heads
from pagestore.errors import BackendError, ConflictError, PagestoreError, UsageError
from pagestore.support import backoff
from tests import servers
from tests.backends.s3.fake import LOCATION, FakeClient, refusal
from tests.backends.s3.pages import collect, commit, noise, restore, whole

DOWN = EndpointConnectionError(endpoint_url="fake")


def work(bucket, hook):
    backend = bucket.open(hook)
    old = commit(backend, "run/a", whole(noise(0)))
    commit(backend, "run/a", whole(noise(1)))
    with pytest.raises(ConflictError):
        commit(bucket.open(hook), old, whole(noise(2)))
    commit(backend, "tag/t", whole(b"tag"))
    collect(backend)
    assert [head.name for head in backend.heads("run/")] == ["run/a"]
    assert restore(bucket.open(hook), "run/a") == [noise(0), noise(1)]


def test_ceph_which_wants_an_etag_without_quotes(bucket):
    def ceph(request, send):
        if etag := request.options.get("IfMatch"):
            request.options["IfMatch"] = f'"{etag}"'
        return send()

    work(bucket, ceph)


def test_a_server_that_refuses_every_etag_is_found_out_at_once(bucket):
    def hook(request, send):
        if "IfMatch" in request.options:
            raise refusal(412, "PreconditionFailed")
        return send()

    with pytest.raises(BackendError, match="whose condition holds"):
        bucket.open(hook)


def test_s3_express_which_lists_only_whole_folders(bucket):
    def express(request, send):
        if request.verb == "LIST" and not request.options["Prefix"].endswith("/"):
            raise refusal(400, "InvalidRequest")
        return send()

    work(bucket, express)


def test_a_server_that_ignores_ranges(bucket, small_packs):
    def hook(request, send):
        request.options.pop("Range", None)
        return send() | {"ResponseMetadata": {"HTTPStatusCode": 200}}

    work(bucket, hook)


@pytest.mark.parametrize(
    "error", [urllib3.exceptions.SSLError("bad record mac"), ssl.SSLError(), refusal(400, "ThrottlingException")]
)
def test_tls_faults_and_throttling_are_retried(bucket, error):
    class Cut(io.BytesIO):
        def read(self):
            raise error

    seen = set()

    def hook(request, send):
        is_first = repr(request) not in seen
        seen.add(repr(request))
        return send() | ({"Body": Cut()} if is_first else {})

    work(bucket, hook)


@pytest.mark.parametrize(
    ("setting", "outage", "survives"), [(None, 280, True), (None, 320, False), ("900", 880, True), ("0", 1, False)]
)
def test_a_store_that_has_worked_waits_for_its_server(bucket, monkeypatch, setting, outage, survives):
    def hook(request, send):
        if sum(waited) < outage:
            raise DOWN
        return send()

    waited = []
    monkeypatch.setattr(backoff, "sleep", waited.append)
    if setting:
        monkeypatch.setenv("PAGESTORE_S3_WAIT_SECONDS", setting)
    backend = bucket.open()
    head = commit(backend, "run/a", whole(b"first"))
    backend.client.hook = hook
    if survives:
        commit(backend, head, whole(b"second"))
    else:
        with pytest.raises(BackendError, match="PAGESTORE_S3_WAIT_SECONDS"):
            commit(backend, head, whole(b"second"))
        waited.clear()
        with pytest.raises(BackendError):
            backend.head("run/a")
        assert sum(waited) < 1
    waited.clear()
    with pytest.raises(BackendError, match="check the endpoint"):
        bucket.open(hook)
    assert sum(waited) < 1


def test_a_malformed_wait_is_refused(bucket, monkeypatch):
    monkeypatch.setenv("PAGESTORE_S3_WAIT_SECONDS", "5m")
    with pytest.raises(UsageError, match="whole number of seconds"):
        bucket.open()


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (refusal(403, "QuotaExceeded"), "raise the quota"),
        (refusal(403, "RequestTimeTooSkewed"), "clock"),
        (refusal(403, "AccessDenied", message="not authorized to perform: kms:GenerateDataKey"), "KMS key"),
        (refusal(403, "AccountProblem"), "those who run the server"),
        (refusal(411, "MissingContentLength"), "when_required"),
        (RuntimeError("Credentials were refreshed, but the refreshed credentials are still expired."), "renew"),
    ],
)
def test_a_refusal_gives_the_servers_words_and_the_cure(bucket, error, cure):
    def hook(request, send):
        raise error

    with pytest.raises(BackendError, match=cure) as raised:
        bucket.open(hook)
    assert "s3:GetObject" not in str(raised.value)
    assert all(words in str(raised.value) for words in getattr(error, "response", {}).get("Error", {}).values())


def test_credentials_that_are_renewed_in_their_file_are_read_again(tmp_path, monkeypatch):
    def issue(key):
        file.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n")

    def refuse(environ):
        return any(key in environ.get("HTTP_AUTHORIZATION", "") for key in expired) and "ExpiredToken"

    file, expired = tmp_path / "credentials", []
    with servers.moto_server(refuse) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        issue("FIRST")
        run = pagestore.open(f"s3://{servers.BUCKET}/renewed").run("a")
        run.save(1)
        expired.append("FIRST")
        with pytest.raises(BackendError, match=r"ExpiredToken.*renew"):
            run.save(2)
        issue("SECOND")
        assert run.save(2).load() == 2


def test_a_public_bucket_on_minio_is_read_without_credentials(new_location, monkeypatch):
    private, client = new_location("minio"), servers.s3_client(None)
    client.create_bucket(Bucket="public")
    everyone = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    everyone["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
    client.put_bucket_policy(Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [everyone]}))
    pagestore.open("s3://public/runs").run("a").save(1)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    store = pagestore.open("s3://public/runs")
    for refused in (lambda: store.run("a").save(2), lambda: pagestore.open(private)):
        assert (store.runs(), store.run("a").load()) == (["a"], 1)
        with pytest.raises(BackendError, match="no AWS credentials"):
            refused()


def test_a_pickled_store_reaches_the_server_of_its_client(moto_endpoint, bucket):
    store = pagestore.open(f"s3://{servers.BUCKET}/pickled", client=servers.s3_client(moto_endpoint))
    store.run("a").save(1)
    pickled = pickle.dumps(store)
    assert servers.AWS_SETTINGS["AWS_SECRET_ACCESS_KEY"].encode() not in pickled
    assert pickle.loads(pickle.dumps(pickle.loads(pickled))).run("a").load() == 1
    with pytest.raises(UsageError, match="each worker"):
        pickle.dumps(pagestore.open(LOCATION, client=FakeClient(bucket)))


def test_a_404_whose_body_is_cut_is_asked_again(bucket):
    backend = bucket.open()

    def cut():
        raise refusal(404, "404")

    backend.client.before("GET", "heads/", cut)
    assert backend.head("run/a").value is None


@pytest.mark.parametrize(("seconds_between", "most_lost"), [(0, 31), (20, 1), (31, 0)])
def test_a_deletion_is_noticed_on_a_server_that_swaps_missing_keys(bucket, monkeypatch, seconds_between, most_lost):
    def like_minio(request, send):
        if request.options.get("Key") not in bucket.objects:
            request.options.pop("IfMatch", None)
        return send()

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(heads, "time", clock)
    backend = bucket.open(like_minio)
    head = commit(backend, "run/a", whole(b"first"))
    bucket.objects.clear()
    with pytest.raises(PagestoreError, match="deleted"):
        for step in range(most_lost + 1):
            clock.now += seconds_between
            head = commit(backend, head, whole(b"%d" % step))
