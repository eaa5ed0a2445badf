"""Saves, copies, unpacks and collections in the middle of each other, on runs that pass through the same states.

The model test has this as a rule. The scenario runs it alone, on states that have no other parts, which is faster.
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
from tools.stress.model import Rules, check_checkpoint, check_run
from tools.stress.repeats import travel
from tools.stress.sites import NewSite, Site, commits_in_one_batch, require_sound
from tools.stress.states import following
from tools.stress.subject import Subject

_RESIDENTS = ("first", "second")
_KINDS = [kind for kind in KINDS if kind.array in ("field", "queue")]

OTHER_ARRAYS = (None, None, "tide", None, "town")
"""What an overlap may have in place of a field or a queue, which have the deepest chains and so are used most."""


class _Job(NamedTuple):
    run: Callable[[Progress], None]
    phases: int  # how many it is likely to report
    collects: bool = False


class _Meeting:
    """Two runs that have reached one tick by different roads, and jobs whose states cross those roads."""

    def __init__(self, subject: Subject, chance: Random, stack: ExitStack, array: str | None) -> None:
        self._subject, self._chance, self._stack = subject, chance, stack
        self._kind = chance.choice([chance.choice(_KINDS), Course("alone", "field"), *[Course("alone", "queue")] * 3])
        self._kind = self._kind._replace(array=array or self._kind.array)
        self._tick = chance.randrange(50, 70)
        self._guests_tick = self._tick + chance.choice([0, 70, 70])  # Mostly where the store has no pages yet.
        # No stride divides another, or one road would be part of the other.
        self._strides = dict(zip(_RESIDENTS, chance.sample([2, 3, 5], 2), strict=True))
        self._idle = chance.sample(_RESIDENTS, 2)
        self._guests = 0
        for name, stride in self._strides.items():
            travel(subject, name, *self._arriving(self._tick, stride))
            if chance.random() < 0.8:  # After a leap, its next pages are whole.
                travel(subject, name, self._kind._replace(start=self._tick + 150), range(1))
            if chance.random() < (0.8 if self._kind.array == "field" else 0.3):
                subject.prune(name, Rules(2, chance.choice([None, 3]), drop_journal=True))

    def job(self, kind: str, *, arriving: bool) -> _Job:
        """Jobs that arrive end, with deep chains, at the tick from which those that leave start with whole pages."""
        subject = self._subject
        match kind:
            case "gc" | "compact":
                return _Job(lambda progress: subject.gc(compact=kind == "compact", progress=progress), 3, collects=True)
            case "copy out":
                return _Job(self._copy_out, 1)
            case "save":
                name = self._idle.pop()
                (stride,) = (stride for other, stride in self._strides.items() if other != name)
                on_the_others_road = self._tick - stride * self._chance.randint(1, 2)
                tick = self._chance.choice([on_the_others_road, self._guests_tick if arriving else on_the_others_road])
                return _Job(partial(self._save, name, *self._road(arriving, tick)), 1)
        self._guests += 1
        name, scratch = f"guest {self._guests}", Subject(Site("memory://"), Counter(), subject.first_state)
        self._stack.callback(scratch.close)
        if name in subject.models:  # An undo has brought it back.
            subject.delete(name)
        travel(scratch, name, *self._road(arriving, self._guests_tick))
        if kind == "copy in":
            return _Job(partial(self._copy_in, scratch, name), 1)
        return _Job(partial(self._unpack, scratch, name), 2)

    def _road(self, arriving: bool, tick: int) -> tuple[Course, range]:
        stride = self._chance.randint(1, 3)
        if arriving:
            return self._arriving(tick, stride)
        return self._kind._replace(start=tick, stride=stride), range(self._chance.randint(4, 11))

    def _arriving(self, tick: int, stride: int) -> tuple[Course, range]:
        steps = self._chance.randint(3, 10)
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
                    if commit.step not in self._subject.models[name].released:  # by its policy, meanwhile
                        check_checkpoint(target.run(name).checkpoint(commit.step), commit)


JOBS = ("save", "copy in", "unpack", "copy out", "compact", "gc")
# A local store's collectors take turns, so one inside another would wait for itself.
PAIRS = [(outer, inner) for outer in JOBS for inner in JOBS[:-1] if not (outer in JOBS[-2:] and inner == "compact")]
# In these, both jobs choose forms for the same pages.
PAIRS += [("compact", "save"), ("compact", "copy in"), ("copy in", "copy in")] * 4


def overlap(subject: Subject, chance: Random, pair: tuple[str, str] | None = None, array: str | None = None) -> None:
    """Run jobs from start to end in the middle of another, at moments that its progress reports fix."""
    outer_kind, inner_kind = pair or chance.choice(PAIRS)
    before = set(subject.models)
    with ExitStack() as stack:
        stack.enter_context(commits_in_one_batch(chance.random() < 0.7))
        meeting = _Meeting(subject, chance, stack, array)
        outer = meeting.job(outer_kind, arriving=chance.random() < 0.2)
        waiting = [
            meeting.job(inner_kind, arriving=chance.random() < (0.1 if outer.collects else 0.8))
            for _ in range(2 if outer.collects else 1)
        ]
        phases: set[str] = set()
        phases_to_pass = max(chance.randrange(outer.phases) for _ in range(2))  # Late is riskier.

        def meanwhile(phase: str, done: int, total: int | None) -> None:
            phases.add(phase)
            while waiting and len(phases) > phases_to_pass and chance.random() < 0.8:
                waiting.pop().run(no_progress)
                subject.counts["overlaps"] += 1

        try:
            outer.run(meanwhile)
            for job in waiting:
                job.run(no_progress)
            subject.check_forms()
            for name in sorted({*_RESIDENTS, *subject.models.keys() - before}):
                check_run(subject.run(name), subject.models[name])
        except Exception as error:
            error.add_note(f"with {inner_kind!r} during {outer_kind!r}")
            raise
    for name in sorted(subject.models.keys() - before - {chance.choice(_RESIDENTS)}):
        subject.delete(name)


def run_overlaps(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    """Each pair of jobs in turn, in a store of its own."""
    counts, pairs = Counter[str](), Random(seed).sample(PAIRS, len(PAIRS))
    for number in range(count):
        with closing(Subject(new_site(), counts, dict)) as subject:
            try:
                array = OTHER_ARRAYS[(number + number // len(pairs)) % len(OTHER_ARRAYS)]
                overlap(subject, Random(f"{seed}-{number}"), pairs[number % len(pairs)], array)
                subject.finish()
            except Exception as error:
                error.add_note(f"in round {number}")
                raise
    return counts
