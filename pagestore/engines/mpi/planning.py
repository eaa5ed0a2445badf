"""On rank 0: checks that a group can resume a checkpoint, and works out which pages each rank is to read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pagestore.engines.mpi.blocks import BlockBounds, BlockLayout, PlacedBlock, Route, show_route
from pagestore.engines.mpi.divisions import Division, aliases_in
from pagestore.engines.mpi.group_notes import GroupNotes, at_route, has_route, read_notes
from pagestore.engines.mpi.outline import CLASSES, STREAMS
from pagestore.engines.mpi.resizing import HOW_TO_DIVIDE, ON_ANY_NUMBER
from pagestore.engines.mpi.saving import RankPages
from pagestore.engines.mpi.starting import RankStart, streams_by_rank
from pagestore.errors import EnvironmentMismatchError
from pagestore.history.manifest import Manifest
from pagestore.history.view import View
from pagestore.pages.graph import Walk
from pagestore.pages.page import Page, PageId
from pagestore.surroundings.stored import STATE
from pagestore.trees.tree import leaves_within
from pagestore.values import nodes
from pagestore.values.read.by_rank import BY_RANK, GatheredColumn
from pagestore.values.read.byte_ranges import Blob
from pagestore.values.read.columns import Column, ElsewhereColumn, StateColumn
from pagestore.values.read.grids import Cells, Grid, Tiles, bounds_of
from pagestore.values.read.lazy_tree import Boxed, Collection, StoredArray, resolve, step_for
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import FULL_TRUST

_MOST_PATHS_SHOWN = 5


class TileRead(NamedTuple):
    """A box of stored cells to copy into the block at `route`. `start` is where the box begins in that block."""

    route: Route
    start: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    tree: PageId | None
    inline: bytes


class ReadPlan(NamedTuple):
    """All that one rank needs to read its share of a checkpoint."""

    state: PageId
    surroundings: PageId
    is_joint: bool  # whether the state is to be taken from the surroundings, with which it shares objects
    arrays: dict[Route, Route]  # each place that holds a global array, and that array's route in `layout`
    layout: BlockLayout  # of the blocks that it is to get
    tile_lists: list[PageId]  # pages that name every rank's tiles, and that it is not to read
    reads: list[TileRead]
    own: PageId | None  # the root of its own values
    excerpts: list[bytes]  # where the backend keeps the pages to read, so that the rank needs no index


class ReadPlanner:
    """Plans one resume. Making one raises `EnvironmentMismatchError` if the checkpoint does not fit the job.

    Attributes:
        saved: The notes of the job that saved the checkpoint.
        asked: The division that this job's `init` gave.
    """

    def __init__(self, view: View, checkpoint: PageId, starts: Sequence[RankStart], has_own_streams: bool) -> None:
        """Without `has_own_streams`, the ranks do not need the process-wide generators that the checkpoint keeps."""
        self._view, self._ranks, self._manifest = view, len(starts), Manifest.read(view.reader, checkpoint)
        self._where = f"step {self._manifest.step} of run {view.name!r}"
        self._root = StoredRoot(view.reader, self._manifest.state, FULL_TRUST)
        has_values_by_rank = self._require_same_count()
        # What no group saved counts as one rank's, unless it is a group's state that a plain save has passed on.
        self.saved = read_notes(view, checkpoint) or GroupNotes(self._ranks if has_values_by_rank else 1)
        self.asked = Division.of([start.layout for start in starts])
        self._division = self.asked.to_resume(self.saved, self._array_at)
        self._arrays = self._division.arrays
        self._stored = {route: self._stored_array(route, members[0].piece) for route, members in self._arrays.items()}
        self._places = {route: route for route in self._arrays} | aliases_in(self.saved, self._arrays, self._array_at)
        self._columns = list(_columns_of(self._root))
        self._require_blocks_for_all_tiles()
        if self._manifest.surroundings:
            kept = StoredRoot(view.reader, self._manifest.surroundings, FULL_TRUST)
            for name, key in [(CLASSES, "classes"), (STREAMS, "generators")][: 1 + has_own_streams]:
                if (found := at_route(kept, ("", "by_rank", key))) and _ranks_of(found) != self._ranks:
                    raise self._other_count(name, _ranks_of(found), _ADVICE[name])
            is_copied = any(has_route(kept, ("", "generators", name)) for name in streams_by_rank(starts))
            if has_own_streams and is_copied and self.saved.ranks == 1:
                raise self._other_count(STREAMS, 1, _ADVICE[STREAMS])
            self._columns += _columns_of(kept)

    def require_none_stored(self, routes: Sequence[Route]) -> None:
        """Raise if the checkpoint has a value at any of these routes, where `init` makes one for just this job."""
        if not (stored := [route for route in routes if route[0] != STATE or has_route(self._root, route)]):
            return
        what, ranks = ", ".join(map(show_route, stored[:_MOST_PATHS_SHOWN])), _count(self.saved.ranks)
        if self.saved.ranks == self._ranks:
            cause = f"init() gives other Blocks than it did for {self._where}, and other values at {what} with them"
        else:
            cause = (
                f"what init() gives for {what} depends on the rank or on the number of ranks, and {self._where} was "
                f"saved by {ranks}, where this job has {self._ranks}"
            )
        advice = HOW_TO_DIVIDE if stored[0][0] == STATE else _ADVICE[CLASSES]
        raise EnvironmentMismatchError(f"{cause}. Resume on {ranks} with the init() that it had, or {advice}")

    def plans(self) -> tuple[list[ReadPlan], list[RankPages]]:
        """For each rank, what it reads, and which of the stored pages its next save can build on."""
        view, manifest = self._view, self._manifest
        lists = [column for column in self._columns if isinstance(column, GatheredColumn)]
        owns = next((column.root_ids for column in lists if column.node.ranks == self._ranks), None)
        tile_lists = [
            column.source.target(column.node.page)
            for column in self._columns
            if isinstance(column, ElsewhereColumn) and isinstance(next(column.parts()).node, nodes.Tiled)
        ]
        plain = [array.column for array in self._stored.values() if isinstance(array.column.node, nodes.LongArray)]
        left_out = [*tile_lists, *(each.table for each in lists), *(c.source.target(c.node.data) for c in plain)]
        common = view.backend.excerpt(view.head, self._linked([manifest.state, manifest.surroundings], left_out))
        reads: list[list[TileRead]] = [[] for _ in range(self._ranks)]
        stored = [RankPages({}, owns[rank] if owns else None) for rank in range(self._ranks)]
        for route, members in self._arrays.items():
            for member, found in _overlaps(self._stored[route].cells, members):
                reads[member.rank] += found
                if len(found) == 1 and found[0].tree and not found[0].offset and _is_c_order(found[0], member.piece):
                    stored[member.rank].trees[member.route, member.piece] = found[0].tree
        plans = []
        for mine, (_, own, _), layout in zip(reads, stored, self._division.layouts(), strict=True):
            excerpt = view.backend.excerpt(view.head, [*self._pages_of(mine), *self._linked([own or b""], [])])
            roots = manifest.state, manifest.surroundings, manifest.is_joint
            plans.append(ReadPlan(*roots, self._places, layout, tile_lists, mine, own, [common, excerpt]))
        return plans, stored

    def _array_at(self, route: Route) -> StoredArray | None:
        found = at_route(self._root, route)
        return found if isinstance(found, StoredArray) and not found.read else None

    def _stored_array(self, route: Route, piece: BlockBounds) -> StoredArray:
        if (found := self._array_at(route)) is None:
            raise self._other_blocks(f"init() gives a Block at {show_route(route)}, where {self._where} has no array")
        if (found.cells.shape, found.cells.dtype) != (piece.shape, piece.dtype):
            raise self._other_blocks(
                f"{show_route(route)} is {found.cells.dtype} of shape {found.cells.shape} in {self._where}, and "
                f"init() gives Blocks of {piece.dtype} of shape {piece.shape}"
            )
        return found

    def _other_blocks(self, problem: str) -> EnvironmentMismatchError:
        advice = "Its Blocks say which part of each array this rank reads. Use another name for another problem"
        if self.saved.arrays is not None:
            advice = (
                f"The run's Blocks have changed since it began. Resume on {_count(self.saved.ranks)} with the init() "
                "that it had, or make init() give Blocks for the arrays that run.checkpoint().summary() now shows"
            )
        return EnvironmentMismatchError(f"{problem}. {advice}")

    def _require_blocks_for_all_tiles(self) -> None:
        claimed = {at_route(self._root, route).column for route in self._places}
        if others := {column for column in self._columns if isinstance(column.node, nodes.Tiled)} - claimed:
            paths = _paths(
                self._root,
                lambda node: (
                    isinstance(node, StoredArray) and isinstance(node.cells, Tiles) and node.column not in claimed
                ),
            )
            raise self._other_blocks(
                f"{self._where} has {len(others)} more global arrays than init() gives Blocks for, at {paths}"
            )

    def _require_same_count(self) -> bool:
        """Raise if the state has values for another number of ranks. Returns whether it has any values by rank."""
        columns = [
            each for each in _columns_of(self._root) if isinstance(each, StateColumn) and each.cls.name == BY_RANK.name
        ]
        for ranks in {_ranks_of(column.peek(row)) for column in columns for row in range(column.count)} - {self._ranks}:
            paths = _paths(self._root, lambda node: isinstance(node, Boxed) and node.name == BY_RANK.name)
            raise self._other_count(paths, ranks, _ADVICE["state"])
        return bool(columns)

    def _other_count(self, what: str, ranks: int, advice: str) -> EnvironmentMismatchError:
        whose = f"each of {ranks} ranks" if ranks > 1 else "a single rank"
        return EnvironmentMismatchError(
            f"{self._where} has {what} for {whose}, and this job has {self._ranks}. "
            f"Resume on {_count(ranks)}, or {advice}"
        )

    def _linked(self, roots: Sequence[PageId], left_out: Sequence[PageId]) -> list[PageId]:
        """The pages that these roots lead to, without going through those that are left out."""
        walk = Walk(self._view.reader.source)
        walk.linked.update(left_out)
        return [page_id for page_id, _ in walk.visit(filter(None, roots))]

    def _pages_of(self, reads: Sequence[TileRead]) -> list[PageId]:
        """The pages that hold the cells of these reads, and the tree's nodes on the way to them."""
        pages: list[PageId] = []

        def read_nodes(page_ids: Sequence[PageId]) -> list[Page]:
            pages.extend(page_ids)
            return self._view.reader.read_many(page_ids)

        ranges = [(read.tree, *self._bounds(read)) for read in reads if read.tree]
        leaves = [leaf.id for leaves in leaves_within(ranges, read_nodes) for leaf in leaves]
        return pages + leaves

    def _bounds(self, read: TileRead) -> tuple[int, int]:
        array = self._stored.get(read.route) or self._stored[read.route[:-1]]
        return bounds_of(read.offset, read.shape, read.strides, array.cells.dtype.itemsize)


