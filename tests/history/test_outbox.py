import pytest

from pagestore.run import view_of


def emit(run, *effects, step=None):
    with run.commit(step) as commit:
        return [commit.emit(effect) for effect in effects]


def pending(run):
    return [effect.effect for effect in run.outbox.pending()]


def test_delivery_is_at_least_once_and_never_conflicts_with_the_writer(store):
    run = store.run("a")
    ids = emit(run, "a", "a") + emit(run, "a", "b", step=0)
    assert len(set(ids)) == 4
    sent = []

    def send(effect):
        sent.append(effect.delivery_id)
        if len(sent) == 2:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        store.run("a").outbox.deliver(send)
    run.save(0)
    assert store.run("a").outbox.deliver(send) == 3
    assert (sent, pending(run)) == ([ids[0], ids[1], *ids[1:]], [])


def test_pruning_keeps_every_effect_that_is_not_acknowledged(store):
    run = store.run("a")
    ids = [emit(run, step)[0] for step in range(20)]
    run.save(0)
    run.outbox.acknowledge(*ids[:5], *ids[6:18], "unknown")
    run.prune(keep_last=1, drop_journal=True)
    store.gc()
    assert pending(run) == [5, 18, 19]
    assert view_of(run).timeline.effects.start == 5


def test_forks_and_rewinds(store):
    run = store.run("a")
    run.save(0)
    (same,), (other,) = emit(run, "same"), emit(run, "old branch")
    assert pending(run.fork("b")) == []
    run.outbox.acknowledge(other)
    run.rewind(0)
    assert pending(run) == []
    assert emit(run, "same") == [same]
    assert emit(run, "new branch") != [other]
    assert pending(run) == ["same", "new branch"]
    run.outbox.deliver(lambda effect: None)
    store.delete_run("a")
    emit(store.run("a"), "a new run")
    assert pending(store.run("a")) == ["a new run"]
