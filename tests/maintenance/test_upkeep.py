"""A standing policy frees space by itself, and applies only where it was set."""

import logging
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest

import pagestore
from pagestore.engines import Driver
from pagestore.history.writing import upkeep
from tests.backends.s3 import fake
from tests.damage import delete_page

LEAST = 1 << 20


@pytest.fixture(autouse=True)
def small_stores_count(monkeypatch):
    monkeypatch.setattr(upkeep, "_LEAST_BYTES", LEAST)


def state(step, size=8192):
    return np.random.default_rng(step).random(size)


def real_size(store):
    return sum(path.stat().st_size for path in Path(store.location).iterdir())


def steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


def require_right(run, size=lambda step: 8192):
    for checkpoint in run.checkpoints():
        np.testing.assert_equal(checkpoint.load(), state(checkpoint.step, size(checkpoint.step)))


def open_on(bucket, hook=None):
    client = fake.FakeClient(bucket, hook)
    return pagestore.open(fake.LOCATION, client=client), client


def keep_last(run, count):
    run.set_retention(keep_last=count)
    return run


def test_a_local_store_stays_bounded_whatever_the_sizes(local_store):
    def size(step):
        return 4200 + step * 7919 % 30_000

    run, sizes = keep_last(local_store.run("r"), 10), []
    for step in range(400):
        run.save(state(step, size(step)))
        sizes.append(real_size(local_store))
    usage = local_store.usage()
    assert max(sizes) <= 3 * usage.stored_bytes + 4 * LEAST
    assert usage.disk_bytes == pytest.approx(sizes[-1], rel=0.01)
    assert usage.garbage_bytes == local_store.gc(dry_run=True).deleted_bytes
    require_right(run, size)


def test_short_lived_handles_keep_one_account(new_location):
    location = new_location("lmdb")
    for step in range(150):
        with pagestore.open(location) as store:
            keep_last(store.run("r"), 2).save(state(step))
            assert real_size(store) < 4 * LEAST


def test_a_store_in_memory_stays_bounded():
    store = pagestore.open("memory://")
    run = keep_last(store.run("r"), 2)
    for step in range(100):
        with run.commit() as commit:
            commit.save(state(step))
    assert store.usage().disk_bytes < 2 * LEAST


def test_a_policy_on_a_large_run_gives_its_space_back(local_store):
    run = local_store.run("r")
    for step in range(200):
        run.save(state(step))
    assert real_size(local_store) > 10 * LEAST
    keep_last(run, 2).save(state(200), background=True).wait()
    assert real_size(local_store) < LEAST
    require_right(run)


def test_a_state_that_shrinks_is_noticed_without_growth(local_store):
    run = keep_last(local_store.run("r"), 4)
    for step in range(4):
        run.save(state(step, 300_000))
    for step in range(400):
        run.save(step)
    assert real_size(local_store) < LEAST


def write_under_a_policy(location, name):
    upkeep._LEAST_BYTES = LEAST
    with pagestore.open(location) as store:
        run = keep_last(store.run(name), 3)
        for step in range(200):
            run.save(state(step))


def test_beside_other_writers_and_a_reader(local_store):
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=write_under_a_policy, args=(local_store.location, name)) for name in "abc"]
    local_store.run("archive").save(state(0))
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        require_right(local_store.run("archive"))
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert real_size(local_store) < 8 * LEAST  # They wrote 38 times that least.
    for name in "abc":
        require_right(local_store.run(name))
    assert local_store.verify().ok


def test_a_bucket_levels_off_at_a_few_requests_more():
    bucket, sizes, requests = fake.FakeBucket(), [], 0
    for job in range(8):
        store, client = open_on(bucket)
        run = keep_last(store.run("r"), 3)
        for step in range(job * 50, job * 50 + 50):
            run.save(state(step))
            sizes.append(bucket.size())
        requests += client.counts().total()
    assert max(sizes[200:]) < max(sizes[:200]) * 1.1 < 6 * LEAST
    assert requests < 400 * 4
    assert store.usage().disk_bytes == bucket.size()
    require_right(run)


@pytest.mark.parametrize("how", ["the request", "each key"])
def test_a_writer_that_may_not_delete_works_and_rewrites_nothing(caplog, how):
    def deny(request, send):
        if request.verb != "DELETE":
            return send()
        if how == "the request":
            raise fake.refusal(403, "AccessDenied")
        return {"Errors": [item | {"Code": "AccessDenied"} for item in request.options["Delete"]["Objects"]]}

    bucket = fake.FakeBucket()
    run = keep_last(open_on(bucket, deny)[0].run("r"), 3)
    with caplog.at_level(logging.WARNING, "pagestore"):
        for step in range(200):
            run.save(state(step))
    assert 1 <= len(caplog.records) <= 3
    assert "s3:DeleteObject" in caplog.text
    assert len(bucket.packs()) == 200
    require_right(run)


def test_damage_stops_the_collection_and_not_the_saves(local_store, caplog):
    delete_page(local_store, local_store.run("damaged").save("lost").state_hash)
    run = keep_last(local_store.run("r"), 1)
    for step in range(60):
        run.save(state(step))
    assert "is missing" in caplog.text
    assert real_size(local_store) > 3 * LEAST


