"""Mistakes, and the two ways back from them: `undo`, and a copy from a backup."""

from random import Random

from tools.stress.model import Rules, check_run, require_equal
from tools.stress.sites import Site
from tools.stress.subject import Subject

MISTAKES = ("prune", "rewind", "delete", "overwrite")
SEQUELS = ("nothing", "commit", "own policy", "another's policy", "dry gc", "gc")

_SAVES_UNDER_A_POLICY = 8


def regret(subject: Subject, name: str, chance: Random, case: tuple[str, str] | None = None) -> None:
    """Make a mistake, let something follow it, and undo it twice. The model knows what each undo must do."""
    mistake, sequel = case or (chance.choice(MISTAKES), chance.choice(SEQUELS))
    for _ in range(3):
        subject.commit(name, [("poke", chance.randrange(50))], effects=1)
    if mistake == "prune":
        subject.prune(name, Rules(1, drop_journal=chance.random() < 0.5))
    elif mistake == "rewind":
        subject.rewind(name, subject.restorable_step(name, chance.randint(1, 4)))
    else:
        subject.delete(name, by_overwriting=mistake == "overwrite")
    match sequel:
        case "commit":
            subject.commit(name, [("poke", 50)], effects=1)
        case "own policy":
            _make_garbage_under_a_policy(subject, name, chance)
        case "another's policy":
            _make_garbage_under_a_policy(subject, "busy", chance)
        case "dry gc":
            subject.store.gc(dry_run=True)
        case "gc":
            subject.gc(compact=False)
    subject.undo(name)
    subject.undo(name)
    if name not in subject.models:
        subject.commit(name, [])


def _make_garbage_under_a_policy(subject: Subject, name: str, chance: Random) -> None:
    """Enough of it for the saves to collect by themselves."""
    subject.commit(name, [("count", 0)])
    subject.set_policy(name, Rules(1, drop_journal=True))
    for _ in range(_SAVES_UNDER_A_POLICY):
        subject.commit(name, [("scramble", chance.getrandbits(32))])
    model = subject.models[name]
    assert model.checkpoints[-2:-1] != [model.commits[-2]], f"the policy of {name!r} has not pruned"


def restore_from_a_backup(subject: Subject, name: str, rules: Rules, *, collect: bool) -> None:
    """A copy brings back what was pruned, unless a standing policy says that it is not wanted."""
    before = subject.models[name]
    with Site("memory://").open() as backup:
        subject.store.copy_to(backup, [name])
        require_equal("the policy of the backup", backup.run(name).retention, None)
        subject.prune(name, rules)
        if collect:
            subject.gc(compact=True)
        backup.copy_to(subject.other, [name])
    if before.policy is None:
        subject.models[name] = before.changed()
    subject.handles.pop(name, None)
    check_run(subject.run(name), subject.models[name])
    subject.counts["restores from a backup"] += 1
