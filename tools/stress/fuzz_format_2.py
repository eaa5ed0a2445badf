"""The fuzzer's cases for what format 2 added. They alter the checked-in stores, which have every node and field."""

import io
import random
import shutil
from collections.abc import Callable
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import msgspec

import pagestore
from pagestore import PagestoreError, Run, Store
from pagestore.backends.objects import layout
from pagestore.engines.mpi import Group
from pagestore.maintenance.packed_file import Description, write_packed
from pagestore.pages.chains import whole_form
from pagestore.pages.page import Page, page_id
from tests.formats import format_2_history as history
from tests.formats.reader import layouts, runs
from tools.stress.mutations import mutated_bytes, mutated_record
from tools.stress.simulated_ranks import on_ranks
from tools.stress.sites import Site, fake_site

_RESUMED = ("first", "first fork", "second", "left", "right", "driven", "driven fork", "changed é", "group")
_PATHS = {
    "values": [
        ("built in order", 2, 0),
        ("numpy", 1, [0, 2]),
        ("numpy", 2, 0),
        ("classes", 7, 0, "friends"),
        ("records", slice(None), "id"),
        ("long", 3, slice(9)),
    ],
    "crowd": [
        ("agents", 5, "friends", 0, "name"),
        ("agents", slice(None), "name"),
        ("by name", 9),
        ("by name", "none"),
    ],
    "group": [("u", slice(2, 5), 1), ("own", 1), ("own", slice(None), 0)],
}


def _resume(run: Run, chance: Random) -> None:
    """In the way in which it was written. A state that is altered may be anything, so nothing is done with it."""
    if run.name == "group":

        def job(comm: Any) -> None:
            group = Group(run.store.run("group"), comm)
            group.resume(lambda: history.rank_state(comm, 0))
            group.save(history.rank_state(comm, 2), 2)

        on_ranks(chance.choice([1, 2, 2, 3]), job)
    elif run.name.startswith("driven"):
        pagestore.engines.Driver(int, _driven_step, every_steps=6).record(run, 8)
    else:
        run = run.store.run(run.name, environment=run.environment)
        _, step = run.resume(list, apply=chance.choice([None, lambda state, event: state]))
        for later in range(step + 1, step + 5):
            run.save([random.random()], later)


def _driven_step(total: Any, context: Any) -> int:
    return history.driven_step(total if type(total) is int else 0, context)


def _read(run: Run, chance: Random) -> None:
    path, newest = chance.choice(_PATHS[run.name]), run.checkpoint()
    reads: list[Callable[[], object]] = [
        lambda: newest.load(path),
        lambda: newest.summary(depth=4, items=5),
        lambda: newest.needs(),
        lambda: pagestore.compare(run.checkpoint(0), newest),
        lambda: newest.state_hash,
        lambda: run.update({("step",): 1}),
    ]
    for read in chance.sample(reads, 2):
        with suppress(PagestoreError):
            read()
    newest.load()


