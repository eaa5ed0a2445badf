"""The short cuts for many like values give what the plain ways give."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import pagestore
from pagestore import state_hash
from pagestore.values import addresses
from pagestore.values.write import fields

MANY = 700
calls = []


class Open:
    pass


class Guarded:
    def __setattr__(self, name, value):
        raise AssertionError("a load called __setattr__")


class Shadowed:
    @property
    def a(self):
        raise AssertionError("a property was read")

    @a.setter
    def a(self, value):
        raise AssertionError("a property was set")


class Slotted:
    __slots__ = ("a", "b")

    def __getattr__(self, name):
        raise AssertionError("a save called __getattr__")


class Hooked:
    def __init__(self, name, shared):
        self.name, self.shared = name, shared

    def __setstate__(self, state):
        vars(self).update(state)
        calls.append(self.name)


def made(cls, **attributes):
    instance = cls()
    vars(instance).update(attributes)
    return instance


def assigned(*pairs):
    instance = Open()
    for name, value in pairs:
        setattr(instance, name, value)
    return instance


@pytest.fixture
def run():
    with pagestore.open("memory://", trust=[__name__]) as store:
        yield store.run("r")


@pytest.mark.parametrize("cls", [Open, Guarded, Shadowed])
def test_many_instances_load_without_their_code(run, cls):
    loaded = run.save([made(cls, b=n, a=[n]) for n in range(MANY)]).load()
    assert [list(vars(each).items()) for each in loaded] == [[("b", n), ("a", [n])] for n in range(MANY)]


def test_slots_may_be_empty_in_a_few_of_many(run):
    state, shared = [Slotted() for _ in range(MANY)], []
    for n, each in enumerate(state):
        each.a, each.b = n, shared
    assert [each.a for each in run.save(state).load()] == list(range(MANY))
    del state[5].a
    loaded = run.save(state).load()
    assert object.__getstate__(loaded[6]) == (None, {"a": 6, "b": []}) and loaded[5].b is loaded[6].b
    with pytest.raises(AttributeError):
        Slotted.a.__get__(loaded[5])


@pytest.mark.parametrize("shared", [1, []])
def test_attributes_in_another_order_than_their_class_first_saw(run, shared):
    assigned(("x", 0), ("y", 0), ("z", 0))
    state = [assigned(("z", n), ("x", shared), ("y", -n)) for n in range(MANY)]
    expected = [[("z", n), ("x", shared), ("y", -n)] for n in range(MANY)]
    assert [list(vars(each).items()) for each in run.save(state).load()] == expected
    plain = [dict(pairs) for pairs in expected]
    mixed = [vars(each) if n % 2 else plain[n] for n, each in enumerate(state)]
    assert state_hash(list(map(vars, state))) == state_hash(plain) == state_hash(mixed)


def test_hashes_do_not_depend_on_reading_the_layout_of_dicts(monkeypatch):
    shared = []
    state = [[assigned(("q", n), ("p", shared)) for n in range(MANY)], [{"b": n, "a": [n]} for n in range(MANY)]]
    expected = state_hash(state)
    monkeypatch.setattr(fields, "key_tables", addresses._Portable().key_tables)
    assert state_hash(state) == expected


def test_hooks_under_many_instances_run_in_pickles_order(run):
    assigned(("first", 0), ("second", 0))
    shared = []
    hooked = [Hooked(n, shared) for n in range(80)]
    state = [[assigned(("second", hooked[2 * n]), ("first", hooked[2 * n + 1])) for n in range(40)], hooked]
    orders = []
    for load in (lambda: pickle.loads(pickle.dumps(state)), run.save(state).load):
        calls.clear()
        load()
        orders.append(calls[:])
    assert orders[0] == orders[1]


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3)])
def test_many_like_arrays_each_own_their_memory(run, shape):
    state = [np.full(shape, n, ">i4") for n in range(20)]
    state[7].flags.writeable = False
    for before, after in zip(state, run.save(state).load(), strict=True):
        assert type(after) is np.ndarray and after.base is None and np.array_equal(before, after)
        assert (after.dtype, after.flags.writeable) == (before.dtype, before.flags.writeable)


def test_taking_many_values_counts_their_references():
    values = [Open() for _ in range(MANY)]
    taken, first = addresses.take(values, np.arange(MANY)[::-1]), weakref.ref(values[0])
    assert taken == values[::-1]
    del values
    assert first() is taken[-1]
    del taken
    assert first() is None


def test_a_load_collects_nothing_if_the_collector_is_off(run):
    checkpoint = run.save([[n] for n in range(20_000)])
    gc.disable()
    try:
        before = gc.get_stats()
        checkpoint.load()
        assert gc.get_stats() == before
    finally:
        gc.enable()
