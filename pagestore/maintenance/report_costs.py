"""Follows each run from its first checkpoint, and charges every stored page to the step and the part that added it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from pagestore.history.timeline import state_of
from pagestore.history.view import View
from pagestore.maintenance.usage import Listing, LogicalSizes, views
from pagestore.pages.backend import Backend, Progress
from pagestore.pages.graph import Walk
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.values import nodes
from pagestore.values.decoder import INTEGERS, decoding
from pagestore.values.outline import Outline, links_of
from pagestore.values.paths import Path, show_path
from pagestore.values.summary import rebuilt

SMALL_VALUES, RECORDS, HISTORY = "small values of the state", "checkpoint records and archives", "journal and indexes"
_DEPTH = 3
_READ_AHEAD = 256


@dataclass
class Branch:
    listing: Listing
    depth: int  # how many forks lie between it and a run that is none
    growth: list[tuple[int, int]] = field(default_factory=list)  # each step, and the bytes that it keeps by then


@dataclass
class Costs:
    branches: list[Branch]  # each after the run that it came from
    stored: Counter[str] = field(default_factory=Counter)  # by part, over all history
    largest: dict[str, int] = field(default_factory=dict)  # the logical size of each part, at its largest


def measure_costs(backend: Backend, progress: Progress) -> Costs:
    ordered = _family_order(views(backend))
    costs = Costs([Branch(Listing.of(view), depth) for view, depth in ordered])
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
    runs = {view.name for view in heads if not Listing.of(view).is_tag}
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
            if not Listing.of(view).is_tag:
                waiting += [(fork, depth + 1) for fork in reversed(forks.get(view.name, []))]
    return list(ordered.items())


def _parts(reader: PageReader, root: PageId) -> list[tuple[Path, list[PageId]]]:
    """The values near the top of a state that have pages of their own, and the roots of those."""
    outline = Outline(reader, root)
    source = outline.source

    def split(path: Path, node: nodes.Node) -> Iterator[tuple[Path, list[PageId]]]:
        if isinstance(node, nodes.Shared):
            group = outline.groups[outline.locate_entry(source.listed(node.entries, 1, INTEGERS)[0])[0]]
            node = group.column if group.size == 1 else node
        inner = node.contents if isinstance(node, nodes.Instances) else node
        if len(path) < _DEPTH and isinstance(inner, nodes.Dicts) and isinstance(inner.values, nodes.Rows):
            rows = inner.values.rows
            for key, row in zip(outline.load(inner.keys, len(rows), source), rows, strict=True):
                yield from split((*path, rebuilt(key)), row)
        elif roots := list(map(source.target, links_of(node))):
            yield path, roots

    with decoding():
        return list(split((), outline.root.column))
