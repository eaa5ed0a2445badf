"""A copy carries acknowledgements over only for the effects that both stores have."""

import pytest

import pagestore


def emit(store, *effects):
    run = store.run("r")
    for effect in effects:
        with run.commit() as commit:
            commit.save(effect)
            commit.emit(effect)


def deliver(store):
    sent = []
    store.run("r").outbox.deliver(lambda effect: sent.append(effect.effect))
    return sent


@pytest.mark.parametrize("into_the_rewound", [False, True])
def test_two_copies_that_went_different_ways_and_were_joined_by_a_rewind(store, into_the_rewound):
    other = pagestore.open("memory://")
    emit(store, "common")
    deliver(store)
    store.copy_to(other)
    emit(store, "a1", "a2", "a3", "a4")
    deliver(store)
    emit(other, "b1", "b2")
    store.run("r").rewind(0)
    source, target = (other, store) if into_the_rewound else (store, other)
    source.copy_to(target)
    emit(target, "new1", "new2", "new3")
    assert deliver(target) == ["b1", "b2", "new1", "new2", "new3"]


def test_what_was_delivered_from_either_store_is_not_delivered_again(store):
    source = pagestore.open("memory://")
    emit(source, 1, 2)
    source.copy_to(store)
    assert deliver(store) == [1, 2]
    emit(source, 3, 4)
    source.run("r").outbox.acknowledge(source.run("r").outbox.pending()[2].delivery_id)
    source.copy_to(store)
    assert deliver(store) == [4]
