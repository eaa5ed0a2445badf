import pytest

import pagestore
from tests.engines import shop


@pytest.fixture
def run():
    with pagestore.open("memory://") as store:
        yield store.run("shop")


@pytest.fixture
def recorded(run):
    shop.driver().record(run, 20)
    return run
