"""Graphs of ordinary objects."""

import functools
import gc
import itertools
import json
import logging
import random
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import attrs
import numpy as np
import pytest

import pagestore
from pagestore import UnsupportedValueError, compare, exchange, state_hash
from pagestore.values import addresses
from tests.values import zoo
from tests.values.samples import Point
from tests.values.zoo import Health, Plain, World, crowd, picture

ROOT = Path(__file__).parents[2]
SIZES = [3] * 40 + [25] * 40 + [700] * 4 + [2500] * 2


@pytest.fixture
def run():
    with pagestore.open("memory://", trust=zoo.TRUST) as store:
        yield store.run("r")


def python(*arguments, cwd=ROOT):
    return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=cwd, text=True)


LOAD_ALL = """
import json, sys, pagestore
from tests.values import zoo

store = pagestore.open(sys.argv[1], trust=zoo.TRUST)
states = {name: [each.load() for each in store.run(name).checkpoints()] for name in store.runs()}
print(json.dumps({name: [[zoo.picture(s), pagestore.state_hash(s)] for s in each] for name, each in states.items()}))
"""


def test_random_graphs_that_change_between_saves_load_alike_in_a_new_process(tmp_path):
    expected = {}
    with pagestore.open(tmp_path / "s", trust=zoo.TRUST) as store:
        for seed, size in enumerate(SIZES):
            world, run = World(seed, size), store.run(str(seed))
            for _ in range(3):
                expected.setdefault(run.name, []).append([picture(world), run.save(world).state_hash])
                world.change()
    loaded = json.loads(python("-c", LOAD_ALL, tmp_path / "s"))
    assert [name for name in expected if loaded[name] != expected[name]] == []


@pytest.mark.parametrize("seed", range(24))
def test_a_part_of_a_random_graph_loads_as_it_is_in_the_whole(run, seed):
    world = World(seed, 700 if seed < 3 else 12, weak=False)
    checkpoint = run.save({"links": world.links, "things": world.things})
    for at in random.Random(seed).sample(range(len(world.things)), 3):
        assert picture(checkpoint.load(("things", at))) == picture(world.things[at])


@pytest.mark.parametrize("seed", range(24))
def test_an_update_of_a_random_graph_equals_changing_it_and_saving(run, seed):
    world, rng = World(seed, 700 if seed < 6 else 12), random.Random(seed)
    run.save(world)
    for value in (1.5, [1, {"a": None}], "x" * 40_000, Plain(0, []), None):
        at = rng.choice([at for at, links in enumerate(world.links) if links])
        world.links[at][0] = value
        assert run.update({("links", at, 0): value}).state_hash == state_hash(world)
    assert picture(run.load()) == picture(world)


def test_many_agents_with_friends_save_by_default_and_a_death_costs_little():
    agents = crowd(30_000)
    with pagestore.open("memory://") as store:
        run = store.run("r")
        run.save({"agents": agents})
        first = store.usage().stored_bytes
        del agents[5]
        checkpoint = run.save({"agents": agents})
        assert store.usage().stored_bytes - first < first / 50
        assert checkpoint.state_hash == run.checkpoint().state_hash == state_hash({"agents": agents})
        assert picture(run.load()["agents"]) == picture(agents)


def test_sharing_does_not_make_a_path_or_an_update_read_everything(run, reads):
    u = np.random.default_rng(0).random(1 << 19)
    state = {"agents": crowd(30_000), "u": u, "interior": u[1:-1], "t": 0}
    for agent in state["agents"]:
        agent.notes = f"{agent.number:0100}"
    run.save(state)
    run.load()
    everything = sum(reads.values())
    for call in (
        lambda: run.load(path=("agents", 20_000, "links", 0, "x")),
        lambda: run.update({("agents", 20_000, "x"): 2.5, "t": 1}),
    ):
        reads.clear()
        call()
        assert 0 < sum(reads.values()) < everything / 3
    state["agents"][20_000].x, state["t"] = 2.5, 1
    assert run.checkpoint().state_hash == state_hash(state)


def test_one_list_that_two_of_many_like_objects_hold_is_noticed(run):
    agents = crowd(2000)
    agents[7].links = agents[1900].links
    loaded = run.save(agents).load()
    assert loaded[7].links is loaded[1900].links


def test_a_change_is_found_behind_objects_that_have_not_changed(run):
    agents = crowd(12_000)
    state = {"first": agents[0], "rest": {"deep": [[agents]]}}
    old = run.save(state)
    agents[9000].x = 2.5
    (difference,) = compare(old, new := run.save(state))
    assert new.load(difference.path) == 2.5
    (difference,) = compare(old, new, path="first")
    assert new.load(difference.path) == 2.5


