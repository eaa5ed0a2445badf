import copy
import random
from collections import OrderedDict, defaultdict, deque
from itertools import accumulate

import numpy as np
import pytest

from pagestore import NotFoundError, UnsupportedValueError, UsageError, state_hash
from pagestore.checkpoint import as_stored
from pagestore.values.read.lazy_tree import resolve
from tests.values.exact import assert_same
from tests.values.samples import Agent, Frozen, Pair, Slotted


def owner_of(state, path):
    for key in path[:-1]:
        state = getattr(state, key) if isinstance(state, Agent | Slotted | Frozen) else state[key]
    return state


def check_update(run, state, changes, delete=()):
    """Makes the same changes to `state`, by hand."""
    checkpoint = run.update(changes, delete)
    for path, value in changes.items():
        owner = owner_of(state, path)
        (setattr if isinstance(owner, Agent | Slotted) else type(owner).__setitem__)(
            owner, path[-1], copy.deepcopy(value)
        )
    for path in delete:
        del owner_of(state, path)[path[-1]]
    assert checkpoint.state_hash == state_hash(state)


@pytest.mark.parametrize("kind", [list, dict])
@pytest.mark.parametrize(
    "item", [lambda n: n, lambda n: {"kind": "k", "x": n}, lambda n: 0], ids=["id", "late", "same"]
)
def test_changes_at_page_boundaries(run, kind, item):
    rng = random.Random(1)
    items = list(map(item, range(9000)))
    state = {"c": items if kind is list else dict(enumerate(items))}
    run.save(state)
    for turn in range(12):
        keys = list(state["c"]) if kind is dict else range(len(state["c"]))
        chunks = as_stored(run.checkpoint()).read_state(lambda root: resolve(root.peek().item(0)).item_chunks())
        ends = list(accumulate(chunk.size for chunk in chunks))
        near = sorted({min(rng.choice([1, *ends]) + rng.choice([-2, -1, 0]), len(keys) - 1) % len(keys) for _ in "abc"})
        changes = {("c", keys[near[0]]): item(-turn)}
        if kind is dict:
            changes |= {("c", f"{turn}-{n}"): item(n) for n in range(rng.choice([0, 1, 700]))}
        doomed = range(near[-1], max(near[-1] - 1200, 0), -1) if turn % 6 == 5 else reversed(near[1:])
        check_update(run, state, changes, [("c", keys[at]) for at in doomed])
    assert_same(state, run.load())


def test_crossing_the_paging_thresholds_both_ways(run):
    state = {"d": dict.fromkeys(range(512)), "l": list(range(514)), "s": "x"}
    run.save(state)
    check_update(run, state, {("d", "new"): 1, ("s",): "x" * 40_000}, [("l", 0)])
    check_update(run, state, {}, [("l", -1)])
    check_update(run, state, {("s",): "y"}, [("d", 3)])


LONG = {
    "text": lambda: "é" * 40_000,
    "bytes": lambda: bytes(40_000),
    "array": lambda: np.ones((90, 90), order="F"),
    "list": lambda: list(range(600)),
    "tuple": lambda: tuple(range(600)),
    "set": lambda: set(range(600)),
    "dict": lambda: dict.fromkeys(range(600)),
    "deque": lambda: deque(range(600)),
    "integer": lambda: 1 << 300_000,
}


@pytest.mark.parametrize("name", LONG)
def test_long_values_off_the_path(run, name):
    long = LONG[name]
    state = {
        "flat": {"long": long(), "n": 0},
        "rows": [(long(), n) for n in range(3)],
        "records": [{"long": long(), "n": n} for n in range(3)],
        "classes": [cls(long(), 0) for cls in (Agent, Slotted, Frozen, Pair)],
        "paged": [long() if n % 300 == 1 else n for n in range(900)],
    }
    run.save(state)
    for path in [("flat", "n"), ("records", 1, "n"), ("classes", 0, "data"), ("paged", 0), ("records", 0, "long")]:
        check_update(run, state, {path: 7})
    assert_same(state, run.load())


