"""Commits whose whole content follows from their step, so that any process can check any run."""

from pagestore import Checkpoint, Run
from tools.stress.model import require_equal
from tools.stress.states import fingerprint, state_at


def commit_step(run: Run, author: object = None) -> int:
    """Commit the next step, with every part that a commit can have."""
    with run.commit() as commit:
        commit.save(state_at(commit.step), meta={"author": author})
        commit.append(commit.step)
        commit.decide(commit.step, -commit.step)
        commit.emit(commit.step)
        commit.retain("cold", _cold(commit.step))
    return commit.step


def check_step(checkpoint: Checkpoint) -> None:
    step = checkpoint.step
    require_equal(f"the state of {checkpoint}", fingerprint(checkpoint.load()), fingerprint(state_at(step)))
    require_equal(f"the archive of {checkpoint}", checkpoint.archives["cold"].load(), _cold(step))
    decisions = checkpoint.decisions
    require_equal(f"the decisions of {checkpoint}", (len(decisions), decisions[step]), (step + 1, -step))


def check_steps(run: Run) -> None:
    """Every kept checkpoint is right, and the last commit is there as a whole."""
    checkpoints = run.checkpoints()
    require_equal(f"the newest checkpoint of {run}", checkpoints[-1].step if checkpoints else None, run.step)
    for checkpoint in checkpoints:
        check_step(checkpoint)
    if checkpoints:
        events = [entry.event for entry in run.journal() if entry.step > checkpoints[0].step]
        require_equal(f"the journal of {run}", events, list(range(checkpoints[0].step + 1, checkpoints[-1].step + 1)))
        pending = [effect.effect for effect in run.outbox.pending()]  # They are delivered oldest first.
        require_equal(f"the outbox of {run}", pending, list(range(run.step + 1 - len(pending), run.step + 1)))


def _cold(step: int) -> list[int]:
    return [*range(900), step // 3 % 4]
