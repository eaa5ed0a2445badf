"""Each mistake with each thing that can follow it, against the model of `undo` and of standing policies."""

from random import Random

import pytest

from tools.stress.model import Rules
from tools.stress.regrets import MISTAKES, regret, restore_from_a_backup


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize(
    ("backend", "sequel", "outcome"),
    [
        ("memory", "dry gc", "undos in place"),
        ("fake-s3", "commit", "undos under a new name"),
        ("lmdb", "another's policy", "undos in place"),
        ("memory", "gc", "undos refused"),
    ],
)
def test_a_mistake_can_be_undone_once_until_someone_collects(subject, mistake, sequel, outcome):
    regret(subject, "a", Random(0), (mistake, sequel))
    assert subject.counts[outcome]
    assert subject.counts["undos refused"] == (2 if sequel == "gc" else 1)


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize(("policy", "kept"), [(None, 4), (Rules(keep_last=9), 1)])
def test_a_backup_brings_pruned_checkpoints_back_unless_a_policy_stands(subject, policy, kept):
    for seed in range(4):
        subject.commit("a", [("poke", seed)], journaled=False)
    subject.set_policy("a", policy)
    restore_from_a_backup(subject, "a", Rules(keep_last=1), collect=True)
    assert len(subject.store.run("a").checkpoints()) == kept
