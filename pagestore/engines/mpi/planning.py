"""On rank 0: checks that a group can resume a checkpoint, and works out which pages each rank is to read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pagestore.engines.mpi.blocks import INSIDE, Layout, Member, Piece, Route, global_arrays, show_route
from pagestore.engines.mpi.saving import CLASSES, STREAMS, Stored
from pagestore.errors import EnvironmentMismatchError, UsageError
from pagestore.history.manifest import Manifest
from pagestore.history.view import View
from pagestore.pages.graph import Walk
from pagestore.pages.page import Page, PageId
from pagestore.trees.tree import leaves_within
from pagestore.values import nodes
from pagestore.values.names import FULL_TRUST
from pagestore.values.read.cells import Cells, Grid, Tiles, bounds_of
from pagestore.values.read.columns import Column, Elsewhere, States
from pagestore.values.read.gathered import BY_RANK, Gathered
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.spans import Blob
from pagestore.values.read.stored import Boxed, Collection, StoredArray, resolve, step_for

_MOST_PATHS_SHOWN = 5


class Read(NamedTuple):
    """Stored cells that go into one of a rank's blocks, from `start` in that."""

    route: Route
    start: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    tree: PageId | None
    inline: bytes


class Plan(NamedTuple):
    """All that one rank needs to read its share of a checkpoint."""

    state: PageId
    surroundings: PageId
    arrays: list[Route]
    tile_lists: list[PageId]  # pages that name every rank's tiles, and that it is not to read
    reads: list[Read]
    own: PageId | None  # the root of its own values
    excerpts: list[bytes]


def at_route(root: StoredRoot, route: Route) -> Any:
    """The node of the lazy tree there, or None."""
    node = resolve(root.peek())
    for step in route[1:]:
        try:
            node = resolve(node.state if step is INSIDE else node.item(node.position(step)))
        except (AttributeError, LookupError, TypeError):
            return None
    return node


class Planner:
    def __init__(self, view: View, checkpoint: PageId, layouts: Sequence[Layout], has_own_streams: bool) -> None:
        """Without `has_own_streams`, the ranks do not need the process-wide generators that the checkpoint keeps."""
        self._view, self._ranks, self._manifest = view, len(layouts), Manifest.read(view.reader, checkpoint)
        self._where = f"step {self._manifest.step} of run {view.name!r}"
        if self._manifest.is_joint:
            raise UsageError(f"{self._where} shares objects with class attributes, so only run.resume can restore it")
        self._root = StoredRoot(view.reader, self._manifest.state, FULL_TRUST)
        self._arrays = global_arrays(layouts)
        self._stored = {route: self._stored_array(route, members[0].piece) for route, members in self._arrays.items()}
        self._columns = list(_columns_of(self._root))
        self._require_blocks_for_all_tiles()
        self._require_same_count()
        if self._manifest.surroundings:
            kept = StoredRoot(view.reader, self._manifest.surroundings, FULL_TRUST)
            for name, key in [(CLASSES, "classes"), (STREAMS, "generators")][: 1 + has_own_streams]:
                if (found := at_route(kept, ("", "by_rank", key))) and _ranks_of(found) != self._ranks:
                    raise self._other_count(name, _ranks_of(found), _ADVICE[name])
            self._columns += _columns_of(kept)

    def plans(self) -> tuple[list[Plan], list[Stored]]:
        """For each rank, what it reads, and which of the stored pages its next save can build on."""
        view, manifest = self._view, self._manifest
        lists = [column for column in self._columns if isinstance(column, Gathered)]
        owns = next((column.root_ids for column in lists if column.node.ranks == self._ranks), None)
        tile_lists = [
            column.source.target(column.node.page)
            for column in self._columns
            if isinstance(column, Elsewhere) and isinstance(next(column.parts()).node, nodes.Tiled)
        ]
        plain = [array.column for array in self._stored.values() if isinstance(array.column.node, nodes.LongArray)]
        left_out = [*tile_lists, *(each.table for each in lists), *(c.source.target(c.node.data) for c in plain)]
        common = view.backend.excerpt(view.head, self._linked([manifest.state, manifest.surroundings], left_out))
        reads: list[list[Read]] = [[] for _ in range(self._ranks)]
        stored = [Stored({}, owns[rank] if owns else None) for rank in range(self._ranks)]
        for route, members in self._arrays.items():
            for member, found in _overlaps(self._stored[route].cells, members):
                reads[member.rank] += found
                if len(found) == 1 and found[0].tree and not found[0].offset and _is_c_order(found[0], member.piece):
                    stored[member.rank].trees[member.route, member.piece] = found[0].tree
        plans = []
        for mine, (_, own, _) in zip(reads, stored, strict=True):
            excerpt = view.backend.excerpt(view.head, [*self._pages_of(mine), *self._linked([own or b""], [])])
            roots = manifest.state, manifest.surroundings
            plans.append(Plan(*roots, list(self._arrays), tile_lists, mine, own, [common, excerpt]))
        return plans, stored

    def _stored_array(self, route: Route, piece: Piece) -> StoredArray:
        found, dtype = at_route(self._root, route), piece.dtype
        if not isinstance(found, StoredArray) or found.read:
            raise EnvironmentMismatchError(
                f"init() gives a Block at {show_route(route)}, where {self._where} has no array"
            )
        if (found.cells.shape, found.cells.dtype) != (piece.shape, dtype):
            raise EnvironmentMismatchError(
                f"{show_route(route)} is {found.cells.dtype} of shape {found.cells.shape} in {self._where}, and "
                f"init() gives Blocks of {dtype} of shape {piece.shape}; use another name for another problem"
            )
        return found

    def _require_blocks_for_all_tiles(self) -> None:
        claimed = {array.column for array in self._stored.values()}
        if others := {column for column in self._columns if isinstance(column.node, nodes.Tiled)} - claimed:
            paths = _paths(
                self._root,
                lambda node: (
                    isinstance(node, StoredArray) and isinstance(node.cells, Tiles) and node.column not in claimed
                ),
            )
            raise EnvironmentMismatchError(
                f"{self._where} has {len(others)} more global arrays than init() gives Blocks for, at {paths}; "
                "its Blocks say which part of each this rank reads"
            )

    def _require_same_count(self) -> None:
        for column in self._columns:
            if isinstance(column, States) and column.cls.name == BY_RANK.name:
                for ranks in {_ranks_of(column.peek(row)) for row in range(column.count)} - {self._ranks}:
                    paths = _paths(self._root, lambda node: isinstance(node, Boxed) and node.name == BY_RANK.name)
                    raise self._other_count(paths, ranks, _ADVICE["state"])

    def _other_count(self, what: str, ranks: int, advice: str) -> EnvironmentMismatchError:
        return EnvironmentMismatchError(
            f"{self._where} has {what} for each of {ranks} ranks, and this job has {self._ranks}. "
            f"Resume on {ranks} ranks, or {advice}"
        )

    def _linked(self, roots: Sequence[PageId], left_out: Sequence[PageId]) -> list[PageId]:
        walk = Walk(self._view.reader.source)
        walk.linked.update(left_out)
        return [page_id for page_id, _ in walk.visit(filter(None, roots))]

    def _pages_of(self, reads: Sequence[Read]) -> list[PageId]:
        pages: list[PageId] = []

        def read_nodes(page_ids: Sequence[PageId]) -> list[Page]:
            pages.extend(page_ids)
            return self._view.reader.read_many(page_ids)

        ranges = [(read.tree, *self._bounds(read)) for read in reads if read.tree]
        leaves = [leaf.id for leaves in leaves_within(ranges, read_nodes) for leaf in leaves]
        return pages + leaves

    def _bounds(self, read: Read) -> tuple[int, int]:
        array = self._stored.get(read.route) or self._stored[read.route[:-1]]
        return bounds_of(read.offset, read.shape, read.strides, array.cells.dtype.itemsize)


