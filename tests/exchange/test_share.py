import struct
from copy import copy

import numpy as np
import pytest

import pagestore
from pagestore.exchange import PackedFile
from pagestore.history.log import Log
from pagestore.maintenance.packed_file import MAGIC, contents_of, write_packed
from pagestore.pages.chains import whole_form
from pagestore.pages.page import Page
from pagestore.run import open_run_of
from tests.damage import delete_page, reached_pages, stored_pages
from tests.maintenance.histories import add, everything, field, fields, pages_under


@pytest.fixture
def memory():
    with pagestore.open("memory://") as store:
        yield store


@pytest.fixture
def small(tmp_path):
    with pagestore.open("memory://") as store:
        store.run("a").save({"x": 1})
        store.run("a").save({"x": 2})
        store.pack("a", tmp_path / "small.pack")
    return tmp_path / "small.pack"


def rewritten(file, change):
    """The file with its forms changed, under a correct checksum."""
    with PackedFile(file) as opened:
        packed = contents_of(opened)
        description, forms = packed.description, {}
    with file.open("rb") as stream:  # as the manual lays it out
        _, description_bytes, count = struct.unpack("<16sIQ", stream.read(28))
        stream.read(description_bytes)
        for _ in range(count):
            page_id, length = struct.unpack("<32sI", stream.read(36))
            forms[page_id] = stream.read(length)
    change(forms)
    with file.open("wb") as stream:
        write_packed(stream, description, len(forms), forms.items())
    return file


def test_a_run_goes_through_any_store_with_the_same_ids(store, memory, tmp_path):
    run = everything(memory, steps=8)
    run.outbox.acknowledge(run.outbox.pending()[0].delivery_id)
    packed = memory.pack("a", tmp_path / "a.pack")
    assert store.unpack(tmp_path / "a.pack") == packed
    assert packed.file_bytes == (tmp_path / "a.pack").stat().st_size
    there = store.run("a")
    assert there.checkpoints() == run.checkpoints()
    assert there.load(apply=add) == {"total": 36}
    assert (there.params, dict(there.decisions)) == (run.params, dict(run.decisions))
    assert there.outbox.pending() == run.outbox.pending()
    assert store.verify().ok
    store.pack("a", tmp_path / "again.pack")
    assert (tmp_path / "again.pack").read_bytes() == (tmp_path / "a.pack").read_bytes()


def test_deltas_stay_deltas(memory, local_store, tmp_path):
    fields(memory, steps=20)
    assert memory.pack("a", tmp_path / "a.pack").file_bytes < 1.3 * field(0).nbytes
    local_store.unpack(tmp_path / "a.pack")
    assert np.array_equal(local_store.run("a").load(path="u"), field(19))


def test_one_checkpoint_takes_no_page_of_another_with_it(memory, local_store, tmp_path):
    checkpoint = fields(memory).checkpoint(2)
    memory.pack(checkpoint, tmp_path / "one.pack")
    local_store.unpack(tmp_path / "one.pack", "theirs")
    assert local_store.run("theirs").checkpoints() == [checkpoint]
    assert stored_pages(local_store) == pages_under(memory, checkpoint.id)


@pytest.mark.parametrize("tagged", [False, True])
def test_one_checkpoint_has_its_decisions_and_archives_and_can_go_on(memory, local_store, tmp_path, tagged):
    run = everything(memory)
    memory.pack(memory.tagged("t") if tagged else run.checkpoint(6), tmp_path / "one.pack")
    there = local_store.run(local_store.unpack(tmp_path / "one.pack").run)
    assert there.resume(dict, params={"seed": 1}) == ({"total": 21}, 6)
    assert (len(dict(there.decisions)), there.checkpoint().archives["cold"].load()) == (18, [5])
    assert (list(there.journal()), there.outbox.pending()) == ([], [])
    there.append(100)
    assert there.load(apply=add) == {"total": 121}
    assert [entry.event for entry in there.journal(7)] == [100]
    assert local_store.verify().ok


def test_a_cut_or_a_changed_byte_anywhere_is_refused_and_stores_nothing(memory, small):
    sound = small.read_bytes()
    cuts = [sound[:length] for length in range(len(sound))]
    flips = [sound[:at] + bytes([sound[at] ^ 0x41]) + sound[at + 1 :] for at in range(len(sound))]
    for bad in [*cuts, *flips, sound + b"\0"]:
        small.write_bytes(bad)
        with pytest.raises((pagestore.FormatError, pagestore.LimitError)):
            memory.unpack(small)
    assert (memory.runs(), stored_pages(memory)) == ([], set())


def test_a_correct_checksum_hides_no_missing_or_forged_page(memory, small):
    def forge(forms):
        page_id = bytes.fromhex(pagestore.state_hash({"x": 1}))
        forms[page_id] = whole_form(page_id, Page(b"something else"))

    memory.run("other").save({"x": 1})  # Even a page that the store has already must be right.
    with pytest.raises(pagestore.FormatError, match="is altered"):
        memory.unpack(rewritten(small, forge))
    with pytest.raises(pagestore.FormatError, match="is incomplete"):
        memory.unpack(rewritten(small, dict.popitem))
    assert memory.runs() == ["other"]


def test_a_head_that_does_not_match_its_pages_is_refused(memory, tmp_path):
    def reordered(timeline, writer):
        changed = copy(timeline)
        changed.checkpoints = Log([timeline.checkpoints.levels[0][::-1]])
        return changed

    open_run_of(fields(memory)).rewrite(reordered)
    memory.pack("a", tmp_path / "a.pack")
    with pytest.raises(pagestore.FormatError, match="listed wrongly"):
        memory.unpack(tmp_path / "a.pack", "b")


def test_limits_and_versions(memory, small):
    with pytest.raises(pagestore.LimitError, match="max_bytes"):
        memory.unpack(small, max_bytes=10)
    for fields_, error in [
        ((3, 0, 0), "version 3"),
        ((1, 2**31, 0), "over the limit"),
        ((1, 0, 2**40), "over the limit"),
    ]:
        small.write_bytes(MAGIC + struct.pack("<HIQ", *fields_) + bytes(64))
        with pytest.raises(pagestore.PagestoreError, match=error):
            memory.unpack(small)


def test_a_name_that_is_taken_overwrites_nothing(memory, small):
    memory.run("a").save("mine")
    with pytest.raises(pagestore.ConflictError, match="--as"):
        memory.unpack(small)
    memory.unpack(small, "b")
    assert (memory.run("a").load(), memory.run("b").load()) == ("mine", {"x": 2})
    before = small.read_bytes()
    with pytest.raises(pagestore.UsageError, match="already exists"):
        memory.pack("a", small)
    assert small.read_bytes() == before


def test_a_damaged_run_leaves_no_file(memory, tmp_path):
    fields(memory)
    delete_page(memory, min(reached_pages(memory)))
    with pytest.raises(pagestore.MissingPageError):
        memory.pack("a", tmp_path / "a.pack")
    assert list(tmp_path.iterdir()) == []
