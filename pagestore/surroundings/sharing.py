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


class ResumePoint(NamedTuple):
    """Where a run has been resumed."""

    name: str
    uid: bytes
    step: int
    saved_at: float  # by the clock, of its checkpoint
    is_applied: bool  # whether events after that checkpoint were applied
    has_replayed: bool  # whether doing so changed generators or class attributes
    beside: dict[bytes, bool]  # see `Timeline`


class _Resumed(NamedTuple):
    point: ResumePoint  # If it went on from a sibling's later save, this has that one's time, and its `beside` too.
    keeper: Keeper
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


def note_resume(point: ResumePoint, keeper: Keeper, own_streams: States) -> None:
    """A run that is resumed second must not wind back the surroundings of one that goes on beside it."""
    last, streams = _thread.resumed, keeper.kept_generators()
    _thread.saves = ()
    if last and (first := last.point).name != point.name:
        # None unless the two are known to have been stepped in one loop.
        in_turn = first.beside.get(point.uid, point.beside.get(first.uid))
        is_between_turns = in_turn or (in_turn is False and first.step == point.step)
        is_older = point.saved_at < first.saved_at
        is_ahead = first.is_applied and first.step > point.step  # Events have no clock to tell by.
        takes_over = is_older and is_between_turns and not point.is_applied
        if takes_over:  # All that has changed since the older checkpoint is the work of the other runs' turns.
            keeper.catch_up(Surroundings(last.streams, last.counters))
            streams = streams | last.streams
            point = point._replace(saved_at=first.saved_at, beside=point.beside | first.beside)
        may_wind_back = takes_over or is_ahead or (is_older and not is_between_turns)
        # An `apply` that draws or counts has done so without the turns of its sibling in between.
        has_missed_turns = point.has_replayed and first.has_replayed
        if has_missed_turns or (may_wind_back and _has_changed_since(last, streams)):
            last.keeper.fault = _wound_back(first, point)
            keeper.fault = None if in_turn is None else last.keeper.fault
    own_streams = last.own_streams if last else own_streams
    counters = {place: value for place, value in keeper.watch.values().items() if is_counter(value)}
    _thread.resumed = _Resumed(point, keeper, streams, own_streams, counters, _glance_at(keeper))


def _has_changed_since(last: _Resumed, streams: States) -> bool:
    other_streams = any(last.streams.get(name, state) != state for name, state in streams.items())
    return other_streams or _glance_at(last.keeper) != last.attributes


def _wound_back(newer: ResumePoint, older: ResumePoint) -> str:
    return (
        f"resuming run {older.name!r} set the global random generators or class attributes back to its step "
        f"{older.step}, so run {newer.name!r} would repeat itself. If both use them, rewind both to a step at which "
        f"each has a checkpoint. If not, resume last the run that saves most often, which is {newer.name!r}"
    )


def take_streams_from(parent: str, fork: str) -> States | None:
    """The process's own streams, if it now has those that `parent` was just resumed with, for a fork that is loaded.

    Every job of a sweep resumes the parent and loads its fork, and all of them would then draw the same numbers.
    """
    last = _thread.resumed
    if not (
        last and last.point.name == parent and last.streams and last.streams.items() <= generators.read_all().items()
    ):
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
