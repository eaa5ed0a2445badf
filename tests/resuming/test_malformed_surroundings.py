"""Surroundings that no writer would store are refused before anything is set from them."""

import pytest

from pagestore import FormatError
from pagestore.surroundings.stored import Surroundings


@pytest.mark.parametrize(
    "stored",
    [
        {"generators": {"numpy.random": (bytes(2496), 2**31 - 1, (0, 0.0))}},
        {"generators": {"random": (b"short", 0, None)}},
        {"generators": ()},
        {"attributes": {("class", "name", "more"): 1}},
    ],
)
def test_they_are_refused(stored):
    with pytest.raises(FormatError):
        Surroundings.of(stored)
