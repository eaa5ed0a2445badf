"""On rank 0: finds where the ranks' states differ, and builds the one state that stands for them all."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from pagestore.engines.mpi.blocks import INSIDE, PlacedBlock, Route, show_route
from pagestore.engines.mpi.outline import OpenedSignature, RankSummary, SampleSignature, StateOutline, Tie
from pagestore.engines.mpi.ranks import Ask
from pagestore.errors import UsageError
from pagestore.pages.page import PageId
from pagestore.support.records import pack
from pagestore.trees.drafts import LABEL_BYTES, PageDraft
from pagestore.values import dtypes, nodes
from pagestore.values.handlers import DICT, LIST, TUPLE
from pagestore.values.read.by_rank import BY_RANK
from pagestore.values.stand_ins import stand_in_handler
from pagestore.values.write.page import ColumnPlace, PageBuilder
from pagestore.values.write.placeholders import Sealed


def look_closer(summaries: Sequence[RankSummary], ask: Ask) -> None:
    """Replace each sample on which all ranks agree with the digest of the whole value."""
    samples = [(route, each) for route, each in summaries[0].signatures.items() if isinstance(each, SampleSignature)]
    routes = [route for route, sample in samples if all(other.signatures.get(route) == sample for other in summaries)]
    if routes and len(summaries) > 1:
        for summary, digests in zip(summaries, ask("digest", [routes] * len(summaries)), strict=True):
            summary.signatures.update(digests)


def unequal(summaries: Sequence[RankSummary], arrays: Collection[Route]) -> set[Route]:
    """The parts, outside the global arrays, that some rank has otherwise than rank 0."""
    first = summaries[0].signatures
    found = {
        route
        for summary in summaries[1:]
        for route, signature in summary.signatures.items()
        if first.get(route, signature) != signature
    }
    return {route for route in found if not is_within(route, arrays)}


def whole_of(route: Route, outline: StateOutline, holders: Collection[Route]) -> Route:
    """The part to store by rank when the part at `route` differs. `holders` are the routes that lead to blocks.

    A list goes by rank as a whole, whatever its length, so that paths into it stay the same as it grows. An object goes
    by rank if its state does.
    """
    for above in (route[:length] for length in range(1, len(route))):
        if outline.parts[above].handler in (LIST, TUPLE) and above[-1] is not INSIDE and above not in holders:
            return above
    return whole_of(route[:-1], outline, holders) if route[-1] is INSIDE else route


def differing(
    outline: StateOutline, summaries: Sequence[RankSummary], arrays: Collection[Route], earlier: Collection[str]
) -> list[Route]:
    """The parts that each rank stores for itself. None is inside another, or shares an object with a part that is not.

    `earlier` has the `repr` of those that were stored by rank at the last save. They stay so, since it is only by
    chance if the ranks agree on one now. Raises `UsageError` if a part that differs holds a block.
    """
    first, holders = summaries[0].signatures, holders_of(arrays)
    whole = partial(whole_of, outline=outline, holders=holders)
    apart = unequal(summaries, arrays)
    if earlier:
        apart |= {each for each in first.keys() - holders if repr(each) in earlier and not is_within(each, arrays)}
    ties = Counter(tie for summary in summaries for tie in summary.ties)
    causes: dict[Route, Route] = {}
    while True:
        apart = set(map(whole, apart))
        changed = holders_of([*apart, *arrays], ties)
        more = {
            end: other
            for tie, count in ties.items()
            if count < len(summaries)
            or is_within(tie.route, apart)
            or is_within(tie.other, apart)
            or (not tie.is_alias and tie.other in changed)
            for end, other in (tie[:2], tie[1::-1])
            if end in first and not is_within(end, apart)
        }
        if not more:
            break
        causes |= {whole(route): other for route, other in more.items()}
        apart.update(more)
    routes = [route for route in first if route in apart and not is_within(route[:-1], apart)]
    for array in arrays:
        if holder := next((route for route in routes if array[: len(route)] == route), None):
            why = (
                f"is held by {show_route(causes[holder])} too, which differs by rank; move the Block out of it"
                if holder in causes
                else _how_it_differs(holder, summaries)
            )
            raise UsageError(f"{show_route(holder)} holds the Block at {show_route(array)}, but {why}")
    return routes


def merged(outline: StateOutline, ties: Collection[Tie], replacements: Mapping[Route, Any], top: Route) -> Any:
    """The outline's part at `top` with these parts replaced. Whatever leads to one is copied, and not changed."""
    changed, copies = holders_of(replacements, ties), dict(replacements)

    def copy(route: Route) -> Any:
        part = outline.parts[route]
        if route in copies or route not in changed:
            return copies.get(route, part.value)
        if part.same_as:
            return copy(part.same_as)
        handler, routes = part.handler, [(*route, key) for key in part.keys or ()]
        if handler is TUPLE:
            return tuple(map(copy, routes))
        # Each is noted before it is filled, since its parts may lead back to it.
        if handler is DICT:
            copies.setdefault(route, {}).update((inner[-1], copy(inner)) for inner in routes)
        elif handler is LIST:
            copies.setdefault(route, []).extend(map(copy, routes))
        else:
            like = handler if handler.kind == "converted" else None
            stand_in = copies[route] = stand_in_handler(handler.kind, handler.name, handler.fields, like).cls()
            stand_in.state = copy(routes[0])
        return copies[route]

    return copy(top)


