import re
from collections import defaultdict

import numpy as np
import pytest

from pagestore import UnsupportedValueError, state_hash
from tests.values.exact import round_trip
from tests.values.pages import pages_of


class Opaque:
    def __init__(self, content):
        self.content = content


def test_pickle_is_opt_in_on_both_sides(run):
    checkpoint = run.save({"f": lambda x: x + 1, "n": 3}, allow_pickle=True)
    assert checkpoint.pickled
    with pytest.raises(UnsupportedValueError, match="allow_pickle=True"):
        run.load()
    assert run.load(path="n") == 3
    assert run.load(allow_pickle=True)["f"](1) == 2


def test_allowing_pickle_changes_nothing_for_a_plain_state(run):
    checkpoint = run.save({"a": [1]}, allow_pickle=True)
    assert (checkpoint.pickled, checkpoint.state_hash) == (False, state_hash({"a": [1]}))


def test_pickled_and_plain_parts_share():
    rows = [[n] for n in range(1000)]
    opaque = Opaque(rows[700])
    state = {"rows": rows, "a": opaque, "b": opaque, "d": defaultdict(lambda: 5)}
    for loaded in (round_trip(state, allow_pickle=True), round_trip(state | {"d": {0: 5}}, allow_pickle=True)):
        assert loaded["a"] is loaded["b"]
        assert loaded["a"].content is loaded["rows"][700]
        assert loaded["d"][0] == 5


def test_pickled_arrays_are_paged():
    u = np.random.default_rng(0).random((1000, 1000)).T
    before = pages_of(Opaque(u), allow_pickle=True)
    u[5, 5] = 0
    after = pages_of(Opaque(u), allow_pickle=True)
    assert sum(len(page.body) for key, page in after.items() if key not in before) < u.nbytes / 6
    loaded = round_trip(Opaque(u), allow_pickle=True).content
    assert np.array_equal(loaded, u) and loaded.flags.fnc and loaded.flags.writeable


def test_a_view_inside_an_object_or_a_closure_stays_a_view():
    u = np.arange(9.0)
    tail = u[2:]
    loaded = round_trip({"u": u, "o": Opaque(u[1:]), "d": defaultdict(lambda: tail)}, allow_pickle=True)
    assert np.shares_memory(loaded["u"], loaded["o"].content)
    assert np.shares_memory(loaded["u"], loaded["d"][0])


def test_only_the_code_is_pickled_and_what_it_refers_to_keeps_its_identity(run):
    def counter(log):
        count = 0

        def up():
            nonlocal count
            count += 1
            log.append(count)

        return up, lambda: count

    model = Opaque([])
    model.up, model.read = counter(model.content)
    model.up()
    run.save(model, allow_pickle=True)
    assert run.load(path="content") == [1]
    loaded = run.load(allow_pickle=True)
    loaded.up()
    assert (loaded.content, loaded.read(), model.content) == ([1, 2], 2, [1])


def test_loading_a_local_class_leaves_the_live_one_alone(run):
    class Model:
        beta = 0.1

    model = Model()
    model.n = 3
    run.save({"m": model, Model: 1}, allow_pickle=True)
    Model.beta = 0.9
    loaded = run.load(allow_pickle=True)
    assert (Model.beta, type(loaded["m"]), loaded[Model]) == (0.9, Model, 1)
    assert run.load(path=("m", "n")) == 3


def test_what_cannot_be_pickled_is_named(run):
    with pytest.raises(UnsupportedValueError, match=re.escape("state['g'] is a generator")):
        run.save({"f": lambda: 0, "g": (n for n in ())}, allow_pickle=True)
    assert run.step is None


def test_update_can_add_a_pickled_part_beside_long_values(run):
    run.save({"log": list(range(2000))})
    run.update({"f": lambda: 7}, allow_pickle=True)
    run.update({("log", 0): -1}, allow_pickle=True)
    loaded = run.load(allow_pickle=True)
    assert (loaded["f"](), loaded["log"]) == (7, [-1, *range(1, 2000)])