class Format2Decoders:
    """One method for each kind of input. Each runs one case."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.heads = layouts.local(history.FOLDER / "local")[1]
        self.runs = {name: runs.Run(self.heads[f"run/{name}"]) for name in {*_RESUMED, *_PATHS}}
        self.files = Site(str(history.FOLDER / "shared"), shared=True).contents()
        bucket = history.FOLDER / "s3"
        self.objects = {str(it.relative_to(bucket)): it.read_bytes() for it in bucket.rglob("*") if it.is_file()}

    def value_nodes(self, chance: Random) -> None:
        """A page of a state: nodes, tables, wires, labels, tiles or a rank's own values."""
        name = chance.choice(["values", "values", "crowd", "group"])
        checkpoints = self.runs[name].checkpoints()
        with self._with_a_page_altered(chance, name, [checkpoints[max(checkpoints)].state]) as store:
            _read(store.run(name), chance)

    def surroundings(self, chance: Random) -> None:
        """A page of generators, of class attributes, or of a group's notes."""
        run = self.runs[name := chance.choice(["first", "first fork", "second", "right", "group", "group"])]
        roots = [run.checkpoints()[max(run.checkpoints())].surroundings, run.timeline.surroundings]
        with self._with_a_page_altered(chance, name, [*filter(None, roots), *run.timeline.streams.values()]) as store:
            _resume(store.run(name), chance)

    def resumed_timelines(self, chance: Random) -> None:
        name = chance.choice(_RESUMED)
        fields = msgspec.msgpack.decode(self.heads[f"run/{name}"].value)
        first_new = runs.Timeline._fields.index("provenance")
        altered = msgspec.msgpack.decode(mutated_record(chance, msgspec.msgpack.encode(fields[first_new:]), False))
        with self._with_a_head(f"run/{name}", msgspec.msgpack.encode([*fields[:first_new], *altered])) as store:
            _resume(store.run(name), chance)

    def claims_and_undos(self, chance: Random) -> None:
        head = chance.choice(sorted(name for name in self.heads if name.startswith(("claims/", "undo/"))))
        kind, _, name = head.partition("/")
        with self._with_a_head(head, mutated_record(chance, self.heads[head].value)) as store:
            _resume(store.undo(name) if kind == "undo" else store.run(name), chance)

    def folder_records(self, chance: Random) -> None:
        """The roster, the epoch or a head of a shared folder, sealed again, or the name of its current version."""
        key = chance.choice([layout.ROSTER_KEY, layout.ROSTER_KEY, layout.EPOCH_KEY, layout.head_key("run/first")])
        files = {name: body for name, body in self.files.items() if not name.startswith(f"{key}/")}
        (stored,) = (body for name, body in self.files.items() if name.startswith(f"{key}/") and body)
        record = mutated_record(chance, stored[16:]) if chance.random() < 0.9 else stored[16:]
        version = f"{key}/{chance.choice([0, 7, 2**63, 10**19])}-{'0' * 16}"
        files |= {f"{version}.current": b"", f"{version}.record": layout.digest(key.encode() + record) + record}
        shutil.rmtree(location := self.folder / "shared", ignore_errors=True)
        with (
            mock.patch("os.fsync"),
            mock.patch("pagestore.backends.objects.folder_records._SECONDS_TO_MISS", 0),
            Site(str(location), shared=True).filled(files).open() as store,
        ):
            for use in (lambda: store.run("first").load(), lambda: store.run("new").save(1)):
                with suppress(PagestoreError):
                    use()
            store.gc()

    def _with_a_head(self, name: str, value: bytes) -> Store:
        key = layout.head_key(name)
        record = layout.unseal("", key, self.objects[key], layout.HeadRecord)
        altered = {key: layout.seal(key, msgspec.structs.replace(record, value=value))}
        return fake_site().filled(self.objects | altered).open(trust=history.TRUST)

    def _with_a_page_altered(self, chance: Random, name: str, roots: list[bytes]) -> Store:
        """A store with the run, in which every page that leads to the altered one has its new id."""
        run, timeline = self.runs[name], self.heads[f"run/{name}"].value
        pages = {page: run.pages.read(page) for page in sorted(run.pages.read_all(run.roots()))}
        victim = chance.choice(roots if chance.random() < 0.4 else sorted(run.pages.read_all(roots)))
        renamed, forms = {}, {}
        for old in TopologicalSorter({page: links for page, (_, links) in pages.items()}).static_order():
            body, links = pages[old]
            page = Page(_mutated_page(chance, body, len(links)) if old == victim else body, tuple(links))
            page = page._replace(links=tuple(renamed.get(link, link) for link in links))
            if (new := page_id(*page)) != old:
                renamed[old], timeline = new, timeline.replace(old, new)
            forms[new] = whole_form(new, page)
        write_packed(stream := io.BytesIO(), Description(name, timeline, None), len(forms), forms.items())
        (file := self.folder / "altered.pack").write_bytes(stream.getvalue())
        store = pagestore.open("memory://", trust=history.TRUST)
        store.unpack(file)
        return store


def _mutated_page(chance: Random, body: bytes, link_count: int) -> bytes:
    labels, record = body[: 4 * link_count], body[4 * link_count :]
    try:
        msgspec.msgpack.decode(record)
    except (msgspec.DecodeError, UnicodeError):  # A tree's page, or plain data.
        return mutated_bytes(chance, body)
    return labels + mutated_record(chance, record)
