"""Reads a run's history from its timeline."""

import struct
from collections import namedtuple

import msgspec
from blake3 import blake3

from tests.formats.reader.pages import Pages
from tests.formats.reader.states import Root, load

unpack = msgspec.msgpack.decode

_IN_FORMAT_1 = """uid step time checkpoints journal witnesses decisions key_index effects context contexts params origin
    retention prune_at version writers rewinds"""
_ADDED = """provenance surroundings streams events_only_log moved_with_events sequel writer_steps tails
    moved_since_checkpoint set_up beside borrowed rhythm"""
Timeline = namedtuple("Timeline", f"{_IN_FORMAT_1} {_ADDED}", defaults=[None] * len(_ADDED.split()))
Entry = namedtuple("Entry", "id start size step time created note")
Checkpoint = namedtuple("Checkpoint", "id step time parent state meta context surroundings corrected")


class Run:
    def __init__(self, head, value=None):
        self.pages, self.timeline = Pages(head.form_of), Timeline(*unpack(value or head.value))

    def roots(self):
        it = self.timeline
        logs = it.checkpoints, it.witnesses, it.contexts, it.journal[0], it.decisions[0], it.effects[0]
        ids = [entry[0] for (levels,) in logs for level in levels for entry in level]
        ids += [it.context, it.params, it.surroundings, *(tier[0] for tier in it.key_index[0])]
        ids += [
            *(it.streams or {}).values(),
            it.sequel and it.sequel[1][0],
            *(it.tails[4].values() if it.tails else ()),
        ]
        return set(filter(None, ids))

    def entries(self, log):
        def under(entry, height):
            if height == 0:
                return [Entry(*entry)]
            body, links = self.pages.read(entry[0])
            _, rows = unpack(body)
            children = zip(links or [b""] * len(rows), rows, strict=True)
            return [leaf for link, row in children for leaf in under([link, *row], height - 1)]

        levels = reversed(list(enumerate(log[0])))
        return [leaf for height, level in levels for entry in level for leaf in under(entry, height)]

    def checkpoints(self):
        return {entry.step: self.checkpoint(entry.id) for entry in self.entries(self.timeline.checkpoints)}

    def checkpoint(self, page_id):
        body, links = self.pages.read(page_id)
        step, time, parent, _, _, has_meta, has_context, _, *more = unpack(body)
        links, present = iter(links), (True, has_meta, has_context, *(more or (False, False)))
        return Checkpoint(page_id, step, time, parent, *(next(links) if has else None for has in present))

    def state_hashes(self):
        """None where it is not stored, and is that of the state as it loads."""
        hashes = {}
        for entry in self.entries(self.timeline.checkpoints):
            top, flags = entry.note[:32], entry.note[32]
            root = self.pages.read(top)[1][0] if flags & 16 else top
            hashes[entry.step] = None if flags & 8 and Root(self.pages, top).about == "assembled" else root.hex()
        return hashes

    def value(self, page_id):
        return load(self.pages, page_id)[0]

    def context(self, page_id):
        """The environment, and each archive's value or, for an engine's pages, its root."""
        body, links = self.pages.read(page_id)
        environment, archives = unpack(body)
        pairs = zip(archives, links, strict=True)
        return environment, {name: self.value(link) if is_value else link for (name, is_value), link in pairs}

    def chain(self, chain):
        """The position, the key and the value of each record."""
        log, end = chain
        records, reached = [], [0, b""]
        for entry in self.entries(log):
            segment = Root(self.pages, entry.id)
            _, before, count, _, _, keys = segment.about
            assert before == reached
            records += zip(
                range(before[0], before[0] + count), keys or [None] * count, segment.values(count), strict=True
            )
            reached = [before[0] + count, entry.id]
        assert reached == end
        return records

    def positions_of(self, key):
        """Where the key index says that the decision may be."""
        tiers, pairs = self.timeline.key_index
        for root, _, limit in tiers:
            for leaf, _ in self.pages.leaves(root):
                planes = self.pages.read(leaf)[0]
                count = len(planes) // 16
                found = (struct.unpack("<QQ", planes[at::count]) for at in range(count))
                pairs = pairs + [pair for pair in found if pair[1] < limit]
        wanted = int.from_bytes(blake3(msgspec.msgpack.encode(key)).digest(8), "little")
        return [position for hashed, position in pairs if hashed == wanted]
