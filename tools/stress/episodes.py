"""Seeded stretches of work on a store and its model, in which pages are met again under other bases.

The model test uses them as rules. The scenario `repeats` runs them alone, on states that have no other parts.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from random import Random
from typing import NamedTuple

from pagestore.pages.backend import Progress, no_progress
from tools.stress.courses import KINDS, Course
from tools.stress.model import check_checkpoint
from tools.stress.sites import NewSite, Site, commits_in_one_batch, require_sound
from tools.stress.states import following
from tools.stress.subject import Subject
from tools.stress.verdicts import check_verdicts_after_damage

_RESIDENTS = ("first", "second")
_LONG_ENOUGH_TO_SKIP_256 = 290


def travel(subject: Subject, name: str, course: Course, steps: range) -> None:
    for step in steps:
        subject.commit(name, [following(course, step)], journaled=False)


def repeat_itself(subject: Subject, name: str, course: Course, chance: Random, saves: int = 20) -> None:
    """Follow a course, thin it out so that compaction has bases to do away with, and go on from what that leaves."""
    with commits_in_one_batch(chance.random() < 0.7):
        travel(subject, name, course, range(saves))
        subject.check_forms()
        subject.prune(name, keep_last=chance.randint(1, 2), keep_every=chance.choice([2, 3, 5, 7]), drop=True)
        subject.collect(compact=True, elsewhere=True)
        travel(subject, name, course, range(saves, saves + 4))
    subject.counts["courses"] += 1


class _Job(NamedTuple):
    run: Callable[[Progress], None]
    phases: int  # how many it is likely to report
    collects: bool = False


class _Meeting:
    """Two runs that have reached one tick by different roads, and jobs whose states cross those roads."""

    def __init__(self, subject: Subject, chance: Random, stack: ExitStack) -> None:
        self._subject, self._chance, self._stack = subject, chance, stack
        self._kind = chance.choice([chance.choice(KINDS), Course("alone", "queue"), Course("alone", "queue")])
        self._tick = chance.randrange(40, 60)
        self._idle = chance.sample(_RESIDENTS, 2)
        self._guests = 0
        for name in _RESIDENTS:
            travel(subject, name, *self._arriving(self._tick))
            if chance.random() < 0.5:
                travel(subject, name, self._kind._replace(start=self._tick + 150), range(1))
            if chance.random() < 0.3:
                subject.prune(name, keep_last=2, keep_every=chance.choice([None, 3]), drop=True)

    def job(self, kind: str, *, arriving: bool) -> _Job:
        """Jobs that arrive end, with deep chains, at the tick from which those that leave start with whole pages."""
        subject = self._subject
        match kind:
            case "gc" | "compact":
                return _Job(lambda progress: subject.gc(compact=kind == "compact", progress=progress), 4, collects=True)
            case "copy out":
                return _Job(self._copy_out, 1)
            case "save":
                return _Job(partial(self._save, self._idle.pop(), *self._road(arriving, self._tick)), 1)
        self._guests += 1
        name, scratch = f"guest {self._guests}", Subject(Site("memory://"), Counter(), subject.first_state)
        self._stack.callback(scratch.close)
        # Half of the guests meet where the store has no pages yet.
        travel(scratch, name, *self._road(arriving, self._tick + self._tick % 2 * 70))
        if kind == "copy in":
            return _Job(partial(self._copy_in, scratch, name), 1)
        return _Job(partial(self._unpack, scratch, name), 2)

    def _road(self, arriving: bool, tick: int) -> tuple[Course, range]:
        if arriving:
            return self._arriving(tick)
        start, stride = tick - self._chance.randrange(4), self._chance.randint(1, 3)
        return self._kind._replace(start=start, stride=stride), range(self._chance.randint(4, 11))

    def _arriving(self, tick: int) -> tuple[Course, range]:
        stride, steps = self._chance.randint(1, 3), self._chance.randint(3, 10)
        return self._kind._replace(start=tick - stride * steps, stride=stride), range(steps + 1)

    def _save(self, name: str, course: Course, steps: range, progress: Progress) -> None:
        """A save reports no progress, so the moment between its pages and its commit stands in for that."""
        for step in steps:
            meanwhile = partial(progress, "saving", step, len(steps))
            self._subject.commit(name, [following(course, step)], journaled=False, meanwhile=meanwhile)

    def _copy_in(self, scratch: Subject, name: str, progress: Progress) -> None:
        scratch.store.copy_to(self._subject.other, progress=progress)
        self._subject.receive(name, scratch.models[name])

    def _unpack(self, scratch: Subject, name: str, progress: Progress) -> None:
        with tempfile.TemporaryDirectory() as folder:
            scratch.store.pack(name, f"{folder}/run")
            self._subject.other.unpack(f"{folder}/run", progress=progress)
        self._subject.receive(name, scratch.models[name])

    def _copy_out(self, progress: Progress) -> None:
        known = {name: self._subject.models[name] for name in _RESIDENTS}
        with Site("memory://").open() as target:
            self._subject.other.copy_to(target, _RESIDENTS, progress=progress)
            require_sound(target)
            for name, model in known.items():
                for commit in model.checkpoints:
                    check_checkpoint(target.run(name).checkpoint(commit.step), commit)


JOBS = ("save", "copy in", "unpack", "copy out", "compact", "gc")
# A local store's collectors take turns, so one inside another would wait for itself.
PAIRS = [(outer, inner) for outer in JOBS for inner in JOBS[:-1] if not (outer in JOBS[-2:] and inner == "compact")]


def overlap(subject: Subject, chance: Random, pair: tuple[str, str] | None = None) -> None:
    """Run one job from start to end in the middle of another, at a moment that the other's progress reports fix."""
    outer_kind, inner_kind = pair or chance.choice(PAIRS)
    before = set(subject.models)
    with ExitStack() as stack:
        stack.enter_context(commits_in_one_batch(chance.random() < 0.7))
        meeting = _Meeting(subject, chance, stack)
        outer = meeting.job(outer_kind, arriving=chance.random() < 0.2)
        waiting = [meeting.job(inner_kind, arriving=chance.random() < (0.2 if outer.collects else 0.8))]
        phases: set[str] = set()
        phases_to_pass = chance.randrange(outer.phases)

        def meanwhile(phase: str, done: int, total: int | None) -> None:
            phases.add(phase)
            if waiting and len(phases) > phases_to_pass:
                waiting.pop().run(no_progress)
                subject.counts["overlaps"] += 1

        try:
            outer.run(meanwhile)
            for job in waiting:
                job.run(no_progress)
            subject.check()
        except Exception as error:
            error.add_note(f"with {inner_kind!r} during {outer_kind!r}")
            raise
    for name in sorted(subject.models.keys() - before - {chance.choice(_RESIDENTS)}):
        subject.delete(name)