@pytest.mark.parametrize("link", [lambda n, rest: Plain(n, rest), lambda n, rest: (n, rest), zoo.Stateful])
def test_a_chain_needs_no_recursion(run, link):
    chain = functools.reduce(lambda rest, n: link(n, rest), range(20_000), None)
    checkpoint = run.save({"chain": chain})
    assert picture(checkpoint.load()["chain"]) == picture(checkpoint.load("chain")) == picture(chain)


def test_weak_references_lead_to_the_loaded_objects_and_keep_nothing_alive(run):
    agent, gone = Plain(1, []), weakref.ref(Plain(2, []))
    weak = [weakref.ref(agent), weakref.WeakMethod(agent.act), weakref.proxy(agent), weakref.WeakSet([agent])]
    weak += [weakref.WeakValueDictionary(a=agent), gone]
    gc.disable()
    try:
        state = run.save({"agent": agent, "weak": weak}).load()
        ref, method, proxy, members, by_name, gone = state["weak"]
        assert ref() is method().__self__ is by_name["a"] is next(iter(members)) is state["agent"]
        assert (proxy.number, gone()) == (1, None)
        del state, agent
        assert ref() is weak[0]() is None
    finally:
        gc.enable()


def test_a_save_keeps_nothing_alive_and_runs_no_property(run):
    class Touchy(Plain):
        __getattr__ = pytest.fail
        number = property(pytest.fail)

    pagestore.register(Touchy)
    agents = [*crowd(5), *(Plain(n, None) for n in range(3000)), object.__new__(Touchy)]
    state = {"agents": agents, "pairs": [(n, agent) for n, agent in enumerate(agents)], "acts": [agents[7].act]}
    watched = [weakref.ref(agents[n]) for n in (7, 2000, -1)]
    gc.disable()
    try:
        run.save(state)
        del state, agents
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [float, lambda n: (n, "x" * 100), lambda n: f"{n:0200}"])
def test_an_equal_value_is_not_taken_for_an_unchanged_one(run, make):
    items = [0.0, *map(make, range(30_000))]
    for at, value in [(0, 0.0), (0, -0.0), (0, 0), (0, False), (20_000, 1), (20_000, True), (-1, (1.0,)), (-1, (1,))]:
        items[at] = value
        items.append(make(at))
        assert run.save(items).state_hash == state_hash(items)
    assert repr(run.load()) == repr(items)


def test_a_list_inside_a_tuple_is_looked_at_again(run):
    items = [(n, [n]) for n in range(3000)]
    run.save(items)
    items[5][1].append(1)
    assert run.save(items).load() == items


@pytest.mark.parametrize("depth", [10, 13, 14, 15, 16, 28, 29, 30, 31])
def test_what_the_last_save_left_does_not_change_the_hash(run, depth):
    log, shared = [((n,), n) for n in range(3000)], []
    for levels in (0, depth, depth):
        state = [functools.reduce(lambda inner, _: [inner], range(levels), log), shared, shared]
        assert run.save(state).state_hash == state_hash(state)


def test_an_attribute_that_is_set_on_a_named_tuple_is_noticed(run):
    points = [Point(n, n) for n in range(3000)]
    run.save(points)
    points[5].note = 1
    assert run.save(points).load()[5].note == 1


def test_what_is_kept_between_saves_counts_against_the_cache():
    with pagestore.open("memory://", cache_bytes=100_000) as store:
        log = [(n, str(n)) for n in range(30_000)]
        before = sys.getrefcount(log[0])
        store.run("r").save(log)
        after = sys.getrefcount(log[0])
        assert after == before


class Logger(Plain):
    pass


def test_what_cannot_be_saved_is_named_with_a_way_to_leave_it_out(run):
    state = {"sim": Plain(0, [Logger(1, threading.Lock())])}
    with pytest.raises(UnsupportedValueError) as caught:
        run.save(state)
    assert str(caught.value).startswith("state['sim']['links'][0]['links'] is a lock")
    assert "pagestore.register(Logger, omit=['links'])" in str(caught.value)
    pagestore.register(Logger, omit=["links"])
    assert vars(run.save(state).load()["sim"].links[0]) == {"number": 1, "links": None}
    assert state["sim"].links[0].links is not None


