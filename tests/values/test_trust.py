"""Whom a load trusts. The stores here name things that they should not, and nothing may run."""

import dataclasses
import fractions
import os
import re
import subprocess
import sys
import weakref
from collections import defaultdict, deque
from types import ModuleType

import numpy as np
import pytest

import pagestore
from pagestore import UnsupportedValueError
from pagestore.values import handlers
from pagestore.values.classifier import Classifier
from pagestore.values.hooks import Named

LIBRARY = """
from os import getcwd

calls = []

def function(*arguments):
    calls.append("function")

class Plain:
    def method(self): ...

class Hooked:
    def __setstate__(self, state):
        calls.append("__setstate__")

class Built:
    def __reduce__(self):
        return function, ()

class Finalised:
    def __del__(self):
        calls.append("__del__")

class Finalising(__import__("numpy").ndarray):
    def __array_finalize__(self, other):
        calls.append("__array_finalize__")
"""


def module_at(monkeypatch, name, file):
    module = ModuleType(name)
    module.__file__ = file
    exec(LIBRARY, vars(module))
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.fixture
def library(monkeypatch):
    return module_at(monkeypatch, "library", "/venv/site-packages/library.py")


@pytest.fixture
def own(monkeypatch):
    return module_at(monkeypatch, "own", "/project/own.py")


@pytest.fixture
def opened(tmp_path):
    """Saves a state as a writer who trusts everything, and gives the run as a reader with less trust sees it."""
    stores = []

    def open_after_saving(state, trust=()):
        stores.append(pagestore.open(tmp_path / "s", trust=list(trust)))
        stores[-1].run("r").save(state, allow_pickle=True)
        return stores[-1].run("r")

    yield open_after_saving
    for store in stores:
        store.close()


def hooked(module):
    value = module.Hooked()
    value.x = 1
    return value


CALLING = [hooked, lambda m: m.Built(), lambda m: m.Finalised(), lambda m: np.zeros(1).view(m.Finalising)]
REFERRING = [lambda m: m.function, lambda m: m.Plain, lambda m: m.Plain().method, lambda m: m]


@pytest.mark.parametrize("make", CALLING + REFERRING)
def test_a_librarys_code_needs_trust_at_the_save_and_at_the_load(run, opened, library, make):
    value = make(library)
    untrusting, trusting = opened({"v": value, "n": 1}), opened({"v": value, "n": 1}, ["library"])
    library.calls.clear()
    for call in (lambda: run.save(value), untrusting.load, lambda: run.append(value), lambda: run.save(0, meta=value)):
        with pytest.raises(UnsupportedValueError, match=re.escape("trust=['library']")):
            call()
    assert untrusting.load(path="n") == 1
    assert str(untrusting.checkpoint().summary())
    untrusting.refresh()
    untrusting.update({"n": 2})
    assert library.calls == []
    assert run.step is None
    trusting.load()


@pytest.mark.parametrize("make", CALLING)
def test_the_programs_own_hooks_need_trust_too(opened, own, make):
    run = opened(value := make(own))
    own.calls.clear()
    with pytest.raises(UnsupportedValueError, match=re.escape("trust=['own']")):
        run.load()
    assert own.calls == []
    del value


def test_what_needs_no_trust(run, own, library):
    state = [library.Plain(), *(make(own) for make in REFERRING), fractions.Fraction(1, 2), float, np.float32]
    assert run.save(state).load()[1] is own.function
    assert own.calls == library.calls == []


def test_the_error_gives_the_whole_list(opened, own, library):
    state = [hooked(own), library.function, np.mean]
    with pagestore.open("memory://", trust=["other"]) as store:
        for call in (lambda: store.run("r").save(state), opened(state, ["other"]).load):
            with pytest.raises(UnsupportedValueError, match=re.escape("trust=['library', 'numpy', 'other', 'own']")):
                call()


