"""Commits whose whole content follows from their step and their course, so that any process can check any run."""

from collections.abc import Callable
from functools import lru_cache, reduce
from random import Random

from pagestore import Checkpoint, NotFoundError, Run
from tools.stress.courses import Course
from tools.stress.model import require_equal
from tools.stress.states import Event, apply, fingerprint, following, state_at

Itinerary = Callable[[int], tuple[Course, int]]  # from a step to its course, and how far along that it is

_STEPS_PER_COURSE = 36
_STEPS_PER_TRIP = 5


def itinerary(seed: object) -> Itinerary:
    """One course after another, each long enough for deep chains and skip-backs."""

    def place_at(step: int) -> tuple[Course, int]:
        leg, along = divmod(step, _STEPS_PER_COURSE)
        return Course.chosen(Random(f"{seed}-{leg}")), along

    return place_at


def crossings(seed: object) -> Itinerary:
    """Short trips in two stretches by turns. Each starts with whole pages, which other runs have as deep deltas."""

    def place_at(step: int) -> tuple[Course, int]:
        leg, along = divmod(step, _STEPS_PER_TRIP)
        chance = Random(f"{seed}-{leg}")
        start, stride = leg % 2 * 150 + chance.randrange(16), chance.choice([2, 3, 5])
        return Course("alone", "queue", start=start, stride=stride), along

    return place_at


def commit_step(run: Run, place_at: Itinerary | None = None) -> int:
    """Commit the next step, with every part that a commit can have. Its `meta` tells a reader what course it is on."""
    with run.commit() as commit:
        events = [following(*place_at(commit.step))] if place_at else []
        commit.save(reduce(apply, events, state_at(commit.step)), meta={"events": events})
        commit.append(commit.step)
        commit.decide(commit.step, -commit.step)
        commit.emit(commit.step)
        commit.retain("cold", _cold(commit.step))
    return commit.step


def prune_somehow(run: Run, chance: Random) -> list[int]:
    """Gaps between the kept steps leave bases for compaction to do away with. Returns the steps that it released."""
    every = chance.choice([None, None, 2, 5])
    return run.prune(keep_last=chance.randint(1, 4), keep_every=every, drop_journal=chance.random() < 0.5).released


def undo_prune(run: Run, released: list[int]) -> bool:
    """It races with the collectors. Either it is refused, or all that the prune released is back and right."""
    try:
        restored = run.store.undo(run.name)
    except NotFoundError:
        return False
    require_equal("the name of the restored run", restored.name, run.name)
    run.refresh()
    for step in released:
        check_step(run.checkpoint(step))
    return True


def check_step(checkpoint: Checkpoint) -> None:
    step = checkpoint.step
    expected = _expected(step, tuple(checkpoint.meta["events"]))
    require_equal(f"the state of {checkpoint}", fingerprint(checkpoint.load()), expected)
    require_equal(f"the archive of {checkpoint}", checkpoint.archives["cold"].load(), _cold(step))
    decisions = checkpoint.decisions
    require_equal(f"the decisions of {checkpoint}", (len(decisions), decisions[step]), (step + 1, -step))


@lru_cache(4096)
def _expected(step: int, events: tuple[Event, ...]) -> str:
    return fingerprint(reduce(apply, events, state_at(step)))


def check_steps(run: Run, checked: set[str] | None = None) -> None:
    """Every kept checkpoint is right, and the last commit is there as a whole.

    `checked` collects ids, so that a checkpoint that several runs have is loaded once. That suits only a local store,
    where all runs read the same forms.
    """
    checked = set() if checked is None else checked
    checkpoints = run.checkpoints()
    require_equal(f"the newest checkpoint of {run}", checkpoints[-1].step if checkpoints else None, run.step)
    for checkpoint in checkpoints:
        if checkpoint.id not in checked:
            check_step(checkpoint)
            checked.add(checkpoint.id)
    if checkpoints:
        events = [entry.event for entry in run.journal() if entry.step > checkpoints[0].step]
        require_equal(f"the journal of {run}", events, list(range(checkpoints[0].step + 1, checkpoints[-1].step + 1)))
        pending = [effect.effect for effect in run.outbox.pending()]  # They are delivered oldest first.
        require_equal(f"the outbox of {run}", pending, list(range(run.step + 1 - len(pending), run.step + 1)))


def _cold(step: int) -> list[int]:
    return [*range(900), step // 3 % 4]
