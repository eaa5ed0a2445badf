import os
from collections import Counter
from copy import copy

import numpy as np
import pytest

import pagestore
from pagestore.backends.local.table import HEAD
from pagestore.history.log import Log
from pagestore.history.segments import Chain
from pagestore.pages.reader import PageReader
from pagestore.run import open_run_of, view_of
from pagestore.store import backend_of
from tests import servers
from tests.damage import corrupt_page, delete_page, reached_pages
from tests.maintenance.histories import Packs, everything, field, fields, largest_page, loadable

HARMS = {"missing": delete_page, "corrupt": corrupt_page}


@pytest.fixture
def memory():
    with pagestore.open("memory://") as store:
        yield store


def named(report):
    return {(point.run, point.step) for fault in report.faults for point in fault.checkpoints}


def test_a_sound_store_verifies(store):
    assert store.verify().ok
    everything(store, steps=8)
    full, quick, one = store.verify(), store.verify(quick=True), store.verify(run="b")
    assert full.ok and quick.ok and one.ok
    assert full.pages == quick.pages > one.pages > 0
    with pytest.raises(pagestore.NotFoundError):
        store.verify(run="c")


@pytest.mark.parametrize("kind", HARMS)
def test_it_goes_on_past_faults_and_names_all_that_share_a_page(local_store, kind):
    shared, own = np.random.default_rng(1).random(20_000), np.random.default_rng(2).random(20_000)
    run = local_store.run("a")
    for step in range(3):
        run.save({"u": shared, "step": step})
    run.save("sound")
    run.fork("b", step=1)
    run.tag("t", step=2)
    other = local_store.run("c").save(own)
    first, second = largest_page(local_store, run.checkpoint(0)), largest_page(local_store, other)
    for page_id in (first, second):
        HARMS[kind](local_store, page_id)
    report = local_store.verify()
    found = {fault.page_id: [(point.run, point.step) for point in fault.checkpoints] for fault in report.faults}
    assert found == {first: [("a", 0), ("a", 1), ("a", 2), ("b", 0), ("b", 1), ("t", 2)], second: [("c", 0)]}
    assert {fault.kind for fault in report.faults} == {kind}
    assert named(local_store.verify(run="c")) == {("c", 0)}
    assert named(local_store.verify(quick=True)) == (named(report) if kind == "missing" else set())
    assert np.array_equal(run.save({"u": shared}).load()["u"], shared)


@pytest.mark.parametrize(("kind", "quick"), [("missing", False), ("missing", True), ("corrupt", False)])
def test_deltas_on_a_bad_base_count_as_its_fault(memory, kind, quick):
    run = fields(memory)
    headers = reached_pages(memory)
    base = max(
        headers,
        key=lambda page: (any(bytes.fromhex(page) in h.bases for h in headers.values()), headers[page].stored_bytes),
    )
    run.prune(keep_last=2)
    HARMS[kind](memory, base)
    report = memory.verify(quick=quick)
    assert [fault.page_id for fault in report.faults] == [base]
    assert named(report) == {("a", 2), ("a", 3)}


def test_for_every_page_the_checkpoints_named_are_those_that_do_not_load():
    with pagestore.open("memory://") as original:
        everything(original, steps=8)
        for page_id in reached_pages(original):
            with pagestore.open("memory://") as store:
                original.copy_to(store)
                delete_page(store, page_id)
                (fault,) = store.verify().faults
                points = [(name, cp) for name in store.runs() for cp in store.run(name).checkpoints()]
                lost = {(name, cp.step) for name, cp in [*points, *store.tags().items()] if not loadable(cp)}
                assert fault.page_id == page_id
                assert {(point.run, point.step) for point in fault.checkpoints} == lost
                assert lost or fault.parts


