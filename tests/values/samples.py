"""Classes for the tests to save, and strategies for states made of them."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pagestore


@dataclass
class Agent:
    id: Any
    data: Any = None


@dataclass(slots=True)
class Slotted:
    id: Any
    data: Any = None


@dataclass(frozen=True)
class Frozen:
    id: Any
    data: Any = None


@dataclass(eq=False, repr=False)
class Vertex:
    id: Any
    data: Any = None


class Pair(NamedTuple):
    id: Any
    data: Any = None


class Point(namedtuple("Point", "x y")):
    pass


class Colour(enum.Enum):
    RED = 1
    CRIMSON = RED
    GREEN = "RED"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2
    RUN = 4
    ALL = 7


class Box:
    def __init__(self, content):
        self.content = content


pagestore.register(Box, lambda box: box.content, Box)


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63, 2**64, -(2**63) - 1, "\ud800", Colour.RED, Access.READ | Access.RUN, np.float32(1.5)]),
    st.floats(),
    st.text(max_size=5),
    st.binary(max_size=5),
)
keys = st.one_of(st.sampled_from("abc"), atoms, st.tuples(atoms, atoms), st.frozensets(atoms, max_size=3))
leaves = st.one_of(
    atoms,
    st.complex_numbers(),
    st.decimals(),
    st.datetimes(),
    st.sets(keys, max_size=4),
    st.binary(max_size=5).map(bytearray),
    arrays.arrays(arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    arrays.arrays(float, (2, 3)).map(np.asfortranarray),
)


def _containers(parts):
    lists, dicts = st.lists(parts, max_size=4), st.dictionaries(keys, parts, max_size=4)
    return st.one_of(
        lists,
        dicts,
        st.builds(lambda cls, items: cls(items), st.sampled_from([tuple, deque]), lists),
        st.builds(lambda cls, items: cls(items), st.sampled_from([OrderedDict, Counter]), dicts),
        dicts.map(lambda items: defaultdict(list, items)),
        st.builds(lambda cls, *fields: cls(*fields), st.sampled_from([Agent, Slotted, Frozen, Pair]), parts, parts),
        parts.map(lambda part: SimpleNamespace(part=part)),
    )


trees = st.recursive(leaves, _containers, max_leaves=12)


def random_graph(rng, size, links):
    """Columns of like objects, a few of which are then linked at random: shared, or in cycles."""
    makers = [
        lambda n, inner: inner,
        lambda n, inner: {"id": n, "data": inner},
        lambda n, inner: (n, inner),
        lambda n, inner: deque([inner]),
        lambda n, inner: OrderedDict(data=inner),
        lambda n, inner: SimpleNamespace(data=inner),
        *(Agent, Slotted, Frozen, Pair, Vertex),
    ]
    chosen, outer = rng.sample(makers, rng.choice([1, 1, 3])), rng.choice(makers)
    inners = [[n] for n in range(size)]
    middles = [rng.choice(chosen)(n, inner) for n, inner in enumerate(inners)]
    rows = [outer(n, middle) for n, middle in enumerate(middles)]
    for _ in range(links):
        target = rng.choice(rng.choice([inners, middles, rows]))
        if rng.random() < 0.5:
            rng.choice(inners).append(target)
        else:
            rows.insert(rng.randrange(size), rng.choice([target, outer(-1, target), chosen[0](-1, target)]))
    return rng.choice([list, tuple, lambda rows: dict(enumerate(rows))])(rows)
