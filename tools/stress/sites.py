"""Throwaway stores on each backend, and the low limits that make a small store behave like a large one."""

import os
import secrets
import shutil
import subprocess
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import pagestore
from pagestore.backends.mounts import SHARED
from pagestore.pages.codecs import CODECS
from pagestore.pages.form import Header
from pagestore.pages.graph import Walk
from pagestore.store import backend_of
from tests import damage, servers
from tests.backends.s3 import fake
from tools.stress.ranks import require_ranked

BACKENDS = ("memory", "lmdb", "folder", "mounts", "fake-s3", "moto", "minio")

_DEEP_RANK = 48
_LOCAL_BATCH = "backends.local.transaction._BATCH_BYTES"
_LOW_LIMITS = {
    "trees.arrays.PAGE_BYTES": 16 << 10,
    "trees.writer.PAGE_BYTES": 16 << 10,
    "history.log._FANOUT": 3,
    "history.segments._PER_SEGMENT": 3,
    "history.key_index._IN_HEAD": 3,
    "history.key_index._PER_PAGE": 8,
    "pages.bulk._BATCH_BYTES": 96 << 10,
    "history.writing.upkeep._LEAST_BYTES": 64 << 10,
    _LOCAL_BATCH: 24 << 10,
    "backends.local.collector._SCANNED_PER_BATCH": 32,
    "backends.local.collector._SLABS_PER_BATCH": 2,
    "backends.local.collector._REENCODED_PER_BATCH": 2,
    "backends.objects.packs.PACK_BYTES": 64 << 10,
    "backends.objects.transaction.PACK_BYTES": 64 << 10,
    "backends.objects.compaction.PACK_BYTES": 64 << 10,
    "backends.objects.transaction._INLINE_COMMIT_BYTES": 2048,
    "backends.objects.catalog.BLOCK_BYTES": 4096,
}


@contextmanager
def low_limits() -> Iterator[None]:
    """Small pages, nodes, batches and packs, so that a few commits reach the code that large stores use."""
    with ExitStack() as stack:
        for name, value in _LOW_LIMITS.items():
            stack.enter_context(mock.patch(f"pagestore.{name}", value))
        yield


def commits_in_one_batch(wanted: bool) -> AbstractContextManager[object]:
    """Under the low limits a local commit stores its pages at once, which hides the faults of those that wait."""
    return mock.patch(f"pagestore.{_LOCAL_BATCH}", 12 << 20) if wanted else nullcontext()


