"""A reader written from docs/blob-stores.md alone, which holds the stored layout to what the page says."""

import re
import struct

import zstandard
from blake3 import blake3
from msgspec.msgpack import decode

from tests.backends.s3.pages import collect, commit, noise, whole


def digest(data):
    return blake3(data).digest()[:16]


def stored_forms(objects, name, readable):
    def cut(extent):
        pack, offset, length = extent
        assert re.fullmatch(r"\d{10}-[0-9a-f]{16}-\d+", pack)
        return objects[f"store/packs/{pack}.pack"][offset : offset + length]

    def part(ref):
        extent, size, expected = ref
        content = zstandard.decompress(cut(extent))
        assert (len(content), digest(cut(extent))) == (size, expected)
        return decode(content)

    key = f"heads/{readable}.{digest(name.encode()).hex()}.head"
    sealed = objects[f"store/{key}"]
    assert sealed[:16] == digest(key.encode() + sealed[16:])
    stored_name, _, _, _, value, roots, tiers, *others = decode(sealed[16:])
    assert (stored_name, value, len(others)) == (name, b"value", 8)
    forms = {}
    for packs, blocks, prefixes, places, entries in map(part, tiers):
        for (prefix,), (place,) in zip(
            struct.iter_unpack("8s", prefixes), struct.iter_unpack("<I", places), strict=True
        ):
            entries.append(part(blocks[place >> 12])[0][place & 4095])
            assert entries[-1][0].startswith(prefix)
        for page_id, form, extent, _ in entries:
            forms[page_id] = cut(extent) if extent else form
            assert forms[page_id].startswith(form)
            assert extent is None or extent[0] in packs
    return [(root, forms[root]) for root in roots]


def test_the_documented_layout_is_enough_to_read_a_head(bucket, small_packs):
    backend = bucket.open()
    forms = [whole(noise(seed, 100 if seed % 2 else 3000)) for seed in range(25)]
    for form in forms:
        commit(backend, "run/é ~1", form)
    assert bucket.objects["store/format"] == b'{"format":"pagestore-s3","version":2}'
    for epoch in range(2):
        assert decode(bucket.objects["store/epoch"][16:])[::2] == [epoch, None]
        assert stored_forms(bucket.objects, "run/é ~1", "run=2F=C3=A9=20~1") == forms
        collect(backend)
