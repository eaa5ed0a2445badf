"""Classes of every kind that users write, and random graphs of them. New processes import this too."""

import enum
import functools
import itertools
import random
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MethodType, SimpleNamespace
from typing import Any

import attrs
import numpy as np
import pydantic

import pagestore

TRUST = ["tests", "pydantic", "tblib"]  # Once Dask is imported, tblib pickles every exception.


class Health(enum.Enum):
    WELL = 0
    ILL = 1


class Plain:
    def __init__(self, number, links):
        self.number, self.links = number, links

    def act(self):
        return self.number


class Slots:
    __slots__ = ("__weakref__", "links", "never_set", "number")

    def __init__(self, number, links):
        self.number, self.links = number, links


class SlotsAndDict(Slots):
    def __init__(self, number, links):
        super().__init__(number, links)
        self.extra = -number


@dataclass(frozen=True, eq=False, slots=True)
class Frozen:
    number: int
    links: Any


@attrs.define(eq=False)
class Attrs:
    number: int
    links: Any


class Model(pydantic.BaseModel):
    number: int
    links: Any


class Table(dict):
    def __init__(self, number, links):
        super().__init__(number=number)
        self.links = links


class Row(list):
    def __init__(self, number, links):
        super().__init__([number, links])
        self.note = str(number)


class Name(str):
    def __new__(cls, number, links):
        name = super().__new__(cls, number)
        name.links = links
        return name


class Cells(np.ndarray):
    def __new__(cls, number, links):
        cells = np.arange(3.0).view(cls) + number
        cells.links = links
        return cells


class Stateful(Plain):
    def __getstate__(self):
        return self.number, self.links

    def __setstate__(self, state):
        self.number, self.links = state


class Reducing(Plain):
    def __reduce__(self):
        return Reducing, (self.number, None), {"links": self.links}


class Looping(Plain):
    """Its `__getattr__` never returns on a blank instance."""

    def __getattr__(self, name):
        raise AttributeError(f"{self.number} has no {name}")


class Registered(Plain):
    pass


class Inherits(Registered):
    pass


class ByNumber(Plain):
    def __hash__(self):
        return hash(self.number)

    def __eq__(self, other):
        return type(other) is ByNumber and other.number == self.number


pagestore.register(Registered, lambda it: (type(it), it.number, it.links), lambda s: s[0](*s[1:]), subclasses=True)
Pair = namedtuple("Pair", "number links")

HASHABLE = Plain, Slots, SlotsAndDict, Frozen, Attrs, Stateful, Reducing, Looping, ByNumber
MAKERS = [
    *HASHABLE,
    *(Table, Row, Name, Cells, Pair, Registered, Inherits),
    lambda number, links: Model.model_construct(number=number, links=links),
    lambda number, links: {"number": number, "links": links},
    lambda number, links: SimpleNamespace(number=number, links=links),
    lambda number, links: OrderedDict(number=number, links=links),
    lambda number, links: defaultdict(Plain, links=links),
    lambda number, links: deque([number, links]),
    lambda number, links: functools.partial(Plain, number, links=links),
]


class World:
    """Objects of a few kinds, each with a list of links to others, which `change` rewires."""

    def __init__(self, seed, size, weak=True):
        self.weak = weak  # Weak references lead to the first thing, which a load of a part may not keep alive.
        rng = random.Random(seed)
        self.rng, self.kinds = rng, rng.sample(range(len(MAKERS)), rng.choice([1, 2, 6]))
        self.count, self.things, self.links = itertools.count(), [], []
        for _ in range(size):
            self.add()
        for _ in range(size):
            self.link()

    def add(self):
        self.links.append([])
        self.things.append(MAKERS[self.rng.choice(self.kinds)](next(self.count), self.links[-1]))

    def link(self):
        rng = self.rng
        target = rng.choice(self.things)
        ways = [target, target, (target, Health.ILL), {"to": target}, rng.random(), Plain]
        if type(target) in HASHABLE:
            others = [thing for thing in rng.choices(self.things, k=3) if type(thing) in HASHABLE]
            ways += [{target, *others}, {target: 1}, frozenset({target})]
        if type(target) is Plain:
            ways += [target.act, weakref.WeakKeyDictionary({target: 1}), weakref.ref(target)] * (
                self.weak and target is self.things[0]
            )
            ways += [target.act]
        rng.choice(self.links).append(rng.choice(ways))

    def change(self):
        for _ in range(1 + len(self.things) // 20):
            at = self.rng.randrange(1, len(self.things))
            del self.things[at], self.links[at]
            self.add()
            self.link()
            self.rng.choice(self.links)[:1] = []


def picture(root):
    """Every object's type, contents and identity as a flat list. It owes nothing to the code under test."""
    numbers, lines, waiting = {}, [], deque([root])
    while waiting:
        value = waiting.popleft()
        if type(value) in (int, float, str, bool, type(None), type, Health, random.Random, itertools.count):
            lines.append(repr(value.getstate() if type(value) is random.Random else value))
        elif id(value) in numbers:
            lines.append(f"same as {numbers[id(value)][0]}")
        else:
            if type(value) not in (tuple, Pair, frozenset, MethodType, weakref.ref):
                numbers[id(value)] = len(numbers), value
            parts = _parts(value)
            lines.append(f"{type(value).__name__} of {len(parts)}")
            waiting.extend(parts)
    return lines


def _parts(value):
    parts = []
    if isinstance(value, MethodType):
        return [value.__name__, value.__self__]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, *value.keywords.items()]
    if isinstance(value, dict | weakref.WeakKeyDictionary):
        assert all(key in value for key in value)
        parts = [getattr(value, "default_factory", None), *value.keys(), *value.values()]
    elif isinstance(value, set | frozenset):
        assert all(member in value for member in value)
        parts = sorted(value, key=lambda member: member.number)
    elif isinstance(value, list | tuple | deque | str):
        parts = list(value)
    elif isinstance(value, np.ndarray):
        parts = value.tolist()
    if isinstance(value, Slots | Frozen | Attrs):
        parts += [value.number, value.links, hasattr(value, "never_set")]
    if hasattr(value, "__dict__") and not isinstance(value, weakref.WeakKeyDictionary):
        parts += [part for pair in vars(value).items() for part in pair]
    return parts


def crowd(count):
    rng, agents = random.Random(1), [Plain(n, []) for n in range(count)]
    for agent in agents:
        agent.links, agent.x = rng.sample(agents, 4), rng.random()
    return agents
