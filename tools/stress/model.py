"""A run as a plain list of commits, and the checks that a real run agrees with it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pagestore import Checkpoint, NotFoundError, ReplayError, Run
from tools.stress.states import Event, State, apply, fingerprint, unpickled


@dataclass(frozen=True)
class Committed:
    """One commit, and what the run held after it."""

    step: int
    events: tuple[Event, ...]
    position: int  # the journal's length
    decisions: dict[int, Any]
    archives: dict[str, Any]
    pickled_state: bytes
    fingerprint: str
    checkpoint: str | None  # its id, if the commit saved one
    unjournaled: bool  # whether the state changed without events


class Rules(NamedTuple):
    """Of a prune, or of a standing policy."""

    keep_last: int
    keep_every: int | None = None
    drop_journal: bool = False


@dataclass(frozen=True)
class Model:
    """Immutable, so a stale handle keeps the model that it knew."""

    commits: tuple[Committed, ...] = ()
    step: int | None = None
    released: frozenset[int] = frozenset()  # the steps of pruned checkpoints
    journal_start: int = 0
    pending: tuple[tuple[str, int, Any], ...] = ()
    policy: Rules | None = None
    epoch: object = field(default_factory=object)  # another one after each rewind
    revision: object = field(default_factory=object)  # another one after each change

    @property
    def checkpoints(self) -> list[Committed]:
        return [commit for commit in self.commits if commit.checkpoint and commit.step not in self.released]

    @property
    def position(self) -> int:
        return self.commits[-1].position if self.commits else 0

    def state(self) -> State:
        return unpickled(self.commits[-1].pickled_state)

    def journal(self) -> list[tuple[int, int, Event]]:
        return [
            (position, commit.step, event)
            for commit in self.commits
            for position, event in enumerate(commit.events, commit.position - len(commit.events))
            if position >= self.journal_start
        ]

    def changed(self, **fields: Any) -> "Model":
        return replace(self, revision=object(), **fields)

    def way_to(self, step: int) -> list[Committed]:
        """The last kept checkpoint at or before `step`, and the commits from there to the end of `step`."""
        base = next((commit for commit in reversed(self.checkpoints) if commit.step <= step), None)
        commits = [commit for commit in self.commits if commit.step <= step]
        return next((commits[at:] for at, commit in enumerate(commits) if commit is base), [])

    def promises(self, step: int) -> bool:
        """Whether the state at the end of `step` has to be restorable. Other steps may be refused."""
        way = self.way_to(step)
        if not way or any(commit.unjournaled for commit in way[1:]):
            return False
        if way[-1].position == way[0].position:
            return way[0].step == step or way[0] is self.checkpoints[-1]
        return way[0].position >= self.journal_start

    def through(self, step: int) -> "Model":
        commits = tuple(commit for commit in self.commits if commit.step <= step)
        return self.changed(
            commits=commits,
            step=step,
            released=frozenset(gone for gone in self.released if gone <= step),
            journal_start=min(self.journal_start, commits[-1].position),
            pending=tuple(effect for effect in self.pending if effect[1] <= step),
            epoch=object(),
        )

    def pruned(self, rules: Rules, tagged: set[str | None]) -> "Model":
        checkpoints, (keep_last, keep_every, drop_journal) = self.checkpoints, rules
        kept = checkpoints[-keep_last:] + [cp for cp in checkpoints if keep_every and cp.step % keep_every == 0]
        start = max(self.journal_start, min(cp.position for cp in kept)) if drop_journal else self.journal_start
        if start < self.position:  # The journal needs a checkpoint to start from.
            kept += [cp for cp in checkpoints if cp.position <= start][-1:] or checkpoints[:1]
        steps = {cp.step for cp in kept} | {cp.step for cp in checkpoints if cp.checkpoint in tagged}
        return self.changed(released=self.released | ({cp.step for cp in checkpoints} - steps), journal_start=start)


def require_equal(what: str, found: Any, expected: Any) -> None:
    assert found == expected, f"{what}: found {found!r:.600}, expected {expected!r:.600}"


def check_checkpoint(checkpoint: Checkpoint, commit: Committed) -> None:
    require_equal(f"the id of {checkpoint}", checkpoint.id, commit.checkpoint)
    require_equal(f"the state of {checkpoint}", fingerprint(checkpoint.load()), commit.fingerprint)
    require_equal(f"the decisions of {checkpoint}", list(checkpoint.decisions), list(commit.decisions))
    archives = {name: archive.load() for name, archive in checkpoint.archives.items()}
    require_equal(f"the archives of {checkpoint}", archives, commit.archives)


def check_replay(run: Run, model: Model, step: int) -> None:
    """The right state, or a refusal where the model promises none."""
    try:
        found = fingerprint(run.load(step, apply=apply))
    except (NotFoundError, ReplayError) as error:
        assert not model.promises(step), f"{run} refuses step {step}: {error}"
        return
    expected = [commit for commit in model.commits if commit.step <= step][-1]
    require_equal(f"the replay of {run} to step {step}", found, expected.fingerprint)


def history_checks(run: Run, model: Model) -> list[Callable[[], None]]:
    """Separate checks, because a stale handle may fail some with `NotFoundError` and must still pass the others."""
    decided = model.commits[-1].decisions

    def listing() -> None:
        require_equal(
            f"the list of {run}", [c.id for c in run.checkpoints()], [c.checkpoint for c in model.checkpoints]
        )

    def journal() -> None:
        require_equal(f"the journal of {run}", [(e.position, e.step, e.event) for e in run.journal()], model.journal())

        # Past a checkpoint that the kept journal follows, any range of steps is whole.
        for base in [commit for commit in model.checkpoints if commit.position >= model.journal_start][:1]:
            found = [(e.position, e.step, e.event) for e in run.journal(base.step + 1)]
            require_equal(f"the later journal of {run}", found, [e for e in model.journal() if e[1] > base.step])

    def decisions() -> None:
        require_equal(f"the decisions of {run}", list(run.decisions.items()), list(decided.items()))
        require_equal(f"undecided keys of {run}", [key for key in range(40) if key in run.decisions], sorted(decided))

    return [listing, journal, decisions]


def check_run(run: Run, model: Model, *, outbox: bool = True) -> None:
    require_equal(f"the step of {run}", run.step, model.step)
    policy = run.retention and Rules(*(getattr(run.retention, rule) for rule in Rules._fields))
    require_equal(f"the policy of {run}", policy, model.policy)
    for check in history_checks(run, model):
        check()
    for commit in model.checkpoints:
        check_checkpoint(run.checkpoint(commit.step), commit)
    for step in {commit.step for commit in model.commits[-12:]} | {model.step}:
        check_replay(run, model, step)
    if outbox:
        require_equal(f"the outbox of {run}", tuple(effect[:3] for effect in run.outbox.pending()), model.pending)
