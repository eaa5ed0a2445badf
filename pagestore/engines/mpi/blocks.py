"""A rank's part of a global array, and how the parts of all ranks are matched up into arrays."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import index
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from pagestore.errors import UsageError
from pagestore.trees.drafts import Array
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import add_handler
from pagestore.values.paths import show_path
from pagestore.values.read.grids import bounds_of
from pagestore.values.tiling import flaw_in

Route: TypeAlias = tuple[Any, ...]
"""A path into what a rank saves. Its first step names the whole, such as "state". The others are keys, or `INSIDE`."""
INSIDE = ...  # the step from an object to the state that it is stored as


class Block:
    """The part of a global array that this rank holds. Put it in the state that a `Group` saves and resumes.

    The blocks at one place in the ranks' states must cover the global array exactly once. The three arguments are
    attributes too, and may be set between saves.

    Args:
        array: The cells, as a NumPy array. It may be empty, or a view that leaves out ghost cells. It is not copied.
        start: The index of its first cell in the global array, with an integer for each axis.
        shape: The shape of the global array.

    Raises:
        UsageError: The array is not a plain NumPy array of fixed-size cells, or does not lie inside the global one.
    """

    __slots__ = ("array", "shape", "start")

    def __init__(self, array: Array, start: int | Iterable[int], shape: int | Iterable[int]) -> None:
        self.array = array
        self.start = _integers(start, "start")
        self.shape = _integers(shape, "shape")
        BlockBounds.of(self)

    def __repr__(self) -> str:
        return f"<Block of shape {np.shape(self.array)} at {self.start} in {self.shape}>"


class BlockBounds(NamedTuple):
    """A block without its cells, as the other ranks are told of it."""

    start: tuple[int, ...]
    size: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, block: Block) -> "BlockBounds":
        """A block's attributes can be set at any time, so this checks them at each use, and raises `UsageError`."""
        array, start, shape = block.array, _integers(block.start, "start"), _integers(block.shape, "shape")
        if type(array) not in (np.ndarray, np.memmap):
            raise UsageError(f"a Block holds a plain NumPy array, and not a {type(array).__name__}")
        if array.dtype.hasobject or not array.dtype.itemsize:
            raise UsageError(f"a Block's cells must have a fixed size, which those of the dtype {array.dtype} lack")
        if not len(start) == len(shape) == array.ndim:
            raise UsageError(f"a Block of {array.ndim} axes needs as many in start={start} and in shape={shape}")
        if any(at < 0 or at + length > end for at, length, end in zip(start, array.shape, shape, strict=True)):
            raise UsageError(f"a Block of shape {array.shape} at {start} is not inside {shape}; leave out ghost cells")
        return cls(start, array.shape, shape, array.dtype)


Link: TypeAlias = tuple[Route, Route, Literal["block", "cells", "some cells"]]
"""Two places in one rank's state that hold one block, or blocks that have all or some of their memory in common."""


class BlockLayout(NamedTuple):
    """Where one rank's state has blocks.

    A bunch is a list, tuple or dict that holds only blocks. They may be this rank's several parts of one array.
    """

    pieces: dict[Route, BlockBounds]
    bunches: dict[Route, str]  # the name of each bunch's type
    links: list[Link]


class PlacedBlock(NamedTuple):
    """One block of a global array: which rank holds it, where in its state, and where in the array."""

    rank: int
    route: Route
    piece: BlockBounds


