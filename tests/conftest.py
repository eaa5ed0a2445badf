"""Fixtures for the whole suite: a fresh store on every backend, and AWS settings that reach loopback only."""

import os
import shutil
import uuid

import pytest

import pagestore
from tests import servers

DURABLE_BACKENDS = ["lmdb", "folder", "minio"]


def pytest_configure():
    servers.isolate_from_aws()


@pytest.fixture(scope="session")
def moto_endpoint():
    with servers.moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio_endpoint(tmp_path_factory):
    if shutil.which("minio") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("minio is not on the PATH")
    folder = tmp_path_factory.mktemp("minio")
    with servers.minio_server(folder) as endpoint:
        yield endpoint
    shutil.rmtree(folder)


@pytest.fixture
def new_location(request, tmp_path, monkeypatch):
    """Makes a fresh location on the named backend. One test can use only one of the two S3 servers."""

    def make(backend):
        if backend == "memory":
            return "memory://"
        if backend in ("lmdb", "folder"):
            path = str(tmp_path / f"{uuid.uuid4().hex[:8]}.pages")
            if backend == "folder":
                pagestore.open(path, shared=True).close()  # So that any process can open it by its path alone.
            return path
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue(f"{backend}_endpoint"))
        return f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"

    return make


@pytest.fixture(params=["memory", *DURABLE_BACKENDS])
def location(request, new_location):
    """Where no run is yet, on each backend in turn."""
    return new_location(request.param)


@pytest.fixture(params=DURABLE_BACKENDS)
def durable_location(request, new_location):
    """The same, on the backends that can be opened again and from other processes."""
    return new_location(request.param)


@pytest.fixture
def store(location):
    with pagestore.open(location) as opened:
        yield opened


@pytest.fixture
def local_store(new_location):
    with pagestore.open(new_location("lmdb")) as opened:
        yield opened