@dataclass(frozen=True)
class Site:
    """The place of one store."""

    location: str
    bucket: fake.FakeBucket | None = None
    shared: bool = False
    mounts: tuple[str, ...] = ()  # other paths to a shared folder, of which each handle takes one by lot

    @property
    def is_s3(self) -> bool:
        return self.location.startswith("s3://")

    @property
    def has_packs(self) -> bool:
        return self.is_s3 or self.shared

    def open(self, **options: Any) -> pagestore.Store:
        if self.bucket:
            options.setdefault("client", fake.FakeClient(self.bucket))
        if self.mounts:
            return pagestore.open(secrets.choice(self.mounts), **options)
        return pagestore.open(self.location, shared=self.shared or None, **options)

    def contents(self) -> dict[str, bytes]:
        """Each object of a bucket or file of a shared folder, by its key within the store."""
        if self.shared:
            root = Path(self.location, SHARED)
            return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        keys = {key: key.removeprefix(self._prefix) for key in self._objects("")}
        if self.bucket:
            return {within: self.bucket.objects[key] for key, within in keys.items()}
        return {within: _s3().get_object(Bucket=servers.BUCKET, Key=key)["Body"].read() for key, within in keys.items()}

    def filled(self, contents: dict[str, bytes]) -> "Site":
        """This new site, once it has been given the `contents` of another."""
        if self.shared:
            shutil.rmtree(self.location, ignore_errors=True)  # An empty store may have been made there.
        for key, body in contents.items():
            if self.shared:
                (path := Path(self.location, SHARED, key)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(body)
            elif self.bucket:
                self.bucket.objects[self._prefix + key] = body
            else:
                _s3().put_object(Bucket=servers.BUCKET, Key=self._prefix + key, Body=body)
        return self

    def copied(self) -> "Site":
        """Another bucket in memory with the same objects."""
        return fake_site().filled(self.contents())

    def require_nothing_left(self, store: pagestore.Store) -> None:
        """Delete every run and tag, collect, and look at what the backend still holds."""
        for name in store.runs():
            store.delete_run(name)
        for name in store.tags():
            store.delete_tag(name)
        for head in store.gc().pending_heads:  # A first commit that was killed has no run to be listed as.
            kind, _, name = head.partition("/")
            (store.delete_run if kind == "run" else store.delete_tag)(name)
            store.gc()
        left = self._objects("packs/") if self.has_packs else damage.stored_pages(store)
        assert not left, f"an empty store still holds {sorted(left)[:3]}, of {len(left)}"

    def real_bytes(self) -> int:
        """What the filesystem or the bucket says that the store takes."""
        if self.is_s3:
            return sum(self._objects("").values())
        total = 0
        for path in Path(self.location).rglob("*"):
            with suppress(FileNotFoundError):  # A compaction has just renamed it.
                total += path.stat().st_blocks * 512
        return total

    @property
    def _prefix(self) -> str:
        return f"{self.location.rpartition('/')[2]}/"

    def _objects(self, folder: str) -> dict[str, int]:
        if self.shared:
            return {path.name: path.stat().st_size for path in Path(self.location, SHARED, folder).iterdir()}
        prefix = self._prefix + folder
        if self.bucket:
            return {key: len(body) for key, body in self.bucket.objects.items() if key.startswith(prefix)}
        replies = _s3().get_paginator("list_objects_v2").paginate(Bucket=servers.BUCKET, Prefix=prefix)
        return {item["Key"]: item["Size"] for reply in replies for item in reply.get("Contents", ())}


NewSite = Callable[[], Site]


def _s3() -> Any:
    return _client_of(os.environ["AWS_ENDPOINT_URL"], os.getpid())


@cache
def _client_of(endpoint: str, process: int) -> Any:
    """A client is slow to make, and its connections must not be shared with a child."""
    return servers.s3_client(endpoint)


def fake_site() -> Site:
    return Site(fake.LOCATION, fake.FakeBucket())


@contextmanager
def sites(backend: str) -> Iterator[NewSite]:
    """Start the backend's server, if it has one, and yield a maker of fresh sites on it."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pagestore-stress-"))
        if backend in ("moto", "minio"):
            stack.enter_context(mock.patch.dict("os.environ"))
            servers.isolate_from_aws()
            endpoint = stack.enter_context(servers.moto_server() if backend == "moto" else servers.minio_server(folder))
            stack.enter_context(mock.patch.dict("os.environ", AWS_ENDPOINT_URL=endpoint))
            yield lambda: Site(f"s3://{servers.BUCKET}/{uuid.uuid4().hex}")
        elif backend == "mounts":
            paths = [stack.enter_context(_caching_mount(f"{folder}/server", f"{folder}/{host}")) for host in "ab"]

            def on_both() -> Site:
                name = f"{uuid.uuid4().hex}.pages"
                return Site(f"{folder}/server/{name}", shared=True, mounts=tuple(f"{path}/{name}" for path in paths))

            yield on_both
        elif backend in ("lmdb", "folder"):
            yield lambda: Site(f"{folder}/{uuid.uuid4().hex}.pages", shared=backend == "folder")
        else:
            yield fake_site if backend == "fake-s3" else lambda: Site("memory://")


@contextmanager
def _caching_mount(source: str, target: str) -> Iterator[str]:
    """A view of `source` that keeps names, their absence, attributes and bytes for 30 seconds, as NFS clients do."""
    for folder in (source, target):
        Path(folder).mkdir(exist_ok=True)
    caching = "entry_timeout=30,negative_timeout=30,attr_timeout=30,kernel_cache"
    subprocess.run(["bindfs", "--no-allow-other", "-o", caching, source, target], check=True)
    try:
        yield target
    finally:
        subprocess.run(["fusermount", "-u", "-z", target], check=True)


def reached_headers(store: pagestore.Store) -> dict[bytes, Header]:
    """The header of each page that a head keeps, on any backend."""
    headers: dict[bytes, Header] = {}
    for head in backend_of(store).heads():
        headers.update(Walk(backend_of(store).source(head)).visit(head.roots))
    return headers


def form_kinds(store: pagestore.Store) -> Counter[str]:
    """How many pages have each kind of stored form, to show what a scenario has exercised."""
    headers = reached_headers(store)
    kinds = Counter(f"{CODECS[header.codec].name} forms" for header in headers.values())
    for header in headers.values():
        if header.rank >= _DEEP_RANK:
            kinds["deep forms"] += 1
        if len(header.bases) == 2:
            kinds["two-base forms"] += 1
        elif header.bases and 0 < headers[header.bases[0]].age < header.age - 1:
            kinds["skip-back forms"] += 1
    return kinds


def require_sound(store: pagestore.Store) -> None:
    report = store.verify()
    assert report.ok, f"verify found {report.faults[:2]} {report.problems[:2]}"
    for head in backend_of(store).heads():
        require_ranked(store, head.name)
