"""Follows each run from its first checkpoint, and charges every stored page to the step and the part that added it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pagestore.history.timeline import state_of
from pagestore.history.view import View
from pagestore.maintenance.usage import HeadOverview, LogicalSizes, views
from pagestore.pages.backend import Backend, Progress
from pagestore.pages.graph import Walk
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.support.records import Record
from pagestore.values.paths import Described, Path, short_name, show_path
from pagestore.values.read.columns import SeparateColumn
from pagestore.values.read.lazy_tree import Boxed, Collection, Reference, StoredValue, resolve, step_for
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import Source, decoding

SMALL_VALUES, RECORDS, HISTORY = "small values of the state", "checkpoint records and archives", "journal and indexes"
_DEPTH = 3
_READ_AHEAD = 256


@dataclass
class Branch:
    """A run or a tag in the tree of forks, and how it grew."""

    listing: HeadOverview
    depth: int  # how many forks lie between it and a run that is none
    growth: list[tuple[int, int]] = field(default_factory=list)  # each step, and the bytes that it keeps by then


@dataclass
class Costs:
    """The figures of the HTML report. A *part* is a value near the top of a state, named by its path."""

    branches: list[Branch]  # each after the run that it came from
    stored: Counter[str] = field(default_factory=Counter)  # by part, over all history
    largest: dict[str, int] = field(default_factory=dict)  # the logical size of each part, at its largest


def measure_costs(backend: Backend, progress: Progress) -> Costs:
    ordered = _family_order(views(backend))
    costs = Costs([Branch(HeadOverview.of(view), depth) for view, depth in ordered])
    charged: set[PageId] = set()
    sizes = LogicalSizes()

    def follow(branch: Branch, view: View) -> None:
        walk, reader = Walk(view.reader.source), view.reader

        def charge(part: str, roots: list[PageId]) -> None:
            for page, header in walk.visit(roots):
                if page not in charged:
                    charged.add(page)
                    costs.stored[part] += header.stored_bytes

        branch.growth.clear()
        entries = list(view.timeline.checkpoints.entries(reader))
        for done, entry in enumerate(entries):
            if done % _READ_AHEAD == 0:
                progress(f"reading {view.name}", done, len(entries))
                reader.source.prefetch([state_of(later) for later in entries[done : done + _READ_AHEAD]])
            if state_of(entry) not in charged and reader.header(state_of(entry)).links:
                for path, roots in _parts(reader, state_of(entry)):
                    part = show_path(path)
                    charge(part, roots)
                    costs.largest[part] = max(costs.largest.get(part, 0), sizes.total(reader, roots))
            charge(SMALL_VALUES, [state_of(entry)])
            charge(RECORDS, [entry.id])
            branch.growth.append((entry.step, walk.kept_bytes))
        charge(HISTORY, list(view.head.roots))

    for (view, _), branch in zip(ordered, costs.branches, strict=True):
        view.read(partial(follow, branch))
    return costs


def _family_order(heads: list[View]) -> list[tuple[View, int]]:
    """Depth first. Names can be reused, so origins can form a cycle, which is then entered anywhere."""
    runs = {view.name for view in heads if not HeadOverview.of(view).is_tag}
    forks: dict[str | None, list[View]] = {}
    for view in sorted(heads, key=lambda view: view.timeline.origin.step if view.timeline.origin else 0):
        origin = view.timeline.origin
        forks.setdefault(origin.run if origin and origin.run in runs else None, []).append(view)
    ordered: dict[View, int] = {}
    waiting = [(view, 0) for view in reversed([*forks.get(None, []), *heads])]
    while waiting:
        view, depth = waiting.pop()
        if view not in ordered:
            ordered[view] = depth
            if not HeadOverview.of(view).is_tag:
                waiting += [(fork, depth + 1) for fork in reversed(forks.get(view.name, []))]
    return list(ordered.items())


def _parts(reader: PageReader, root: PageId) -> list[tuple[Path, list[PageId]]]:
    """The values near the top of a state that have pages of their own, and the roots of those."""
    stored = StoredRoot(reader, root)
    met: set[int] = set()

    def split(path: Path, value: Any) -> Iterator[tuple[Path, list[PageId]]]:
        if isinstance(value, Reference) and value.entry in met:
            return
        if isinstance(value, Reference):
            met.add(value.entry)
            value = value.target
        inner = resolve(value.state) if isinstance(value, Boxed) and value.kind in ("object", "dataclass") else value
        # Only a value with a node of its own has pages of its own.
        if not isinstance(value, StoredValue) or value.column.count > 1:
            return
        if (
            len(path) < _DEPTH
            and isinstance(inner, Collection)
            and isinstance(getattr(inner.column, "items", None), SeparateColumn)
        ):
            for position, (key, item) in enumerate(inner.items()):
                yield from split((*path, step_for(key, position)), item)
        elif roots := list(_links(value.column.node, value.column.source)):
            yield path, roots

    with decoding():
        found = list(split((), stored.peek()))
        for table in stored.tables:
            if table.size > 1 and (roots := list(_links(table.node, table.source))):
                found.append(((Described(f"every shared {short_name(table.cls.name) or 'object'}"),), roots))
        return found


def _links(node: Any, source: Source) -> Iterator[PageId]:
    """The pages that a node and those inside it link to."""
    for name in node.__struct_fields__:
        field = getattr(node, name)
        if type(field) is int and name not in ("length", "start"):
            yield source.target(field)
        for inner in field if type(field) is list else [field]:
            if isinstance(inner, Record):
                yield from _links(inner, source)
