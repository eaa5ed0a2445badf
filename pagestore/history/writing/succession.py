"""Keeps runs that follow each other in a process from ever drawing the same numbers.

Run B begins where run A left the process-wide generators, and resuming A puts them back at that same position. So only
one run may go on from such a position. The store remembers which one did, as a claim. Any other goes on where the last
run of its process stopped, or else gets a stream of its own.
"""

import os
import threading
import time
from dataclasses import dataclass, field
from typing import NoReturn
from weakref import WeakKeyDictionary

from pagestore.errors import ReplayError
from pagestore.history.timeline import Stand, Timeline
from pagestore.history.view import RUN, View
from pagestore.history.writing.claims import Claim, forget_set_ups, read_claims, stake
from pagestore.pages.backend import Backend
from pagestore.surroundings import generators, lineage
from pagestore.surroundings.generators import State
from pagestore.surroundings.streams import KeptStreams, States


@dataclass
class Trail:
    """Where one generator last stood for a run of this process, and on whose position that gives a claim."""

    state: State
    stand: Stand
    is_from_init: bool = False
    seen_at: float = field(default_factory=time.process_time)

    def leads_to(self, name: str, state: State) -> bool:
        """Whether the generator has come to `state` from here. If not, the program has seeded it."""
        if self.is_from_init and state == self.state:
            return True
        return lineage.follows(name, self.state, state, time.process_time() - self.seen_at)


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.trails: dict[str, Trail] = {}
        self.newest_run = ""  # the last that it started or resumed
        # The runs that it has started or resumed, with the process's id, since a forked child inherits all this.
        self.runs: WeakKeyDictionary[Backend, set[tuple[int, str]]] = WeakKeyDictionary()


_thread = _OfThisThread()


def trails() -> dict[str, Trail]:
    """By the generator's name, for those that the program has not seeded since a run last used them."""
    now = generators.read_all() if _thread.trails else {}
    _thread.trails = {name: trail for name, trail in _thread.trails.items() if trail.leads_to(name, now[name])}
    return dict(_thread.trails)


