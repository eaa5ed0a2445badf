import numpy as np
import pytest
from blake3 import blake3

from pagestore import MissingPageError, NotFoundError, PageRoot, UsageError
from tests.damage import delete_page


def test_a_root_is_inherited_until_it_is_replaced_or_released(store):
    run, cold = store.run("a"), np.random.default_rng(0).random(50_000)
    with run.commit() as commit:
        commit.retain("economy", {"prices": cold})
    run.save(1)
    with run.commit() as commit:
        commit.save(2)
        commit.retain("economy", "replaced")
        commit.retain("weather", [1])
    with run.commit() as commit:
        commit.release("economy")
        commit.save(3)
        with pytest.raises(NotFoundError):
            commit.release("economy")
    store.gc()
    first, second, third = store.run("a").checkpoints()
    assert np.array_equal(first.archives["economy"].load(path="prices"), cold)
    assert (second.archives["economy"].load(), list(third.archives)) == ("replaced", ["weather"])
    run.prune(keep_last=2)
    assert store.gc(compact=True).live_bytes < 50_000


def test_a_rewind_between_checkpoints_restores_the_roots_of_that_step(store):
    run = store.run("a")
    run.save(0)
    for step in (1, 2, 3):
        with run.commit() as commit:
            commit.append(step)
            commit.retain("cold", step)
    run.save(6)
    store.gc()
    assert run.fork("b", step=2).save(3).archives["cold"].load() == 2
    run.rewind(0)
    assert not run.save(0).archives


def test_participants_are_asked_at_each_checkpoint(store):
    class Ledger:
        def __init__(self):
            self.books = {"2026": [1], "2027": [2]}

        def archive_roots(self, pages):
            return self.books | {"index": PageRoot(pages.put("ledger", repr(list(self.books)).encode()))}

    run, ledger = store.run("a"), Ledger()
    run.add_participant("ledger", ledger)
    assert list(run.save(0).archives) == ["ledger/2026", "ledger/2027", "ledger/index"]
    del ledger.books["2026"]
    archives = run.save(1).archives
    assert list(archives) == ["ledger/2027", "ledger/index"]
    assert store.pages.get(archives["ledger/index"].id) == b"['2027']"


def test_an_engines_pages_keep_its_ids_and_survive_collections(store):
    run = store.run("a")
    with run.commit() as commit:
        leaf = commit.pages.put("engine/1", b"leaf", id=blake3(b"engine/1\0leaf").digest())
        root = commit.pages.put("engine/1", b"root", [leaf])
        assert commit.pages.get(leaf) == b"leaf"
        store.gc()
        commit.retain("world", PageRoot(root))
        commit.save(0)
    with run.commit() as commit:
        newer = commit.pages.put("engine/1", b"newer root", [leaf])
        commit.retain("world", PageRoot(newer))
        commit.save(1)
    run.prune(keep_last=1)
    store.gc()
    assert (store.pages.get(leaf), store.pages.links(newer)) == (b"leaf", (leaf,))
    assert store.verify().ok


def test_wrong_ids_and_links_are_refused(store):
    with store.run("a").commit() as commit:
        leaf = commit.pages.put("e", b"leaf")
        commit.retain("r", PageRoot(commit.pages.put("e", b"root", [leaf])))
    with store.run("a").commit() as commit:
        with pytest.raises(UsageError, match="other links"):
            commit.pages.put("e", b"root", [])
        with pytest.raises(UsageError, match="id under the domain"):
            commit.pages.put("e", b"other", id=leaf)
        with pytest.raises(MissingPageError):
            commit.pages.put("e", b"dangling", ["00" * 32])
        with pytest.raises(UsageError):
            commit.pages.put("", b"no domain")


def test_a_root_with_a_missing_page_is_not_committed(local_store):
    with local_store.run("a").commit() as commit:
        leaf = commit.pages.put("e", b"leaf")
        root = commit.pages.put("e", b"root", [commit.pages.put("e", b"middle", [leaf])])
        commit.retain("r", PageRoot(root))
    delete_page(local_store, leaf)
    with pytest.raises(MissingPageError, match=leaf), local_store.run("b").commit() as commit:
        commit.retain("r", PageRoot(root))
    assert local_store.runs() == ["a"]