_ADVICE = {
    "state": "give it one value for all with run.update({path: value}), or delete it with run.update(delete=[path]). "
    + ON_ANY_NUMBER,
    STREAMS: "go on in run.fork(name, reseed=1), which has new streams for any number",
    CLASSES: "leave out those that differ with pagestore.register(cls, omit=[name]) when you start a run",
}


def _count(ranks: int) -> str:
    return "1 rank" if ranks == 1 else f"{ranks} ranks"


def _overlaps(grid: Grid, members: Sequence[PlacedBlock]) -> Iterator[tuple[PlacedBlock, list[TileRead]]]:
    """Each block, with a read from each stored tile that it overlaps."""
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
            reads.append(TileRead(member.route, *place, cells.blob.root, cells.blob.inline))
        yield member, reads


def _is_c_order(read: TileRead, piece: BlockBounds) -> bool:
    """Whether the block would be stored as the start of these very pages."""
    return read.strides == Cells.dense(piece.dtype, piece.size, False, Blob()).strides


def _ranks_of(by_rank: Boxed) -> int:
    length: int = resolve(resolve(by_rank.state).item(0)).length
    return length


def _columns_of(root: StoredRoot) -> Iterator[Column]:
    """All the columns under a root, apart from those that the ranks wrote for themselves."""
    waiting = [root.column, *(table.rows for table in root.tables)]
    while waiting:
        yield (column := waiting.pop())
        waiting += () if isinstance(column, GatheredColumn) else column.parts()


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
