"""Records what happens to class attributes between checkpoints, and lets a replay follow or check that.

A replay takes the steps again, and so repeats their own changes. It does not call sources or `send`, so what those
change has to be recorded: these are the changes "outside". A counter (a number, a text or an `itertools.count`) is
recorded with its new value. For any other attribute only its place is, and the next checkpoint has the value.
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
    """Tells which class attributes have changed since it was made, or last asked."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._before = keeper, keeper.glances()

    def take(self) -> tuple[dict[Place, Any], list[Place]]:
        """The changes since the last call: the new value of each counter, and the places of the other attributes."""
        before, now = self._before, self._keeper.glances()
        if now == before:
            return {}, []
        self._before = now
        values = {place: self._keeper.watch.value(place) for place in sorted(now) if now[place] != before.get(place)}
        counters = {place: _as_recorded(value) for place, value in values.items() if is_counter(value)}
        return counters, sorted(values.keys() - counters.keys())


def attribute_notes(counters: Mapping[Place, Any], changed_outside: list[Place]) -> list[Note]:
    """The note that records these changes in a step's event, or no note if there are none."""
    if not (counters or changed_outside):
        return []
    return [Note("attributes", "", "", (counters, sorted(set(changed_outside))))]


def set_counters(keeper: Keeper, counters: Mapping[Place, Any]) -> None:
    """Give counters the values that `AttributeChanges.take` recorded."""
    if counters:
        keeper.watch.set({place: count_from(v[0]) if type(v) is list else v for place, v in counters.items()})


class AttributeFollower:
    """Keeps the class attributes in a replay as they were recorded.

    With `strict`, the replayed steps must themselves arrive at the recorded values, or a `ReplayError` is raised.
    """

    def __init__(self, keeper: Keeper, *, strict: bool, allow_pickle: bool) -> None:
        self._keeper, self._strict, self._allow_pickle = keeper, strict, allow_pickle
        self._changed_outside: set[Place] = set()

    def after_a_step(self, notes: Iterable[Note]) -> None:
        """Check and set the counters that the step's notes have."""
        for counters, outside in (note.value for note in notes if note.kind == "attributes"):
            self._changed_outside.update(outside)
            for place in counters.keys() - outside if self._strict else ():
                if repr(_as_recorded(self._keeper.watch.value(place))) != repr(counters[place]):
                    raise _differs(place)
            set_counters(self._keeper, counters)

    def at_a_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Take from the checkpoint the attributes that were changed outside the steps, and check the others."""
        if not (self._strict or self._changed_outside):
            return
        kept, watch = as_stored(checkpoint).surroundings(self._allow_pickle), self._keeper.watch
        for place, value in kept.attributes.items():
            if place in self._changed_outside:
                # A loaded value would share no objects with the replayed state, so one that may have to is not set.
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
