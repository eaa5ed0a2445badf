import os

import numpy as np
import pytest

import pagestore
from tests.damage import corrupt_page, delete_page, reached_pages
from tests.maintenance.histories import Packs, everything, field, fields


@pytest.fixture
def backup():
    with pagestore.open("memory://") as store:
        yield store


def assert_whole(store, name="a"):
    assert store.verify().ok
    store.gc(compact=True)
    for checkpoint in store.run(name).checkpoints():
        assert np.array_equal(checkpoint.load("u"), field(checkpoint.step))


@pytest.mark.parametrize("harm", [delete_page, corrupt_page])
def test_every_page_at_once_comes_back_though_parents_hide_children(local_store, backup, harm):
    everything(local_store)
    run = fields(local_store, "c")
    local_store.copy_to(backup)
    pages = reached_pages(local_store)
    for page_id in pages:
        harm(local_store, page_id)
    report = local_store.verify(repair_from=backup)
    assert report.ok
    assert set(report.repaired) == set(pages)
    run.save({"u": field(4)})  # A writer that was open goes on.
    assert_whole(local_store, "c")
    assert local_store.run("a").load(18) == {"total": 171}


def test_a_base_that_the_other_copy_lacks_is_replaced_by_whole_pages(local_store, tmp_path):
    run = fields(local_store)
    run.prune(keep_last=1)
    local_store.pack("a", tmp_path / "a.pack")
    headers = reached_pages(local_store)
    bases = {base.hex() for header in headers.values() for base in header.bases}
    delete_page(local_store, max(bases, key=lambda base: headers[base].stored_bytes))
    assert not local_store.verify().ok
    assert local_store.verify(repair_from=tmp_path / "a.pack").ok
    assert_whole(local_store)


def test_what_the_other_store_lacks_or_has_damaged_too_is_still_reported(local_store, backup):
    run = local_store.run("a")
    first, second = run.save("one"), run.save("two")
    local_store.copy_to(backup)
    third = run.save("three")
    for checkpoint in (first, second, third):
        delete_page(local_store, checkpoint.state_hash)
    corrupt_page(backup, second.state_hash)
    report = local_store.verify(repair_from=backup)
    assert report.repaired == [first.state_hash]
    assert {fault.page_id for fault in report.faults} == {second.state_hash, third.state_hash}
    assert run.load(0) == "one"


def test_repair_needs_a_writable_store_and_another_that_exists(local_store, tmp_path):
    with pytest.raises(pagestore.NotFoundError):
        local_store.verify(repair_from=tmp_path / "nothing")
    assert not (tmp_path / "nothing").exists()
    with pagestore.open(local_store.location, readonly=True) as store, pytest.raises(pagestore.UsageError):
        store.verify(repair_from=local_store)


@pytest.mark.parametrize("backend", ["moto", "minio"])
@pytest.mark.parametrize("how", ["lost", "flipped"])
def test_harm_to_every_pack_on_s3_is_repaired(new_location, backup, backend, how):
    location = new_location(backend)
    packs = Packs(location, os.environ["AWS_ENDPOINT_URL"])
    with pagestore.open(location) as store:
        fields(store).fork("b", step=1)
        store.copy_to(backup)
        for key in packs.sizes():
            packs.harm(key, how)
        assert not store.verify().ok
        assert store.verify(repair_from=backup).ok
    with pagestore.open(location) as store:
        assert_whole(store)
        assert_whole(store, "b")
