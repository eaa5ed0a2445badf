"""Compares a model's straight run with resumed ones, and names the likely cause of a difference."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagestore.checking.trial import STRAIGHT, ModelUnderTrial, TrialOutcome, Trials
from pagestore.checkpoint import compare
from pagestore.errors import UsageError
from pagestore.inspect.difference import Difference
from pagestore.store import open as open_store
from pagestore.values.paths import show_path

_DIFFERENCES_SHOWN = 10
_STRAIGHT_SEED = 1


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. It is true if the model resumed exactly, and prints as an explanation.

    Attributes:
        ok: Whether every resumed run equalled the straight one. If so, the other attributes are empty.
        step: The first step at which one differed.
        differences: Up to ten differences at that step. In each, `before` is the straight run's value.
        cause: The likely cause, and what to do about it.
        resumed_at: The step from which that run had been resumed.
    """

    ok: bool
    step: int | None = None
    differences: Sequence[Difference] = ()
    cause: str = ""
    resumed_at: int | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return "the resumed runs equal the straight one"
        lines = [f"resumed at step {self.resumed_at}, the run differs from the straight one at step {self.step}"]
        return "\n".join([*lines, *(f"  {each}" for each in self.differences), f"likely cause: {self.cause}"])


def check(init: Callable[[], Any], step: Callable[[Any], Any], steps: int = 5) -> CheckReport:
    """Find out whether a model resumes exactly.

    It runs the model straight, and again from a save in a new process, twice, and compares every step. Nothing runs
    in this process, and nothing is left on disk.

    Args:
        init: Returns the first state.
        step: `step(state)` returns the next state, or changes it in place and returns None.
        steps: How far to run. Give enough for every part of the model to act.

    Returns:
        A `CheckReport`, which is true if the model resumed exactly, and otherwise says where and why it did not.

    Raises:
        UsageError: The model fails, or cannot be saved, even when it runs straight.
    """
    if not (callable(init) and callable(step)):
        raise UsageError("check takes two functions, init and step; pass them without calling")
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 2:
        raise UsageError(f"check needs at least 2 steps, one before the save and one after it, not {steps!r}")
    with tempfile.TemporaryDirectory(prefix="pagestore-check-") as folder:
        trials = Trials(Path(folder), ModelUnderTrial(init, step, steps))
        straight = trials.run(STRAIGHT, _STRAIGHT_SEED)
        if straight.failure:
            raise UsageError(f"even run straight, the model fails at step {straight.failure[0]}:\n{straight.details}")
        # Two points and two hash seeds, since a loss may show only in some phases, and two orders may agree by chance.
        for hash_seed, resume_at in enumerate((1, max(steps // 2, 1)), _STRAIGHT_SEED + 1):
            report, resumed = _compared(trials, straight, hash_seed, resume_at)
            if not report.ok:
                return replace(report, cause=report.cause or _cause(trials, straight, resumed, report))
    return CheckReport(True)


def _compared(
    trials: Trials, straight: TrialOutcome, hash_seed: int, resume_at: int
) -> tuple[CheckReport, TrialOutcome]:
    """Run one resumed trial, and compare each of its steps with the straight run's."""
    name = f"resumed-{hash_seed}"
    resumed = trials.run(name, hash_seed, resume_at)
    lost = _lost_in_the_save(straight, resumed, resume_at)
    with open_store(trials.location, readonly=True) as store:
        for step in sorted(resumed.contents.keys() - {resume_at}):
            found = compare(*(store.run(run).checkpoint(step) for run in (STRAIGHT, name)), limit=_DIFFERENCES_SHOWN)
            was, now = straight.contents[step].values, resumed.contents[step].values
            # What a hook drops and the next step makes again as it was, such as an index, is no loss.
            found = found or [
                Difference(path, "changed", text, now[path])
                for path, text in was.items()
                if now.get(path, text) != text and (path in lost or path[:-1] in lost)
            ]
            if found:
                return CheckReport(False, step, found[:_DIFFERENCES_SHOWN], resumed_at=resume_at), resumed
    if resumed.failure is None:
        return CheckReport(True), resumed
    at, error = resumed.failure
    why = f"the resumed run raised {error}"
    report = CheckReport(False, at, cause=why, resumed_at=resume_at)
    if at > resume_at:
        report = replace(report, cause=f"{_cause(trials, straight, resumed, report)}; {why}")
    return report, resumed


def _lost_in_the_save(straight: TrialOutcome, resumed: TrialOutcome, step: int) -> dict[Any, str]:
    """The paths that a load did not give back as they were, each with the class whose hooks are responsible."""
    if step not in resumed.contents:
        return {}
    was, now = straight.contents[step], resumed.contents[step]
    changed = (path for path, text in was.values.items() if now.values.get(path) != text)
    return {path: owner for path in changed if (owner := was.hook_above(path))}


def _cause(trials: Trials, straight: TrialOutcome, resumed: TrialOutcome, report: CheckReport) -> str:
    """The likeliest cause of a difference. It may run one more trial, to see whether the hash seed matters."""
    resume_at = report.resumed_at or 0
    sets = ", ".join(map(show_path, straight.contents[resume_at].sets[:3]))
    if lost := _lost_in_the_save(straight, resumed, resume_at):
        path = next((each.path for each in report.differences if each.path in lost), next(iter(lost)))
        return (
            f"{lost[path]} saves itself through its own hooks, which lose {show_path(path)}. Say how to save it with "
            "pagestore.register, or record the run with Driver(observe=)"
        )
    if report.differences and _compared(trials, straight, _STRAIGHT_SEED, resume_at)[0].ok:
        return (
            f"the order of a set{f' (such as {sets})' * bool(sets)}, or a hash() of text, which differs from one "
            "process to the next. Loop over sorted(...), or use a dict"
        )
    if straight.changed_globals:
        return (
            f"a global changes during the run, and is not in the state: {', '.join(straight.changed_globals[:5])}. "
            "Move it into the state, or make it an attribute of one of your classes"
        )
    if sets:
        return f"the order of a set (such as {sets}), which a load does not keep. Loop over sorted(...), or use a dict"
    return "something outside the state, such as the clock, a file, id(), a library's global or an unseeded generator"
