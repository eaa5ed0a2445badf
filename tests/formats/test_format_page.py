"""A reader written from docs/format.md alone, with none of pagestore's code, reads the checked-in store."""

import json
import struct
from itertools import accumulate
from pathlib import Path

import lmdb
import msgspec
import pytest
import zstandard
from blake3 import blake3

from tests.formats.reader.predicted import from_lanes

FOLDER = Path(__file__).parent / "format_1"
unpack = msgspec.msgpack.decode


@pytest.fixture(scope="module")
def table():
    path = str(FOLDER / "local/pages.lmdb")
    with lmdb.open(path, subdir=False, readonly=True, lock=False) as environment, environment.begin() as transaction:
        return dict(transaction.cursor())


def number(data):
    return int.from_bytes(data, "little")


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def form_of(table, page_id):
    place = table[b"p" + page_id]
    slab = table[b"z" + place[:6]]
    start, stop = struct.unpack_from("<II", slab, 4 + 4 * number(place[6:]))
    return table[b"b" + page_id] if slab[start] == 0xFF else slab[start:stop]


def from_patch(payload, width, size, base):
    packed, gap_size, count = struct.unpack_from("<BBI", payload)
    data = zstandard.decompress(payload[6:]) if packed else payload[6:]
    body = bytearray(base[: min(len(base), size) // width * width])
    places, data = data[: count * (gap_size or 8)], data[count * (gap_size or 8) :]
    if gap_size:
        runs = [(position, 1) for position in accumulate(map(number, pieces(places, gap_size)))]
    else:
        runs = struct.iter_unpack("<II", places)
    for position, length in runs:
        body[position * width : (position + length) * width], data = data[: length * width], data[length * width :]
    return bytes(body) + data


def read(table, page_id):
    form = form_of(table, page_id)
    codec, width, _, base_count, domain_length, _, _, size, link_count = struct.unpack_from("<BBBBBHIII", form)
    end = 19 + 32 * (base_count + link_count)
    ids, domain, end = pieces(form[19:end], 32), form[end : end + domain_length], end + domain_length
    assert form[end : end + 8] == blake3(page_id + form[:end]).digest(8)
    payload, links = form[end + 8 :], ids[base_count:]
    base = b"".join(read(table, each)[0] for each in ids[:base_count])
    dictionary = zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT)
    body = [
        lambda: payload,
        lambda: zstandard.decompress(payload),
        lambda: from_lanes(payload, width, size),
        lambda: from_patch(payload, width, size, base),
        lambda: zstandard.ZstdDecompressor(dictionary).decompress(payload),
    ][codec]()
    canonical = domain + b"\0" + (b"" if domain else struct.pack("<I", link_count) + b"".join(links)) + body
    assert blake3(canonical).digest() == page_id
    return body, links


def leaves(table, log):
    def under(entry, height):
        if height == 0:
            return [entry]
        body, links = read(table, entry[0])
        rows = unpack(body)[1]
        return [leaf for link, row in zip(links, rows, strict=True) for leaf in under([link, *row], height - 1)]

    return [leaf for height, level in list(enumerate(log[0]))[::-1] for entry in level for leaf in under(entry, height)]


def test_every_page_matches_its_id(table):
    assert table[b"format"] == b"pagestore 1"
    assert len([read(table, key[1:]) for key in table if key.startswith(b"p")]) > 200


def test_a_runs_checkpoints_and_journal(table):
    stored = table[b"hrun/main"]
    assert stored[:16] == blake3(b"run/main\0" + stored[16:]).digest(16)
    _, step, time, checkpoints, (journal, end), *_ = unpack(unpack(stored[16:])[1])
    assert (step, time) == (19, 9.0)
    ids = {}
    for page_id, *_ in leaves(table, checkpoints):
        body, links = read(table, page_id)
        ids[str(unpack(body)[0])] = [page_id.hex(), links[0].hex()]
    assert ids == json.loads((FOLDER / "ids.json").read_text())
    position = [0, b""]
    for page_id, *_ in leaves(table, journal):
        kind, before, count, *_ = unpack(read(table, page_id)[0])[3]
        assert (kind, before) == ("event", position)
        position = [before[0] + count, page_id]
    assert position == end
