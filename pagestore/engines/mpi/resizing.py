"""On rank 0: finds the values that are wrong for a job which divides the work otherwise than the one that saved.

That the ranks agree does not show that a value is the whole job's. A single rank always agrees with itself, and ranks
with equal shares agree on the size of a share.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from pagestore.engines.mpi.blocks import Route, show_route
from pagestore.engines.mpi.group_notes import GroupNotes, short_digest
from pagestore.engines.mpi.merging import holders_of, is_within, unequal, whole_of
from pagestore.engines.mpi.outline import OpenedSignature, RankSummary, StateOutline
from pagestore.errors import EnvironmentMismatchError
from pagestore.values.handlers import LIST, TUPLE

ON_ANY_NUMBER = "To run on any number, keep such data in Blocks, and what follows from the rank out of the state"
HOW_TO_DIVIDE = f"take it out with run.update(delete=[path]), and give each rank its own after resume. {ON_ANY_NUMBER}"


def value_digests(summary: RankSummary) -> dict[str, bytes]:
    """A digest of each value that holds no block. A dict or an object that was opened is left to its parts."""
    holders = holders_of(summary.layout.pieces)
    return {
        repr(route): short_digest(signature)
        for route, signature in summary.signatures.items()
        if route not in holders
        and (not isinstance(signature, OpenedSignature) or signature.name in (LIST.name, TUPLE.name))
    }


def made_for_a_rank(
    first: StateOutline, summaries: Sequence[RankSummary], arrays: Collection[Route], saved: GroupNotes
) -> list[Route]:
    """The routes of the values that `init` makes for this job's ranks in particular.

    Those are the values that differ from what the first `init` gave and, if the number of ranks has changed, the values
    that differ among the ranks.
    """
    now, holders = value_digests(summaries[0]), holders_of(arrays)
    changed = {name for name, mark in now.items() if saved.first_values.get(name, mark) != mark}
    found = {route for route in first.parts if repr(route) in changed}
    settled: set[Route] = set()
    if saved.ranks != len(summaries):
        found |= unequal(summaries, arrays)
        # What was saved by rank and is not by rank now, the user has given one value for all.
        settled = {route for route in first.parts if repr(route) in saved.own}
    found = {whole_of(route, first, holders) for route in found if not is_within(route, arrays)}
    return [route for route in first.parts if route in found and not is_within(route, settled)]


def with_copies(notes: GroupNotes, loaded: RankSummary, step: int) -> GroupNotes:
    """Note the values that all ranks have just loaded from a job of one rank, which may have been that rank's own.

    A value that is still as `init` gives it is right for any rank, and is not noted.
    """
    copied = {name: mark for name, mark in value_digests(loaded).items() if notes.first_values.get(name) != mark}
    return replace(notes, copied=copied, copied_at=step)


def still_copied(notes: GroupNotes, summary: RankSummary, own: Collection[Route]) -> dict[str, bytes]:
    """The noted copies that have not changed yet. One that has changed alike on all ranks is the whole job's.

    Raises `EnvironmentMismatchError` if one now differs by rank, since every rank then has all of the old rank's data.
    """
    if not notes.copied:
        return {}
    for route in summary.signatures:
        if repr(route) in notes.copied and is_within(route, own):
            raise EnvironmentMismatchError(
                f"{show_route(route)} now differs by rank, but at step {notes.copied_at} all {notes.ranks} ranks were "
                "given all that a single rank had saved there, so nothing was saved now. Go on from that step on 1 "
                f"rank, or {HOW_TO_DIVIDE}"
            )
    now = value_digests(summary)
    return {name: mark for name, mark in notes.copied.items() if now.get(name) == mark}