SCRIPT = """
import enum, sys, pagestore

class Health(enum.Enum):
    WELL = 0

class Person:
    beta = BETA
    def __init__(self):
        self.health, self.kinds, self.next = Health.WELL, {Person: 1}, self.rate
    def rate(self):
        return BETA

person, _ = pagestore.open(sys.argv[1]).run("r").resume(Person, allow_pickle=PICKLE)
print(type(person) is Person, person.health is Health.WELL, Person in person.kinds, person.next(), person.beta)
"""


@pytest.mark.parametrize("allow_pickle", ["False", "True"])
def test_a_scripts_classes_are_found_by_name_so_edits_take_effect(tmp_path, allow_pickle):
    script = SCRIPT.replace("PICKLE", allow_pickle)
    outputs = [python("-c", script.replace("BETA", beta), tmp_path / "s") for beta in "12"]
    assert outputs == ["True True True 1 1\n", "True True True 2 2\n"]


def test_an_array_that_grows_inside_an_object_costs_what_it_does_in_a_dict():
    sizes = []
    for wrap in (lambda x: {"links": x}, lambda x: Plain(0, x)):
        with pagestore.open("memory://") as store:
            x = np.random.default_rng(0).random(300_000)
            for step in range(5):
                x = np.append(x, step)
                store.run("r").save(wrap(x))
            sizes.append(store.usage().stored_bytes)
    assert sizes[1] < sizes[0] * 1.02 < x.nbytes * 1.2


@attrs.frozen(cache_hash=True)
class Cached:
    name: str


def test_a_hash_that_attrs_has_cached_is_not_saved(run):
    used = Cached("a")
    assert run.save({used: 1}).load() == {used: 1}
    assert state_hash(used) == state_hash(Cached("a"))


def test_allowing_pickle_pickles_nothing_that_has_a_name(run):
    checkpoint = run.save([logging.getLogger("x"), sys.stdout], allow_pickle=True)
    assert not checkpoint.pickled
    assert checkpoint.load(allow_pickle=True) == [logging.getLogger("x"), sys.stdout]


READ_PLAIN = """
import sys, pagestore
from pagestore import exchange

run = pagestore.open("s").run("r")
print(run.load(path=("sim", "links", 0, "number")), run.checkpoint().needs())
run.update({("sim", "links", 0, "number"): 8})
exchange.export(run.checkpoint(), "sim.json")
print("tests.values.zoo" in sys.modules)
"""


def test_a_state_is_read_changed_and_exported_without_its_classes(tmp_path):
    def state(number):
        return {"sim": Plain(Health.ILL, [zoo.Slots(number, zoo.Reducing(2, zoo.Row(3, [np.mean])))])}

    with pagestore.open(tmp_path / "s", trust=["tests", "numpy"]) as store:
        store.run("r").save(state(7))
        number, rest = python("-c", READ_PLAIN, cwd=tmp_path).split(" ", 1)
        assert (number, rest.split()[-1]) == ("7", "False")
        assert "'tests.values.zoo:Slots'" in rest
        assert "packages=['numpy', 'tests']" in rest
        assert store.run("r").checkpoint().state_hash == state_hash(state(8))
    assert state_hash(state(8)) in python("-m", "pagestore", "import", "s", "b", "sim.json", "--json", cwd=tmp_path)


def test_weak_containers_are_exported(run, tmp_path):
    agent = zoo.Stateful(1, None)
    checkpoint = run.save([agent, weakref.WeakValueDictionary(a=agent), weakref.ref(agent)])
    assert exchange.export(checkpoint, tmp_path / "state.json") == checkpoint.state_hash


def test_sets_of_objects_hash_alike_whatever_their_addresses():
    def built(order):
        agents = dict(sorted((n, Plain(0, None)) for n in order))
        strays = {Plain(n, None) for n in order}
        return [list(agents.values()), {agents[n] for n in order if n % 3}, strays]

    assert state_hash(built(range(50))) == state_hash(built(range(49, -1, -1)))


def test_reading_memory_directly_agrees_with_asking_python():
    values = [*crowd(5), "a", 1, None, *itertools.repeat([], 3)]
    portable, positions = addresses._Portable(), np.array([3, 0, 3])
    assert addresses.addresses(values, 2, 6).tolist() == portable.addresses(values, 2, 6).tolist()
    assert addresses.type_addresses(values).tolist() == portable.type_addresses(values).tolist()
    agents = values[:5]
    assert addresses.reference_counts(agents).tolist() == portable.reference_counts(agents).tolist()
    assert addresses.take(values, positions) == portable.take(values, positions)
