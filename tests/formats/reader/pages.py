"""Turns stored forms into pages, and checks each against its id."""

import struct
from itertools import accumulate

import numpy as np
import zstandard
from blake3 import blake3
from pcodec import standalone

from tests.formats.reader.predicted import from_lanes, from_predicted, numbers

_bodies = {}  # by stored form, since several heads and stores have the same forms


def from_patch(payload, width, size, base):
    packed, gap_size, count = struct.unpack_from("<BBI", payload)
    data = zstandard.decompress(payload[6:]) if packed else payload[6:]
    body = bytearray(base[: min(len(base), size) // width * width])
    places, data = data[: count * (gap_size or 8)], data[count * (gap_size or 8) :]
    if gap_size:
        runs = [(position, 1) for position in accumulate(numbers(places, gap_size))]
    else:
        runs = struct.iter_unpack("<II", places)
    for position, length in runs:
        body[position * width : (position + length) * width], data = data[: length * width], data[length * width :]
    return bytes(body) + data


def from_dictionary(payload, bases):
    dictionary = zstandard.ZstdCompressionDict(b"".join(bases), zstandard.DICT_TYPE_RAWCONTENT)
    return zstandard.ZstdDecompressor(dictionary).decompress(payload)


class Pages:
    """The pages of one head."""

    def __init__(self, form_of):
        self.form_of = form_of
        self.codecs_met = set()  # each with its number of bases
        self.nodes_met = set()
        self._read = {}

    def read(self, page_id):
        """The body and the links."""
        if page_id not in self._read:
            self._read[page_id] = self._decode(page_id, self.form_of(page_id))
        return self._read[page_id]

    def _decode(self, page_id, form):
        codec, width, _, base_count, domain_length, _, _, size, link_count = struct.unpack_from("<BBBBBHIII", form)
        end = 19 + 32 * (base_count + link_count)
        ids = [form[at : at + 32] for at in range(19, end, 32)]
        domain, end = form[end : end + domain_length], end + domain_length
        assert form[end : end + 8] == blake3(page_id + form[:end]).digest(8)
        payload, links = form[end + 8 :], ids[base_count:]
        bases = [self.read(base)[0] for base in ids[:base_count]]
        self.codecs_met.add((codec, base_count))
        if form not in _bodies:
            body = [
                lambda: payload,
                lambda: zstandard.decompress(payload),
                lambda: from_lanes(payload, width, size),
                lambda: from_patch(payload, width, size, *bases),
                lambda: from_dictionary(payload, bases),
                lambda: from_predicted(payload, width, size, bases),
                lambda: np.asarray(standalone.simple_decompress(payload), f"<i{width}").tobytes(),
            ][codec]()
            canonical = domain + b"\0" + (b"" if domain else struct.pack("<I", link_count) + b"".join(links)) + body
            assert len(body) == size and blake3(canonical).digest() == page_id
            _bodies[form] = body
        return _bodies[form], links

    def leaves(self, tree):
        """The id and the size of each leaf of a tree."""
        body, links = self.read(tree)
        sizes = [size for size, _ in struct.iter_unpack("<QQ", body[1:])]
        if body[0] == 0:
            return list(zip(links, sizes, strict=True))
        return [leaf for link in links for leaf in self.leaves(link)]

    def content(self, tree):
        return b"".join(self.read(leaf)[0] for leaf, _ in self.leaves(tree))

    def read_all(self, roots):
        """Every page that these lead to."""
        waiting, seen = list(roots), set(roots)
        for page_id in waiting:
            waiting += set(self.read(page_id)[1]) - seen
            seen.update(self.read(page_id)[1])
        return seen
