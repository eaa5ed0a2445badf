"""Records that follow a checkpoint within its step, and events that are appended before they are applied."""

import itertools
import operator
import random

import pytest

from pagestore import ReplayError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class CrashError(Exception):
    pass


class Order:
    all = []  # noqa: RUF012
    count = 0


def events(run):
    return [entry.event for entry in run.journal()]


def crashed(launch, job, *arguments):
    with pytest.raises(CrashError):
        launch(job, *arguments)


@pytest.mark.parametrize("is_zero_based", [True, False])
def test_a_job_that_does_the_unexpected_is_told_once_and_then_finishes(launch, is_zero_based):
    def job(store, name, crash):
        random.seed(1)
        run = store.run(name)
        seen, done = run.resume(list)
        for step in range(done + 1, 5):
            seen.append(random.random())
            if is_zero_based and step == 2:
                run.append(seen[-1], step - 1)
            if is_zero_based and step == crash:
                raise CrashError
            run.save(seen, step)
            if not is_zero_based and step == 2:
                run.append(random.random(), step)
            if step == crash:
                raise CrashError
        return seen, events(run)

    crashed(launch, job, "r", 2)
    with pytest.raises(ReplayError, match="launch the job again"):
        launch(job, "r", None)
    assert launch(job, "r", None) == launch(job, "straight", None)


def test_a_step_that_is_taken_again_must_give_its_state_again(launch):
    def job(store, gain):
        run = store.run("r")
        total, done = run.resume(int)
        for step in range(done + 1, 4):
            run.save(total := total + gain, step)
            if step < 3:
                run.append(total, step)

    launch(job, 1)
    with pytest.raises(ReplayError, match="its state at step 3 differs"):
        launch(job, 2)


def test_a_new_record_in_the_tail_is_kept(local_store):
    for launched in "aab":
        run = local_store.run("r")
        run.resume(int)
        with run.commit(0) as commit:
            commit.append(launched)
            commit.emit(launched)
    assert events(run) == [effect.effect for effect in run.outbox.pending()] == ["a", "b"]


def test_an_event_in_init_and_a_new_handle_for_each_call(launch):
    def job(store, crash):
        def log(step):
            store.run("r").append(step, step)
            if step == crash:
                raise CrashError

        def init():
            run.append("start", 0)
            if crash == 0:
                raise CrashError
            return 0

        run = store.run("r")
        for step in range(run.resume(init)[1] + 1, 4):
            log(step)
        return events(store.run("r"))

    for crash in 0, 2:
        crashed(launch, job, crash)
    assert launch(job, None) == ["start", 1, 2, 3]


def test_mesa_goes_on_after_events_that_follow_its_saves(launch):
    mesa = pytest.importorskip("mesa")
    from pagestore.engines.mesa import attach

    def job(store, until, lost=None):
        model = attach(run := store.run("r"), mesa.Model(seed=1), allow_pickle=True)
        while model.steps < until:
            model.step()
            if model.steps != lost:
                run.append(model.steps, model.steps)
        return events(run)

    launch(job, 2)
    launch(job, 3, 3)
    assert launch(job, 4) == [1, 2, 3, 4]


@pytest.mark.parametrize("until", [1, 2])
@pytest.mark.parametrize("outside", ["random", "Order.all"])
def test_steps_are_taken_again_if_their_events_do_not_lead_to_the_surroundings(launch, outside, until):
    def apply(seen, event):
        return [*seen, random.random()] if outside == "random" else [*seen, event]

    def job(store, name, until):
        random.seed(1)
        run = store.run(name)
        seen, done = run.resume(list, apply=apply)
        for step in range(done + 1, until + 1):
            random.random() if outside == "random" else Order.all.append([])
            run.append(len(Order.all), step)
            seen = apply(seen, len(Order.all))
        return seen

    launch(job, "r", until)
    assert launch(job, "r", 4) == launch(job, "straight", 4)


