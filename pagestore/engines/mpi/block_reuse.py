"""On every rank: finds the blocks that a checkpoint is read into, which are those of `init` wherever they will do."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pagestore.engines.mpi.blocks import Block, BlockLayout, Link, Route, show_route
from pagestore.engines.mpi.outline import StateOutline
from pagestore.errors import EnvironmentMismatchError
from pagestore.trees.drafts import Array


def blocks_for(wanted: BlockLayout, first: StateOutline) -> dict[Route, Block]:
    """A block for each route in `wanted`. They share with each other what the saved ones did, and nothing more."""
    given = first.layout()
    usable = {route: first.blocks[route] for route, piece in wanted.pieces.items() if given.pieces.get(route) == piece}
    arrays = _arrays_for(wanted, usable, given.links)
    blocks: dict[Route, Block] = {}
    taken: set[int] = set()
    for routes in _joined(wanted, {"block"}):
        array, (start, _, shape, _) = arrays[routes[0]], wanted.pieces[routes[0]]
        fitting = (usable[route] for route in routes if route in usable and usable[route].array is array)
        block = next((each for each in fitting if id(each) not in taken), None) or Block(array, start, shape)
        taken.add(id(block))
        blocks |= dict.fromkeys(routes, block)
    for one, other, _ in wanted.links:
        if arrays[one].size and arrays[other].size and not np.shares_memory(arrays[one], arrays[other]):
            raise EnvironmentMismatchError(
                f"the Blocks at {show_route(one)} and {show_route(other)} shared memory when they were saved, which "
                "those that init() gives cannot; make them there as they were then"
            )
    return blocks


def bunches_for(wanted: BlockLayout, blocks: Mapping[Route, Block], first: StateOutline) -> dict[Route, Any]:
    """The lists, tuples and dicts that hold those blocks. One from `init` is used if it has just those blocks."""
    contents: dict[Route, dict[Any, Block]] = defaultdict(dict)
    for route in wanted.pieces:
        contents[route[:-1]][route[-1]] = blocks[route]
    bunches = {}
    for route, kind in wanted.bunches.items():
        items = contents[route]
        bunch = items if kind == "dict" else (tuple if kind == "tuple" else list)(items.values())
        given = first.parts.get(route)
        is_given = given and type(given.value) is type(bunch) and given.keys == list(items) and given.value == bunch
        bunches[route] = given.value if given and is_given else bunch
    return bunches


def _arrays_for(wanted: BlockLayout, usable: Mapping[Route, Block], given_links: list[Link]) -> dict[Route, Array]:
    """An array for each route: that of `init`'s block if it is usable, and otherwise a new one.

    Two arrays of `init` that share memory would overwrite each other, so both are used only if the saved ones shared
    memory too.
    """
    overlapping = {frozenset(link[:2]) for link in wanted.links if link[2] == "some cells"}
    rivals: dict[Route, set[Route]] = defaultdict(set)
    for one, other, how in given_links:
        if how != "some cells" or {one, other} not in overlapping:
            rivals[one].add(other)
            rivals[other].add(one)
    arrays: dict[Route, Array] = {}
    used: set[Route] = set()
    for routes in _joined(wanted, {"block", "cells"}):
        source = next((route for route in routes if route in usable and used.isdisjoint(rivals[route])), ())
        piece = wanted.pieces[routes[0]]
        arrays |= dict.fromkeys(routes, usable[source].array if source else np.empty(piece.size, piece.dtype))
        used.add(source)
    return arrays


def _joined(layout: BlockLayout, by: set[str]) -> Iterable[list[Route]]:
    """Group the routes that links of the kinds in `by` join. Small groups come first, as they have the least choice."""
    sets = {route: [route] for route in layout.pieces}
    for one, other, how in layout.links:
        mine, theirs = layout.pieces[one], layout.pieces[other]
        fits = mine == theirs if how == "block" else (mine.size, mine.dtype) == (theirs.size, theirs.dtype)
        if how in by and fits and sets[one] is not sets[other]:
            sets[one] += sets[other]
            sets |= dict.fromkeys(sets[other], sets[one])
    return sorted({id(routes): routes for routes in sets.values()}.values(), key=len)
