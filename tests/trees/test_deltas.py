"""Disk grows with the bytes that changed."""

import numpy as np
import pytest

import pagestore
from pagestore import MissingPageError
from pagestore.checkpoint import as_stored
from tests.damage import corrupt_page, delete_page, reached_pages, stored_pages

ROWS = 250_000  # of 24 bytes


def scatter(array, rng):
    array[rng.integers(len(array), size=len(array) // 1000)] += 1
    return array


def patch(array, rng):
    start = rng.integers(len(array) - 500)
    array[start : start + 500] = rng.random(3)
    return array


CHANGES = {
    "scatter": scatter,
    "patch": patch,
    "append": lambda array, rng: np.concatenate([array, rng.random((100, 3))]),
    "truncate": lambda array, rng: array[:-100].copy(),
    "insert": lambda array, rng: np.insert(array, rng.integers(1000), rng.random(3), axis=0),
    "delete rows": lambda array, rng: array[rng.random(len(array)) > 0.001],
    "drop many": lambda array, rng: array[9000:].copy(),
    "roll": lambda array, rng: np.roll(array, 7000, axis=0),
}


def stored_bytes(store):
    return store.gc(dry_run=True).live_bytes


@pytest.mark.parametrize("cache_bytes", [None, 0], ids=["cached", "read back"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_array_costs_what_changed(change, cache_bytes):
    store, rng = pagestore.open("memory://", cache_bytes=cache_bytes), np.random.default_rng(0)
    run, array = store.run("a"), rng.random((ROWS, 3))
    hashes = [run.save(array).state_hash]
    whole = stored_bytes(store)
    for _ in range(6):
        array = CHANGES[change](array, rng)
        assert run.save(array).state_hash == pagestore.state_hash(array)
        hashes.append(pagestore.state_hash(array))
    assert (stored_bytes(store) - whole) / 6 < whole * (0.06 if change in ("roll", "drop many") else 0.02)
    assert [pagestore.state_hash(checkpoint.load()) for checkpoint in run.checkpoints()] == hashes


@pytest.mark.parametrize("dtype", ["f4", "i2", "?", ">i8", "c16", "S5", "M8[s]"])
def test_every_width_is_patched(dtype):
    store, rng = pagestore.open("memory://"), np.random.default_rng(0)
    values = rng.integers(0, 2 if dtype == "?" else 30_000, 400_000)
    store.run("a").save(values.astype(dtype))
    whole = stored_bytes(store)
    values[::1000] = 1 - values[::1000]
    assert np.array_equal(store.run("a").save(values.astype(dtype)).load(), values.astype(dtype))
    assert stored_bytes(store) < whole * 1.05


def test_long_histories_have_short_chains_and_no_whole_pages():
    store, rng = pagestore.open("memory://"), np.random.default_rng(0)
    run, array, sums = store.run("a"), rng.random(100_000), []
    for _ in range(600):
        array[rng.integers(len(array))] = 0
        run.save(array)
        sums.append(array.sum())
    pages = [header for header in reached_pages(store).values() if header.body_bytes == array.nbytes]
    assert max(header.rank for header in pages) <= 32
    assert sum(header.rank == 0 for header in pages) == 1
    assert [run.load(step).sum() for step in range(0, 600, 37)] == sums[::37]


def test_a_resumed_process_and_a_fork_store_deltas(tmp_path):
    rng = np.random.default_rng(0)
    state = {"u": rng.random((ROWS, 3)), "agents": {key: {"x": rng.random()} for key in range(20_000)}}
    with pagestore.open(tmp_path) as store:
        store.run("a").save(state)
        whole = stored_bytes(store)
    with pagestore.open(tmp_path) as store:
        state = {"new first key": rng.random(5000)} | store.run("a").load()
        scatter(state["u"], rng)
        for key in range(0, 20_000, 500):
            state["agents"][key]["x"] = 0.0
        store.run("a").fork("b").save(state)
        assert stored_bytes(store) < whole * 1.015
        before = stored_pages(store)
        store.run("b").save(store.run("b").load())
        assert len(stored_pages(store) - before) == 1


def test_compaction_reencodes_deltas_whose_bases_were_pruned(local_store):
    run, rng = local_store.run("a"), np.random.default_rng(0)
    array = rng.random(300_000)
    for _ in range(30):
        array[rng.integers(len(array), size=9000)] = rng.random(9000)
        run.save(array)
    run.prune(keep_last=3)
    collected = local_store.gc()
    compacted = local_store.gc(compact=True)
    assert collected.reusable_bytes > 0 == collected.returned_bytes
    assert compacted.reencoded_pages and compacted.live_bytes < collected.live_bytes * 0.7
    assert compacted.returned_bytes > collected.reusable_bytes
    assert np.array_equal(run.load(), array)
    assert local_store.verify().ok


@pytest.mark.parametrize("damage", [delete_page, corrupt_page])
def test_a_damaged_page_is_no_duplicate_and_no_base(local_store, damage):
    run, rng = local_store.run("a"), np.random.default_rng(0)
    array = rng.random((ROWS, 3))
    first = array.copy()
    run.save(array)
    run.save(scatter(array, rng))
    base = next(header.bases[0].hex() for header in reached_pages(local_store).values() if header.bases)
    damage(local_store, base)
    (fault,) = local_store.verify().faults
    assert (fault.page_id, [each.step for each in fault.checkpoints]) == (base, [0, 1])
    with pytest.raises(pagestore.DamageError):
        run.fork("b")
    for state in (array, scatter(array.copy(), rng), first):
        assert np.array_equal(run.save(state).load(), state)
    assert local_store.verify().ok


def test_a_page_that_vanished_is_stored_again_and_stops_the_collector_until_then(local_store):
    array = np.random.default_rng(0).random(300_000)
    local_store.run("garbage").save("garbage")
    local_store.delete_run("garbage")
    run = local_store.run("a")
    run.save(array)
    leaf = max(reached_pages(local_store).items(), key=lambda item: item[1].body_bytes)[0]
    delete_page(local_store, leaf)
    before = stored_pages(local_store)
    with pytest.raises(MissingPageError, match=leaf):
        local_store.gc()
    assert stored_pages(local_store) == before
    assert np.array_equal(run.save(array).load(), array)
    assert local_store.gc().deleted_pages == 2


def test_a_page_whose_cut_has_gone_is_a_delta_on_both_of_its_parts():
    rng = np.random.default_rng(0)
    items = rng.random(40_000).tolist()
    with pagestore.open("memory://") as store:
        run = store.run("r")
        sizes = as_stored(run.save(items)).read_state(lambda root: [chunk.size for chunk in root.peek().item_chunks()])
        before = store.usage().stored_bytes
        items[sizes[0] - 1] = 0.5
        assert run.save(items).load() == items
        assert store.usage().stored_bytes - before < 3000
