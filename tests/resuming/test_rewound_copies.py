"""A copy that was only rewound has not diverged, whatever the other has pruned."""

import pytest

import pagestore


def go_on(store, until, mark=0):
    run = store.run("r")
    for step in range((run.step or 0) + 1, until + 1):
        run.save((step, mark), step)
    return run


@pytest.fixture
def stores(local_store):
    other = pagestore.open("memory://")
    go_on(local_store, 5)
    local_store.copy_to(other)
    go_on(other, 8).prune(keep_last=1)
    return local_store, other


def test_each_can_be_copied_to_the_other(stores):
    rewound, ahead = stores
    go_on(rewound, 7, mark=1).rewind(3)
    rewound.copy_to(ahead)
    ahead.copy_to(rewound)
    for store in stores:
        assert [checkpoint.step for checkpoint in store.run("r").checkpoints()] == [1, 2, 3, 8]


@pytest.mark.parametrize("first_rewind", [2, 5])
def test_one_that_keeps_a_step_of_its_own_has_diverged(stores, first_rewind):
    rewound, ahead = stores
    rewound.run("r").rewind(first_rewind)
    go_on(rewound, 7, mark=1).rewind(first_rewind + 1)
    for source, target in (rewound, ahead), (ahead, rewound):
        with pytest.raises(pagestore.ConflictError, match="diverged"):
            source.copy_to(target)
