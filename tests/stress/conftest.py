"""Throwaway stores under the low limits, on the backend that a test names."""

from collections import Counter
from contextlib import closing

import pytest

from tools.stress import states
from tools.stress.sites import Site, fake_site, low_limits
from tools.stress.subject import Subject


@pytest.fixture
def small_stores():
    with low_limits():
        yield


@pytest.fixture
def new_site(backend, new_location):
    return fake_site if backend == "fake-s3" else lambda: Site(new_location(backend), shared=backend == "folder")


@pytest.fixture
def first_state():
    return states.first_state


@pytest.fixture
def subject(small_stores, new_site, first_state):
    with closing(Subject(new_site(), Counter(), first_state)) as subject:
        yield subject
