"""Keeps the handles of one process in step, since they all have the same generators and classes."""

import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from pagestore.surroundings import generators
from pagestore.surroundings.attributes import Place, glance, is_counter
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.streams import States

_MOST_RUNS = 8  # A keeper holds a copy of the containers that classes have.

_keepers: OrderedDict[bytes, Keeper] = OrderedDict()  # of the runs that this process last saved or resumed, by uid
_lock = threading.RLock()


class _Resumed(NamedTuple):
    name: str
    keeper: Keeper
    saved_at: float
    streams: States  # as they were set
    own_streams: States  # as they were before
    attributes: dict[Place, Any]  # a glance at each that was set


class _OfThisThread(threading.local):
    resumed: _Resumed | None = None  # the last run that was resumed, until any run saves


_thread = _OfThisThread()


def keeper_of(uid: bytes) -> Keeper | None:
    """A new handle on a run goes on watching where the last one left off."""
    return _keepers.get(uid)


def note_keeper(uid: bytes, keeper: Keeper) -> None:
    with _lock:
        _keepers[uid] = keeper
        _keepers.move_to_end(uid)
        if len(_keepers) > _MOST_RUNS:
            _keepers.popitem(last=False)


def note_save() -> None:
    _thread.resumed = None


def note_resume(name: str, keeper: Keeper, saved_at: float, own_streams: States) -> None:
    """A run that is resumed second must not wind back the surroundings of one that goes on beside it."""
    last, streams = _thread.resumed, keeper.kept_generators()
    if last and last.name != name and saved_at < last.saved_at:
        has_other_streams = any(last.streams.get(key, state) != state for key, state in streams.items())
        if has_other_streams or _counters_of(last.keeper) != last.attributes:
            last.keeper.fault = (
                f"resuming run {name!r} set the global random generators or class attributes back to its older "
                f"checkpoint, so run {last.name!r} would repeat itself. Resume last the run that saves most often"
            )
    own_streams = last.own_streams if last else own_streams
    _thread.resumed = _Resumed(name, keeper, saved_at, streams, own_streams, _counters_of(keeper))


def take_streams_from(parent: str, fork: str) -> States | None:
    """The process's own streams, if it now has those that `parent` was just resumed with, for a fork that is loaded.

    Every job of a sweep resumes the parent and loads its fork, and all of them would then draw the same numbers.
    """
    last = _thread.resumed
    if not (last and last.name == parent and last.streams and last.streams.items() <= generators.read_all().items()):
        return None
    last.keeper.fault = (
        f"loading the new fork {fork!r} gave it global random streams of its own, so run {parent!r} no longer has "
        "those that it was resumed with. Resume it again before it goes on"
    )
    _thread.resumed = None
    return {name: last.own_streams[name] for name in last.streams if name in last.own_streams}


def _counters_of(keeper: Keeper) -> dict[Place, Any]:
    """Each resume loads new objects, so of a container only its length can be compared."""
    values = keeper.watch.values()
    return {place: glance(v) if is_counter(v) else glance(v)[1] for place, v in values.items()}
