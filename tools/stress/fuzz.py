"""Feeds each decoder altered input with valid checksums. It must answer or raise a `PagestoreError`, within caps."""

import io
import resource
import signal
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import numpy as np
import psutil
from blake3 import blake3

import pagestore
from pagestore import PagestoreError, Store
from pagestore.backends.local.heads import pack_head
from pagestore.backends.local.table import HEAD
from pagestore.backends.objects import layout
from pagestore.history.log import Entry, Log
from pagestore.history.timeline import Timeline
from pagestore.maintenance.packed_file import Description, PackedFile, contents_of, write_packed
from pagestore.pages import zstd
from pagestore.pages.chains import whole_form
from pagestore.pages.codecs import CODECS, PCO, PREDICTED, pco, predicted
from pagestore.pages.codecs.planning import PredictionPlan
from pagestore.pages.form import Recipe, pack_form
from pagestore.pages.graph import Walk
from pagestore.pages.overlay import Overlay
from pagestore.pages.page import Page, page_id
from pagestore.pages.reader import PageReader
from pagestore.store import backend_of
from pagestore.support.records import pack
from pagestore.trees.reading import fill_arrays
from pagestore.trees.tree import read_leaves
from tools.stress import specimen
from tools.stress.children import Report, children
from tools.stress.fuzz_format_2 import Format2Decoders
from tools.stress.mutations import mutated_bytes, mutated_record
from tools.stress.sites import NewSite, fake_site, reached_headers
from tools.stress.states import apply

MEMORY_CAP_BYTES = 2 << 30
PROCESSOR_SECONDS_PER_CASE = 10

_CHECKSUM_BYTES = 32
_READS = [read for name, read in specimen.READS.items() if "@" not in name or name in ("main@2", "main@5")]


class _OutOfTime(BaseException):
    pass


def _use(store: Store, chance: Random) -> None:
    """Some of all that can be done to a run. Each call may refuse, and the next is tried all the same."""

    def commit(run: pagestore.Run) -> None:
        with run.commit() as commit:
            commit.save({"count": 1})
            commit.append(("count", 0))
            commit.decide("new", 1)
            commit.emit(1)

    changes: list[Callable[[pagestore.Run], Any]] = [
        commit,
        lambda run: run.fork("fork", chance.randrange(8)).load(apply=apply),
        lambda run: run.rewind(chance.randrange(8)),
        lambda run: run.prune(keep_last=1, drop_journal=True),
        lambda run: store.verify(quick=True),
        lambda run: store.gc(),
    ]
    for read in chance.sample(_READS, 5):
        with suppress(PagestoreError):
            read(store)
    chance.choice(changes)(store.run("main"))


