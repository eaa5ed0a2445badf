"""A small store with every kind of page and stored form, and every way to read it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pagestore
from pagestore import Store
from pagestore.store import open_store_of
from tools.stress.sites import form_kinds
from tools.stress.states import apply, fingerprint, first_state

Reads = dict[str, Callable[[Store], Any]]

_CHANGES = [("poke", "flip"), ("shift", "pay"), ("grow", "flip"), ("write", "poke"), ("count",), ("poke",), ("count",)]
_ENVIRONMENT = pagestore.Environment("specimen", "1")
_SAVED = (1, 2, 3, 4, 5)
_FORMS = {f"{kind} forms" for kind in ("raw", "zstd", "lanes", "pco", "patch", "dictionary", "predicted", "two-base")}


def fill(store: Store) -> None:
    """Most steps are saved with `compression="small"`, and the last without, whatever the handle has."""
    given, open_store_of(store).cache.compression = open_store_of(store).cache.compression, "small"
    run = store.run("main", environment=_ENVIRONMENT)
    state, _ = run.resume(first_state, params={"rate": 0.5})
    for step, changes in enumerate(_CHANGES, 1):
        if step == _SAVED[-1]:
            open_store_of(store).cache.compression = "fast"
        with run.commit(step, time=step / 2) as commit:
            for change in changes:
                commit.append((change, step))
                apply(state, (change, step))
            commit.decide(step, {"step": step})
            if step in (1, 6):
                commit.retain("cold", [*range(900), step])
                commit.emit({"mail": step})
            if step == 2:
                leaf = commit.pages.put("engine", b"leaf" * 100)
                commit.retain("engine", pagestore.PageRoot(commit.pages.put("engine", b"root", [leaf])))
            if step in _SAVED:
                commit.save(state, meta={"step": step} if step == 2 else None)
    open_store_of(store).cache.compression = given
    run.tag("pinned", 2)
    run.fork("branch", 3).save(apply(run.load(3), ("poke", 99)))
    run.prune(keep_last=3)  # Step 1 is then kept only as its deltas' base.
    store.gc()
    lacking = _FORMS - form_kinds(store).keys()
    assert not lacking, f"the specimen has no {lacking}"


def _engine_pages(store: Store) -> list[bytes]:
    root = store.tagged("pinned").archives["engine"].id
    return [store.pages.get(page) for page in (root, *store.pages.links(root))]


def _checkpoint(store: Store, name: str, step: int) -> Any:
    checkpoint = store.run(name).checkpoint(step)
    archives = {name: archive.load() for name, archive in checkpoint.archives.items() if archive.is_value}
    return fingerprint(checkpoint.load()), checkpoint.meta, archives, checkpoint.environment, checkpoint.parent


def _main(store: Store) -> pagestore.Run:
    return store.run("main", environment=_ENVIRONMENT)


CHECKPOINTS = [("main", step) for step in (0, 2, 3, 4, 5)] + [("branch", step) for step in range(5)]
READS: Reads = {
    **{f"{name}@{step}": partial(_checkpoint, name=name, step=step) for name, step in CHECKPOINTS},
    "checkpoints": lambda store: [checkpoint.id for checkpoint in _main(store).checkpoints()],
    "tag": lambda store: fingerprint(store.tagged("pinned").load()),
    "replay": lambda store: fingerprint(_main(store).load(apply=apply)),
    "replay from the start": lambda store: fingerprint(_main(store).load(1, apply=apply)),
    "part": lambda store: _main(store).load(4, path=("agents", 26)),
    "series": lambda store: _main(store).series(("agents", 26)),
    "journal": lambda store: list(_main(store).journal()),
    "decisions": lambda store: [_main(store).decisions.get(key) for key in range(9)],
    "query": lambda store: _main(store).decisions.query().decisions,
    "outbox": lambda store: _main(store).outbox.pending(),
    "params": lambda store: _main(store).params,
    "environment": lambda store: _main(store).environment,
    "engine pages": _engine_pages,
}


def read_all(store: Store, allowed: Any = ()) -> dict[str, Any]:
    """What each read gives, or the error that it raises if that is `allowed`."""
    results = {}
    for name, read in READS.items():
        try:
            results[name] = read(store)
        except allowed as error:
            results[name] = error
    return results