def run_repeats(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    """Each kind of course in turn, in a store of its own, and now and then a long one."""
    counts, kinds = Counter[str](), Random(seed).sample(KINDS, len(KINDS))
    for number in range(count):
        chance = Random(f"{seed}-{number}")
        course = kinds[number % len(kinds)]._replace(stride=chance.choice([1, 1, 2, 3]))
        saves = _LONG_ENOUGH_TO_SKIP_256 if number % 41 == 40 else chance.choice([20, 20, 36])
        with closing(Subject(new_site(), counts, dict)) as subject:
            try:
                repeat_itself(subject, "a", course, chance, saves)
                counts += check_verdicts_after_damage(subject.site, subject.store, chance)
                subject.finish()
            except Exception as error:
                error.add_note(f"in round {number}, on {course}")
                raise
    return counts


def run_overlaps(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    """Each pair of jobs in turn, in a store of its own."""
    counts, pairs = Counter[str](), Random(seed).sample(PAIRS, len(PAIRS))
    for number in range(count):
        with closing(Subject(new_site(), counts, dict)) as subject:
            try:
                overlap(subject, Random(f"{seed}-{number}"), pairs[number % len(pairs)])
                subject.finish()
            except Exception as error:
                error.add_note(f"in round {number}")
                raise
    return counts
