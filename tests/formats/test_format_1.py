"""Stores that format 1 wrote keep opening, whole."""

import json
from pathlib import Path

import pytest

import pagestore
from pagestore.pages import codecs
from tests.damage import reached_pages
from tests.formats import history
from tests.values.exact import assert_same

FOLDER = Path(__file__).parent / "format_1"
IDS = {int(step): ids for step, ids in json.loads((FOLDER / "ids.json").read_text()).items()}


@pytest.fixture(params=["local", "s3", "packed"])
def stored(request, open_copy):
    return open_copy(FOLDER / request.param.replace("packed", "main.pack")), request.param != "packed"


def test_all_that_was_stored_comes_back(stored):
    store, is_whole_store = stored
    run = store.run("main", environment=history.ENVIRONMENT)
    assert store.verify().ok
    assert {each.step: [each.id, each.state_hash] for each in run.checkpoints()} == IDS
    for step in (0, 1, 7, 17, 18):
        assert_same(history.state(step), run.load(step))
    newest = run.checkpoint()
    assert (newest.time, newest.meta, run.params) == (9.0, {"step": 18}, {"dt": 0.5})
    assert newest.environment == history.ENVIRONMENT
    assert [entry.event for entry in run.journal()] == [{"event": step} for step in range(1, 20)]
    assert dict(run.decisions) == {
        key: value for step in range(1, 19) for key, value in history.decisions(step).items()
    }
    assert newest.archives["cold"].load() == [1, 2, 3]
    assert [store.pages.get(link) for link in store.pages.links(newest.archives["pages"].id)] == [b"leaf"]
    assert [effect.effect for effect in run.outbox.pending()] == ["pending"]
    if is_whole_store:
        fork = store.run("fork é")
        assert (store.tagged("early").id, fork.origin, fork.retention.keep_last) == (IDS[2][0], ("main", 3), 100)


def test_they_use_every_codec(stored):
    used = {(header.codec, len(header.bases)) for header in reached_pages(stored[0]).values()}
    whole = {(codec, 0) for codec in (codecs.RAW, codecs.ZSTD, codecs.LANES)}
    assert used == whole | {(codecs.PATCH, 1), (codecs.DICTIONARY, 1), (codecs.DICTIONARY, 2)}


def test_a_run_goes_on(stored):
    store, _ = stored
    run = store.run("main")
    run.save(history.state(3))
    run.prune(keep_last=2, drop_journal=True)
    store.gc(compact=True)
    assert store.verify().ok
    assert_same(history.state(18), run.load(18))


def test_an_update_gives_the_hash_of_today_and_the_formats_compare_as_equal(stored):
    run, state = stored[0].run("main").fork("edited", 18), history.state(18)
    state["agents"][700]["wealth"] = -1
    assert run.update({("agents", 700, "wealth"): -1}).state_hash == pagestore.state_hash(state)
    assert [each.path for each in pagestore.compare(run.checkpoint(18), run.checkpoint())] == [
        ("agents", 700, "wealth")
    ]
    assert pagestore.compare(run.checkpoint(18), run.save(history.state(18))) == []