class Succession:
    """One run's place among the runs of this process."""

    def __init__(self, name: str, *, is_on: bool) -> None:
        self.is_on = is_on
        self._name = name
        self._seen: States = {}  # at the run's last commit; empty until it is started or resumed
        self._reset(0, {}, {})

    def _reset(self, step: int, checkpointed: States, own: States) -> None:
        self.borrowed: dict[str, Stand] = {}  # see `Timeline`
        self.drew_between: set[bytes] = set()  # the uids of the runs that have drawn between two of its commits
        self._step = step  # at which the run was started or resumed
        self._checkpointed = checkpointed
        self._own = own  # the process's streams, before it was set for this run
        self._has_drawn: set[str] = set()
        self._to_trail: set[str] = set()  # at positions that become its own with its first checkpoint
        self._set_out_from: dict[str, Trail] = {}  # positions that nobody had drawn from, when it was put there
        self._lost: dict[str, Claim] = {}  # others' claims on positions that it is at, or may yet come to

    def start(self, view: View, streams: KeptStreams) -> None:
        """Before a new run's `init`. Its first checkpoint keeps what it takes over, should the other run be skipped."""
        if not self.is_on:
            return
        self._begin(view, 0, {}, generators.read_all())
        for name, trail in trails().items():
            if _is_in_the_store(view, trail.stand):
                self._start_from(view, name, trail)
                streams.set({name: generators.read_all()[name]})
        self._seen = generators.read_all()

    def resume(self, view: View, streams: KeptStreams, kept: States, own: States, before: dict[str, Trail]) -> None:
        """Once the process is set for the run. `own` and `before` are its streams and its `trails` until then."""
        if not self.is_on:
            return
        timeline = view.timeline
        self._begin(view, timeline.step or 0, kept, own)
        claims = read_claims(view.backend, self._name) if kept else {}
        self._lost = {name: c for name, c in claims.items() if c.uid == timeline.uid and self._is_lost_to(c)}
        for name, now in generators.read_all().items():
            trail = before.get(name)
            if trail and (trail.stand.run == self._name or not _is_in_the_store(view, trail.stand)):
                trail = None
            if name in kept or now != own.get(name, now):
                self._resume_at(view, name, now, trail)
            elif trail and not self._take_over(view, name, trail, now):
                self._branch_off(name)
            if (start := generators.read_all()[name]) != now:
                streams.turn_to(name, start, self._step)
        self._seen = generators.read_all()
        self._leave_lost_positions(view, streams, self._step)

    def before_a_commit(self, view: View) -> None:
        """The run's first draws make the position that they began at its own, and any other run there loses it."""
        for name, now in generators.read_all().items() if self._seen else ():
            trail = _thread.trails.get(name)
            if now in (self._seen.get(name, now), trail and trail.state):
                continue
            if name in self._has_drawn:
                if trail and trail.stand.run != self._name:
                    self.drew_between.add(trail.stand.uid)
            else:
                if trail:
                    self._claim_by_drawing(view, name, trail, now)
                self._has_drawn.add(name)
                self.borrowed.pop(name, None)

    def after_a_commit(self, view: View, streams: KeptStreams, step: int, *, is_saved: bool) -> None:
        """`step` is that of the commit."""
        if not self._seen:
            return
        now = generators.read_all()
        if is_saved:
            self._checkpointed = now
        if now == self._seen and not self._to_trail:
            return
        newest = view.timeline.checkpoints.newest
        is_tail = newest is not None and newest.step == step and not is_saved
        for name, state in now.items():
            trail = _thread.trails.get(name)
            if name in self._to_trail or state not in (self._seen.get(name, state), trail and trail.state):
                # A job that is resumed stands before or after the tail, depending on whether it makes that again.
                states = [state, self._checkpointed.get(name, state)] if is_tail else [state]
                stand = Stand(self._name, view.timeline.uid, list(map(generators.checksum, states)))
                _thread.trails[name] = Trail(state, stand, step == 0 and name not in self._to_trail)
        self._seen, self._to_trail = now, set()
        self._leave_lost_positions(view, streams, step)

    def _begin(self, view: View, step: int, checkpointed: States, own: States) -> None:
        _thread.runs.setdefault(view.backend, set()).add((os.getpid(), self._name))
        _thread.newest_run = self._name
        self._reset(step, checkpointed, own)

    def _start_from(self, view: View, name: str, trail: Trail) -> None:
        now = generators.read_all()[name]
        has_set_up = now != trail.state
        if trail.is_from_init and not has_set_up and _claim_on(view, name, trail.stand) is None:
            # Either this `init` draws too, or it seeds as the last one did, and ends at this position on purpose.
            self._set_out_from[name] = trail
        elif not self._take_over(view, name, trail, now, has_set_up=has_set_up):
            if has_set_up and (claim := _claim_on(view, name, trail.stand)) and _is_set_up_ahead(view, claim):
                self._refuse_set_up(view, name, claim)
            self._branch_off(name)
            self._to_trail.add(name)
        elif has_set_up:
            self._to_trail.add(name)
        else:
            self.borrowed[name] = trail.stand

    def _resume_at(self, view: View, name: str, now: State, last: Trail | None) -> None:
        """The run has a position. `last` is where the run before it in this process stopped."""
        own_stand = Stand(self._name, view.timeline.uid, [generators.checksum(now)])
        stand = view.timeline.borrowed.get(name, own_stand)
        if stand is own_stand or own_stand.positions[0] not in stand.positions:
            stand = own_stand
        elif (claim := _claim_on(view, name, stand)) and claim.has_drawn and claim.heir == self._name:
            stand = own_stand  # It drew from there in steps that it is about to take again.
        elif self._take_over(view, name, Trail(now, stand), now):
            return
        elif claim := _claim_on(view, name, stand):
            self._lost[name] = claim
        trail = _thread.trails[name] = Trail(now, stand, is_from_init=self._step == 0 and stand is own_stand)
        if not self._is_at_a_lost_position(name, now):
            self._set_out_from[name] = trail
        elif last and self._take_over(view, name, last, self._own[name]):
            del self._lost[name]

    def _take_over(self, view: View, name: str, trail: Trail, start: State, *, has_set_up: bool = False) -> bool:
        """Claim the position before drawing, since other processes may have resumed the same run."""
        claim = self._stake(view, name, trail.stand, start, has_drawn=has_set_up, has_set_up=has_set_up)
        if not self._is_mine(claim):
            return False
        generators.write_all({name: claim.start})  # A launch that was killed may have claimed it already.
        self._set_out_from[name] = _thread.trails[name] = Trail(claim.start, trail.stand)
        return True

    def _claim_by_drawing(self, view: View, name: str, trail: Trail, now: State) -> None:
        claim = _claim_on(view, name, trail.stand)
        if (claim is None and trail.stand.run == self._name) or not trail.leads_to(name, now):
            return
        if claim and claim == self._lost.get(name) and _is_set_up_ahead(view, claim):
            self._refuse_set_up(view, name, claim)
        claim = self._stake(view, name, trail.stand, trail.state, has_drawn=True)
        if not self._is_mine(claim) and self._set_out_from.get(name) is trail:
            raise ReplayError(
                f"run {self._name!r} has drawn the same numbers from {name} as run {claim.heir!r}, since both went on "
                f"at once from where run {trail.stand.run!r} left it. Nothing was committed. Launch this job again, "
                "and it gets a stream of its own"
            )

    def _leave_lost_positions(self, view: View, streams: KeptStreams, step: int) -> None:
        """Except where the program is about to draw its next run's set-up again, which must come out the same."""
        if _thread.newest_run != self._name:  # It is stepped beside other runs, whose turn it is to draw from there.
            return
        for name, claim in list(self._lost.items()):
            if not self._is_at_a_lost_position(name, self._seen[name]):
                continue
            if _is_set_up_ahead(view, claim):
                self._has_drawn.discard(name)  # so that its next commit sees whether it drew those numbers itself
            else:
                del self._lost[name]
                stand = _thread.trails[name].stand
                self._branch_off(name, generators.checksum(self._own.get(name, self._seen[name])))
                self._seen = generators.read_all()
                streams.turn_to(name, self._seen[name], step)
                # Other processes that resume the run may get this same stream, so a new run must not begin with it.
                _thread.trails[name] = Trail(self._seen[name], stand)

    def _branch_off(self, name: str, *reasons: object) -> None:
        lineage.branch_off(name, self._name, *reasons)
        _thread.trails.pop(name, None)

    def _refuse_set_up(self, view: View, name: str, claim: Claim) -> NoReturn:
        forget_set_ups(view.backend)
        raise ReplayError(
            f"run {self._name!r} has drawn the numbers from {name} that an earlier launch drew just before it started "
            f"run {claim.heir!r}. Nothing was committed. Launch the job again: what it draws between its runs will "
            "then be new, so draw whatever a run needs to keep inside its init"
        )

    def _is_mine(self, claim: Claim) -> bool:
        return (claim.heir, claim.heir_step) == (self._name, self._step)

    def _is_lost_to(self, claim: Claim) -> bool:
        return claim.has_drawn and not self._is_mine(claim)

    def _is_at_a_lost_position(self, name: str, state: State) -> bool:
        return name in self._lost and generators.checksum(state) in self._lost[name].positions

    def _stake(
        self, view: View, name: str, stand: Stand, start: State, *, has_drawn: bool, has_set_up: bool = False
    ) -> Claim:
        claim = Claim(stand.uid, stand.positions, self._name, self._step, start, has_drawn, has_set_up)
        # A run of this process that has drawn nothing is not under way, so it can wait for its next turn.
        return stake(
            view.backend, stand, name, claim, lambda old: not old.has_drawn and (has_drawn or _was_launched(view, old))
        )


def _claim_on(view: View, name: str, stand: Stand) -> Claim | None:
    claim = read_claims(view.backend, stand.run).get(name)
    return claim if claim and claim.is_on(stand) else None


def _was_launched(view: View, claim: Claim) -> bool:
    """Whether this process has started or resumed the heir."""
    return (os.getpid(), claim.heir) in _thread.runs.get(view.backend, ())


def _is_set_up_ahead(view: View, claim: Claim) -> bool:
    """Whether the next numbers are the heir's set-up, which this process has yet to draw again."""
    return claim.has_set_up and not _was_launched(view, claim)


def _is_in_the_store(view: View, stand: Stand) -> bool:
    """A process may use several stores, and a run may have been replaced."""
    return Timeline.from_bytes(view.backend.head(RUN + stand.run).value).uid == stand.uid
