import random

import pytest

from pagestore import MissingPageError, UsageError
from pagestore.pages.reader import PageReader
from pagestore.run import view_of
from tests.damage import delete_page


def decide(run, records, *, checkpoint=True):
    with run.commit() as commit:
        for key, record in records.items():
            commit.decide(key, record)
        if checkpoint:
            commit.save(len(records))
    return commit.checkpoint


def test_each_checkpoint_sees_exactly_what_was_decided_by_then(store):
    run = store.run("a")
    first = decide(run, {"a": {"x": 1}, 1: "int", "1": "text"})
    second = decide(run, {f"k{n}": n for n in range(100)})
    decide(run, {"late": None}, checkpoint=False)
    run.prune(keep_last=2)
    store.gc()
    assert dict(first.decisions) == {"a": {"x": 1}, 1: "int", "1": "text"}
    assert (len(second.decisions), second.decisions["k99"], second.decisions.get("late", "no")) == (103, 99, "no")
    assert store.run("a").decisions["late"] is None
    for key in ("k0", True, 1.0, ["unhashable"]):
        assert key not in first.decisions


def test_a_decision_never_changes(store):
    run = store.run("a")
    decide(run, {f"k{n}": [n] for n in range(100)})
    decide(run, {"k5": [5], "new": 1})
    with pytest.raises(UsageError, match="'k5' was already decided"):
        decide(run, {"other": 1, "k5": [5.0]})
    with pytest.raises(UsageError), run.commit() as commit:
        commit.decide("twice", 1)
        commit.decide("twice", 2)
    assert (run.step, len(run.decisions)) == (1, 101)


def test_rewinds_and_forks_agree_with_a_dict(local_store):
    rng, run, history = random.Random(0), local_store.run("a"), []
    for turn in range(120):
        if history and rng.random() < 0.15:
            del history[rng.randrange(len(history) // 2, len(history)) + 1 :]
            if rng.random() < 0.5:
                run.rewind(len(history) - 1)
            else:
                run = run.fork(f"fork {turn}", len(history) - 1)
        known = history[-1] if history else {}
        fresh = {key: turn for key in rng.sample(range(20_000), rng.choice([1, 5, 60, 700])) if key not in known}
        decide(run, fresh)
        history.append(known | fresh)
        for key in rng.sample(range(20_000), 5):
            assert run.decisions.get(key) == history[-1].get(key)
    local_store.gc()
    assert list(local_store.run(run.name).decisions) == list(history[-1])


def test_queries_page_by_results_and_by_bytes(store):
    run = store.run("a")
    for step in range(4):
        decide(run, {f"{step}-{n}": "x" * 100 for n in range(10)})
    for budget in ({"limit": 7}, {"max_bytes": 500}, {"max_bytes": 1}):
        found, cursor = [], None
        while not found or cursor:
            page = run.decisions.query(1, 3, cursor=cursor, **budget)
            assert 0 < len(page.decisions) <= 7
            found, cursor = found + page.decisions, page.cursor
        assert [(each.key, each.step) for each in found] == [(f"{s}-{n}", s) for s in (1, 2) for n in range(10)]
    cursor = run.decisions.query(limit=25).cursor
    decide(run, {"more": 1})
    assert run.decisions.query(cursor=cursor, limit=1).decisions[0].key == "2-5"
    run.rewind(1)
    decide(run, {f"other-{n}": 0 for n in range(10)})
    with pytest.raises(UsageError, match="cursor"):
        run.decisions.query(cursor=cursor)


def test_damage_is_not_absence(local_store):
    run = local_store.run("a")
    decide(run, {"a": 1})
    delete_page(local_store, view_of(run).timeline.decisions.end.chain)
    with pytest.raises(MissingPageError):
        run.decisions.get("a")
    with pytest.raises(MissingPageError):
        local_store.gc()


def test_a_lookup_reads_few_pages_and_a_save_reads_none_of_them(local_store, monkeypatch):
    run = local_store.run("a")
    for batch in range(40):
        decide(run, {f"{batch}-{n}": n for n in range(2000)})
    reads, read = [], PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda *given: reads.append(1) or read(*given))
    assert local_store.run("a").decisions["0-7"] == 7
    assert 0 < len(reads) <= 12
    reads.clear()
    local_store.run("a").save("state")
    assert not reads