def tiled(members: Sequence[PlacedBlock], trees: Sequence[Mapping[Route, PageId]]) -> Sealed:
    """What stands in a state for a global array. `trees` has each rank's stored blocks."""
    page, first = PageBuilder(), members[0].piece
    tiles = sorted((piece.start, piece.size, trees[rank][route]) for rank, route, piece in members if all(piece.size))
    links = [page.link(tree, ColumnPlace(), "tile") for _, _, tree in tiles]
    boxes = pack([tile[:2] for tile in tiles])
    return _on_its_own(page, nodes.Tiled(dtypes.describe(first.dtype), list(first.shape), boxes, links))


def gathered(roots: Sequence[PageId], count: int) -> list[Sealed]:
    """What stands in a state for each of the `count` values under every rank's own root."""
    table = PageDraft(bytes(LABEL_BYTES * len(roots)), list(roots))

    def value(index: int) -> Sealed:
        page = PageBuilder()
        items = nodes.Gathered(len(roots), page.link(table, ColumnPlace(), "ranks"), index, count)
        return _on_its_own(page, nodes.Converted(BY_RANK.name, nodes.Table(None, [items])))

    return list(map(value, range(count)))


def _how_it_differs(holder: Route, summaries: Sequence[RankSummary]) -> str:
    for route in holder, (*holder, INSIDE):
        found = {summary.signatures.get(route) for summary in summaries}
        unordered = {(each.name, frozenset(each.keys)) if isinstance(each, OpenedSignature) else each for each in found}
        if len(found) > len(unordered) == 1:
            return "has its keys in another order on some ranks; add them in the same order on all, such as sorted"
    return "has other keys, or another length or type, on some ranks; give all the same, if only with None"


def _on_its_own(page: PageBuilder, node: nodes.Node) -> Sealed:
    """Put the node on a page of its own, so that the pages which every rank reads do not grow with the job."""
    sealed = Sealed(None)
    sealed.draft = page.finish(node)
    return sealed


def holders_of(replaced: Collection[Route], ties: Collection[Tie] = ()) -> set[Route]:
    """These routes, and all the routes that lead to them, also through the aliases among `ties`."""
    changed: set[Route] = set()
    while replaced:
        changed.update(route[:length] for route in replaced for length in range(1, len(route) + 1))
        replaced = [tie.route for tie in ties if tie.is_alias and tie.other in changed and tie.route not in changed]
    return changed


def is_within(route: Route, others: Collection[Route]) -> bool:
    """Whether the route is one of the others, or leads into one."""
    return any(route[:length] in others for length in range(1, len(route) + 1))
