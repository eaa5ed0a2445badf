"""Records what a replay needs to give each step the random numbers that it had.

A replay takes the steps again, and so repeats their own draws. Three things have to be recorded: the draws of a source,
which a replay does not call; those of code that ran between steps; and where a process-wide generator stood before the
run first used it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

from pagestore.engines.notes import Note
from pagestore.surroundings import generators
from pagestore.surroundings.generators import Move, State
from pagestore.values.nodes import SCALAR_TYPES

Moves: TypeAlias = list[tuple[str | int, Move]]
"""By the name of a process-wide generator, or by a generator's place among a source's owner and arguments."""


class StreamRecorder:
    """Notes where a process-wide generator stood before a commit's steps, unless a replay would know that anyway."""

    def __init__(self, known: Mapping[str, State]) -> None:
        """`known` is where a replay up to now leaves the generators that it sets."""
        self._known = dict(known)

    def begin(self, step: int) -> None:
        """Start on the next commit, whose first step is `step`."""
        self._first_step, self._before = step, generators.read_all()

    def notes(self, saved: Collection[str]) -> list[Note]:
        """For the steps since `begin`. `saved` names the generators that this commit's checkpoint keeps."""
        notes = []
        for name, now in generators.read_all().items():
            before = self._before.get(name, now)
            if now != before or name in saved:
                if before != self._known.get(name):
                    notes.append(Note("generator", name, "", (self._first_step, before)))
                self._known[name] = now
        return notes


def streams_at(step: int, notes: Iterable[Note]) -> dict[str, State]:
    """The generators to set before `step`, given the notes of the next commit."""
    return {note.name: note.value[1] for note in notes if note.kind == "generator" and note.value[0] == step}


def within_reach(source: Callable[..., Any], arguments: Iterable[Any]) -> dict[int, Any]:
    """The generators that a source is known to be able to draw from, besides the process-wide ones."""
    found: dict[int, Any] = {}
    for place, value in enumerate((getattr(source, "__self__", None), *arguments)):
        is_a_generator = type(value) not in SCALAR_TYPES and generators.is_generator(value)
        if is_a_generator and value not in (*found.values(), *generators.process_wide().values()):
            found[place] = value
    return found


def watch(reach: Mapping[int, Any]) -> Callable[[], Moves]:
    """The result tells how these generators, and the process-wide ones, have moved since this call."""

    def read() -> dict[Any, State]:
        states: dict[Any, State] = generators.read_all()
        return states | {place: generators.read(generator) for place, generator in reach.items()} if reach else states

    def moves() -> Moves:
        if (after := read()) == before:
            return []
        return [
            (place, generators.move_between(was, after[place])) for place, was in before.items() if after[place] != was
        ]

    before = read()
    return moves


def repeat_moves(reach: Mapping[int, Any], moves: Moves, *, overlapping: bool) -> None:
    """Move the generators as a source did, without calling it.

    `overlapping` is for sources that ran at the same time, whose moves do not start where the last one ended.
    """
    for place, move in moves:
        if generator := generators.process_wide().get(place) if isinstance(place, str) else reach.get(place):
            generators.repeat_move(generator, move, only_from_its_start=not overlapping)
