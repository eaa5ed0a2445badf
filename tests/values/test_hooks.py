"""Values that are built by their own hooks and constructors, and subclasses of the standard library's types."""

import copyreg
import datetime
import functools
import pickle
import random
import re
import threading
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest

import pagestore
from pagestore import UnsupportedValueError, state_hash
from tests.values import zoo
from tests.values.zoo import Plain, crowd, picture


@pytest.fixture
def run():
    with pagestore.open("memory://", trust=zoo.TRUST) as store:
        yield store.run("r")


class Recorder:
    order: list = []  # noqa: RUF012

    def __init__(self, name, *parts):
        self.name, self.parts = name, list(parts)

    def __setstate__(self, state):
        self.order.append((state["name"], [hasattr(part, "name") for part in state["parts"]]))
        vars(self).update(state)


@pytest.mark.parametrize("seed", range(20))
def test_hooks_run_in_the_order_of_pickle(run, seed):
    rng, nodes = random.Random(seed), [Recorder(n) for n in range(12)]
    for node in nodes:
        node.parts += rng.sample(nodes, rng.randrange(4))
    orders = []
    for load in (functools.partial(pickle.loads, pickle.dumps(nodes)), run.save(nodes).load):
        Recorder.order.clear()
        load()
        orders.append(Recorder.order[:])
    assert orders[0] == orders[1]


def test_hooks_beyond_a_crowd_of_plain_objects_run_in_order(run):
    inner, agents = Recorder("inner"), crowd(2000)
    agents[-1].links = Plain(0, inner)
    inner.parts.append(agents[0])
    Recorder.order.clear()
    run.save([crowd(2000), Recorder("outer", Plain(0, agents))]).load()
    assert [name for name, _ in Recorder.order] == ["inner", "outer"]


class Built:
    """Its constructor looks at its arguments."""

    def __init__(self, owner, numbers):
        self.owner, self.numbers, self.total = owner, numbers, sum(numbers)

    def __reduce__(self):
        return Built, (self.owner, self.numbers)


class Coordinates:
    def __init__(self, x):
        self.x = x


copyreg.pickle(Coordinates, lambda value: (Coordinates, (value.x + 1,)))


def test_constructors_get_complete_arguments_and_may_be_on_a_cycle(run):
    owner, numbers = zoo.Stateful(0, []), [1, 2]
    built = Built(owner, numbers)
    owner.links.append(built)
    loaded, loaded_numbers, moved = run.save([built, numbers, Coordinates(1)]).load()
    assert (loaded.total, moved.x) == (3, 2)
    assert loaded.numbers is loaded_numbers
    assert loaded.owner.links[0] is loaded


@pytest.mark.parametrize("seed", range(30))
def test_constructors_on_random_cycles_load_wherever_pickle_loads_them(run, seed):
    rng, owners = random.Random(seed), [Plain(n, {}) for n in range(6)]
    built = [Built(rng.sample(owners, 3), [n]) for n in range(6)]
    for owner in owners:
        owner.links.update((each, (each,)) for each in rng.sample(built, 2))
    state = rng.sample(built + owners, 3)
    assert picture(run.save(state).load()) == picture(pickle.loads(pickle.dumps(state)))


def test_a_local_class_whose_reduction_does_not_name_it_needs_no_pickle(run):
    class Quantity:
        def __reduce__(self):
            return Plain, (1, None)

    assert run.save(Quantity()).load().number == 1


class Firm:
    def __init__(self, partner):
        self.partner, self.cash, self.on_sale = partner, 0, self.earn

    def earn(self):
        self.cash += 1


def test_what_from_state_ties_to_a_value_on_a_cycle_acts_on_that_value(run):
    pagestore.register(Firm, lambda firm: firm.partner, Firm)
    beside_plain, beside_firm = Firm(Plain(0, None)), Firm([])
    beside_plain.partner.links = beside_plain
    beside_firm.partner.append(Firm([beside_firm]))
    firms = run.save([beside_plain, beside_firm]).load()
    for firm in firms:
        firm.on_sale()
    assert [firm.cash for firm in firms] == [1, 1]
    assert firms[0].on_sale.__self__ is firms[0].partner.links is firms[0]


class Secretive(zoo.Model):
    pass


def test_a_field_of_a_pydantic_model_can_be_left_out(run):
    pagestore.register(Secretive, omit=["links"])
    assert run.save(Secretive(number=1, links=threading.Lock())).load().links is None


def test_a_value_among_its_own_arguments_is_refused_at_the_save(run):
    built = Built(None, [])
    built.owner = [built]
    with pytest.raises(UnsupportedValueError, match=re.escape("state['b'] is part of a cycle")):
        run.save({"b": built})


class Dice(random.Random):
    pass


class Queue(deque):
    pass


class Day(datetime.date):
    pass


class Attributed(dict):
    def __init__(self):
        self.__dict__ = self


def test_subclasses_and_the_standard_library(run):
    queue, noted, items = Queue([1], 5), OrderedDict(a=1), [1]
    queue.note = noted.note = "n"
    own = Attributed()
    own.x = 1
    state = [
        Dice(3),
        queue,
        Day(2020, 1, 2),
        noted,
        own,
        items,
        items.append,
        ValueError("x"),
        re.compile("a", re.I),
        ...,
    ]
    dice, queue, day, noted, own, items, append, error, pattern, dots = run.save(state).load()
    append(2)
    own.y = 2
    assert (type(dice), dice.random()) == (Dice, Dice(3).random())
    assert (type(queue), list(queue), queue.maxlen, queue.note, noted.note) == (Queue, [1], 5, "n", "n")
    assert (day, type(day), items, own) == (Day(2020, 1, 2), Day, [1, 2], {"x": 1, "y": 2})
    assert (repr(error), pattern, dots) == ("ValueError('x')", re.compile("a", re.I), ...)


class Tally(Counter):
    pass


class Groups(defaultdict):
    pass


@pytest.mark.parametrize("value", [Tally("aab"), Groups(list, a=[1]), Dice(1), Day(2020, 1, 2)], ids=range(4))
def test_attributes_that_the_standard_librarys_hooks_drop_are_kept(run, value):
    value.note = [1]
    checkpoint = run.save(value)
    assert checkpoint.load().note == checkpoint.load("note") == [1]
    assert state_hash(checkpoint.load()) == checkpoint.state_hash


def test_a_recarray(run):
    records = np.rec.array([(1, 2.5)], "i4,f8")
    loaded = run.save(records).load()
    assert (type(loaded), loaded.dtype, loaded[0].f1) == (np.recarray, records.dtype, 2.5)
