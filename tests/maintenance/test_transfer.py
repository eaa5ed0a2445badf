"""Sending pages from one store's source into another's transaction."""

import pytest

from pagestore.backends import open_backend
from pagestore.errors import CorruptPageError, MissingPageError
from pagestore.maintenance.transfer import transfer
from pagestore.pages.form import MAX_RANK
from pagestore.pages.reader import PageReader
from tests.backends.s3.pages import changed, collect, commit, delta, noise, restore, whole


def opened(location="memory://"):
    return open_backend(location, create=True, readonly=False, single_host=False, client=None)


@pytest.fixture
def target(location):
    backend = opened(location)
    yield backend
    backend.close()


def chain(length, seed=0, start=None):
    bodies = [start or noise(seed, 8192)]
    forms = [whole(bodies[0])]
    for step in range(1, length):
        bodies.append(changed(bodies[-1], seed + step))
        forms.append(delta(bodies[-1], bodies[-2], forms[-1][1]))
    return bodies, forms


def send(source, target, roots):
    transaction = target.begin(target.head("run/a"))
    try:
        report = transfer(source.source(), transaction, roots)
        transaction.commit(b"value", roots)
        return report
    finally:
        transaction.close()


def test_deltas_stay_deltas_and_only_what_is_lacking_is_sent(target):
    source = opened()
    bodies, forms = chain(6)
    parent = whole(b"parent", [forms[5][0]])
    commit(source, "run/a", *forms, parent)
    assert send(source, target, [forms[3][0]]) == (4, sum(len(form) for _, form in forms[:4]), 0)
    assert send(source, target, [parent[0]]) == (3, sum(len(form) for _, form in (*forms[4:], parent)), 1)
    assert send(source, target, [parent[0], forms[5][0]]) == (0, 0, 2)
    collect(target)
    assert restore(target, "run/a") == [b"parent", bodies[5]]


def test_a_page_that_the_target_has_only_as_a_base_gets_its_links(target):
    source = opened()
    child = whole(b"child")
    parent = whole(b"parent", [child[0]])
    commit(source, "run/a", child, parent)
    transaction = target.begin(target.head("run/a"))
    transaction.put(*parent)
    transaction.commit(b"value", [])
    assert send(source, target, [parent[0]]).sent_pages == 1
    assert restore(target, "run/a") == [b"parent"]


@pytest.mark.parametrize("depth", [3, MAX_RANK])
def test_a_delta_is_made_to_rank_above_the_form_that_its_base_has_in_the_target(target, depth):
    source = opened()
    older, older_forms = chain(depth + 1)
    commit(target, "run/a", *older_forms)
    bodies, forms = chain(3, seed=100, start=older[-1])
    commit(source, "run/a", *forms)
    assert send(source, target, [forms[2][0]]).sent_pages == 2
    reader = PageReader(target.source())
    assert [reader.header(wanted).rank for wanted, _ in forms] == ([3, 4, 5] if depth == 3 else [MAX_RANK, 0, 2])
    assert restore(target, "run/a") == [bodies[2]]


def test_a_damaged_page_of_the_target_is_replaced(target):
    source = opened()
    wanted, form = whole(noise(0))
    commit(source, "run/a", (wanted, form))
    target.record_damage(commit(target, "run/a", (wanted, form[:-1] + b"?")), [wanted])
    assert send(source, target, [wanted]).sent_pages == 1
    assert restore(target, "run/a") == [noise(0)]


def test_damage_in_the_source_is_not_passed_on(target):
    source = opened()
    wanted, form = whole(noise(0))
    commit(source, "run/a", (wanted, form[:-1] + b"?"))
    with pytest.raises(CorruptPageError):
        send(source, target, [wanted])
    with pytest.raises(MissingPageError):
        send(source, target, [bytes(32)])
    assert target.heads() == []
