import array
import ctypes
import itertools
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import pagestore
from pagestore import UnsupportedValueError, state_hash
from tests.values.exact import assert_same, check_exact, round_trip
from tests.values.samples import Agent, Box, Frozen, Pair, Slotted, Vertex, random_graph


@pytest.mark.parametrize(("size", "graphs"), [(3, 100), (20, 200), (2500, 12)])
def test_random_graphs_keep_their_shape(run, size, graphs):
    rng = random.Random(size)
    for _ in range(graphs):
        state = random_graph(rng, size, rng.choice([1, 1, 2, 10]))
        checkpoint = run.save(state)  # One handle, so each save starts from the plan of an unrelated state.
        loaded = checkpoint.load()
        assert_same(state, loaded)
        assert state_hash(loaded) == checkpoint.state_hash


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (x,), Frozen, Pair, Agent, Slotted, lambda x: {"k": x}, lambda x: {0: x}, Box]
)
@pytest.mark.parametrize("size", [20, 1500])
def test_one_object_held_twice_in_a_column_is_noticed_and_outside_references_are_not(wrap, size):
    state = [wrap([n]) for n in range(size)]
    apart = state_hash([*state, wrap([0])])
    inners = [[n] for n in range(size)]
    assert state_hash([*map(wrap, inners), wrap([0])]) == apart
    state = [*map(wrap, inners), wrap(inners[0])]
    del inners
    assert apart != state_hash(state) == state_hash(round_trip(state))


@pytest.mark.parametrize("wrap", [tuple, Pair._make])
def test_an_immutable_held_twice_shares_its_parts_and_its_own_identity_does_not_count(wrap):
    column = [wrap([n, [n]]) for n in range(20)]
    state = {"a": column, "b": column[:]}
    copies = [wrap([n, item.data if hasattr(item, "data") else item[1]]) for n, item in enumerate(column)]
    expected = state_hash({"a": column, "b": copies})
    del copies
    assert state_hash(state) == expected
    check_exact(state)


def test_long_rings_are_not_too_deep():
    ring = [Vertex(n) for n in range(3000)]
    for vertex in ring:
        vertex.data = ring[vertex.id - 2999]
    check_exact(ring)
    check_exact({"head": ring[0], "all": ring})
    chain = [Vertex(n, []) for n in range(400)]
    for before, after in itertools.pairwise(chain):
        before.data.append(after)
        after.data.append(before)
    check_exact(chain[0])


def test_agents_that_point_at_their_model_and_at_sets_of_each_other():
    model = Agent("model", [])
    model.data += [Vertex(n, {"model": model}) for n in range(2000)]
    for agent in model.data[:50]:
        agent.data["friends"] = {model.data[agent.id + 1]}
    check_exact(model)


@dataclass(unsafe_hash=True)
class Key:
    name: str


def test_a_shared_key_is_complete_before_it_is_hashed():
    key = Key("k")
    table = {key: 1, Frozen(key): 2}
    loaded = check_exact([table, table, key])
    assert (loaded[0][Key("k")], loaded[0][Frozen(Key("k"))]) == (1, 2)


def test_registered_types_share_and_are_built_from_complete_parts():
    class Total:
        def __init__(self, items):
            self.items, self.total = items, sum(items)

    pagestore.register(Total, lambda value: value.items, Total)
    items = [1, 2]
    total = Total(items)
    first, second, other, loaded_items = round_trip([total, total, Total(items), items])
    assert first is second is not other
    assert first.items is other.items is loaded_items
    assert first.total == other.total == 3


def test_an_immutable_registered_type_may_make_fresh_views_and_its_identity_does_not_count():
    class Window:
        def __init__(self, cells):
            self.cells = cells

    pagestore.register(Window, lambda value: [value.cells[:]], lambda state: Window(*state), mutable=False)
    u = np.zeros(5)
    window = Window(u[1:])
    assert state_hash([u, window, window]) == state_hash([u, window, Window(u[1:])])
    loaded, window = round_trip([u, window])
    assert np.shares_memory(loaded, window.cells)


def test_a_registered_type_can_be_on_a_cycle():
    first, second = Box([]), Box([])
    first.content.append(second)
    second.content.append(first)
    loaded = round_trip({"box": first})["box"]
    assert loaded.content[0].content[0] is loaded is not loaded.content[0]


def test_a_cycle_of_immutables_ends_in_an_error():
    class Loop:
        pass

    pagestore.register(Loop, lambda value: [value], lambda _: Loop(), mutable=False)
    with pytest.raises(UnsupportedValueError, match="part of a cycle"):
        state_hash(Loop())


@pytest.mark.parametrize("count", [20, 2000])
def test_an_instance_dict_that_is_held_elsewhere_is_still_that_instances(count):
    agents = [Agent(n) for n in range(count)]
    agents[4].__dict__ = vars(agents[3])
    loaded, outside = round_trip([agents, vars(agents[7])])
    assert vars(loaded[7]) is outside
    assert vars(loaded[3]) is vars(loaded[4])


