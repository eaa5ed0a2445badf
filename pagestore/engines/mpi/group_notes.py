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
    """What a job that resumes a checkpoint has to know of the job that saved it.

    Routes that are text are the `repr` of a route, and bytes are short digests. The "first `init`" is that of the first
    job that had this number of ranks and chose this division of the arrays.
    """

    ranks: int
    own: list[str] = []  # the routes of the values that are stored by rank
    first_values: dict[str, bytes] = {}  # a digest of each value that the first `init` gave on rank 0
    first_arrays: dict[str, bytes] | None = None  # of how it divided each array; None until the first save
    # A digest of each value that a job of one rank saved and that all these ranks then loaded, until it changes.
    copied: dict[str, bytes] = {}
    copied_at: int = 0  # the step at which they loaded those
    links: list[Link] = []  # those that any rank has between whole arrays
    aliases: list[tuple[Route, Route]] = []  # a further place that holds a bunch, and the bunch's own place
    arrays: list[SavedArray] | None = None  # None if they are divided as by the first `init`
    links_by_rank: list[list[Link]] = []  # kept only with `arrays`


def read_notes(view: View, checkpoint: PageId) -> GroupNotes | None:
    """The notes that a group kept with this checkpoint, or None if no group saved it."""
    if not (page := Manifest.read(view.reader, checkpoint).surroundings):
        return None
    if not (stored := at_route(StoredRoot(view.reader, page, Trust(view.trust)), ("", "by_rank", NOTES))):
        return None
    try:
        return msgspec.convert(stored.load(), GroupNotes)
    except msgspec.ValidationError:
        raise FormatError("a group's notes on a checkpoint are not in a form that this release reads") from None


def at_route(root: StoredRoot, route: Route, otherwise: Any = None) -> Any:
    """The node of the lazy tree at this route, or `otherwise` if there is none."""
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
    """Eight bytes that stand for a value whose `repr` is the same in every process."""
    return blake3(repr(value).encode()).digest(8)
