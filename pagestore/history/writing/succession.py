"""Keeps runs that follow each other in a process from ever drawing the same numbers.

Each begins where the one before left the process-wide generators, and `resume` puts them back there. So only one run
may go on from such a position: the store remembers which did, and any other gets a stream of its own.
"""

import os
import threading
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pagestore.history.timeline import Timeline
from pagestore.history.view import RUN, View
from pagestore.history.writing.claims import Claim, read_claims, stake
from pagestore.pages.backend import Backend
from pagestore.surroundings import generators, lineage
from pagestore.surroundings.generators import State
from pagestore.surroundings.streams import KeptStreams, States


class _Stand(NamedTuple):
    """Where a run has left a generator."""

    uid: bytes
    positions: list[int]


@dataclass
class _Trail:
    """The last position of one generator that belonged to a run."""

    state: State
    run: str
    stand: _Stand
    waiting: dict[str, _Stand] = field(default_factory=dict)  # runs that began after it, and have not drawn yet
    seen_at: float = field(default_factory=time.process_time)

    def leads_to(self, name: str, state: State) -> bool:
        return lineage.follows(name, self.state, state, time.process_time() - self.seen_at)


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.trails: dict[str, _Trail] = {}
        # Those that it has started or resumed, with the process's id, since a child inherits all this.
        self.runs: WeakKeyDictionary[Backend, set[tuple[int, str]]] = WeakKeyDictionary()


_thread = _OfThisThread()


def trails() -> dict[str, _Trail]:
    """Those along which the generators have come to where they are now. The others have been seeded since."""
    now = generators.read_all() if _thread.trails else {}
    _thread.trails = {name: trail for name, trail in _thread.trails.items() if trail.leads_to(name, now[name])}
    return dict(_thread.trails)


