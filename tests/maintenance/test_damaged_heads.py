"""One bad head is noticed, stops the collector, leaves the other runs working, and can be cleared."""

import contextlib

import pytest

import pagestore
from pagestore import FormatError
from pagestore.backends.local.table import HEAD
from pagestore.backends.objects import layout
from pagestore.store import backend_of
from tests.backends.s3 import fake


class Site:
    def __init__(self, kind, folder):
        self.bucket = fake.FakeBucket() if kind == "s3" else None
        self.location = fake.LOCATION if self.bucket else folder

    def open(self):
        return pagestore.open(self.location, client=self.bucket and fake.FakeClient(self.bucket))

    def flip(self, name, *places):
        """Flip one bit at each of these places of the head's record."""

        def flipped(record):
            return bytes(byte ^ (at in places) for at, byte in enumerate(record))

        if self.bucket:
            key = "store/" + layout.head_key(name)
            self.bucket.objects[key] = flipped(self.bucket.objects[key])
        else:
            with self.open() as store, backend_of(store)._database.write() as table:
                table.put(HEAD + name.encode(), flipped(bytes(table.get(HEAD + name.encode()))))


@pytest.fixture(params=["local", "s3"])
def site(request, tmp_path):
    site = Site(request.param, tmp_path / "s")
    with site.open() as store:
        store.run("other é").save("precious")
        run = store.run("healthy")
        run.set_retention(keep_last=2)
        for step in range(5):
            run.save(step)
            if step == 1:
                run.tag("victim")
    return site


@pytest.mark.parametrize("places", [[30], [20, 30]], ids=["one bit", "two bits"])
def test_a_damaged_tag(site, places):
    site.flip("tag/victim", *places)
    with site.open() as store, pagestore.open("memory://") as target:
        store.run("healthy").save(5)
        assert [checkpoint.step for checkpoint in store.run("healthy").checkpoints()] == [1, 4, 5]
        assert store.copy_to(target, ["healthy"]).unreadable_tags == ["victim"]
        with pytest.raises(FormatError, match="all that is sound"):
            store.copy_to(target)
        assert target.runs() == ["healthy", "other é"]
        with pytest.raises(FormatError, match=r"tag/victim.*salvage"):
            store.gc()
        assert not store.verify().ok
        report = store.salvage()
        assert report.after.ok
        restored = len(places) == 1
        assert (report.restored, [loss.name for loss in report.losses]) == (
            (["tag/victim"], []) if restored else ([], ["victim"])
        )
        store.gc()
        assert [tagged.load() for tagged in store.tags().values()] == [1] * restored


@pytest.mark.parametrize("places", [[30], [20, 30]], ids=["one bit", "two bits"])
def test_a_damaged_run_can_be_deleted_and_brought_back_from_a_copy(site, places):
    backup = pagestore.open("memory://")
    with site.open() as store:
        store.copy_to(backup)
        stale = store.run("other é")
        site.flip("run/other é", *places)
        with pytest.raises(FormatError, match="fails its checksum"):
            store.run("other é")
        store.delete_run("other é")
        assert store.runs() == ["healthy"]
        backup.copy_to(store)
        with pytest.raises(pagestore.ConflictError):
            stale.save("over it")
        store.gc()
        assert store.run("other é").load() == "precious"


@pytest.mark.parametrize("at", [0, 2, 5, 11], ids="in byte {} of its key".format)
@pytest.mark.parametrize("bit", [0, 7])
def test_a_run_whose_key_is_damaged_is_not_taken_for_a_new_one(tmp_path, at, bit):
    with pagestore.open(tmp_path) as store:
        store.run("the-run").save("precious")
    data, key = tmp_path / "pages.lmdb", bytearray(b"hrun/the-run")
    key[at] ^= 1 << bit
    data.write_bytes(data.read_bytes().replace(b"hrun/the-run", key))
    with pagestore.open(tmp_path) as store:
        for use in (store.gc, store.runs, lambda: store.run("the-run").resume(lambda: "a fresh start")):
            with pytest.raises(FormatError):
                use()
        assert not store.verify().ok
    with pagestore.open(tmp_path) as store, contextlib.suppress(FormatError):
        assert store.salvage().restored == ["run/the-run"]
        assert (store.runs(), store.run("the-run").load()) == (["the-run"], "precious")
        return
    assert (at, bit) == (0, 7), "only a key that is out of order is past mending"