def test_changes_inside_every_kind_of_owner(run):
    state = {
        "agents": {n: Agent(n, Slotted(n, [n])) for n in range(700)},
        "u": np.zeros((100, 100)),
        "small": np.zeros(3),
        "groups": defaultdict(list, {n: [n] for n in range(700)}),
        "ordered": OrderedDict(a=1, b=2),
        "fixed": tuple([n] for n in range(600)),
    }
    run.save(state)
    check_update(run, state, {("agents", 5, "id"): -1, ("agents", 600, "data", "data", 0): "x"}, [("agents", 6)])
    check_update(run, state, {("u", (3, 4)): 1.5, ("u", 7, 8): 2, ("small", 1): 4, ("fixed", 9, 0): None})
    check_update(run, state, {("groups", "new"): [1], ("groups", 3, 0): 9, ("ordered", "a"): 0}, [("groups", 4)])
    assert_same(state, run.load())


def test_assigned_values_are_copies_that_keep_their_inner_sharing(run):
    state, inner = {"log": list(range(2000))}, [1]
    run.save(state)
    check_update(run, state, {("a",): inner, ("b",): inner, ("a", 0): 2})
    assert inner == [1]
    check_update(run, state, {("log", 1500): [inner, (inner,)]})
    check_update(run, state, {("log", 1500, 0, 0): 3})
    assert run.load(path=("log", 1500)) == [[3], ([3],)]
    check_update(run, state, {}, [("log", 1500, 1)])


def test_dropping_one_of_two_like_references_leaves_an_object_that_is_not_shared(run):
    inner = [1]
    state = {"pair": [inner, inner]}
    run.save(state)
    check_update(run, state, {}, [("pair", 0)])


def test_a_change_shows_through_a_view(run):
    u = np.zeros(9000)
    run.save({"u": u, "v": u[1:]})
    run.update({("v", 0): 5})
    assert run.load(path=("u", 1)) == 5


@pytest.mark.parametrize(
    ("changes", "delete", "error"),
    [
        ({("groups", "absent", 0): 1}, [], NotFoundError),
        ({("log", 600): 1}, [], NotFoundError),
        ({("agent", "typo"): 1}, [], NotFoundError),
        ({}, [("long", "absent")], NotFoundError),
        ({("frozen", "id"): 1}, [], UsageError),
        ({}, [()], UsageError),
        ({("counts", 0): 1.5}, [], UsageError),
        ({("log", 0): print}, [], UnsupportedValueError),
    ],
)
def test_a_change_that_cannot_be_made_commits_nothing(run, changes, delete, error):
    log = list(range(600))
    run.save(
        {"groups": defaultdict(list), "log": log, "long": dict.fromkeys(log), "agent": Agent(1), "frozen": Frozen(1)}
        | {"counts": np.arange(2)}
    )
    with pytest.raises(error):
        run.update(changes, delete)
    assert run.step == 0


def test_a_long_dict_with_other_keys_than_text_is_searched_and_not_read(run, reads):
    state = {"cells": {(n, n + 1): f"{n:0200}" for n in range(30_000)}}
    run.save(state)
    reads.clear()
    assert run.load(path=("cells", (17_000, 17_001))).endswith("17000")
    check_update(run, state, {("cells", (17_000, 17_001)): "changed", ("cells", (0, 0)): "new"})
    assert 0 < sum(reads.values()) < 1_500_000


def test_update_reads_only_keys_and_the_pages_that_change(run, reads):
    run.save({"agents": {n: f"{n:0200}" for n in range(30_000)}, "u": np.arange(1e6)})
    reads.clear()
    run.update({("agents", 17_000): "changed"})
    assert 0 < sum(reads.values()) < 1_000_000


def test_one_path_to_delete_is_not_taken_for_several_keys(local_store):
    run = local_store.run("r")
    run.save({"agents": {"bob": 1}, "bob": 2})
    with pytest.raises(UsageError, match="one path or several keys"):
        run.update(delete=("agents", "bob"))
    assert run.update(delete=(("agents", "bob"), "bob")).load() == {"agents": {}}