def test_the_dict_of_a_namespace_cannot_be_shared_and_says_so():
    space = SimpleNamespace(a=1)
    with pytest.raises(UnsupportedValueError, match=re.escape("state['n'] has a __dict__")):
        state_hash({"n": space, "d": vars(space)})


def test_a_frozen_dataclass_that_is_held_twice_is_one_object():
    team = Frozen("red")
    first, second, other = round_trip([team, team, Frozen("red")])
    assert first is second is not other


VIEWS = [
    lambda u: u[1:-1],
    lambda u: u.T,
    lambda u: np.lib.stride_tricks.sliding_window_view(u, 2, 1),
    lambda u: u[::-1, ::2],
    lambda u: u.ravel("K"),
    lambda u: u[2, 3, ...],
    lambda u: u[:, None, 1],
    lambda u: np.ma.array(u[1:]),
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("own", [np.asarray, np.copy, np.asfortranarray])
def test_a_view_stays_a_view(view, rows, own):
    u = own(np.arange(rows * 6.0).reshape(rows, 6))
    for state in ({"u": u, "v": view(u)}, {"v": view(u), "u": u}):
        loaded = check_exact(state)
        loaded["u"] += 1
        assert np.array_equal(loaded["v"], view(u + 1))


@pytest.mark.parametrize("side", [3, 30])
def test_the_order_of_axes_in_memory_and_the_read_only_flag_are_kept(side):
    u = np.random.default_rng(0).normal(size=(side, side + 1, side + 2)).transpose(1, 0, 2) * 1.0
    fixed, view = np.arange(side**3.0), u[1:]
    fixed.flags.writeable = view.flags.writeable = False
    loaded = check_exact({"u": u, "fixed": fixed, "view": view, "alone": u * 2})
    assert loaded["u"].strides == loaded["alone"].strides == u.strides
    assert loaded["u"].sum() == u.sum()
    assert [array.flags.writeable for array in loaded.values()] == [True, False, False, True]
    assert np.shares_memory(loaded["u"], loaded["view"])


def test_arrays_of_objects_keep_their_views_and_their_flag(run):
    grid, fixed = np.full((3, 3), None), np.array([[1], None], object)
    grid[1, 2], fixed.flags.writeable = Vertex(1), False
    grid[1, 2].data = grid[::-1, 2]
    state = {"row": grid[1], "grid": grid, "fixed": fixed, "t": 0}
    loaded = run.save(state).load()
    assert state_hash(loaded) == state_hash(state)
    loaded["row"][0] = loaded["grid"][0, 2] = "x"
    assert loaded["grid"][1, 0] == loaded["row"][2].data[2] == "x"
    assert not loaded["fixed"].flags.writeable
    assert run.update({"t": 1}).state_hash == state_hash(state | {"t": 1})
    assert [each.path for each in pagestore.compare(*run.checkpoints())] == [("t",)]
    assert "view" in str(run.checkpoint().summary())


def test_memory_that_another_library_lends_twice_is_still_shared():
    memory = (ctypes.c_double * 8)()
    lent = [np.ctypeslib.as_array(ctypes.cast(memory, ctypes.POINTER(ctypes.c_double)), (8,)) for _ in "ab"]
    assert np.shares_memory(*round_trip(lent))


def test_which_array_owns_the_memory_does_not_count():
    flat, square = np.zeros(4), np.zeros((2, 2))
    assert state_hash([flat, flat.reshape(2, 2)]) == state_hash([square.reshape(4), square])


def test_views_of_records_and_of_other_buffers():
    records = np.array([(1, 2.0)] * 3, [("a", "i4"), ("b", "f8")])
    check_exact([records[["a"]], records["b"], records])
    loaded, record = round_trip([records, records[1]])
    record["a"] = 5
    assert loaded["a"].tolist() == [1, 5, 1]
    for buffer in (bytearray(8), array.array("B", bytes(8))):
        view, loaded = round_trip([np.frombuffer(buffer, "u1")[2:], buffer])
        view[0] = 7
        assert loaded[2] == 7


def test_views_of_an_array_outside_the_state_still_overlap_and_bring_nothing_else_of_it():
    u = np.arange(10.0)
    check_exact({"even": u[::2], "odd": u[1::2]})
    state = {"a": u[:7:2], "b": u[4::2], "backwards": u[6::-2]}
    loaded, before = check_exact(state), state_hash(state)
    loaded["a"][2] = -1
    assert loaded["b"][0] == loaded["backwards"][1] == -1
    u[1::2] = 0
    assert state_hash(state) == before


def test_an_overlap_that_cannot_be_kept_names_both_arrays():
    u = np.full(10, None)
    with pytest.raises(UnsupportedValueError, match=re.escape("state['a'] and state['b'] overlap")):
        round_trip({"a": u[:6], "b": u[4:]})
