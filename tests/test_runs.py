"""The conformance suite for runs and checkpoints: every test runs on every backend."""

import pickle
import threading

import numpy as np
import pytest
from blake3 import blake3

import pagestore
from pagestore import ConflictError, EnvironmentMismatchError, MissingPageError, NotFoundError, UsageError


def count_up(run, steps, **options):
    return [run.save({"n": step}, step=step, **options) for step in steps]


def steps_of(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


def test_a_checkpoint_has_what_it_was_saved_with(store):
    run = store.run("a")
    assert (run.step, store.runs(), run.checkpoints()) == (None, [], [])
    first = run.save({"u": np.arange(50_000.0)})
    second = run.save({"u": 1}, step=40, time=2.5, meta={"dt": 0.1})
    assert (first.step, first.time, first.meta, first.parent) == (0, None, {}, None)
    assert (second.step, second.time, second.meta, second.parent) == (40, 2.5, {"dt": 0.1}, first.id)
    assert run.save({}).step == run.step == 41
    other = store.run("a")
    assert other.checkpoints()[:2] == [first, second]
    assert np.array_equal(other.load(step=0)["u"], np.arange(50_000.0))
    assert other.load(step=0, path=("u", 7)) == 7
    assert second.state_hash == pagestore.state_hash({"u": 1})


def test_ids_are_the_same_on_every_backend(store):
    with pagestore.open("memory://") as reference:
        saved = [count_up(each.run(name), range(3)) for each, name in ((store, "a"), (reference, "b"))]
    assert saved[0] == saved[1]


def test_the_provider_gives_the_bytes_that_an_id_names(store):
    checkpoint = store.run("a").save({"u": np.arange(300_000.0)})
    assert isinstance(store.pages, pagestore.StatePageProvider)
    waiting, seen = [checkpoint.id], 0
    while waiting:
        page_id = waiting.pop()
        assert blake3(store.pages.get(page_id)).hexdigest() == page_id
        waiting += store.pages.links(page_id)
        seen += 1
    assert seen == 6
    with pytest.raises(MissingPageError, match="ab" * 32) as caught:
        store.pages.get(b"\xab" * 32)
    assert not isinstance(caught.value, LookupError)


def test_loading_by_step_is_exact_and_by_time_is_the_last_before(store):
    run = store.run("a")
    for step in range(0, 80, 2):
        run.save(step, step=step, time=None if step == 6 else step / 10)
    assert [run.load(step=step) for step in (0, 30, 32, 78)] == [0, 30, 32, 78]
    assert [run.load(time=time) for time in (0, 0.7, 3.3, 99)] == [0, 4, 32, 78]
    assert [checkpoint.step for checkpoint in run.checkpoints(29, 36)] == [30, 32, 34]
    assert [checkpoint.step for checkpoint in run.checkpoints(stop=36, last=2)] == [32, 34]
    for point in ({"step": 3}, {"step": 79}, {"step": -1}, {"time": -0.1}):
        with pytest.raises(NotFoundError):
            run.load(**point)


def test_steps_and_times_never_go_back(store):
    run = store.run("a")
    run.save(0, step=5, time=1.0)
    for step in (4, 5):
        with pytest.raises(UsageError, match=r"resume.*rewind.*fork"):
            run.save(1, step=step)
    for options in ({"time": 0.5}, {"time": float("nan")}, {"step": 6.5}, {"step": True}, {"step": 2**70}):
        with pytest.raises(UsageError):
            run.save(1, **options)
    assert run.save(2, step=np.int64(6), time=np.float32(1.5)).step == 6


def test_resume_starts_once_and_refuses_other_params(store):
    assert store.run("a").resume(lambda: {"n": 0}, params={"dt": 0.1, "grid": {"x": 1}}) == ({"n": 0}, 0)
    store.run("a").save({"n": 1})
    assert store.run("a").resume(pytest.fail, params={"grid": {"x": 1}, "dt": 0.1}) == ({"n": 1}, 1)
    with pytest.raises(EnvironmentMismatchError, match=r"params\['grid'\]\['x'\] was 1 and is 2"):
        store.run("a").resume(pytest.fail, params={"dt": 0.1, "grid": {"x": 2}})


def test_update_and_series(store):
    run = store.run("a")
    state = {"agents": {key: {"wealth": key} for key in range(3000)}, "energy": 1.0}
    run.save(state)
    updated = run.update({("agents", 17): {"wealth": -1}, "energy": 2.0}, delete=[("agents", 3)])
    state["agents"][17], state["energy"] = {"wealth": -1}, 2.0
    del state["agents"][3]
    assert updated.state_hash == pagestore.state_hash(state)
    assert run.series(("energy",)) == {0: 1.0, 1: 2.0}
    assert run.series(("agents", 3, "wealth")) == {0: 3}
    with pytest.raises(NotFoundError, match="enrgy"):
        run.series("enrgy")


def test_a_fork_shares_the_past_and_not_the_future(store):
    run = store.run("a")
    saved = count_up(run, range(20))
    fork = run.fork("b", step=17, params={"tax": 2})
    assert (fork.step, fork.origin, fork.params, fork.checkpoints()) == (17, ("a", 17), {"tax": 2}, saved[:18])
    fork.save({"n": -1})
    assert (run.load(step=18), fork.load(step=18)) == ({"n": 18}, {"n": -1})
    assert run.fork("b", step=17, params={"tax": 2}, exist_ok=True).step == 18
    for options in ({"step": 17}, {"step": 16, "exist_ok": True}):
        with pytest.raises(ConflictError, match="already exists"):
            run.fork("b", **options)
    with pytest.raises(EnvironmentMismatchError):
        run.fork("b", step=17, params={"tax": 3}, exist_ok=True)
    store.delete_run("a")
    store.gc()
    assert store.runs() == ["b"]
    assert store.run("b").load(step=3) == {"n": 3}


def test_rewind_drops_the_later_steps(store):
    run = store.run("a")
    for step in range(20):
        run.save(step, time=step)
    run.rewind(step=5)
    assert (run.step, run.time, steps_of(run)) == (5, 5.0, list(range(6)))
    run.save("other", time=5.5)
    assert store.run("a").load(step=6) == "other"
    with pytest.raises(NotFoundError):
        run.rewind(step=7)


def test_a_stale_writer_gets_a_conflict_and_overwrites_nothing(store):
    first, second = store.run("a"), store.run("a")
    first.save("first")
    with pytest.raises(ConflictError):
        second.save("second")
    assert second.step is None
    second.refresh()
    second.save("second")
    for change in (lambda: first.save("late"), lambda: first.rewind(0), lambda: first.prune(keep_last=1)):
        with pytest.raises(ConflictError):
            change()
    store.delete_run("a")
    count_up(store.run("a"), range(2))
    with pytest.raises(ConflictError):
        second.save("into another run of the same name")


def test_a_stale_reader_keeps_its_view_and_is_told_what_was_released(store):
    run = store.run("a")
    count_up(run, range(40))
    stale, old = store.run("a"), run.checkpoint(step=2)
    count_up(run, [40])
    run.prune(keep_last=30)
    store.gc(compact=True)
    assert (stale.step, stale.load(), stale.load(step=12)) == (39, {"n": 39}, {"n": 12})
    with pagestore.open(store.location) if store.location != "memory://" else store as again:
        assert steps_of(again.run("a")) == list(range(11, 41))
        if not store.location.startswith("s3:"):  # S3 may still serve it from its local cache.
            with pytest.raises(NotFoundError, match="pruned"):
                old.load()


def test_gc_frees_what_was_pruned_and_nothing_else(store):
    run, rng = store.run("a"), np.random.default_rng(0)
    states = [rng.random(40_000) for _ in range(6)]
    for state in states:
        run.save(state)
    assert store.gc().deleted_bytes < 20_000
    run.fork("b", step=0)
    run.tag("keep", step=2)
    assert run.prune(keep_last=1).kept == [2, 5]
    store.delete_run("a")
    planned = store.gc(dry_run=True, compact=True)
    assert planned.deleted_bytes > 4 * 250_000
    assert store.gc(compact=True).live_bytes < 2 * 330_000
    assert np.array_equal(store.run("b").load(), states[0])
    assert np.array_equal(store.tagged("keep").load(), states[2])
    assert store.verify().ok
    store.delete_tag("keep")
    store.delete_run("b")
    assert store.gc().live_pages == 0


def test_a_paused_commit_survives_a_collection_of_the_pages_it_reuses(store):
    state = np.random.default_rng(0).random(2_500_000)
    store.run("old").save(state)
    store.delete_run("old")
    run = store.run("new")
    with run.commit() as commit:
        commit.save(state)
        expected, state[:] = state.copy(), 0
        store.gc()
        store.gc()
    assert np.array_equal(store.run("new").load(), expected)
    assert store.verify().ok


def test_states_that_oscillate_make_no_cycle(store):
    first = np.random.default_rng(0).random(20_000)
    second = first.copy()
    second[::100] = 0
    run = store.run("a")
    for step in range(20):
        run.save(second if step % 2 else first)
        if step % 7 == 6:
            run.prune(keep_last=1)
            store.gc(compact=step > 10)
    assert np.array_equal(run.load(step=18), first)
    assert np.array_equal(run.load(step=19), second)


@pytest.mark.parametrize("name", ["../x", "a/b", "é", "[red]", "a@1", " ", "%2F"])
def test_names_are_text(store, name):
    store.run(name).save(name)
    assert store.runs() == [name]
    assert store.run(name, create=False).load() == name


def test_bad_names_and_missing_things_are_refused(store):
    for name in ("", "a\nb", "\x1b[31m", "\ud800", "x" * 201, 7):
        with pytest.raises(UsageError):
            store.run(name)
    for call in (lambda: store.run("a", create=False), lambda: store.delete_run("a"), store.run("a").load):
        with pytest.raises(NotFoundError):
            call()


def test_threads_can_save_at_once(store):
    def work(name):
        state = np.zeros(100_000)
        for step in range(4):
            state[step] = name
            store.run(str(name)).save(state)

    threads = [threading.Thread(target=work, args=(name,)) for name in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [store.run(str(name)).load().sum() for name in range(1, 5)] == [4, 8, 12, 16]


def test_readonly_and_create_false(durable_location):
    for options in ({"create": False}, {"readonly": True}):
        with pytest.raises(NotFoundError):
            pagestore.open(f"{durable_location}-absent", **options)
    with pagestore.open(durable_location) as store:
        store.run("a").save(1)
    with pagestore.open(durable_location, readonly=True) as store:
        run = store.run("a")
        assert run.load() == 1
        assert store.verify().ok
        for change in (lambda: run.save(2), lambda: run.fork("b"), store.gc, lambda: store.delete_run("a")):
            with pytest.raises(UsageError, match="readonly"):
                change()


def test_handles_pickle_as_their_location(durable_location):
    with pagestore.open(durable_location) as store:
        run = store.run("a", environment=pagestore.Environment("engine", "1"))
        run.save(1)
        pickled = pickle.dumps(run)
    assert b"testing" not in pickled
    copy = pickle.loads(pickled)
    assert copy.resume(pytest.fail) == (1, 0)
    copy.store.close()
