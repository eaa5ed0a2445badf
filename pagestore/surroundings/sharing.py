"""Keeps the handles of one process in step, since they all have the same generators and classes."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from pagestore.surroundings import generators
from pagestore.surroundings.attributes import Place, glance, is_counter
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.stored import Surroundings
from pagestore.surroundings.streams import States

_MOST_RUNS = 8  # A keeper holds a copy of the containers that classes have.

_keepers: OrderedDict[bytes, Keeper] = OrderedDict()  # of the runs that this process last saved or resumed, by uid
_lock = threading.RLock()


class _Resumed(NamedTuple):
    name: str
    uid: bytes
    beside: dict[bytes, bool]  # of this run, and of those that were resumed just before it
    keeper: Keeper
    saved_at: float
    streams: States  # as they were set
    own_streams: States  # as they were before
    counters: dict[Place, Any]  # the class attributes that were set, and are numbers or the like
    attributes: dict[Place, Any]  # a glance at each class attribute that was set


@dataclass
class _Save:
    uid: bytes  # empty until a new run's first commit has given it one
    keeper_id: int
    process: tuple[States, dict[Place, Any]]  # the streams, and a glance at the changed class attributes
    is_first: bool


class _OfThisThread(threading.local):
    resumed: _Resumed | None = None  # the last run that was resumed, until any run saves
    saves: tuple[_Save, ...] = ()  # the last few since then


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


def note_save(uid: bytes, keeper: Keeper) -> None:
    """Tell the keeper which runs have saved since its own last save, and whether they seem to take turns.

    They do if the process changes before each save. In a loop that steps them all and then saves them all, it does not.
    """
    save = _Save(uid, id(keeper), (generators.read_all(), keeper.checkpointed_values), is_first=not uid)
    saves = _thread.saves = (*_thread.saves[-_MOST_RUNS:], save)
    _thread.resumed = None
    previous = max((at for at, each in enumerate(saves[:-1]) if each.uid == uid != b""), default=len(saves) - 1)
    if len(turns := saves[previous:]) > 1:
        stepped = [each.uid for each in turns[1:-1] if not each.is_first]
        each_changed = all(b.is_first or a.process != b.process for a, b in pairwise(turns))
        in_turn = each_changed and len(set(stepped)) == len(stepped)
        keeper.beside = {each.uid: in_turn for each in turns[1:-1] if each.uid}


def note_uid(keeper: Keeper, uid: bytes) -> None:
    """For the save of a run that had none yet."""
    if _thread.saves and _thread.saves[-1].keeper_id == id(keeper):
        _thread.saves[-1].uid = uid


def note_resume(
    name: str, uid: bytes, beside: dict[bytes, bool], keeper: Keeper, saved_at: float, own_streams: States
) -> None:
    """A run that is resumed second must not wind back the surroundings of one that goes on beside it."""
    last, streams = _thread.resumed, keeper.kept_generators()
    _thread.saves = ()
    if last and last.name != name and saved_at < last.saved_at:
        # None unless the two are known to have been stepped in one loop.
        in_turn = last.beside.get(uid, beside.get(last.uid))
        if in_turn:  # All that has changed since the older checkpoint is the work of the other runs' turns.
            keeper.catch_up(Surroundings(last.streams, last.counters))
            streams, saved_at, beside = streams | last.streams, last.saved_at, beside | last.beside
        if _glance_at(last.keeper) != last.attributes or any(last.streams.get(k, s) != s for k, s in streams.items()):
            last.keeper.fault = (
                f"resuming run {name!r} set the global random generators or class attributes back to its older "
                f"checkpoint, so run {last.name!r} would repeat itself. Resume last the run that saves most often, "
                f"or saved last, which is {last.name!r}"
            )
            keeper.fault = None if in_turn is None else last.keeper.fault
    own_streams = last.own_streams if last else own_streams
    counters = {place: value for place, value in keeper.watch.values().items() if is_counter(value)}
    _thread.resumed = _Resumed(name, uid, beside, keeper, saved_at, streams, own_streams, counters, _glance_at(keeper))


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


def _glance_at(keeper: Keeper) -> dict[Place, Any]:
    """Each resume loads new objects, so of a container only its length can be compared."""
    values = keeper.watch.values()
    return {place: glance(v) if is_counter(v) else glance(v)[1] for place, v in values.items()}
