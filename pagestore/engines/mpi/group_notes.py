"""What a group keeps with each checkpoint for the job that resumes it, and how places in a checkpoint are found."""

from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from pagestore.engines.mpi.blocks import INSIDE, Link, Route
from pagestore.errors import FormatError
from pagestore.history.manifest import Manifest
from pagestore.history.view import View
from pagestore.pages.page import PageId
from pagestore.values.read.lazy_tree import resolve
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust

NOTES = "notes"  # their key in the surroundings' `by_rank`

_NOTHING = object()


class SavedArray(NamedTuple):
    """How the ranks held one global array. It is stored as a plain tuple."""

    route: Route
    shape: tuple[int, ...]
    bunches: list[str]  # the type of each rank's collection of blocks, unless each has a block right there
    members: list[tuple[int, Route, tuple[int, ...], tuple[int, ...]]]  # each block's rank, route, start and size


class GroupNotes(msgspec.Struct, frozen=True):
    """A text stands for the route of which it is the `repr`, and bytes are short digests.

    The first `init` is that of the first job that had this number of ranks and chose this division of the arrays.
    """

    ranks: int
    own: list[str] = []  # what is stored by rank
    first_values: dict[str, bytes] = {}  # of what the first `init` gave on rank 0
    first_arrays: dict[str, bytes] | None = None  # of how that divided each array; None until the first save
    copied: dict[str, bytes] = {}  # of what a single rank had made and all then got, for as long as it stays the same
    copied_at: int = 0  # the step at which they got it
    links: list[Link] = []  # that any rank has between whole arrays
    aliases: list[tuple[Route, Route]] = []  # another place that holds a collection of blocks, and its own place
    arrays: list[SavedArray] | None = None  # None if they are divided as by the first `init`
    links_by_rank: list[list[Link]] = []  # with `arrays`


def read_notes(view: View, checkpoint: PageId) -> GroupNotes | None:
    """None if no group saved it."""
    if not (page := Manifest.read(view.reader, checkpoint).surroundings):
        return None
    if not (stored := at_route(StoredRoot(view.reader, page, Trust(view.trust)), ("", "by_rank", NOTES))):
        return None
    try:
        return msgspec.convert(stored.load(), GroupNotes)
    except msgspec.ValidationError:
        raise FormatError("a group's notes on a checkpoint are not in a form that this release reads") from None


def at_route(root: StoredRoot, route: Route, otherwise: Any = None) -> Any:
    """The node of the lazy tree there."""
    node = resolve(root.peek())
    for step in route[1:]:
        try:
            node = resolve(node.state if step is INSIDE else node.item(node.position(step)))
        except (AttributeError, LookupError, TypeError):
            return otherwise
    return node


def has_route(root: StoredRoot, route: Route) -> bool:
    return at_route(root, route, _NOTHING) is not _NOTHING


def short_digest(value: object) -> bytes:
    """Of a value whose `repr` is the same in every process."""
    return blake3(repr(value).encode()).digest(8)
