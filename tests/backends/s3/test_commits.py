"""Commits, forks and reads: what they store, what they cost, and how they meet maintenance."""

import multiprocessing
import subprocess
import sys

import pytest

from pagestore.backends import open_backend
from pagestore.backends.objects import packs
from pagestore.errors import ConflictError, MissingPageError, UsageError
from pagestore.pages.backend import RetryError
from pagestore.pages.reader import PageReader
from tests.backends.s3.pages import changed, collect, commit, delta, fork, noise, restore, retain, whole


@pytest.fixture(params=["moto", "minio"])
def served(request, new_location):
    location = new_location(request.param)
    return lambda: open_backend(location, create=True, readonly=False, single_host=False, client=None)


def test_a_life_on_a_real_server(served):
    writer, other = served(), served()
    bodies = [noise(seed, 3 << 20) for seed in range(4)]
    first = commit(writer, "run/a", *map(whole, bodies))
    second = commit(writer, first, delta(changed(bodies[0], 1), bodies[0]))
    with pytest.raises(ConflictError):
        commit(other, first, whole(b"late"))
    fork(other, second, "run/b")
    retain(other, "run/b", second.roots[-1:])
    retain(writer, "run/a", None)
    assert collect(other, compact=True).returned_bytes > 8 << 20
    assert [head.name for head in writer.heads()] == ["run/b"]
    assert restore(writer, "run/b") == [changed(bodies[0], 1)]


def test_any_name_is_a_key(served):
    backend = served()
    names = [f"run/{name}" for name in ("../x", "a/b", "a=2Fb", "a b+%", "A/B", "é" * 100, "é" * 99 + "e", ".")]
    for name in names:
        commit(backend, name, whole(name.encode()))
    commit(backend, "tag/a", whole(b"tag"))
    assert [head.name for head in backend.heads("run/")] == sorted(names)
    assert [head.name for head in backend.heads("run/" + "é" * 100)] == ["run/" + "é" * 100]
    assert [restore(backend, name) for name in names] == [[name.encode()] for name in names]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_uses_its_parents_handle(served):
    backend = served()
    head = commit(backend, "run/a", whole(noise(0, 100_000)))

    def work():
        assert PageReader(backend.source(head)).read(head.roots[0]).body == noise(0, 100_000)
        commit(backend, head, whole(b"child"))

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert restore(backend, "run/a")[-1] == b"child"


def test_other_stores_do_not_import_boto():
    code = "import sys, pagestore.backends; sys.exit('botocore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_small_commits_cost_two_requests_and_leave_a_short_way_for_a_cold_reader(bucket):
    backend = bucket.open()
    bodies, forms = [noise(0)], [whole(noise(0))]
    for step in range(1, 2000):
        bodies.append(changed(bodies[-1], step))
        forms.append(delta(bodies[-1], bodies[-2], forms[-1][1]) if step % 45 else whole(bodies[-1]))
    head = backend.head("run/a")
    for step, form in enumerate(forms):
        head = commit(backend, head, form, whole(noise(-step - 1, 900), [form[0]]), keep=False)
    assert backend.client.counts().total() <= 2.05 * len(forms)
    for step in (0, 44, 1034, 1999):
        cold = bucket.open()
        assert PageReader(cold.source(cold.head("run/a"))).read(forms[step][0]).body == bodies[step]
        assert cold.client.counts().total() <= 12


def test_a_large_state_costs_few_requests_to_save_fork_and_load(bucket):
    bodies = [noise(seed, 256 << 10) for seed in range(512)]
    backend = bucket.open()
    head = commit(backend, "run/a", *map(whole, bodies))
    assert backend.client.counts().total() <= 30
    assert [page.body for page in PageReader(backend.source(head)).read_many(head.roots)] == bodies
    assert not backend.client.counts()

    cold = bucket.open()
    fork(cold, cold.head("run/a"), "run/b")
    assert cold.client.counts().total() <= 12
    assert bucket.size() < 129 << 20

    cold = bucket.open()
    assert [page.body for page in PageReader(cold.source(cold.head("run/b"))).read_many(head.roots)] == bodies
    assert cold.client.counts().total() <= 22


def test_a_read_larger_than_the_cache_fetches_each_range_once(bucket, small_packs, monkeypatch):
    bodies = [noise(seed) for seed in range(400)]
    head = commit(bucket.open(), "run/a", *map(whole, bodies))
    monkeypatch.setattr(packs, "_cache_bytes", lambda: 900_000)
    monkeypatch.setattr(packs, "_NEIGHBOURHOOD_BYTES", 1)
    cold = bucket.open()
    source = cold.source(head)
    source.prefetch(head.roots)
    assert [PageReader(source).read(root).body for root in head.roots] == bodies
    assert cold._packs._ranges._bytes <= 600_000
    assert cold.client.counts()["GET"] < len(bucket.packs()) + 70  # The index is in about 60 blocks.


def test_a_duplicate_is_not_stored_again_and_makes_no_cycle(bucket, small_packs):
    backend = bucket.open()
    first, second = noise(0), changed(noise(0), 1)
    commit(backend, "run/a", whole(first))
    second_form = delta(second, first)
    commit(backend, "run/a", second_form)
    before = bucket.packs()
    commit(backend, "run/a", delta(first, second, second_form[1]), whole(second))
    assert bucket.packs() == before
    assert restore(backend, "run/a") == [first, second, first, second]


