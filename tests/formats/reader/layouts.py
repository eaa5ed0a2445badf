"""Finds the heads and the stored forms in each layout: a local store, a bucket, a shared folder and a packed file.

Each function returns the version, and a `Head` for each name.
"""

import json
import struct
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

import lmdb
import msgspec
import zstandard
from blake3 import blake3

unpack = msgspec.msgpack.decode


class Head(NamedTuple):
    value: bytes
    roots: list[bytes] | None  # A packed file does not list them.
    form_of: Callable[[bytes], bytes]


def local(folder):
    path = str(folder / "pages.lmdb")
    with lmdb.open(path, subdir=False, readonly=True, lock=False) as environment, environment.begin() as transaction:
        table = dict(transaction.cursor())

    def form_of(page_id):
        place = table[b"p" + page_id]
        slab = table[b"z" + place[:6]]
        start, stop = struct.unpack_from("<II", slab, 4 + 4 * int.from_bytes(place[6:], "little"))
        return table[b"b" + page_id] if slab[start] == 0xFF else slab[start:stop]

    version, heads = int(table[b"format"].removeprefix(b"pagestore ")), {}
    for name, stored in ((key[1:], stored) for key, stored in table.items() if key.startswith(b"h")):
        assert stored[:16] == blake3(name + b"\0" + stored[16:]).digest(16)
        _, value, roots, *marks = unpack(stored[16:])
        assert marks == [2] * (b"c" + name in table)
        if value is not None:
            heads[name.decode()] = Head(value, roots, form_of)
    return version, heads


def bucket(folder):
    """The objects of a bucket, as files."""
    return _objects(folder, lambda key: (folder / key).read_bytes())


def shared(folder):
    root = folder / "pages.shared"

    def get(key):
        (current,) = (root / key).glob("*.current")
        return current.with_suffix(".record").read_bytes()

    _, _, _, members = _unsealed("roster", get("roster"))
    enrolled = {f"heads/{path.name.rpartition('~')[0]}" for path in root.glob("doors/*/*")}
    assert {f"heads/{path.name}" for path in root.glob("heads/*.head")} == {*members, *enrolled}
    return _objects(root, get)


def _unsealed(key, stored):
    assert stored[:16] == blake3(key.encode() + stored[16:]).digest(16)
    return unpack(stored[16:])


def _objects(root, get):
    def extent(pack, offset, length):
        return (root / f"packs/{pack}.pack").read_bytes()[offset : offset + length]

    def follow(place, size, digest):
        frame = extent(*place)
        content = zstandard.decompress(frame)
        assert blake3(frame).digest(16) == digest and len(content) == size
        return unpack(content)

    def index(tiers):
        entries = []
        for _, refs, prefixes, places, loose in (follow(*tier) for tier in tiers):
            blocks = [follow(*ref)[0] for ref in refs]
            listed = [blocks[place >> 12][place & 4095] for (place,) in struct.iter_unpack("<I", places)]
            assert prefixes == b"".join(entry[0][:8] for entry in listed)
            entries += loose + listed
        entries.sort(key=lambda entry: (-entry[1][2], entry[3]))  # The lowest rank and the highest edition are last.
        best = {page_id: (form, place) for page_id, form, place, _ in entries}
        return lambda page_id: extent(*best[page_id][1]) if best[page_id][1] else best[page_id][0]

    heads = {}
    for key in (f"heads/{path.name}" for path in root.glob("heads/*.head")):
        name, _, _, _, value, roots, tiers, *_ = _unsealed(key, get(key))
        readable = quote(name, safe="").replace("%", "=")[:120]
        assert key == f"heads/{readable}.{blake3(name.encode()).hexdigest(16)}.head"
        if value is not None:
            heads[name] = Head(value, roots, index(tiers))
    return json.loads(get("format"))["version"], heads


def packed(file):
    content = file.read_bytes()
    magic, version, length, count = struct.unpack_from("<14sHIQ", content)
    assert magic == b"\x89pagestore\r\n\x1a\n"
    name, timeline, acknowledged = unpack(content[28 : 28 + length])
    forms, at = {}, 28 + length
    for _ in range(count):
        page_id, length = struct.unpack_from("<32sI", content, at)
        forms[page_id], at = content[at + 36 : at + 36 + length], at + 36 + length
    assert content[at:] == blake3(content[:at]).digest()
    values = {f"run/{name}": timeline, f"outbox/{name}": acknowledged}
    return version, {name: Head(value, None, forms.__getitem__) for name, value in values.items() if value}