_ADVICE = {
    "state": "give it one value for all with run.update({path: value}), or delete it with run.update(delete=[path]). "
    "To run on any number, keep such data in Blocks, and what follows from the rank out of the state",
    STREAMS: "go on in run.fork(name, reseed=1), which has new streams for any number",
    CLASSES: "leave out those that differ with pagestore.register(cls, omit=[name]) when you start a run",
}


def _overlaps(grid: Grid, members: Sequence[Member]) -> Iterator[tuple[Member, list[Read]]]:
    tiles = grid.tiles if isinstance(grid, Tiles) else [((0,) * len(grid.shape), grid)]
    starts = np.array([start for start, _ in tiles], np.int64).reshape(len(tiles), len(grid.shape))
    stops = starts + np.array([cells.shape for _, cells in tiles], np.int64).reshape(starts.shape)
    for member in members:
        low = np.array(member.piece.start, np.int64)
        firsts, lasts = np.maximum(starts, low), np.minimum(stops, low + np.array(member.piece.size, np.int64))
        reads = []
        for number in np.flatnonzero((firsts < lasts).all(axis=1)):
            inside = map(range, (firsts - starts)[number].tolist(), (lasts - starts)[number].tolist())
            cells: Cells = tiles[number][1].select([*inside])
            place = tuple((firsts[number] - low).tolist()), cells.shape, cells.strides, cells.offset
            reads.append(Read(member.route, *place, cells.blob.root, cells.blob.inline))
        yield member, reads


def _is_c_order(read: Read, piece: Piece) -> bool:
    """Whether the block would be stored as the start of these very pages."""
    return read.strides == Cells.dense(piece.dtype, piece.size, False, Blob()).strides


def _ranks_of(by_rank: Boxed) -> int:
    length: int = resolve(resolve(by_rank.state).item(0)).length
    return length


def _columns_of(root: StoredRoot) -> Iterator[Column]:
    """All but those that the ranks wrote for themselves."""
    waiting = [root.column, *(table.rows for table in root.tables)]
    while waiting:
        yield (column := waiting.pop())
        waiting += () if isinstance(column, Gathered) else column.parts()


def _paths(root: StoredRoot, is_wanted: Callable[[Any], bool]) -> str:
    """The first few places of such nodes. It is slow, and only for error messages."""
    found: list[str] = []
    waiting: list[tuple[Route, Any]] = [(("state",), root.peek())]
    seen: set[int | None] = set()
    for route, node in waiting:
        if (entry := getattr(node, "entry", None)) in seen or len(found) == _MOST_PATHS_SHOWN:
            continue
        seen.update({entry} - {None})
        if is_wanted(node := resolve(node)):
            found.append(show_route(route))
        elif isinstance(node, Boxed):
            waiting += [(route, holder) for holder in node.contents().values()]
        elif isinstance(node, Collection):
            waiting += [((*route, step_for(key, at)), item) for at, (key, item) in enumerate(node.items())]
    return ", ".join(found)