def ledger(store, name, loop, crash=None, amount=lambda: 10):
    random.seed(1)
    run, commits = store.run(name), itertools.count(1)

    def record(step, event=None):
        with run.commit(step) as commit:
            commit.emit(step) if event is None else commit.append(event)
        if next(commits) == crash:
            raise CrashError
        return event or 0

    total, done = run.resume(int, apply=operator.add)
    for step in range(done + 1, 8):
        total += record(step - (loop == "from zero"), amount())
        if loop != "from zero":
            total += record(step, 1 if loop == "two events" else None)
        if step % 3 == 0:
            run.save(total, step)
    return total, events(run), [effect.effect for effect in run.outbox.pending()]


@pytest.mark.parametrize("crash", range(2, 15))
@pytest.mark.parametrize("loop", ["two events", "an event and an effect"])
def test_apply_does_not_take_half_a_step_for_a_whole_one(launch, loop, crash):
    crashed(launch, ledger, "r", loop, crash, random.random)
    assert launch(ledger, "r", loop, None, random.random) == launch(ledger, "straight", loop, None, random.random)


@pytest.mark.parametrize(("crash", "amount"), [(1, lambda: 10), *((at, random.random) for at in range(2, 8))])
def test_apply_in_a_loop_that_counts_from_zero_is_told_once_and_then_finishes(launch, crash, amount):
    crashed(launch, ledger, "r", "from zero", crash, amount)
    with pytest.raises(ReplayError, match=r"counts from zero.*launch the job again"):
        launch(ledger, "r", "from zero", None, amount)
    straight = launch(ledger, "straight", "from zero", None, amount)
    assert launch(ledger, "r", "from zero", None, amount) == straight
    assert launch(ledger, "r", "from zero", None, amount) == straight


def test_a_job_whose_events_come_from_outside_goes_on_after_a_short_step(launch):
    def job(store, *days):
        run = store.run("r")
        total, done = run.resume(int, apply=operator.add)
        for day, orders in enumerate(days, done + 1):
            for order in orders:
                run.append(order, day)
        return total

    launch(job, [1, 2], [3, 4], [5])
    with pytest.raises(ReplayError, match=r"does not repeat the records.*launch the job again"):
        launch(job, [6])
    assert launch(job, [6]) == 15
    assert launch(job) == 21


def test_a_save_that_would_take_the_step_of_an_event_commits_nothing(local_store):
    run = local_store.run("r")
    run.resume(int)
    run.save(1)
    run.append("logged")
    again = local_store.run("r")
    again.resume(int)
    with pytest.raises(ReplayError, match="give both calls their step="):
        again.save(2)
    assert [checkpoint.step for checkpoint in local_store.run("r").checkpoints()] == [0, 1]


def count_an_order():
    Order.count += 1
    return Order.count


@pytest.mark.parametrize("until", range(2, 7))
@pytest.mark.parametrize("is_emitted", [True, False])
@pytest.mark.parametrize("act", [count_an_order, random.random])
def test_what_a_step_does_after_its_event_is_not_done_twice(launch, act, is_emitted, until):
    def job(store, name, until):
        random.seed(1)
        run = store.run(name)
        total, done = run.resume(int, apply=operator.add)
        for step in range(done + 1, until + 1):
            run.append(step, step)
            total, value = total + step, act()
            if is_emitted:
                with run.commit(step) as commit:
                    commit.emit(value)
            if step % 3 == 0:
                run.save(total, step)
        return total, act(), [effect.effect for effect in run.outbox.pending()]

    launch(job, "r", until)
    assert launch(job, "r", 8) == launch(job, "straight", 8)


def test_surroundings_that_are_not_known_are_an_error_if_the_job_cannot_repeat_its_steps(launch):
    def job(store, event):
        run = store.run("r")
        _, done = run.resume(list, apply=lambda seen, _: [*seen, random.random()])
        random.random()
        run.append(event, done + 1)

    launch(job, "first")
    for problem in "launch the job again", "apply changes random.*without apply=":
        with pytest.raises(ReplayError, match=problem):
            launch(job, "second")
