"""Pages that are met again under other bases, with seeds that reach the moments at which ranks can go wrong."""

from random import Random
from unittest import mock

import pytest

from pagestore import Store
from tests import damage
from tools.stress import harms
from tools.stress.courses import Course
from tools.stress.overlaps import overlap
from tools.stress.ranks import require_ranked
from tools.stress.repeats import repeat_itself, travel
from tools.stress.sites import form_kinds
from tools.stress.verdicts import check_verdicts


@pytest.fixture
def first_state():
    """No parts but those of the course."""
    return dict


@pytest.mark.parametrize(
    ("backend", "course"),
    [
        ("lmdb", Course("time levels", "field")),
        ("lmdb", Course("best so far", "field")),
        ("memory", Course("snapshot", "queue")),
        ("memory", Course("ring buffer", "queue")),
        ("memory", Course("swapped buffers", "field", keys_reversed=True)),
        ("fake-s3", Course("last frames", "queue")),
        ("fake-s3", Course("periodic orbit", "field", keys_reversed=True)),
    ],
    ids=lambda value: getattr(value, "pattern", value),
)
def test_a_state_may_repeat_itself(subject, course):
    repeat_itself(subject, "a", course, Random(0))
    assert subject.counts["two-base forms" if course.array == "queue" else "patch forms"]


@pytest.mark.parametrize(("backend", "array"), [("lmdb", "tide"), ("memory", "town")])
def test_predicted_fields_and_object_graphs_may_repeat_themselves(subject, array):
    repeat_itself(subject, "a", Course("time levels" if array == "tide" else "best so far", array), Random(0), saves=12)
    assert subject.counts["predicted forms" if array == "tide" else "dictionary forms"]


@pytest.mark.parametrize(
    ("backend", "outer", "inner", "seed"),
    [
        ("lmdb", "copy in", "copy in", 0),
        ("memory", "unpack", "copy in", 8),
        ("memory", "copy in", "save", 8),
        ("lmdb", "copy out", "compact", 5),
        ("fake-s3", "copy out", "compact", 3),
        ("fake-s3", "compact", "save", 7),
        ("fake-s3", "compact", "save", 15),
    ],
)
def test_jobs_may_overlap(subject, outer, inner, seed):
    overlap(subject, Random(seed), (outer, inner))
    assert subject.counts["overlaps"]


@pytest.fixture
def deepest(subject):
    """The page at the top of a chain of two-base deltas that is nearly as deep as a chain may be."""
    travel(subject, "a", Course("alone", "queue"), range(10))
    assert form_kinds(subject.store)["deep forms"]
    headers = damage.reached_pages(subject.store)
    return max(sorted(headers), key=lambda page_id: headers[page_id].rank)


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize("harm", [harms.lower_rank, harms.close_cycle])
def test_the_check_of_ranks_notices_a_breach(subject, deepest, harm):
    require_ranked(subject.store, "run/a")
    harm(subject.store, deepest)
    with pytest.raises(AssertionError, match="break the rank rule"):
        require_ranked(subject.store, "run/a")


@pytest.mark.parametrize("backend", ["memory"])
def test_verify_sees_a_cycle_and_would_be_caught_if_it_did_not(subject, deepest):
    all_is_well = subject.store.verify()
    harms.close_cycle(subject.store, deepest)
    with mock.patch.object(Store, "verify", return_value=all_is_well), pytest.raises(AssertionError, match="says ok"):
        check_verdicts(subject.store)
    check_verdicts(subject.store)
