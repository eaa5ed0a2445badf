import enum
import subprocess
import sys
import threading
from abc import ABC
from collections import namedtuple
from dataclasses import dataclass, field, make_dataclass
from types import ModuleType
from typing import Generic, TypeVar

import pytest

import pagestore
from pagestore import UnsupportedValueError, UsageError, state_hash
from pagestore.values import names
from tests.values.exact import round_trip


class Tagged(Generic[TypeVar("Tag")]):
    pass


@pytest.fixture
def define(monkeypatch):
    """Puts a class in a module named `model`, as `Thing`."""
    module = ModuleType("model")
    monkeypatch.setitem(sys.modules, "model", module)
    monkeypatch.setattr(names, "registered_classes", {})

    def put(cls):
        cls.__module__, cls.__qualname__, module.Thing = "model", "Thing", cls
        return cls

    return put


def test_a_class_whose_fields_changed_is_named_and_the_old_one_can_be_registered(run, define):
    old = define(make_dataclass("Thing", ["a"]))
    run.save({"thing": old(1), "n": 2})
    define(make_dataclass("Thing", ["a", "b"]))
    with pytest.raises(UnsupportedValueError, match="model:Thing has gained the field 'b', which has no default"):
        run.load()
    assert run.load(path="n") == 2
    pagestore.register(old, name="model:Thing")
    assert run.load()["thing"] == old(1)


@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_that_has_gained_a_field_with_a_default_loads_with_it(run, define, slots):
    old = define(make_dataclass("Thing", ["a"]))
    shared = old(1)
    run.save([shared, shared, old(shared)])
    new = define(make_dataclass("Thing", ["a", ("b", int, 5), ("c", list, field(default_factory=list))], slots=slots))
    first, again, second = run.load()
    assert (first, second) == (new(1), new(new(1)))
    assert first is again is second.a
    assert first.c is not second.c
    define(make_dataclass("Thing", [("b", int, 5)]))
    with pytest.raises(UnsupportedValueError, match="no longer has the field 'a'"):
        run.load()


def test_a_setstate_that_was_added_after_the_save_migrates_the_attributes(define, tmp_path):
    def migrate(thing, attributes):
        thing.b = attributes["a"][0] + 1

    old = define(type("Thing", (), {}))()
    old.a = [1]
    with pagestore.open(tmp_path / "s") as store:
        store.run("r").save([old, old, old.a])
        define(type("Thing", (), {"__setstate__": migrate}))
        with pytest.raises(UnsupportedValueError, match="trust="):
            store.run("r").load()
    with pagestore.open(tmp_path / "s", trust=["model"]) as store:
        assert vars(store.run("r").load()[0]) == {"b": 2}


def test_a_class_that_has_become_another_kind_is_named(run, define):
    run.save(define(type("Thing", (list,), {}))(["ab"]))
    define(type("Thing", (dict,), {}))
    with pytest.raises(UnsupportedValueError, match="was saved as a subclass of list"):
        run.load()
    run.save(define(type("Thing", (), {}))())
    define(make_dataclass("Thing", ["a"]))
    with pytest.raises(UnsupportedValueError, match="has gained the field 'a'"):
        run.load()


def test_loading_imports_nothing(run, define, tmp_path, monkeypatch):
    run.save(define(make_dataclass("Thing", ["a"]))(1))
    (tmp_path / "model.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules["model"].__getattr__ = lambda name: pytest.fail("the module's code ran")
    del sys.modules["model"].Thing
    with pytest.raises(UnsupportedValueError, match="model:Thing, which is not defined"):
        run.load()
    del sys.modules["model"]
    with pytest.raises(UnsupportedValueError, match="model:Thing, which is not defined"):
        run.load()


def test_loading_runs_no_code_of_a_dataclass(run, define):
    cls = define(make_dataclass("Thing", ["a"]))
    thing = cls(1)
    run.save([thing, thing, cls(2)])
    for hook in ("__new__", "__init__", "__setattr__", "__setstate__"):
        setattr(cls, hook, lambda *_: pytest.fail("the class's code ran"))
    assert [thing.a for thing in run.load()] == [1, 1, 2]


def test_members_are_found_by_name(run, define):
    old = define(enum.Flag("Thing", {"A": 1, "B": 2, "C": 4}))
    run.save([old.A, old.A | old.B])
    new = define(enum.Flag("Thing", {"C": 1, "B": 2, "A": 4}))
    assert run.load() == [new.A, new.A | new.B]
    define(enum.Flag("Thing", {"A": 1}))
    with pytest.raises(UnsupportedValueError, match="model:Thing no longer has the member 'B'"):
        run.load()


def test_abstract_generic_and_slotted_bases_are_plain(define):
    slotted = make_dataclass("Base", ["a"], slots=True)
    cls = define(make_dataclass("Thing", ["b"], bases=(slotted, Tagged, ABC)))
    assert round_trip([cls(1, 2), cls(3, 4)]) == [cls(1, 2), cls(3, 4)]


def test_a_named_tuple_is_stored_by_its_fields_whatever_it_iterates_over(define):
    cls = define(type("Thing", (namedtuple("Thing", "a b"),), {"__iter__": lambda _: iter("xy")}))
    assert round_trip(cls(1, 2)).b == 2


def test_a_local_class_must_be_registered(define):
    @dataclass
    class Local:
        a: int

    with pytest.raises(UnsupportedValueError, match=r"pagestore.register\(Local\)"):
        state_hash(Local(1))
    pagestore.register(Local)
    assert round_trip(Local(1)) == Local(1)


def test_a_registered_name_can_pass_to_another_class(run):
    old, new = type("Old", (), {}), type("New", (), {})
    pagestore.register(old, lambda _: 1, lambda _: old(), name="handed-on")
    run.save(old())
    pagestore.register(new, lambda _: 1, lambda _: new(), name="handed-on")
    assert type(run.load()) is new
    with pytest.raises(UnsupportedValueError, match="is a Old"):
        run.save(old())


def test_a_converter_that_fails_or_is_missing_is_named(tmp_path):
    store = pagestore.open(tmp_path / "s")
    run, cls = store.run("r"), type("Brittle", (), {})
    pagestore.register(cls, lambda _: 0, lambda state: 1 / state, name="brittle")
    run.save(cls())
    with pytest.raises(UnsupportedValueError, match="brittle cannot be rebuilt: ZeroDivisionError"):
        run.load()
    load = "import sys, pagestore; pagestore.open(sys.argv[1], readonly=True).run('r').load()"
    elsewhere = subprocess.run([sys.executable, "-c", load, tmp_path / "s"], capture_output=True, text=True)
    store.close()
    assert "'brittle'; call pagestore.register" in elsewhere.stderr


@pytest.mark.parametrize("arguments", [(list, list, list), (3,), (type("Half", (), {}), vars)])
def test_a_registration_that_makes_no_sense_is_refused(arguments):
    with pytest.raises(UsageError):
        pagestore.register(*arguments)


class Guarded:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0

    def step(self):
        self.count += 1
        return self


def test_all_registrations_of_a_class_reach_another_process():
    pagestore.register(Guarded, omit=["lock"])
    pagestore.register(Guarded, name="earlier:Guarded")
    assert pagestore.check(Guarded, Guarded.step, steps=2).ok