class Decoders:
    """One method for each kind of input. Each runs one case."""

    def __init__(self, folder: Path) -> None:
        self.store, self.bucket, self.file = pagestore.open("memory://"), fake_site(), folder / "run.packed"
        specimen.fill(self.store)
        with self.bucket.open() as store:
            specimen.fill(store)
        self.store.pack("main", self.file)
        self.packed = self.file.read_bytes()
        with PackedFile(self.file) as opened:
            packed = contents_of(opened)
            self.description = packed.description
            self.timeline = Timeline.from_bytes(self.description.timeline)
            self.packed_forms = {page: packed.form(page) for page, _ in Walk(packed).visit(self.timeline.roots())}
        self.headers = dict(sorted(reached_headers(self.store).items()))
        self.pages = {page: PageReader(backend_of(self.store).source()).read(page) for page in self.headers}
        self.trees = [
            page for page, (body, links, _) in self.pages.items() if len(body) == 1 + 16 * len(links) and body[0] < 8
        ]

    def forms(self, chance: Random) -> None:
        """A form of each codec, with another payload or header. What is read must still be the page."""
        codec = chance.choice(sorted({header.codec for header in self.headers.values()}))
        victim = chance.choice([page for page, header in self.headers.items() if header.codec == codec])
        header, page = self.headers[victim], self.pages[victim]
        with backend_of(self.store).view() as table:
            form = table.form(victim)
            recipe, payload = Recipe(*header[:6]), form[header.header_bytes :]
            claimed = page
            match chance.randrange(5):
                case 0:
                    field, values = chance.choice([("codec", len(CODECS) + 1), ("width", 9), ("rank", 66)])
                    recipe = recipe._replace(**{field: chance.randrange(values)})
                case 1:
                    others = [victim, *chance.sample(list(self.headers), 2)]
                    recipe = recipe._replace(bases=tuple(chance.choices(others, k=len(header.bases) or 1)))
                case 2:
                    size = chance.choice([0, 1, 7, len(page.body) - 1, len(page.body) + 1, 64 << 20])
                    claimed = page._replace(body=bytes(size))
                case _:
                    payload = mutated_bytes(chance, payload)
            form = (
                pack_form(victim, claimed, recipe, [payload]) if chance.random() < 0.9 else mutated_bytes(chance, form)
            )
            reader = PageReader(Overlay({victim: form}, table))
            wanted = chance.choice([victim, *(other for other, it in self.headers.items() if victim in it.bases)])
            out = np.empty(len(self.pages[wanted].body), np.uint8) if chance.random() < 0.5 else None
            assert bytes(reader.read(wanted, out).body) == bytes(self.pages[wanted].body)

    def numbers(self, chance: Random) -> None:
        """Numbers that take each of pcodec's modes or any plan of prediction, altered, on a web of bases."""
        width, generator = chance.choice([1, 2, 4, 8]), np.random.default_rng(chance.randrange(100))
        few = generator.integers(-(2**62), 2**62, 40)
        patterns = [few[generator.integers(40, size=3000)], np.tile(few, 75), np.arange(3000) ** 2 * 100]
        words = chance.choice([*patterns, generator.poisson(9, 3000) * 1000]).astype(f"<u{width}")
        page = Page(words.tobytes())
        wanted, forms = page_id(*page), {}
        if chance.random() < 0.5:
            recipe, payload = Recipe(PCO, width), pco.encode(page.body, width)
        else:
            shift = chance.choice([None, 20]) if width > 2 else None
            plan = PredictionPlan(
                0, shift, (1, chance.choice([1, 40, 2999])), (chance.randrange(8), chance.randrange(8))
            )
            recipe, payload = Recipe(PREDICTED, width), predicted.encode(words, [], plan)
            for layer in range(chance.choice([0, 0, 0, 3, 15])):  # Recursion would decode 8 ** 15 forms.
                bases = tuple(page_id(bytes([layer, at])) for at in range(8))
                forms |= {base: pack_form(base, page, recipe, payload) for base in bases}
                recipe = Recipe(PREDICTED, width, bases, 4 * layer + 4)
        forms[wanted] = pack_form(wanted, page, recipe, [mutated_bytes(chance, b"".join(payload))])
        with backend_of(self.store).view() as table:
            assert bytes(PageReader(Overlay(forms, table)).read(wanted).body) == page.body

    def trees_of_pages(self, chance: Random) -> None:
        body, links, _ = self.pages[chance.choice(self.trees)]
        if chance.random() < 0.3:
            links = tuple(chance.choices([*links, *self.trees], k=len(links) + chance.choice([0, 0, 1, -1])))
        nodes = [Page(mutated_bytes(chance, bytes(body)), links)]
        if chance.random() < 0.01:  # A few pages that each list the one before many times over.
            nodes = [Page(b"\0" + body[1:17] * 256, links[:1] * 256)]
            for height in range(1, chance.randint(2, 9)):
                nodes.append(Page(bytes([height]) + body[1:17] * 256, (page_id(*nodes[-1]),) * 256))
        with backend_of(self.store).view() as table:
            forms = {page_id(*node): whole_form(page_id(*node), node) for node in nodes}
            reader, root = PageReader(Overlay(forms, table)), page_id(*nodes[-1])
            read_leaves(root, lambda pages: list(map(reader.read, pages)))
            fill_arrays(reader, [(root, np.empty(len(self.pages[links[0]].body), np.uint8))])

    def log_nodes(self, chance: Random) -> None:
        """A node of a log, or a checkpoint's own page, altered and linked from the head under its new id."""
        timeline = Timeline.from_bytes(self.description.timeline)
        checkpoints, *logs = timeline.logs().values()
        level = chance.choice([checkpoints.levels[0], *(it for log in (checkpoints, *logs) for it in log.levels[1:])])
        at = chance.randrange(len(level))
        body, links, _ = self.pages[level[at].id]
        nodes = [Page(mutated_record(chance, bytes(body)), links[: chance.choice([1, *[None] * 9])])]
        level[at] = msgspec.structs.replace(level[at], id=page_id(*nodes[0]))
        if chance.random() < 0.005:
            timeline.checkpoints, nodes = _endless_log(checkpoints.levels[0][0])
        self._use_packed(
            chance, timeline.to_bytes(), {page_id(*node): whole_form(page_id(*node), node) for node in nodes}
        )

    def timelines(self, chance: Random) -> None:
        self._use_packed(chance, mutated_record(chance, self.description.timeline), {})

    def local_heads(self, chance: Random) -> None:
        stored, name = pack_head(backend_of(self.store).head("run/main")), b"run/main"
        record = mutated_record(chance, stored[16:])
        with pagestore.open("memory://") as store:
            self.store.copy_to(store, ["main"])
            with backend_of(store)._database.write() as table:
                table.put(HEAD + name, blake3(name + b"\0" + record).digest(16) + record)
            _use(store, chance)

    def packed_files(self, chance: Random) -> None:
        content = self.packed[:-_CHECKSUM_BYTES]
        at = chance.choice([0, chance.randrange(len(content))])
        content = content[:at] + mutated_bytes(chance, content[at:])
        self._use_file(chance, content + blake3(content).digest())

    def s3_heads(self, chance: Random) -> None:
        site, key = self.bucket.copied(), layout.head_key("run/main")
        record = mutated_record(chance, site.bucket.objects[f"store/{key}"][16:])
        site.bucket.objects[f"store/{key}"] = layout.digest(key.encode() + record) + record
        with site.open() as store:
            _use(store, chance)

    def s3_packs(self, chance: Random) -> None:
        """A tier of the index, or a block under it, altered and stored again with valid digests."""
        site, key = self.bucket.copied(), layout.head_key("run/main")
        objects = site.bucket.objects

        def altered(ref: layout.Ref, blocks: bool) -> layout.Ref:
            stored = objects[f"store/{layout.pack_key(ref.extent.pack)}"][ref.extent.offset : ref.extent.end]
            body = zstd.decompress(stored, ref.size)
            if blocks and (tier := layout.decode("", body, layout.TierRecord)).blocks:
                first = altered(tier.blocks[0], blocks=False)
                body = msgspec.msgpack.encode(msgspec.structs.replace(tier, blocks=(first, *tier.blocks[1:])))
            else:
                body = mutated_record(chance, body)
            frame, name = zstd.compress(body), f"{layout.new_family(0)}-0"
            objects[f"store/{layout.pack_key(name)}"] = frame
            return layout.Ref(layout.PackRange(name, 0, len(frame)), len(body), layout.digest(frame))

        head = layout.unseal("", key, objects[f"store/{key}"], layout.HeadRecord)
        tiers = list(head.tiers)
        at = chance.randrange(len(tiers))
        tiers[at] = altered(tiers[at], blocks=chance.random() < 0.5)
        objects[f"store/{key}"] = layout.seal(key, msgspec.structs.replace(head, tiers=tuple(tiers)))
        with site.open() as store:
            _use(store, chance)

    def _use_packed(self, chance: Random, timeline: bytes, more: dict[bytes, bytes]) -> None:
        """A packed file is how a history that someone else made up would come in."""
        forms = self.packed_forms | more
        with closing(io.BytesIO()) as stream:
            write_packed(stream, Description("main", timeline, None), len(forms), forms.items())
            self._use_file(chance, stream.getvalue())

    def _use_file(self, chance: Random, content: bytes) -> None:
        self.file.write_bytes(content)
        with pagestore.open("memory://") as store:
            store.unpack(self.file, "main")
            _use(store, chance)


