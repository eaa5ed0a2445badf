"""Records what happens to class attributes between checkpoints, and lets a replay follow or check that.

Replay repeats a step's own changes. It cannot repeat those of a source or of `send`, which it does not call.
"""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pagestore.checkpoint import Checkpoint, as_stored
from pagestore.engines.notes import Note
from pagestore.errors import ReplayError, UnsupportedValueError
from pagestore.surroundings.attributes import ABSENT, Place, count_from, is_counter
from pagestore.surroundings.keeper import Keeper, is_plain
from pagestore.surroundings.stored import savable
from pagestore.values.copies import fingerprint


class AttributeChanges:
    """Follows the class attributes from the moment at which it is made."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._before = keeper, keeper.glances()

    def take(self) -> tuple[dict[Place, Any], list[Place]]:
        """Since the last call: the new values of counters, as they are recorded, and the places of all else."""
        before, now = self._before, self._keeper.glances()
        if now == before:
            return {}, []
        self._before = now
        values = {place: self._keeper.watch.value(place) for place in sorted(now) if now[place] != before.get(place)}
        counters = {place: _as_recorded(value) for place, value in values.items() if is_counter(value)}
        return counters, sorted(values.keys() - counters.keys())


def attribute_notes(counters: Mapping[Place, Any], changed_outside: Iterable[Place]) -> list[Note]:
    outside = sorted(set(changed_outside))
    return [Note("attributes", "", "", (counters, outside))] if counters or outside else []


def set_counters(keeper: Keeper, counters: Mapping[Place, Any]) -> None:
    if counters:
        keeper.watch.set({place: count_from(v[0]) if type(v) is list else v for place, v in counters.items()})


class AttributeFollower:
    """Gives a replay's class attributes their recorded values. If `strict`, its steps must have led to just those."""

    def __init__(self, keeper: Keeper, *, strict: bool, allow_pickle: bool) -> None:
        self._keeper, self._strict, self._allow_pickle = keeper, strict, allow_pickle
        self._changed_outside: set[Place] = set()

    def after_a_step(self, notes: Iterable[Note]) -> None:
        for counters, outside in (note.value for note in notes if note.kind == "attributes"):
            self._changed_outside.update(outside)
            for place in counters.keys() - outside if self._strict else ():
                if repr(_as_recorded(self._keeper.watch.value(place))) != repr(counters[place]):
                    raise _differs(place)
            set_counters(self._keeper, counters)

    def at_a_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not (self._strict or self._changed_outside):
            return
        kept, watch = as_stored(checkpoint).surroundings(self._allow_pickle), self._keeper.watch
        for place, value in kept.attributes.items():
            if place in self._changed_outside:
                # One that shares objects with the state would no longer do so.
                watch.set({place: value} if kept.state is ABSENT or is_plain(value) else {})
            elif self._strict and not is_counter(value) and watch.value(place) is not ABSENT:
                with suppress(UnsupportedValueError):
                    if fingerprint(savable(value)).equals(fingerprint(savable(watch.value(place)))) is False:
                        raise _differs(place)


def _as_recorded(counter: Any) -> Any:
    return [repr(counter)] if type(counter) is itertools.count else counter


def _differs(place: Place) -> ReplayError:
    return ReplayError(
        f"the class attribute {'.'.join(place)} is not as it was recorded; if it is no part of the simulation, call "
        f"pagestore.register(cls, omit=[{place[1]!r}]) before recording"
    )
