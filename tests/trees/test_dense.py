"""`compression="small"`: arrays in which every number changes take little disk, and come back exactly."""

import subprocess
import sys
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from pcodec import ChunkConfig, standalone

import pagestore
from pagestore.pages import codecs, reader
from pagestore.pages.codecs import CODECS, PREDICTED
from pagestore.pages.workers import CORES
from pagestore.store import open_store_of
from pagestore.support.cycle_collector import paused_cycle_collector
from pagestore.trees import arrays
from pagestore.trees.cache import SaveCache
from tests.damage import corrupt_page, delete_page
from tools.bench.solvers import FIELDS, OTHERS
from tools.stress.sites import reached_headers, require_sound

PAGE = 32 << 10
PHASES = np.random.default_rng(0).random(3 * PAGE // 8 - 100) * 6


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(arrays, "PAGE_BYTES", PAGE)


@pytest.fixture
def decoded(monkeypatch):
    """Gets an item for each predicted form that is decoded."""
    calls, codec = [], CODECS[PREDICTED]
    monkeypatch.setitem(CODECS, PREDICTED, codec._replace(decode=lambda *all: calls.append(1) or codec.decode(*all)))
    return calls


def swing(step):
    """Three small pages that only their past predicts."""
    return 3 + np.sin(PHASES + step / 100)


def small_store(location="memory://", **options):
    return pagestore.open(location, compression="small", **options)


def saved(store, states, name="a", **options):
    run = store.run(name)
    for state in states:
        run.save(state, **options)
    return run


def numbers(store):
    return [header for header in reached_headers(store).values() if header.width]


def stored_bytes(store):
    return sum(header.stored_bytes for header in numbers(store))


def pcodec_bytes(array):
    flat = array.reshape(-1).view(array.real.dtype)
    return len(standalone.simple_compress(flat, ChunkConfig(enable_8_bit=True)))


def assert_swings(run, steps):
    for step in steps:
        assert run.load(step).tobytes() == swing(step).tobytes()


@pytest.mark.parametrize(
    ("name", "every", "gain"),
    [("heat", 1, 2), ("orbits", 1, 3), ("cluster", 1, 1.7), ("spectral", 1, 1.1), ("noise", 1, 0.97)]
    + [(name, 50, 0.97) for name in FIELDS],
)
def test_solvers_take_less_than_with_pcodec(name, every, gain):
    states = (FIELDS | OTHERS)[name](0.5 if name == "cluster" else 0.03)
    states = [
        {key: array.copy() for key, array in state.items()}
        for state in islice(states, 100, 100 + (16 if every == 1 else 100), every)
    ]
    with small_store() as store:
        run = saved(store, states)
        assert stored_bytes(store) * gain < sum(pcodec_bytes(array) for state in states for array in state.values())
        for step, state in enumerate(states):
            assert {key: each.tobytes() for key, each in run.load(step).items()} == {
                key: each.tobytes() for key, each in state.items()
            }


def ripples(step, shape=(150, 140)):
    return np.sin(sum(axis / (25 + 9 * at) for at, axis in enumerate(np.indices(shape))) + step / 40)


def with_holes(step):
    field = ripples(step)
    field[:30, :50], field[100:], field[50, ::9] = np.nan, -0.0, -np.inf
    return field


LAYOUTS = {
    "float32": lambda step: ripples(step).astype("f4"),
    "float16": lambda step: (2 + ripples(step)).astype("f2"),
    "complex": lambda step: ripples(step) + 1j * ripples(step + 50),
    "integers": lambda step: (ripples(step) * 1e6).astype("i4"),
    "five axes": lambda step: ripples(step, (2, 3, 40, 50, 2)),
    "Fortran": lambda step: np.asfortranarray(ripples(step)),
    "strided": lambda step: ripples(step, (150, 280))[:, ::2],
    "records": lambda step: np.stack([ripples(step), 5 * ripples(step + 9)], -1).view([("u", "f8"), ("v", "f8")]),
    "holes": with_holes,
    "growing": lambda step: swing(step)[: 5000 + step],
    "short": lambda step: swing(step)[:3000],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_kinds_of_array_gain_and_keep_their_hash(layout, small_pages):
    states = list(map(LAYOUTS[layout], range(8)))
    with small_store() as small, pagestore.open("memory://") as fast:
        run, usual = saved(small, states), saved(fast, states)
        assert stored_bytes(small) * 1.4 < stored_bytes(fast)
        assert [run.load(step).tobytes() for step in range(8)] == [state.tobytes() for state in states]
        assert run.checkpoint().state_hash == usual.checkpoint().state_hash


def test_rows_that_recur_far_apart_are_not_stored_again():
    rng = np.random.default_rng(0)
    field = rng.standard_normal((64, 2048)).cumsum(1)[rng.integers(12, size=64)]
    with small_store() as store:
        assert np.array_equal(saved(store, [field]).load(), field)
        assert stored_bytes(store) < field.nbytes / 3


def test_background_saves_gain_as_much():
    with small_store() as first, small_store() as second:
        saved(first, map(ripples, range(3)))
        saved(second, map(ripples, range(3)), background=True).wait()
        assert stored_bytes(second) == stored_bytes(first)


def test_a_few_changes_are_still_a_patch_and_either_compression_continues_the_other(new_location, small_pages):
    location, states = new_location("lmdb"), []
    for turn in range(4):
        more = [swing(5 * turn + step) for step in range(4)]
        more.append(np.where(np.arange(len(PHASES)) % 1000, more[-1], 0))
        with pagestore.open(location, compression="fast" if turn % 2 else "small") as store:
            run = saved(store, more)
            states += more
            assert [run.load(step).tobytes() for step in range(len(states))] == [each.tobytes() for each in states]
            assert sum(header.codec == codecs.PATCH for header in numbers(store)) == 3 * (turn + 1)
            require_sound(store)


def test_a_state_that_returns_to_an_earlier_one(small_pages):
    steps = [0, 1, 2, 3, 4, 3, 2, 5, 6, 0, 1, 7]
    with small_store() as store:
        run = saved(store, ({"now": swing(step), "before": swing(step - 1)} for step in steps))
        require_sound(store)
        assert [run.load(at, path="before").tobytes() for at in range(12)] == [swing(n - 1).tobytes() for n in steps]


@pytest.mark.parametrize("pages", [0, 2, 7, 100])
def test_the_cache_stays_within_its_budget_and_chains_are_bounded(pages, small_pages, decoded):
    with small_store(cache_bytes=pages * PAGE) as store:
        run, cache = store.run("a"), open_store_of(store).cache
        for step in range(20):
            assert run.save(swing(step)).load().tobytes() == swing(step).tobytes()
            kept = sum(len(body) for body in cache._runs.get("a", [{}])[0].values())
            assert kept + cache.recent.nbytes <= pages * PAGE
        assert stored_bytes(store) * 1.2 < 20 * pcodec_bytes(swing(0))
        for step in range(20):
            cache.clear()
            decoded.clear()
            assert_swings(run, [step])
            assert len(decoded) <= 3 * 16
        require_sound(store)


def test_a_restart_costs_no_disk_and_a_warm_save_reads_nothing(new_location, small_pages, decoded):
    location = new_location("lmdb")
    with small_store() as unbroken:
        saved(unbroken, map(swing, range(12)))
        assert not decoded
        for start in range(0, 12, 3):
            with small_store(location) as store:
                saved(store, map(swing, range(start, start + 3)))
        with pagestore.open(location) as store:
            assert stored_bytes(store) == stored_bytes(unbroken)
            assert_swings(store.run("a"), range(12))


def test_steps_read_in_order_decode_each_form_once_in_little_memory(small_pages, decoded):
    with small_store() as store:
        saved(store, map(swing, range(30)))
        forms = sum(header.codec == PREDICTED for header in numbers(store))
        for step in range(30):
            assert_swings(store.run("a"), [step])
            assert open_store_of(store).cache.recent.nbytes < 11 * swing(0).nbytes
        assert forms > 80
        assert len(decoded) <= forms + 6


def test_a_loaded_array_is_the_callers_to_change(small_pages):
    with small_store() as store:
        run = saved(store, map(swing, range(5)))
        run.load(3)[:] = 0
        assert_swings(run, [3, 4])


@pytest.mark.parametrize("rule", [{"keep_last": 1}, {"keep_last": 5}, {"keep_every": 7}], ids=str)
def test_compaction_frees_the_bases_of_what_is_kept(durable_location, rule, small_pages):
    with small_store(durable_location) as store, small_store() as fresh:
        run = saved(store, map(swing, range(15)))
        kept = run.prune(**rule).kept
        store.gc()
        assert len(numbers(store)) == 3 * 15
        store.gc(compact=True)
        assert len(numbers(store)) == 3 * len(kept)
        saved(fresh, map(swing, kept))
        assert stored_bytes(store) < 1.1 * stored_bytes(fresh)
        run.save(swing(15))
    with pagestore.open(durable_location) as store:
        assert_swings(store.run("a"), [*kept, 15])
        require_sound(store)


def test_copies_and_packed_files_carry_the_chains(location, tmp_path, small_pages):
    with small_store() as source, pagestore.open(location) as target, pagestore.open("memory://") as unpacked:
        run = saved(source, map(swing, range(10)))
        run.prune(keep_last=7)
        source.copy_to(target)
        assert stored_bytes(target) == stored_bytes(source)
        target.pack("a", tmp_path / "a.pack")
        unpacked.unpack(tmp_path / "a.pack", "a")
        assert len(numbers(unpacked)) == 3 * 7
        assert {header.codec for header in numbers(unpacked)} == {codecs.PCO}
        for store in (target, unpacked):
            assert_swings(store.run("a"), range(3, 10))
            require_sound(store)


@pytest.mark.parametrize("damage", [delete_page, corrupt_page])
def test_a_damaged_base_is_named_repaired_and_never_built_on(new_location, damage, small_pages):
    location = new_location("lmdb")
    with small_store(location) as store, pagestore.open("memory://") as backup:
        saved(store, map(swing, range(7)))
        store.copy_to(backup)
        victim = next(key for key, header in reached_headers(store).items() if len(header.bases) == 3).hex()
        damage(store, victim)
        with pytest.raises(pagestore.DamageError):
            store.run("a").load(5)
        (fault,) = store.verify().faults
        assert (fault.page_id, [each.step for each in fault.checkpoints]) == (victim, [3, 4, 5, 6])
        assert_swings(saved(store, [swing(7)]), [0, 1, 2, 7])
        store.verify(repair_from=backup)
        assert_swings(store.run("a"), range(8))
        require_sound(store)


def test_salvage_drops_only_the_steps_that_rest_on_a_lost_page(new_location, small_pages):
    with small_store(new_location("lmdb")) as store:
        saved(store, map(swing, range(19)))
        fourth = {key for key, header in reached_headers(store).items() if len(header.bases) == 3}
        delete_page(store, min(fourth).hex())
        store.salvage()
        run = store.run("a")
        assert [checkpoint.step for checkpoint in run.checkpoints()] == [0, 1, 2, 16, 17, 18]
        assert_swings(saved(store, [swing(19)]), [0, 1, 2, 16, 17, 18, 19])
        store.gc(compact=True)
        require_sound(store)


def test_scattered_changes_take_no_more_disk_than_by_default():
    def disk(compression):
        rng = np.random.default_rng(0)
        u = rng.standard_normal(1 << 15)
        with pagestore.open("memory://", compression=compression) as store:
            for _ in range(12):
                u[rng.integers(len(u), size=len(u) // 20)] = rng.standard_normal(len(u) // 20)
                store.run("a").save(u)
            return store.usage().stored_bytes

    assert disk("small") < 1.05 * disk("fast")


def test_verify_and_copy_decode_each_form_once_however_large_the_state(small_pages, decoded, monkeypatch):
    monkeypatch.setattr(reader, "_OWN_RECENT_BYTES", 10 * (CORES + 1) * PAGE)
    phases = np.random.default_rng(0).random(40 * PAGE // 8) * 6
    with small_store() as store, small_store() as target:
        saved(store, (3 + np.sin(phases + step / 100) for step in range(10)))
        for read_all in store.verify, lambda: store.copy_to(target):
            decoded.clear()
            read_all()
            assert 300 < len(decoded) < 1.3 * 400


def test_saves_under_way_share_one_budget():
    cache = SaveCache(100, "small")
    idle = cache.check_out("idle")
    assert idle.keep(b"a", bytes(30))
    cache.check_in("idle", idle)
    first, second = cache.check_out("first"), cache.check_out("second")
    assert first.keep(b"b", bytes(60))
    assert not second.keep(b"c", bytes(60))
    assert second.keep(b"c", bytes(30))
    assert cache.take("idle") is None
    del first  # as after a save that failed
    assert second.keep(b"d", bytes(60))


def test_pcodec_is_not_called_without_room_since_it_would_end_the_process():
    program = """
import resource, numpy as np, pcodec, psutil
from pagestore.pages.codecs import pco
body = np.random.default_rng(0).bytes(1 << 20)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 20), -1))
try:
    pco.encode(body, 8)
except MemoryError:
    print("raised")
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"raised\n"


def test_a_save_leaves_nothing_for_the_cycle_collector(local_store):
    run, rng = local_store.run("a"), np.random.default_rng(0)
    run.save(rng.random(1 << 17))
    with paused_cycle_collector():
        tracemalloc.start()
        for _ in range(12):
            run.save(rng.random(1 << 17))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 3 << 20


@pytest.mark.parametrize(("compression", "saves"), [("fast", 16), ("small", 4)])
def test_a_commit_block_goes_on_after_another_handle_has_compacted_its_bases_away(new_location, compression, saves):
    location, noise = new_location("folder"), np.random.default_rng(0).random(20_000)
    with pagestore.open(location, compression=compression) as store, pagestore.open(location) as other:
        run, field = store.run("a"), noise.copy()
        for step in range(saves + 3):
            if step == saves:
                run.prune(keep_last=1)
                other.gc(compact=True)
            if compression == "small":
                field = np.sin(noise * 6 - step / 50)
            else:
                field[step] = step
            with run.commit() as commit:
                commit.save(field)
        assert np.array_equal(other.run("a").load(), field)
