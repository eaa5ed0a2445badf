"""On rank 0: how the global arrays are divided among the ranks, and which division a resumed job gets."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from msgspec.structs import replace

from pagestore.engines.mpi.blocks import BlockBounds, BlockLayout, Link, PlacedBlock, Route, global_arrays
from pagestore.engines.mpi.group_notes import GroupNotes, SavedArray, short_digest
from pagestore.values.read.grids import Tiles
from pagestore.values.read.lazy_tree import StoredArray

ArrayAt: TypeAlias = Callable[[Route], StoredArray | None]


class Division(NamedTuple):
    """Which rank holds which block of each global array."""

    arrays: dict[Route, list[PlacedBlock]]
    bunches: dict[Route, list[str]]  # for an array that the ranks hold as bunches, the type of each rank's
    links: list[list[Link]]  # for each rank

    @classmethod
    def of(cls, layouts: Sequence[BlockLayout]) -> Self:
        arrays = global_arrays(layouts)
        bunches = {route: [each.bunches[route] for each in layouts] for route in arrays if route in layouts[0].bunches}
        return cls(arrays, bunches, [layout.links for layout in layouts])

    def layouts(self) -> list[BlockLayout]:
        """The layout that each rank has under this division."""
        layouts = [
            BlockLayout({}, {route: types[rank] for route, types in self.bunches.items()}, links)
            for rank, links in enumerate(self.links)
        ]
        for members in self.arrays.values():
            for rank, route, piece in members:
                layouts[rank].pieces[route] = piece
        return layouts

    def noted_in(self, notes: GroupNotes) -> GroupNotes:
        """The notes for a save, with this division in them. It is kept whole only if `init` would not give it again."""
        digests = self._digests()
        first = digests if notes.first_arrays is None else notes.first_arrays
        links = list(dict.fromkeys(link for links in self.links for link in links))
        between_arrays = [link for link in links if link[0] in self.arrays and link[1] in self.arrays]
        is_as_at_first = digests == first and not links
        return replace(
            notes,
            first_arrays=first,
            links=between_arrays,
            arrays=None if is_as_at_first else [tuple(self._saved(route)) for route in self.arrays],
            links_by_rank=[] if is_as_at_first else self.links,
        )

    def noted_as_first(self, notes: GroupNotes) -> GroupNotes:
        """The notes for a resumed job, whose `init` gave this division."""
        return replace(notes, first_arrays=self._digests())

    def to_resume(self, notes: GroupNotes, array_at: ArrayAt) -> "Division":
        """The division to resume with, where `self` is the one that `init` has just given.

        If `init` gives what it always gave, any difference from the saved division came about during the run, as by
        load balancing, and the saved one holds. If `init` gives something new, the user has chosen that.
        """
        first = notes.first_arrays or {}
        if notes.arrays is None or notes.ranks != len(self.links) or not self._is_like(first):
            return self._sharing_as_saved(notes, array_at)
        # An `update` may have added an array since, or deleted or replaced one.
        arrays = {route: each for route, each in self.arrays.items() if repr(route) not in first}
        bunches = {route: types for route, types in self.bunches.items() if route in arrays}
        is_edited = False
        for route, shape, types, members in notes.arrays:
            stored = array_at(route)
            is_edited |= stored is None or not isinstance(stored.cells, Tiles)
            if stored and stored.cells.shape != shape:
                return self._sharing_as_saved(notes, array_at)
            if stored:
                dtype = stored.cells.dtype
                arrays[route] = [
                    PlacedBlock(rank, at, BlockBounds(start, size, shape, dtype)) for rank, at, start, size in members
                ]
                bunches.pop(route, None)
                bunches |= {route: types} if types else {}
        by_rank = notes.links_by_rank
        if is_edited:
            by_rank = [[link for link in links if _may_be_linked(link, arrays, array_at)] for links in by_rank]
        return Division(arrays, bunches, by_rank)

    def is_new_to(self, notes: GroupNotes) -> bool:
        """Whether it is neither what the first `init` gave nor what was saved."""
        if notes.ranks != len(self.links):
            return True
        is_as_saved = notes.arrays == [self._saved(route) for route in self.arrays]
        return not (is_as_saved or self._is_like(notes.first_arrays or {}))

    def _sharing_as_saved(self, notes: GroupNotes, array_at: ArrayAt) -> "Division":
        """This division, but with the arrays sharing blocks and memory as they did when they were saved."""
        aliases = aliases_in(notes, self.arrays, array_at)
        arrays = {route: members for route, members in self.arrays.items() if route not in aliases}
        links = [link for link in notes.links if _may_be_linked(link, arrays, array_at)]
        bunches = {route: types for route, types in self.bunches.items() if route in arrays}
        return Division(arrays, bunches, [links] * len(self.links))

    def _is_like(self, digests: dict[str, bytes]) -> bool:
        return all(digests.get(name, digest) == digest for name, digest in self._digests().items())

    def _saved(self, route: Route) -> SavedArray:
        members = [(rank, at, piece.start, piece.size) for rank, at, piece in self.arrays[route]]
        return SavedArray(route, self.arrays[route][0].piece.shape, self.bunches.get(route, []), members)

    def _digests(self) -> dict[str, bytes]:
        return {
            repr(route): short_digest((self._saved(route), members[0].piece.dtype))
            for route, members in self.arrays.items()
        }


def aliases_in(notes: GroupNotes, arrays: Collection[Route], array_at: ArrayAt) -> dict[Route, Route]:
    """The further places in the state that held the very bunch of one of these arrays, each with that array's route."""
    return {
        route: other
        for route, other in notes.aliases
        if _may_be_linked((route, other, "block"), [route, *arrays], array_at)
    }


def _may_be_linked(link: Link, arrays: Collection[Route], array_at: ArrayAt) -> bool:
    """Whether both ends are still global arrays and, to have the same memory, still have the same cells."""
    one, other = (array_at(route) if route in arrays else None for route in link[:2])
    return bool(one and other and (link[2] == "some cells" or _contents(one) == _contents(other)))


def _contents(array: StoredArray) -> Any:
    """The ids of its pages, or the cells of one that is too short to have any."""
    tiles = array.cells.tiles if isinstance(array.cells, Tiles) else [((), array.cells)]
    if not all(cells.blob.root for _, cells in tiles):
        return array.array().tobytes()
    return [(start, cells.blob.root, cells.offset, cells.strides) for start, cells in tiles]
