import pytest

import pagestore
from pagestore.history.log import Entry, Log
from pagestore.store import backend_of
from pagestore.trees.writer import DraftWriter


@pytest.mark.parametrize("size", [0, 1, 16, 17, 272, 273, 700])
def test_it_agrees_with_a_list(size):
    backend = backend_of(pagestore.open("memory://"))
    writer = DraftWriter(backend.begin(backend.head("test")))
    reader, write = writer.sink.reader, writer.write_page
    entries = [Entry(b"", n, 1, n // 2, None) for n in range(size)]
    log = Log.of(entries, write)
    assert (list(log.entries(reader)), list(log.backwards(reader)), log.size) == (entries, entries[::-1], size)
    for cut in range(0, size, 7):

        def test(entry, cut=cut):
            return entry.start <= cut

        assert list(log.entries(reader, test)) == entries[cut:]
        regrown = log.through(reader, test)
        assert list(regrown.entries(reader)) == entries[: cut + 1]
        for entry in entries[cut + 1 :]:
            regrown = regrown.appended(entry, write)
        assert regrown == log