def _endless_log(leaf: Entry) -> tuple[Log, list[Page]]:
    """Twelve nodes that list one checkpoint 16**12 times."""
    entry, nodes = leaf, []
    for height in range(12):
        row = entry.start, entry.size, entry.step, entry.time, entry.created, entry.note
        nodes.append(Page(pack((height, [row] * 16)), (entry.id,) * 16))
        entry = Entry(page_id(*nodes[-1]), leaf.start, entry.size * 16, leaf.step, leaf.time)
    return Log([[leaf], *[[]] * 11, [entry]]), nodes


DECODERS = tuple(name for kind in (Decoders, Format2Decoders) for name in vars(kind) if not name.startswith("_"))


def _out_of_time(*_: object) -> None:
    raise _OutOfTime


def _fuzz(report: Report, decode: Callable[[Random], None], name: str, cases: range) -> None:
    cap = psutil.Process().memory_info().vms + MEMORY_CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGPROF, _out_of_time)
    for case in cases:
        signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS_PER_CASE)
        try:
            decode(Random(case))
            report(("answered", None))
        except PagestoreError:
            report(("refused", None))
        except (Exception, _OutOfTime) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "/pagestore/" in frame.filename][-3:] or frames[-1:]
            way = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in last)
            report((f"{type(error).__name__} in {last[-1].name}", f"{name} {case}: {way}: {error!r:.120}"))


def run_fuzz(new_site: NewSite, seed: int, count: int, names: tuple[str, ...] = DECODERS) -> Counter[str]:
    """`count` cases for each decoder. It goes on after a fault, and then lists one case of each kind."""
    counts, faults = Counter[str](), {}
    with tempfile.TemporaryDirectory(prefix="pagestore-stress-") as folder, children() as start:
        kinds = Decoders(Path(folder)), Format2Decoders(Path(folder))
        for name in names:
            (decode,) = (getattr(kind, name) for kind in kinds if hasattr(kind, name))
            for outcome, fault in start(_fuzz, decode, name, range(seed * count, (seed + 1) * count)).finish():
                counts[f"{name} {outcome}"] += 1
                if fault:
                    faults.setdefault(outcome, fault)
    assert not faults, "to run one case again, give its number as the seed and a count of 1:\n" + "\n".join(
        faults.values()
    )
    return counts
