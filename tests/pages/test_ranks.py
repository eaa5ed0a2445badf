"""States whose parts repeat each other keep their chains sound, and stores with bad chains go on working."""

import numpy as np
import pytest

import pagestore
from pagestore import CorruptPageError
from pagestore.backends.objects import transaction as s3_transaction
from pagestore.pages import rebase
from pagestore.pages.chains import Base, patch_form, whole_form
from pagestore.pages.form import least_rank, parse_header, with_rank
from pagestore.pages.graph import Walk, on_cycles
from pagestore.pages.page import Page, page_id
from pagestore.store import backend_of
from tests.backends.s3.pages import changed, commit, noise, restore, whole


def misranked(store):
    """The stored forms that break the rule in docs/format.md, as each head sees them."""
    found = set()
    for head in backend_of(store).heads():
        headers = dict(Walk(backend_of(store).source(head, cached=False)).visit(head.roots))
        for key, header in headers.items():
            if any(
                header.rank < least_rank(header.codec, [headers[base].rank] * len(header.bases))
                for base in header.bases
            ):
                found.add(key)
    return found


def require_all_load(store, name, expected):
    checkpoints = store.run(name, create=False).checkpoints()
    assert checkpoints
    for checkpoint in checkpoints:
        np.testing.assert_equal(checkpoint.load(), expected[checkpoint.step])


def advance(queue, rng, rows=20_000):
    return np.concatenate([queue[rows:], rng.random(rows)])


@pytest.mark.parametrize("order", [("best", "u"), ("u", "best")])
@pytest.mark.parametrize(("refresh", "every"), [(3, 5), (2, 3), (5, 2)])
def test_a_best_so_far_copy_survives_compaction(store, order, refresh, every):
    run, u, saved = store.run("r"), np.random.default_rng(0).random(8000), []
    for step in range(20):
        best = u.copy() if step % refresh == 0 else saved[-1]["best"]
        u[step] += 1
        saved.append({name: {"best": best, "u": u.copy()}[name] for name in order})
        run.save(saved[-1])
    assert not misranked(store)
    run.prune(keep_last=1, keep_every=every)
    store.gc(compact=True)
    require_all_load(store, "r", saved)
    assert not misranked(store)


def test_a_state_can_keep_its_last_frames(store):
    run, u, saved = store.run("r"), np.random.default_rng(0).random(50_000), [{"history": []}]
    for step in range(1, 25):
        history = [*saved[-1]["history"][-2:], u.copy()]
        u[step] += 1
        saved.append({"history": history, "u": u.copy()})
        run.save(saved[-1], step)
    require_all_load(store, "r", saved)
    assert not misranked(store)
    assert store.usage().stored_bytes < 6 * u.nbytes


def test_a_queue_beside_its_snapshot(local_store):
    rng, saved = np.random.default_rng(0), []
    run, state = local_store.run("r"), {"snapshot": None, "queue": rng.random(500_000)}
    for step in range(20):
        state = {"snapshot": state["queue"] if step == 5 else state["snapshot"], "queue": advance(state["queue"], rng)}
        saved.append(state)
        run.save(state)
    require_all_load(local_store, "r", saved)
    assert not misranked(local_store)


def test_two_copies_that_overlap(local_store):
    rng = np.random.default_rng(0)
    states = [rng.random(500_000)]
    for _ in range(18):
        states.append(advance(states[-1], rng))
    one, two = pagestore.open("memory://"), pagestore.open("memory://")
    for step in range(10):
        one.run("one").save(states[step])
        two.run("two").save(states[9 + step])
    two.copy_to(local_store, progress=lambda *_: "one" in local_store.runs() or one.copy_to(local_store))
    require_all_load(local_store, "one", states)
    require_all_load(local_store, "two", states[9:])
    assert not misranked(local_store)


def test_a_save_that_lands_during_compaction_on_s3(new_location):
    rng, store = np.random.default_rng(0), pagestore.open(new_location("moto"))
    states = [rng.random(500_000)]
    for _ in range(5):
        states.append(advance(states[-1], rng))
    for queue in states:
        store.run("a").save(queue)
    # Run b comes to a's last state by a longer road, so that compaction gives it a's form, and so a's bases.
    saved = [states[-1], rng.random(500_000)]
    for _ in range(8):
        saved.insert(0, np.concatenate([rng.random(17_000), saved[0][:-17_000]]))
    run = store.run("b")
    for queue in saved:
        run.save(queue)

    def meanwhile(phase, *_):
        while phase == "compacting" and len(saved) < 20:
            saved.append(states[-2] if len(saved) == 10 else advance(saved[-1], rng, 15_000))
            run.save(saved[-1])

    pagestore.open(store.location).gc(compact=True, progress=meanwhile)
    assert len(saved) == 20
    require_all_load(pagestore.open(store.location), "b", saved)
    assert not misranked(store)


