import pytest

import pagestore
from pagestore.pages.reader import PageReader


@pytest.fixture
def run():
    """How a value is stored does not depend on the backend."""
    with pagestore.open("memory://") as store:
        yield store.run("r")


@pytest.fixture
def reads(monkeypatch):
    """The size of each page that has been read, by id."""
    sizes, read = {}, PageReader.read

    def counting(reader, wanted, out=None):
        page = read(reader, wanted, out)
        sizes[wanted] = len(page.body)
        return page

    monkeypatch.setattr(PageReader, "read", counting)
    return sizes