def test_a_delta_that_would_not_rank_above_its_base_gets_a_higher_rank(bucket):
    backend = bucket.open()
    first = noise(0)
    second, third = changed(first, 1), changed(first, 2)
    commit(backend, "run/a", whole(first), delta(second, first))
    head = commit(backend, "run/a", delta(third, second))  # made as if `second` were whole
    assert PageReader(backend.source(head)).header(head.roots[-1]).rank == 2
    assert restore(backend, "run/a") == [first, second, third]


@pytest.mark.parametrize("behind", [1, 100])
def test_a_stale_writer_gets_a_conflict(bucket, behind):
    winner, loser = bucket.open(), bucket.open()
    stale = head = commit(loser, "run/a", whole(b"first"))
    for step in range(behind):
        head = commit(winner, head, whole(b"%d" % step))
    with pytest.raises(ConflictError):
        commit(loser, stale, whole(b"late"))
    assert loser.head("run/a").roots == head.roots


def test_a_deleted_name_goes_on_with_new_revisions(bucket):
    backend = bucket.open()
    first = commit(backend, "run/a", whole(b"first"))
    retain(backend, "run/a", None)
    assert backend.heads() == []
    assert commit(backend, "run/a", whole(b"second")).revision == 3
    with pytest.raises(ConflictError):
        commit(backend, first, whole(b"late"))


@pytest.mark.parametrize("new_pages", [1, 12], ids=["small", "large"])
@pytest.mark.parametrize("moment", ["packs/", "heads/"])
def test_a_commit_that_revives_garbage_absorbs_collections(bucket, small_packs, new_pages, moment):
    writer, collector = bucket.open(), bucket.open()
    garbage = [noise(100), changed(noise(100), 1)]
    commit(writer, "run/a", whole(garbage[0]), delta(garbage[1], garbage[0]))
    head = commit(writer, "run/a", whole(noise(101)), keep=False)
    bodies = [garbage[1], *map(noise, range(new_pages))]
    transaction = writer.begin(head)
    for body in bodies:
        transaction.put(*whole(body))
    writer.client.before("PUT", moment, lambda: [collect(collector), collect(collector)])
    transaction.commit(b"value", [whole(body)[0] for body in bodies])
    collect(collector)
    assert restore(collector, "run/a") == bodies


@pytest.mark.parametrize("secured", [False, True])
def test_a_base_that_is_collected_fails_the_commit_unless_it_was_secured(bucket, small_packs, secured):
    writer = bucket.open()
    commit(writer, "run/a", whole(noise(0)))
    transaction = writer.begin(commit(writer, "run/a", whole(noise(1)), keep=False))
    wanted, form = delta(changed(noise(0), 1), noise(0))
    transaction.put(wanted, form)
    if secured:
        transaction.secure()
    collect(bucket.open())
    if secured:
        transaction.commit(b"value", [wanted])
    else:
        with pytest.raises(RetryError):
            transaction.commit(b"value", [wanted])
    collect(writer)
    assert restore(writer, "run/a") == [changed(noise(0), 1) if secured else noise(1)]


def test_reused_garbage_is_kept(bucket, small_packs):
    writer = bucket.open()
    garbage = commit(writer, "run/a", whole(noise(0))).roots[0]
    transaction = writer.begin(retain(writer, "run/a", []))
    assert transaction.reuse([garbage, whole(b"absent")[0]]) == {garbage}
    collect(bucket.open())
    transaction.commit(b"value", [garbage])
    collect(writer)
    assert restore(writer, "run/a") == [noise(0)]


def test_a_fork_of_what_was_deleted_and_collected_must_be_retried(bucket, small_packs):
    backend, other = bucket.open(), bucket.open()
    parent = commit(backend, "run/a", whole(noise(0)))
    retain(other, "run/a", None)
    collect(other)
    with pytest.raises(RetryError):
        fork(backend, parent, "run/b")
    assert backend.heads() == []


def test_an_old_head_is_read_across_repacking_and_a_released_page_is_missing(bucket, small_packs):
    writer = bucket.open()
    kept = changed(noise(0), 1)
    head = commit(writer, "run/a", whole(noise(0)), delta(kept, noise(0)), whole(noise(1)))
    reader = PageReader(bucket.open().source(head))
    assert reader.header(head.roots[1]).bases
    retain(writer, "run/a", head.roots[1:2])
    assert collect(writer, compact=True).reencoded_pages == 1
    assert reader.read(head.roots[1]).body == kept
    with pytest.raises(MissingPageError):
        reader.read(head.roots[2])


def test_the_source_of_all_heads_sees_new_pages(bucket):
    reader = PageReader(bucket.open().source())
    for name in ("run/a", "run/b"):
        head = commit(bucket.open(), name, whole(name.encode()))
        assert reader.read(head.roots[0]).body == name.encode()


def test_a_closed_handle_says_so(bucket):
    backend = bucket.open()
    head = commit(backend, "run/a", whole(b"page"))
    source = backend.source(head)
    backend.close()
    for use in (lambda: backend.head("run/a"), lambda: backend.begin(head), source.view):
        with pytest.raises(UsageError, match="closed"):
            use()
