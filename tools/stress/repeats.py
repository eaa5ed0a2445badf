"""A run whose parts repeat each other is saved, thinned, compacted and damaged.

The model test has this as a rule. The scenario runs it alone, on states that have no other parts, which is faster.
"""

from collections import Counter
from contextlib import closing
from random import Random

from tools.stress.courses import KINDS, Course
from tools.stress.model import Rules
from tools.stress.sites import NewSite, commits_in_one_batch
from tools.stress.states import following
from tools.stress.subject import Subject
from tools.stress.verdicts import check_verdicts_after_damage

_LONG_ENOUGH_TO_SKIP_256 = 290


def travel(subject: Subject, name: str, course: Course, steps: range) -> None:
    for step in steps:
        subject.commit(name, [following(course, step)], journaled=False)


def repeat_itself(subject: Subject, name: str, course: Course, chance: Random, saves: int = 20) -> None:
    """Follow a course, thin it out so that compaction has bases to do away with, and go on from what that leaves."""
    with commits_in_one_batch(chance.random() < 0.7):
        travel(subject, name, course, range(saves))
        subject.check_forms()
        subject.prune(name, Rules(chance.randint(1, 2), chance.choice([2, 3, 5, 7]), drop_journal=True))
        subject.collect(compact=True, elsewhere=True)
        travel(subject, name, course, range(saves, saves + 4))
    subject.counts["courses"] += 1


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