def global_arrays(layouts: Sequence[BlockLayout]) -> dict[Route, list[PlacedBlock]]:
    """The blocks of each array, by its place in the state. Raises `UsageError` unless they make it up exactly."""
    arrays: dict[Route, list[PlacedBlock]] = defaultdict(list)
    bunched: dict[Route, list[PlacedBlock]] = defaultdict(list)
    bunches = set.intersection(*(set(layout.bunches) for layout in layouts))
    for rank, layout in enumerate(layouts):
        for route, piece in layout.pieces.items():
            (bunched[route[:-1]] if route[:-1] in bunches else arrays[route]).append(PlacedBlock(rank, route, piece))
    for route, members in bunched.items():
        apart: dict[Route, list[PlacedBlock]] = defaultdict(list)
        for member in members:
            apart[member.route].append(member)
        are_in_step = all(len(some) == len(layouts) for some in apart.values())
        # Blocks that do not make one array together may make one for each place in the collection.
        is_several = _flaw(members) and are_in_step and not all(map(_flaw, apart.values()))
        arrays |= apart if is_several else {route: members}
    for route, members in arrays.items():
        if route not in bunches and len(members) < len(layouts):
            lacking = min(set(range(len(layouts))) - {member.rank for member in members})
            raise UsageError(
                f"{show_route(route)} is a Block on rank {members[0].rank} and not on rank {lacking}; "
                f"a rank that has no cells of an array gives an empty Block{_on_patches(route)}"
            )
        if flaw := _flaw(members):
            raise UsageError(f"the Blocks at {show_route(route)} {flaw}{_on_patches(route)}")
    return dict(arrays)


def links_among(blocks: Mapping[Route, Block]) -> list[Link]:
    """A link for each pair of blocks that share memory. Only blocks whose ranges of addresses meet are compared."""
    spans = sorted((*_span_of(block.array), number, route) for number, (route, block) in enumerate(blocks.items()))
    links: list[Link] = []
    for at, (_, end, _, route) in enumerate(spans):
        mine = blocks[route]
        for start, _, _, other in map(spans.__getitem__, range(at + 1, len(spans))):
            if start >= end:
                break
            theirs = blocks[other]
            first, second = sorted([route, other], key=repr)
            if mine is theirs:
                links.append((first, second, "block"))
            elif mine.array is theirs.array or np.shares_memory(mine.array, theirs.array):
                are_same = mine.array.__array_interface__ == theirs.array.__array_interface__
                links.append((first, second, "cells" if are_same else "some cells"))
    return sorted(links, key=repr)


def show_route(route: Route) -> str:
    return show_path([step for step in route[1:] if step is not INSIDE], route[0])


def _span_of(array: Array) -> tuple[int, int]:
    address: int = array.__array_interface__["data"][0]
    return bounds_of(address, array.shape, array.strides, array.itemsize) if array.size else (address, address + 1)


def _on_patches(route: Route) -> str:
    """Advice for blocks inside the items of a collection, which the user may have meant as the parts of one array."""
    for at in reversed(range(1, len(route) - 1)):
        if route[at] is not INSIDE and type(route[at]) is not str:
            return (
                f". Each item of {show_route(route[:at])} is taken to have global arrays of its own. If they are "
                "patches of one array, keep their Blocks in a list or a dict that holds nothing else, and the rest of "
                "each patch beside that"
            )
    return ""


def _flaw(members: list[PlacedBlock]) -> str | None:
    """Why these blocks do not make up one array, or None if they do."""
    first = members[0]
    for other in members:
        for name in "shape", "dtype":
            if (mine := getattr(first.piece, name)) != (theirs := getattr(other.piece, name)):
                return f"have the {name} {mine} on rank {first.rank}, and {theirs} on rank {other.rank}"
    return flaw_in(first.piece.shape, [(member.piece.start, member.piece.size) for member in members])


def _integers(given: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(index, given)) if isinstance(given, Iterable) else (index(given),)
    except TypeError:
        raise UsageError(f"a Block's {name} is an integer for each axis, not {given!r}") from None


def _refuse(block: Block) -> NoReturn:
    raise RefusedError(
        "is a Block. Only Group.save stores those, and only in dicts, lists and objects of the state that no set, "
        "long collection or class attribute refers to",
        block,
    )


BLOCK = Handler("converted", "pagestore.Block", Block, _refuse)
add_handler(BLOCK)
