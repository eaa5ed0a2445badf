import pytest

from pagestore import Environment, EnvironmentMismatchError, Plugin, UsageError
from tests.damage import delete_page

OLD = Environment("sim", "1.0", [Plugin("trade", "1", "abc", "v1"), Plugin("war", "2")])
NEW = Environment("sim", "2.0", [Plugin("trade", "1", "def", "v1")])


def test_another_environment_cannot_resume_replay_or_write(store):
    store.run("a", environment=OLD).resume(lambda: 0)
    run = store.run("a", environment=NEW)
    for call in (lambda: run.resume(int), lambda: run.load(apply=max), lambda: run.save(1), lambda: run.append(1)):
        with pytest.raises(EnvironmentMismatchError) as caught:
            call()
        for difference in ("was '1.0' and is '2.0'", "was 'abc' and is 'def'", "'war' was '2' and is absent"):
            assert difference in str(caught.value)
    with pytest.raises(EnvironmentMismatchError):
        store.run("a").resume(int)
    with pytest.raises(EnvironmentMismatchError):
        run.load()
    assert store.run("a").load() == 0
    assert store.run("a", environment=Environment("sim", "1.0", OLD.plugins[::-1])).resume(int) == (0, 0)


def test_a_migration_is_explicit_and_recorded(store):
    old = store.run("a", environment=OLD)
    old.save(1)
    old.append(2)
    run = store.run("a", environment=NEW)
    migrated = run.migrate(lambda total: {"total": total}, apply=lambda state, event: state + event)
    assert (migrated.environment, migrated.migrated_from, migrated.discontinuity) == (NEW, OLD, True)
    assert run.resume(pytest.fail) == ({"total": 3}, 1)
    assert migrated.corrected.load() == store.run("a", environment=OLD).load(1) == 3
    assert (run.checkpoint(0).environment, run.save({}).migrated_from) == (OLD, None)
    run.rewind(0)
    assert run.environment == OLD


def test_it_is_checked_without_reading_state(local_store):
    checkpoint = local_store.run("a", environment=OLD).save({"big": 1})
    delete_page(local_store, checkpoint.state_hash)
    local_store.run("a").checkpoint().check_environment(OLD)
    with pytest.raises(EnvironmentMismatchError):
        local_store.run("a").checkpoint().check_environment(NEW)


def test_declarations_are_checked():
    for declare in (lambda: Environment("sim", 1), lambda: Environment("sim", "1", [Plugin("a", "1")] * 2)):
        with pytest.raises(UsageError):
            declare()
