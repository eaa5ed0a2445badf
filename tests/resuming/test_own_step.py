"""A state comes only with its own step."""

import pytest
from msgspec.structs import replace

from pagestore import ConflictError, NotFoundError, ReplayError, UsageError, exchange
from pagestore.engines import Driver
from pagestore.run import open_run_of


def crashed_at_13(store, event=lambda step: step):
    run = store.run("r")
    run.resume(lambda: 0)
    for step in range(1, 14):
        with run.commit(step) as commit:
            commit.append(event(step))
            commit.emit(step)
            if step % 10 == 0:
                commit.save(step)
    return store.run("r")


def test_a_job_sees_the_run_as_it_did_the_first_time(store):
    run = crashed_at_13(store)
    assert run.resume(pytest.fail) == (10, 10)
    assert (run.step, len(list(run.journal()))) == (10, 10)
    for step in range(11, 16):
        with run.commit() as commit:
            commit.append(step)
            commit.emit(step)
            commit.save(step)
    assert [entry.event for entry in run.journal()] == [effect.effect for effect in run.outbox.pending()]
    assert [run.load(step) for step in range(10, 16)] == [*range(10, 16)]
    assert store.verify().ok


def test_a_job_that_goes_another_way_is_told(local_store):
    run = crashed_at_13(local_store)
    run.resume(pytest.fail)
    with pytest.raises(ReplayError, match="its event 'other' at step 11 was 11"):
        run.append("other", 11)
    run.rewind(10)
    run.append("other", 11)
    assert [entry.event for entry in run.journal(11)] == ["other"]


def test_no_fork_or_rewind_at_a_step_that_was_not_saved(local_store):
    run = local_store.run("r")
    for step in 10, 20:
        run.save(step, step)
    for call in (lambda: run.fork("f", 15), lambda: run.rewind(15)):
        with pytest.raises(NotFoundError, match="step 15 has no checkpoint"):
            call()


def test_a_time_means_its_own_step_or_none(local_store):
    run = local_store.run("r")
    for step in range(10):
        run.save(step, time=step * 0.1)
    assert (run.load(time=0.3), run.load(time=0.35), run.fork("f", time=0.3).step) == (3, 3, 3)
    run.prune(keep_every=5)
    for call in (lambda: run.load(time=0.7), lambda: run.fork("g", time=0.7)):
        with pytest.raises(NotFoundError, match="was pruned"):
            call()


def test_the_driver_finds_a_time_among_steps_that_it_never_committed(local_store):
    driver = Driver(lambda: 0, lambda count, _: count + 1, time=lambda count: count * 0.1, every_steps=20)
    driver.record(run := local_store.run("r"), 40)
    assert [driver.load(run, time=time) for time in (0.3, 1.25, 2.0, 99)] == [3, 12, 20, 40]
    assert (driver.load(run, time=0), run.fork("f", time=2).step) == (0, 20)
    with pytest.raises(NotFoundError, match="between steps 1 and 20"):
        run.fork("g", time=1.25)


def test_a_fork_of_a_run_that_was_replaced_is_not_taken_for_a_new_one(local_store):
    def warm_up(value):
        run = local_store.run("warm", overwrite=True)
        run.save(value)
        return run

    warm_up(1).fork("member").save("result")
    assert warm_up(1).fork("member", 0, exist_ok=True).load() == "result"
    with pytest.raises(ConflictError, match="since been replaced"):
        warm_up(2).fork("member", 0, exist_ok=True)


def test_a_correction_can_be_undone(local_store, tmp_path):
    run = local_store.run("r")
    run.save({"n": 1})
    (tmp_path / "fix.toml").write_text("n = 5")
    exchange.edit(run, tmp_path / "fix.toml")
    assert run.resume(dict) == ({"n": 5}, 0)
    assert local_store.undo("r").resume(dict) == ({"n": 1}, 0)


def test_an_imported_state_takes_the_parameters_that_it_is_first_resumed_with(local_store):
    exchange.import_run(local_store.run("r"), {"x": 2.0})
    assert local_store.run("r").resume(pytest.fail, {"dt": 1}) == ({"x": 2.0}, 0)
    assert local_store.run("r").params == {"dt": 1}


def test_an_observed_run_keeps_its_journal(local_store):
    driver = Driver(lambda: [0], lambda s, c: [s[0] + c.input("i", int, 1)], observe=sum, every_steps=2)
    driver.record(run := local_store.run("r"), 6)
    for call in (run.prune, run.set_retention):
        with pytest.raises(UsageError, match="could never go on"):
            call(keep_last=1, drop_journal=True)
    assert driver.record(run, 8) == [8]


def test_a_fork_of_format_1_is_recognised_by_its_history(local_store):
    run = local_store.run("warm")
    run.resume(dict, {"seed": 0})
    fork = run.fork("member", params={"seed": 1})
    open_run_of(fork).rewrite(lambda timeline, _: replace(timeline, provenance=None))
    assert run.fork("member", params={"seed": 1}, exist_ok=True).origin == ("warm", 0)
    other = local_store.run("warm", overwrite=True)
    other.resume(list, {"seed": 0})
    with pytest.raises(ConflictError, match="since been replaced"):
        other.fork("member", params={"seed": 1}, exist_ok=True)
