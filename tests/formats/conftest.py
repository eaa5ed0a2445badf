"""Puts checked-in stores where they can be opened."""

import random
import shutil
from pathlib import Path

import pytest

import pagestore
from tests.backends.s3 import fake


@pytest.fixture
def open_copy(tmp_path):
    """Opens a copy of a local store, a shared folder or a bucket's objects, or a new store with a packed file in it."""
    opened, streams = [], random.getstate()

    def open_copy(source, **options):
        location = tmp_path / f"store-{len(opened)}"
        if source.name == "s3":
            location, bucket = fake.LOCATION, fake.FakeBucket()
            for path in filter(Path.is_file, source.rglob("*")):
                bucket.objects[f"{location.rpartition('/')[2]}/{path.relative_to(source)}"] = path.read_bytes()
            options["client"] = fake.FakeClient(bucket)
        elif source.is_dir():
            shutil.copytree(source, location)
        opened.append(pagestore.open(location, create=source.is_file(), **options))
        if source.is_file():
            opened[-1].unpack(source)
        return opened[-1]

    yield open_copy
    for store in opened:
        store.close()
    random.setstate(streams)
