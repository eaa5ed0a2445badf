"""On every rank: reads its share of a checkpoint, as rank 0 has planned it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pagestore.engines.mpi.block_reuse import blocks_for, bunches_for
from pagestore.engines.mpi.blocks import Route
from pagestore.engines.mpi.group_notes import NOTES, at_route
from pagestore.engines.mpi.outline import StateOutline
from pagestore.engines.mpi.planning import ReadPlan
from pagestore.errors import FormatError
from pagestore.pages.backend import FormSource
from pagestore.pages.page import Octets, Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.support.records import pack
from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.reseeding import reseeded_streams
from pagestore.surroundings.stored import STATE, Surroundings
from pagestore.values import nodes
from pagestore.values.handler import Handler
from pagestore.values.read.by_rank import BY_RANK, GatheredColumn
from pagestore.values.read.byte_ranges import Blob, Blobs
from pagestore.values.read.cell_reader import fill
from pagestore.values.read.columns import Blanks, Column, Rows
from pagestore.values.read.grids import Cells
from pagestore.values.read.loader import Loader
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust

_NO_TILES = Page(pack(nodes.Tiled("|u1", [0], pack([]), [])))


class Restorer:
    """Carries out one rank's `ReadPlan`."""

    def __init__(self, source: FormSource, plan: ReadPlan, rank: int, trust: Trust) -> None:
        self.rank = rank
        self._reader = _WithoutTiles(source, plan.tile_lists)
        self._plan = plan
        self._trust = trust
        self._own: list[Any] | None = None

    def load(self, first: StateOutline) -> tuple[Any, dict[str, Any]]:
        """The state and the stored surroundings. The blocks of `first` are filled in place where they still fit."""
        plan, blobs, parts = self._plan, Blobs(self._reader), []
        blocks = blocks_for(plan.layout, first)
        for read in plan.reads:
            array = blocks[read.route].array
            blob = Blob(root=read.tree, blobs=blobs) if read.tree else Blob(read.inline)
            box: Any = *(slice(at, at + length) for at, length in zip(read.start, read.shape, strict=True)), ...
            parts.append((Cells(array.dtype, read.shape, read.strides, blob, read.offset), array[box]))
        fill(parts)  # First, since an object's hooks may look at its blocks.
        arrays = blocks | bunches_for(plan.layout, blocks, first)
        arrays = {place: arrays[route] for place, route in plan.arrays.items()}
        unread: dict[Route, Any] = {("", "by_rank", NOTES): None}  # Only rank 0 needs them, and they may be long.
        if plan.is_joint:
            kept = self._load(plan.surroundings, unread | {("", *route): each for route, each in arrays.items()})
            return kept.pop(STATE), kept
        return self._load(plan.state, arrays), self._load(plan.surroundings, unread) if plan.surroundings else {}

    def surroundings(self, stored: dict[str, Any], is_reseeded: bool, differ_by_rank: set[str]) -> Surroundings:
        """This rank's generators and class attributes, out of the stored surroundings of all ranks.

        `differ_by_rank` names the generators that the ranks have set up differently.
        """
        try:
            own = stored.pop("by_rank", {})
            mine, streams = stored | (own.get("classes") or {}), own.get("generators") or {}
        except (AttributeError, TypeError):
            raise FormatError("a group's surroundings are not in a form that this release reads") from None
        kept, streams = Surroundings.of(mine), Surroundings.of({"generators": streams}).generators
        if not is_reseeded:
            return replace(kept, generators=streams or kept.generators)
        # Reseeding has made one stream for all. Ranks that had streams of their own must not come to share it.
        new: dict[str, State] = {}
        for name, stream in kept.generators.items():
            number = generators.checksum(streams[name]) if name in streams else self.rank * (name in differ_by_rank)
            new[name] = reseeded_streams({name: stream}, number)[name]
        return replace(kept, generators=new)

    def own_value(self, node: nodes.Gathered) -> Any:
        """This rank's item of a value that is stored by rank, or None if another number of ranks stored it.

        All of a rank's own values are loaded at once, since they may share objects.
        """
        if self._plan.own and self._own is None:
            self._own = StoredRoot(self._reader, self._plan.own, self._trust, node.count).load_all()
        return self._own and self._own[node.index]

    def _load(self, root_id: PageId, given: Mapping[Route, Any]) -> Any:
        """The value under this root, with these parts in place of the stored ones."""
        root = StoredRoot(self._reader, root_id, self._trust)
        places: dict[Column, dict[int, Any]] = {}
        for route, value in given.items():
            if stored := at_route(root, route):
                places.setdefault(stored.column, {})[stored.index] = value
        return _RankLoader(root, self, places).load_all()[0]


class _WithoutTiles(PageReader):
    """Gives an empty page in place of each list of tiles, which grows with the job and which a rank does not need."""

    def __init__(self, source: FormSource, tile_lists: list[PageId]) -> None:
        super().__init__(source)
        self._tile_lists = frozenset(tile_lists)

    def read(self, wanted: PageId, out: Octets | None = None) -> Page:
        return _NO_TILES if wanted in self._tile_lists else super().read(wanted, out)


class _RankLoader(Loader):
    """Gives a rank its blocks in place of global arrays, and its own item in place of a value by rank."""

    def __init__(self, root: StoredRoot, restorer: Restorer, blocks: Mapping[Column, Mapping[int, Any]]) -> None:
        super().__init__(root)
        self._restorer = restorer
        self._blocks = blocks

    def column(self, column: Column, rows: Rows = None, blanks: Blanks = None) -> list[Any]:
        if isinstance(column, GatheredColumn):
            return [[self._restorer.own_value(column.node)] * (self._restorer.rank + 1)]
        if not (blocks := self._blocks.get(column)):
            return super().column(column, rows, blanks)
        wanted = range(column.count) if rows is None else rows
        others = iter(super().column(column, [row for row in wanted if row not in blocks]))
        return [blocks[row] if row in blocks else next(others) for row in wanted]

    def handler(self, kind: str, cls: nodes.ClassName) -> Handler:
        if cls.name == BY_RANK.name:
            rank = self._restorer.rank
            return replace(BY_RANK, from_state=lambda state: state[0][rank] if rank < len(state[0]) else None)
        return super().handler(kind, cls)