class Succession:
    """One run's place among the runs of this process."""

    def __init__(self, name: str, *, is_on: bool) -> None:
        self.is_on = is_on
        self._name = name
        self._begin(None, {})

    def _begin(self, step: int | None, checkpointed: States) -> None:
        self._step = step  # at which it was resumed
        self._checkpointed = checkpointed
        self._seen: States = {}  # at its last commit
        self._inherited: dict[str, tuple[_Trail, State]] = {}  # with where it took over, until it has drawn
        self._lost: dict[str, Claim] = {}  # on positions of its own that it may yet come to

    def start(self, view: View, streams: KeptStreams) -> None:
        """Before a new run's `init`. Its first checkpoint keeps what it takes over, should the other run be skipped."""
        if not self.is_on:
            return
        self._begin(None, {})
        _thread.runs.setdefault(view.backend, set()).add((os.getpid(), self._name))
        for name, trail in trails().items():
            if _timeline_of(view, trail.run).uid == trail.stand.uid:
                streams.set({name: self._taken_over(view, name, trail, generators.read_all()[name])})
        self._seen = generators.read_all()

    def resume(self, view: View, streams: KeptStreams, kept: States, own: States, before: dict[str, _Trail]) -> None:
        """Once the process is set for the run. `own` and `before` are its streams and its `trails` until then."""
        if not self.is_on:
            return
        uid, step = view.timeline.uid, view.timeline.step or 0
        self._begin(step, kept)
        _thread.runs.setdefault(view.backend, set()).add((os.getpid(), self._name))
        claims = {name: c for name, c in read_claims(view.backend, self._name).items() if c.uid == uid} if kept else {}
        self._lost = {name: claim for name, claim in claims.items() if claim.has_drawn}
        for name, now in generators.read_all().items():
            trail, is_its_own = before.get(name), name in kept or now != own.get(name, now)
            if trail and (trail.run == self._name or _timeline_of(view, trail.run).uid != trail.stand.uid):
                trail = None
            # With no position of its own, it goes on where the last run stopped, as it would without a store.
            if trail and not is_its_own:
                if (start := self._taken_over(view, name, trail, now)) != now:
                    streams.turn_to(name, start, step)
            elif trail and (self._has_lost(name, now) or (self._name in trail.waiting and now == own[name])):
                if self._reserve(view, name, trail, own[name]):
                    self._lost.pop(name, None)
                    streams.turn_to(name, self._inherited[name][1], step)
            elif is_its_own:
                self._leave_a_trail(name, uid, now)
                claim = claims.get(name)
                if claim and not claim.has_drawn and (heir := _timeline_of(view, claim.heir)).step == 0:
                    _thread.trails[name].waiting[claim.heir] = _Stand(heir.uid, [generators.checksum(claim.start)])
        self._seen = generators.read_all()
        self._leave_lost_positions(streams, step)

    def before_a_commit(self, view: View) -> None:
        """Its draws make a position its own, and any other run that stands there loses it."""
        if not (self._inherited or any(trail.waiting for trail in _thread.trails.values())):
            return
        for name, now in generators.read_all().items():
            if now == self._seen.get(name, now):
                continue
            trail, start = self._inherited.pop(name, None) or (_thread.trails.get(name), None)
            if trail is None or not (start or trail.run == self._name):
                continue
            if lineage.follows(name, start := start or trail.state, now, time.process_time() - trail.seen_at):
                for run, stand in {trail.run: trail.stand, **trail.waiting}.items():
                    if run != self._name:
                        self._stake(view, name, run, stand, start, has_drawn=True)

    def after_a_commit(self, timeline: Timeline, streams: KeptStreams, step: int, *, is_saved: bool) -> None:
        """`step` is that of the commit."""
        if not self._seen:  # It was neither started nor resumed.
            return
        now = generators.read_all()
        if is_saved:
            self._checkpointed = now
        for trail, start in self._inherited.values():
            if self._step is None:
                trail.waiting[self._name] = _Stand(timeline.uid, [generators.checksum(start)])
        if now == self._seen:
            return
        newest = timeline.checkpoints.newest
        is_tail = newest is not None and newest.step == step and not is_saved
        for name, state in now.items():
            if state != self._seen.get(name, state):
                self._leave_a_trail(name, timeline.uid, state, *[self._checkpointed.get(name, state)] * is_tail)
        self._seen = now
        self._leave_lost_positions(streams, step)

    def _leave_a_trail(self, name: str, uid: bytes, *states: State) -> None:
        """At the first of the states. A resumed job may come to stand at any of them."""
        _thread.trails[name] = _Trail(states[0], self._name, _Stand(uid, list(map(generators.checksum, states))))

    def _taken_over(self, view: View, name: str, trail: _Trail, now: State) -> State:
        if self._reserve(view, name, trail, now):
            return self._inherited[name][1]
        lineage.branch_off(name, now, self._name)
        return generators.read_all()[name]

    def _reserve(self, view: View, name: str, trail: _Trail, now: State) -> bool:
        """Before it draws, since other processes may have resumed the same run."""
        claim = self._stake(view, name, trail.run, trail.stand, now, has_drawn=False)
        if is_ours := (claim.heir, claim.heir_step) == (self._name, self._step):
            self._inherited[name] = trail, claim.start
            _thread.trails[name] = replace(trail, state=claim.start) if claim.has_drawn else trail
        return is_ours

    def _has_lost(self, name: str, state: State) -> bool:
        return name in self._lost and generators.checksum(state) in self._lost[name].positions

    def _leave_lost_positions(self, streams: KeptStreams, step: int) -> None:
        for name in [name for name in self._lost if self._has_lost(name, self._seen[name])]:
            claim = self._lost.pop(name)
            lineage.branch_off(name, claim.start, self._name)
            self._seen = generators.read_all()
            streams.turn_to(name, self._seen[name], step)
            # Every process that resumes the run has this stream, so it is as little free as the one that it replaces.
            _thread.trails[name] = _Trail(self._seen[name], self._name, _Stand(claim.uid, claim.positions))

    def _stake(self, view: View, name: str, run: str, stand: _Stand, start: State, *, has_drawn: bool) -> Claim:
        claim = Claim(stand.uid, stand.positions, self._name, self._step, start, has_drawn)

        def may_replace(old: Claim) -> bool:
            is_ours = (os.getpid(), old.heir) in _thread.runs.get(view.backend, ())
            return not old.has_drawn and old != claim and (has_drawn or is_ours)

        return stake(view.backend, run, name, claim, may_replace)


def _timeline_of(view: View, run: str) -> Timeline:
    """A process may use several stores, and a run may have been replaced."""
    return Timeline.from_bytes(view.backend.head(RUN + run).value)