def test_a_copy_outlives_a_compaction_of_its_source(local_store):
    rng, saved = np.random.default_rng(0), []
    run, u = local_store.run("r"), rng.random(700_000)
    for _ in range(40):
        u[rng.integers(0, len(u), 50)] = rng.random(50)
        saved.append(u.copy())
        run.save(u)
    run.prune(keep_last=2, keep_every=13)
    target, reports = pagestore.open("memory://"), []
    local_store.copy_to(target, progress=lambda *_: reports or reports.append(local_store.gc(compact=True)))
    assert reports[0].reencoded_pages
    require_all_load(target, "r", saved)


def test_compaction_keeps_the_old_form_if_the_new_one_does_not_read_back(store, monkeypatch):
    rng, saved = np.random.default_rng(0), []
    run, u = store.run("r"), rng.random(20_000)
    for _ in range(8):
        u[rng.integers(len(u), size=500)] = 0
        saved.append(u.copy())
        run.save(u)
    run.prune(keep_last=2)
    monkeypatch.setattr(
        rebase, "whole_form", lambda key, page, width: whole_form(key, Page(bytes(page.body)[::-1]), width)
    )
    with pytest.raises(CorruptPageError):
        store.gc(compact=True)
    require_all_load(store, "r", saved)
    assert store.verify().ok


def test_a_chain_that_is_too_long_loads_and_compaction_mends_it(store):
    bodies = [noise(0, 40_000)]
    forms = [whole(bodies[0])]
    for step in range(1, 200):
        base = Base(forms[-1][0], parse_header(*forms[0]), bodies[-1])
        bodies.append(changed(bodies[-1], step))
        key = page_id(bodies[-1])
        forms.append((key, with_rank(key, patch_form(key, Page(bodies[-1]), 8, base, 1), 1 + step % 20)))
    with pytest.MonkeyPatch.context() as patch:  # Any rank is stored, as it could be in format 1.
        patch.setattr("pagestore.backends.local.admission.refit", lambda *_: ())
        patch.setattr(s3_transaction, "refit", lambda *_: ())
        commit(backend_of(store), "other/chain", *forms)
    assert len(misranked(store)) == 9
    assert restore(backend_of(store), "other/chain") == bodies
    before = store.gc().live_bytes
    assert store.gc(compact=True).reencoded_pages == 9
    assert not misranked(store)
    assert restore(backend_of(store), "other/chain") == bodies
    assert store.gc().live_bytes < before + 40_000  # None of them had to be made whole.


@pytest.mark.parametrize("quick", [False, True])
def test_verify_names_what_a_cycle_has_destroyed_and_the_run_goes_on(new_location, quick):
    location, saved = new_location("lmdb"), [np.random.default_rng(0).random(8000)]
    with pagestore.open(location) as store:
        for step in range(4):
            saved[step:] = [saved[-1] + (np.arange(8000) == step)]
            store.run("r").save(saved[step])
        one, two = (Base(page_id(u.tobytes()), None, u.tobytes()) for u in saved[1:3])
        with backend_of(store)._database.write() as table:
            form = patch_form(one.id, Page(one.body), 8, two._replace(header=table.header(two.id)), 1)
            table.put_forms({one.id: form})
    with pagestore.open(location, readonly=True) as store:
        report = store.verify(quick=quick)
        assert {fault.page_id for fault in report.faults} == {one.id.hex(), two.id.hex()}
        assert {lost.step for fault in report.faults for lost in fault.checkpoints} == {1, 2, 3}
        with pytest.raises(CorruptPageError, match="lead back"):
            store.run("r").load(3)
    with pagestore.open(location) as store:
        store.gc(compact=True)
        run = store.run("r")
        for step in range(20):  # The first is the lost state itself, and one of the others skips back.
            state = saved[3] + (np.arange(8000) < step)
            np.testing.assert_equal(run.save(state).load(), state)
        assert [loss.damaged for loss in store.salvage().losses] == [[1, 2]]
        assert store.verify().ok


def test_only_the_pages_on_a_cycle_are_blamed():
    bases = {"above": ["a"], "a": ["b", "below"], "b": ["a"], "below": ["whole"], "self": ["self"]}
    assert on_cycles(bases) == {"a", "b", "self"}