class Forged:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_a_name_counts_for_the_package_that_defines_it(opened, own, library):
    for name in ("own:getcwd", "library:getcwd"):
        with pytest.raises(UnsupportedValueError, match="posix"):
            opened(Named(name), ["library", "own", "tests"]).load()


def test_a_trusted_package_does_not_lend_its_trust_to_other_calls(opened, own, library, tmp_path):
    marker = tmp_path / "ran"
    plain = library.Plain()
    forgeries = [
        Forged(os.mkdir, (str(marker),)),
        Forged(eval, (f"open({str(marker)!r}, 'w')",)),
        Forged(subprocess.Popen, (["touch", str(marker)],)),
        Forged(own.function, ()),
        Forged(library.Plain, (), {"x": 1}, None, None, own.function),
        Forged(Named("library:Plain"), (), [plain], None, None, os.mkdir),
        Forged("new", (own.Hooked,), {"x": 1}),
        Forged("new", (own.Finalised,)),
    ]
    for forged in forgeries:
        with pytest.raises(UnsupportedValueError, match="trust="):
            opened(forged, ["library", "tests"]).load()
    assert own.calls == []
    assert not marker.exists()


def test_only_a_trusted_package_is_imported(opened, library, tmp_path, monkeypatch):
    untrusting, trusting = opened(library.Plain()), opened(library.Plain(), ["library"])
    (tmp_path / "library.py").write_text("class Plain: ...")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["library"]
    with pytest.raises(UnsupportedValueError, match="library:Plain, which is not defined"):
        untrusting.load()
    assert "library" not in sys.modules
    assert type(trusting.load()) is sys.modules["library"].Plain


def test_a_class_method_of_a_package_that_the_load_imports_is_bound_once(opened, tmp_path, monkeypatch):
    (tmp_path / "maker.py").write_text("class Maker:\n    @classmethod\n    def make(cls, n): return cls.__name__, n")
    monkeypatch.syspath_prepend(tmp_path)
    run = opened(__import__("maker").Maker.make, ["maker"])
    del sys.modules["maker"]
    assert run.load()(1) == ("Maker", 1)
    del sys.modules["maker"]


def test_events_decisions_effects_and_parameters_follow_the_stores_trust(library, tmp_path):
    with pagestore.open(tmp_path / "s", trust=["library"]) as store:
        run, value = store.run("r"), library.function
        run.resume(dict, params=value)
        with run.commit() as commit:
            commit.extend([value])
            commit.decide("k", value)
            commit.emit(value)
    reads = (
        lambda r: r.params,
        lambda r: next(r.journal()).event,
        lambda r: r.decisions["k"],
        lambda r: r.outbox.pending()[0].effect,
    )
    for read in reads:
        with pagestore.open(tmp_path / "s", trust=["library"]) as store:
            assert read(store.run("r")) is value
        with pagestore.open(tmp_path / "s") as store, pytest.raises(UnsupportedValueError, match="trust="):
            read(store.run("r"))


def test_code_cannot_be_smuggled_into_a_call(opened, own, library):
    class Claiming:
        def __call__(self):
            own.function()

    pagestore.register(Claiming)
    claiming, dying = Claiming(), library.Plain()
    claiming.__module__ = "library"
    for state in (Forged(claiming, ()), weakref.ref(dying, own.function)):
        with pytest.raises(UnsupportedValueError, match="trust="):
            opened(state, ["library"]).load()
    assert own.calls == []
    del state


def test_a_converter_does_not_index_an_object_that_was_put_in_its_state(opened, own, monkeypatch):
    trap = defaultdict(own.function)
    for cls, value in (fractions.Fraction, fractions.Fraction(1, 2)), (deque, deque()):
        forging = dataclasses.replace(Classifier().for_class(cls), to_state=lambda _: trap)
        with monkeypatch.context() as patch:
            patch.setitem(handlers.handlers_by_class, cls, forging)
            run = opened(value)
        with pytest.raises(pagestore.FormatError):
            run.load()
    assert own.calls == []
