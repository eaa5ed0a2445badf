import dataclasses
import random
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given

import pagestore
from pagestore import NotFoundError
from tests.values.exact import assert_same
from tests.values.samples import Agent, Pair, random_graph, seeded, trees


def children(value):
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if key in dict.fromkeys([key]) and "nan" not in repr(key)]
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else []


def check_paths(state, rng, walks):
    with pagestore.open("memory://") as store:
        checkpoint = store.run("r").save(state)
        for _ in range(walks):
            path, value = (), state
            while len(path) < 6 and (parts := children(value)):
                key, value = rng.choice(parts)
                path += (key,)
                assert_same(value, checkpoint.load(path))


@seeded(80)
@given(trees)
def test_a_path_into_a_tree_equals_indexing(state):
    check_paths([state, state, {"k": state}], random.Random(0), 3)


@pytest.mark.parametrize(("size", "graphs"), [(4, 60), (900, 6)])
def test_a_path_into_a_graph_equals_indexing(size, graphs):
    rng = random.Random(size)
    for _ in range(graphs):
        check_paths(random_graph(rng, size, 5), rng, 3)


def test_a_part_that_leads_back_to_its_owner_is_the_owners_part(run):
    model = Agent("model", [])
    model.data.append(Agent(0, model))
    run.save({"model": model})
    agents = run.load(path=("model", "data"))
    assert agents[0].data.data is agents


def test_keys_mean_what_they_mean_in_python(run):
    rows = [(n, "x") for n in range(1000)]
    run.save({"rows": rows, "by": {(1,): "t", 1: "i"}, "long": dict(rows), "u": np.eye(3), "p": Pair(1, 2)})
    assert run.load(path=("rows", -1, slice(1))) == (999,)
    assert run.load(path=("rows", slice(2))) == rows[:2]
    assert run.load(path=("by", np.int64(1))) == "i"
    assert run.load(path=("long", 700.0)) == "x"
    assert run.load(path=("u", (1, 1))) == 1
    assert run.load(path=("p", "data")) == 2


@pytest.mark.parametrize(
    "path", ["no", ("rows", 1000), ("rows", "a"), ("rows", 0, 0), ("d", "no"), ("d", []), ("long", -1), ("u", 3)]
)
def test_a_path_that_is_not_there(run, path):
    run.save({"rows": [0] * 1000, "d": defaultdict(list), "long": dict.fromkeys(range(600)), "u": np.eye(3)})
    with pytest.raises(NotFoundError, match="there is no state"):
        run.load(path=path)


def test_a_series_of_a_mistyped_run_is_not_found(run):
    with pytest.raises(NotFoundError, match="there is no run 'r'"):
        run.series("x")


def test_a_path_reads_only_its_own_pages(run, reads):
    agents = {n: {"id": n, "notes": f"{n:0100}"} for n in range(30_000)}
    checkpoint = run.save({"agents": agents, "u": np.arange(1e6), "v": np.arange(1e5), "log": list(agents), "t": 1})
    for path, most in [("t", 2000), ("v", 810_000), (("agents", 17_000), 600_000), (("log", 5), 30_000)]:
        reads.clear()
        checkpoint.load(path)
        assert 0 < sum(reads.values()) < most