def test_a_full_disk_is_met_by_collecting(new_location, monkeypatch):
    monkeypatch.setattr(upkeep, "_LEAST_BYTES", 1 << 30)
    location = new_location("lmdb")

    def fill():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * LEAST, 2 * LEAST))
        store = pagestore.open(location)
        run = keep_last(store.run("r"), 2)
        for step in range(100):
            run.save(state(step))
        with pytest.raises(pagestore.BackendError, match=r"disk is full.*pagestore du.*prune.*gc.*policy"):
            for step in range(100):
                store.run("keeps all").save(state(step))
        os._exit(7)

    child = multiprocessing.get_context("fork").Process(target=fill)
    child.start()
    child.join()
    assert child.exitcode == 7


def test_deleted_tags_do_not_slow_saves():
    store, client = open_on(fake.FakeBucket())
    run = keep_last(store.run("r"), 2)
    run.save(0)
    run.tag("kept")

    def requests_of_five_saves():
        client.counts()
        for _ in range(5):
            run.save(run.step)
        return client.counts().total()

    before = requests_of_five_saves()
    for number in range(60):
        run.tag(f"best-{number}")
        store.delete_tag(f"best-{number}")
    assert requests_of_five_saves() <= before + 1
    assert steps(run) == [0, 9, 10]


def test_a_writer_hears_of_a_tag_that_another_handle_makes(durable_location):
    with pagestore.open(durable_location) as one, pagestore.open(durable_location) as other:
        run = keep_last(one.run("r"), 2)
        for step in range(9):
            run.save(step)
            if step == 4:
                other.run("r").tag("t")
        assert steps(run) == [4, 7, 8]
        other.delete_tag("t")
        run.save(9)
        assert steps(run) == [8, 9]


def test_a_policy_can_be_given_to_a_run_that_is_under_way(store):
    run = store.run("r")
    for step in range(5):
        run.save(step)
    keep_last(store.run("r"), 2)
    run.save(5)
    assert steps(run) == [4, 5]
    store.run("r").prune(keep_last=1)
    with pytest.raises(pagestore.ConflictError):
        run.save(6)


def test_forks_copies_and_packed_files_do_not_carry_a_policy(store, tmp_path):
    scratch = pagestore.open("memory://")
    run = keep_last(scratch.run("job"), 2)
    for step in range(8):
        run.save(step)
        scratch.copy_to(store)
    store.run("job").save(8)
    assert steps(store.run("job")) == [*range(9)]
    scratch.pack("job", tmp_path / "job.pack")
    store.unpack(tmp_path / "job.pack", "unpacked")
    assert (run.fork("fork").retention, store.run("unpacked").retention) == (None, None)
    store.copy_to(scratch, ["job"])
    assert scratch.run("job").retention.keep_last == 2


@pytest.mark.parametrize("later_saves", [0, 2])
@pytest.mark.parametrize("drop_journal", [False, True])
def test_a_backup_gives_back_what_was_pruned(store, later_saves, drop_journal):
    run, backup = store.run("r"), pagestore.open("memory://")
    for step in range(6 + later_saves):
        with run.commit(step) as commit:
            commit.save(state(step))
            commit.append(step)
        if step == 5:
            store.copy_to(backup)
    run.prune(keep_last=1, drop_journal=drop_journal)
    store.gc()
    keep_last(run, 1)
    assert backup.copy_to(store).held_back == ["r"]
    run.set_retention()
    assert backup.copy_to(store).runs == ["r"]
    again = backup.copy_to(store)
    assert again.up_to_date == ["r"]
    run.refresh()
    assert steps(run) == [*range(6), *[7] * bool(later_saves)]
    require_right(run)
    has_gap = drop_journal and later_saves
    assert again.without_events == ["r"] * bool(has_gap)
    assert [entry.event for entry in run.journal()] == ([] if has_gap else [*range(6 + later_saves)])
    assert store.verify().ok


def test_a_bucket_of_short_runs_collects_though_no_run_is_due_by_itself():
    bucket = fake.FakeBucket()
    for member in range(40):
        store, _ = open_on(bucket)
        run = keep_last(store.run(f"member-{member}"), 1)
        for step in range(12):
            run.save(state(member * 100 + step))
    assert bucket.size() < 40 * 12 * state(0).nbytes * 0.6
    assert store.verify().ok


def test_a_copy_stays_thin_under_the_policy_of_its_own_run(local_store):
    source = pagestore.open("memory://")
    run = source.run("r")
    run.save(state(0))
    source.copy_to(local_store)
    keep_last(local_store.run("r"), 2)
    for step in range(1, 151):
        run.save(state(step))
        if step % 10 == 0:
            assert source.copy_to(local_store).sent_bytes < 3 * state(0).nbytes
    assert steps(local_store.run("r")) == [149, 150]
    require_right(local_store.run("r"))
    assert real_size(local_store) < 2 * LEAST
    assert local_store.verify().ok


def test_a_driver_takes_up_a_policy_that_is_set_from_outside(store):
    def step(total, context):
        if context.step == 5:
            keep_last(store.run("r"), 2)
        return total + 1

    assert Driver(lambda: 0, step, every_steps=1).record(store.run("r"), until=10) == 10
    assert steps(store.run("r")) == [0, 9, 10]  # Its journal starts from step 0.
