import random

import numpy as np
import pytest

from tests.values.exact import check_exact
from tests.values.pages import pages_of
from tests.values.samples import Agent

ROWS = 80_000
LISTS = {
    "integers": lambda n: n,
    "text": lambda n: f"event {n}",
    "records": lambda n: {"id": n, "x": n / 3},
    "records with a constant first field": lambda n: {"kind": "sheep", "x": n / 3},
    "dataclasses": Agent,
}


def edits(items, extra):
    """An insert near the start, a delete in the middle and an append."""
    middle = len(items) // 2
    return items[:9] + extra + items[9:], items[:middle] + items[middle + 3 :], items + extra


def assert_local(before, afters, *, most):
    old = pages_of(before)
    assert len(old) > 2 * most
    for after in afters:
        assert 0 < len(pages_of(after).keys() - old.keys()) <= most


@pytest.mark.parametrize("name", LISTS)
def test_edits_to_a_long_list_disturb_only_nearby_pages(name):
    items = list(map(LISTS[name], range(ROWS)))
    assert_local(items, edits(items, [LISTS[name](-1)]), most=6)


@pytest.mark.parametrize("key", [int, str])
def test_edits_to_a_long_dict_disturb_only_nearby_pages(key):
    items = [(key(n), n) for n in range(ROWS)]
    assert_local(dict(items), map(dict, edits(items, [(key(-1), 0)])), most=10)


def test_edits_to_long_bytes_and_text_disturb_only_nearby_pages():
    data = random.Random(0).randbytes(2 << 20)
    assert_local(data, edits(data, b"new"), most=6)
    text = data.decode("latin-1")
    assert_local(text, edits(text, "new"), most=6)


def test_thousands_of_small_arrays_take_few_pages():
    state = {n: np.full(n % 7 + 1, n / 3) for n in range(5000)}
    assert len(pages_of(state)) < 50
    check_exact(state)


def test_saving_what_was_loaded_adds_no_page(run):
    state = {"u": np.arange(300_000.0), "agents": {n: Agent(n, {n, "x"}) for n in range(1500)}}
    run.save(state)
    assert pages_of(run.load()).keys() == pages_of(state).keys()