def test_a_lost_list_of_checkpoints_is_named_with_its_size(memory):
    run = memory.run("a")
    for step in range(20):
        run.save(step)
    corrupt_page(memory, view_of(run).timeline.checkpoints.levels[1][0].id)
    (fault,) = memory.verify().faults
    assert fault.parts == ["16 checkpoints of run 'a' from step 0 on, whose list cannot be read"]


def test_a_journal_with_a_segment_taken_out_is_a_problem(memory):
    run = everything(memory, steps=8)

    def without_one(timeline, writer):
        changed, (segments,) = copy(timeline), timeline.journal.log.levels
        changed.journal = Chain(Log([segments[:5] + segments[6:]]), timeline.journal.end)
        return changed

    open_run_of(run).rewrite(without_one)
    (problem,) = memory.verify().problems
    assert "run 'a'" in problem and "broken at step 7" in problem


def test_it_goes_on_past_a_head_that_cannot_be_read(memory):
    memory.run("a").save(1)
    delete_page(memory, memory.run("b").save(2).state_hash)
    with backend_of(memory)._database.write() as table:
        table.put(HEAD + b"run/a", bytes(40))
    report = memory.verify()
    assert named(report) == {("b", 0)}
    assert len(report.problems) == 1 and "run/a" in report.problems[0]


def test_each_page_is_read_once_however_many_forks_reach_it(memory, monkeypatch):
    run = fields(memory)
    for number in range(5):
        run.fork(f"fork-{number}")
    reads, read = Counter(), PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda self, page: reads.update([page.hex()]) or read(self, page))
    assert memory.verify().pages == len(reads)
    assert reads == Counter(list(reached_pages(memory)))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("damaged", [False, True])
def test_a_prune_and_gc_under_the_check_are_not_damage(memory, monkeypatch, compact, damaged):
    monkeypatch.setattr("pagestore.maintenance.survey._BATCH_PAGES", 2)
    run, other = fields(memory, steps=12), memory.run("other").save(np.random.default_rng(5).random(500))
    if compact:  # Then only the forms change under the check, and no head does.
        run.prune(keep_last=1)
    deleted = []

    def interfere(*_):
        if not deleted:
            if not compact:
                run.prune(keep_last=1)
            deleted.append(memory.gc(compact=compact).deleted_pages)
            if damaged:
                delete_page(memory, other.state_hash)

    # Small batches leave pages that the walk has found, and that go before they are read.
    report = memory.verify(progress=interfere)
    assert deleted[0] > 0
    assert not report.problems
    assert {fault.page_id for fault in report.faults} <= ({other.state_hash} if damaged else set())
    assert named(memory.verify()) == ({("other", 0)} if damaged else set())
    assert len(backend_of(memory).damaged(view_of(run).head)) == damaged


@pytest.mark.parametrize("backend", ["moto", "minio"])
def test_forks_on_s3_cost_no_second_read_of_a_pack(new_location, backend):
    location, fetched = new_location(backend), []
    client = servers.s3_client(os.environ["AWS_ENDPOINT_URL"])
    client.meta.events.register("provide-client-params.s3.GetObject", lambda params, **_: fetched.append(params["Key"]))

    def pack_reads():
        fetched.clear()
        assert store.verify().ok
        return sum("/packs/" in key for key in fetched)

    with pagestore.open(location, client=client) as store:
        run = fields(store)
        alone = pack_reads()
        for number in range(5):
            run.fork(f"fork-{number}")
        assert 0 < pack_reads() <= alone


def test_on_s3_each_heads_own_copy_of_a_page_is_checked(new_location):
    location = new_location("moto")
    packs = Packs(location, os.environ["AWS_ENDPOINT_URL"])
    with pagestore.open(location) as store:
        store.run("a").save(field(0))
        before = packs.sizes()
        store.run("b").save(field(0))
        store.run("b").fork("c")
        packs.harm(max(packs.sizes().keys() - before.keys(), key=packs.sizes().get), "flipped")
        assert named(store.verify()) == {("b", 0), ("c", 0)}
