"""Keeps the handles of one process in step, since they all have the same generators and classes."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.keeper import Keeper

_MOST_RUNS = 8  # A keeper holds a copy of the containers that classes have.

_keepers: OrderedDict[bytes, Keeper] = OrderedDict()  # of the runs that this process last saved or resumed, by uid
_lock = threading.RLock()


class _Resumed(NamedTuple):
    name: str
    keeper: Keeper
    saved_at: float
    streams: dict[str, State]  # as they were set
    own_streams: dict[str, State]  # as they were before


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


def note_resume(name: str, keeper: Keeper, saved_at: float, own_streams: dict[str, State]) -> None:
    """A run that is resumed second must not wind back the streams of one that goes on beside it."""
    last, streams = _thread.resumed, keeper.kept_generators()
    keeper.fault = None
    is_rival = last is not None and last.name != name and saved_at < last.saved_at
    if last and is_rival and any(last.streams.get(key, state) != state for key, state in streams.items()):
        last.keeper.fault = (
            f"resuming run {name!r} set the global random generators back to its older checkpoint, so run "
            f"{last.name!r} would repeat its numbers. Resume last the run that saves most often"
        )
    _thread.resumed = _Resumed(name, keeper, saved_at, streams, last.own_streams if last else own_streams)


def part_at_a_load(name: str, parent: str, keeper: Keeper) -> None:
    """For a new fork that is loaded, and not resumed, right after its parent was resumed.

    Every job of a sweep does that, and all of them would then have the parent's streams.
    """
    last = _thread.resumed
    if last and last.name == parent and last.streams and last.streams.items() <= generators.read_all().items():
        keeper.part_from_parent(name, {key: last.own_streams[key] for key in last.streams if key in last.own_streams})
        last.keeper.fault = (
            f"loading the new fork {name!r} gave it global random streams of its own, so run {parent!r} no longer has "
            "those that it was resumed with. Resume it again before it goes on"
        )
        _thread.resumed = None
