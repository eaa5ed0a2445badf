"""Paths through objects, and through keys that are objects."""

import dataclasses
import datetime
import enum
import functools
import uuid
from collections import Counter

import numpy as np
import pytest

import pagestore
from pagestore import compare, state_hash
from pagestore.values.path_text import parse_path
from pagestore.values.paths import show_path
from tests.values import zoo
from tests.values.zoo import Plain


@pytest.fixture
def run():
    with pagestore.open("memory://", trust=zoo.TRUST) as store:
        yield store.run("r")


class Letter(enum.Enum):
    A = 1


@dataclasses.dataclass(frozen=True)
class Team:
    name: str


def hiding(n):
    table = zoo.Table(0, None)
    table.number = n
    return table


def borg(n):
    first, second = Plain(n, None), Plain(0, None)
    second.__dict__ = vars(first)
    return first, second


KEYS = [Letter.A, datetime.date(2020, 1, 2), uuid.UUID(int=5), Team("red"), Plain, (1, Letter.A), 2**70, Plain(0, 0)]
OWNERS = [
    *(functools.partial(lambda key, n: {(1,): 0, 1: 0, key: n}, key) for key in KEYS),
    *(functools.partial(lambda make, n: make(0, [n]), make) for make in zoo.MAKERS[:-1]),
    lambda n: Counter(a=n),
    hiding,
    lambda n: {zoo.ByNumber(0, 0): n},
    lambda n: {float("nan"): n},
    borg,
    lambda n: zoo.Table(n, None),
]


@pytest.mark.parametrize("owner", OWNERS, ids=range(len(OWNERS)))
def test_a_path_that_diff_prints_works_everywhere(run, owner):
    old, new = run.save({"x": owner(1)}), run.save({"x": owner(2)})
    (difference,) = compare(old, new)
    for path in (difference.path, parse_path(show_path(difference.path))):
        assert run.series(path, 0, 2) == {0: 1, 1: 2}
        assert new.summary(path).text == "2"
        assert len(compare(old, new, path=path)) == 1
        assert run.update({path: 3}).state_hash == state_hash({"x": owner(3)})


def test_a_change_inside_a_key_is_reported_at_its_dict(run):
    old, new = (run.save({"d": {Plain(n, None): "v"}}) for n in (1, 2))
    assert list(map(str, compare(old, new, path="d"))) == ["state['d']: 1 -> 2"]


def test_a_numpy_integer_is_the_same_key_in_every_call(run):
    old, new = run.save({(1,): 0, 1: "a"}), run.save({(1,): 0, 1: "b"})
    assert [each.after for each in compare(old, new, path=np.int64(1))] == ["'b'"]
