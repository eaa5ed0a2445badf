"""Runs that share a process share its generators and classes, and must neither repeat nor undo each other."""

import random
import re

import numpy as np
import pytest

from pagestore import ReplayError, UsageError
from pagestore.engines import Driver, Ensemble

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Model:
    beta = 1.0
    born = 0


class Dice(random.Random):
    pass


def both():
    return random.random(), np.random.random()


def saving(run, until, act=both, init=list):
    seen, done = run.resume(init)
    for step in range(done + 1, until + 1):
        seen.append(act())
        run.save(seen, step)
    return seen


def journalling(run, until):
    seen, done = run.resume(list)
    for step in range(done + 1, until + 1):
        seen.append(both())
        run.append(seen[-1], step)
    return seen


def driving(run, until, act=both, init=list):
    return Driver(init, lambda seen, _: [*seen, act()]).record(run, until)


def are_all_different(runs):
    numbers = [number for seen in runs for pair in seen for number in pair]
    return len(set(numbers)) == len(numbers)


@pytest.mark.parametrize("work", [saving, journalling, driving])
def test_a_sweep_that_is_made_longer(launch, work):
    def sweep(store, until):
        return [work(store.run(name), until) for name in "abc"]

    short, long = launch(sweep, 2), launch(sweep, 5)
    assert [seen[:2] for seen in long] == short
    assert are_all_different(long)
    assert launch(sweep, 5) == long


@pytest.mark.parametrize("drawn_before", [1, 2000])
@pytest.mark.parametrize("work", [saving, journalling, driving])
@pytest.mark.parametrize("later", [("abc", 5), ("axbc", 2)], ids=["longer", "wider"])
def test_what_is_drawn_between_runs_is_drawn_again_and_for_nothing_else(launch, work, drawn_before, later):
    def sweep(store, names, until):
        random.seed(1)
        np.random.seed(1)
        return {name: ([both() for _ in range(drawn_before)], work(store.run(name), until)) for name in names}

    first = launch(sweep, "abc", 2)
    assert launch(sweep, "abc", 2) == first
    with pytest.raises(ReplayError, match=r"just before it started run 'b'.*Launch the job again"):
        launch(sweep, *later)
    second = launch(sweep, *later)
    assert are_all_different([*(seen for _, seen in second.values()), *(set_up for set_up, _ in first.values())])


@pytest.mark.parametrize("seed", range(16))
def test_replicates_stay_independent_however_a_sweep_is_written_and_extended(launch, seed):
    rng = random.Random(seed)
    is_seeded, keeps_handles, makes_all_first, draws_in_init = (rng.random() < 0.5 for _ in range(4))
    work = rng.choice([saving, saving, driving])

    def init():
        return [both()] * draws_in_init

    def sweep(store, names, rounds):
        handles = {name: store.run(name) for name in names}
        if is_seeded:
            random.seed(1)
            np.random.seed(1)
        for until in [0] * makes_all_first + rounds:
            runs = [work(handles[name] if keeps_handles else store.run(name), until, init=init) for name in names]
        return runs

    names, rounds = ["a", "b"], [2]
    for _ in range(4):
        runs = launch(sweep, names, rounds)
        assert are_all_different(runs), (names, rounds)
        if rng.random() < 0.6:
            names = [*names, f"{len(names)}", f"{len(names) + 1}"]
        if rng.random() < 0.6:
            rounds = [*rounds[rng.randrange(2) :], rounds[-1] + 2]
    assert launch(sweep, names, rounds) == launch(sweep, names, rounds)


@pytest.mark.parametrize("draws", [0, 3])
def test_runs_that_are_made_first_and_seed_alike_draw_alike(launch, draws):
    def init():
        random.seed(7)
        return [random.random() for _ in range(draws)]

    def sweep(store, names):
        return [[saving(store.run(name), until, random.random, init) for name in names] for until in (0, 2)][-1]

    plain = random.Random(7)
    numbers = [plain.random() for _ in range(draws + 2)]
    assert launch(sweep, "ab") == [numbers] * 2
    launch(lambda store: store.run("c").resume(init))
    assert launch(sweep, "abcde") == [numbers] * 5


def test_two_jobs_that_go_on_from_one_position_at_once(launch):
    def first(store):
        seen, _ = store.run("a").resume(list)
        seen.append(both())
        launch(lambda other: saving(other.run("b"), 2))
        store.run("a").save(seen)

    launch(lambda store: [saving(store.run("a"), 2), saving(store.run("b"), 0)])
    with pytest.raises(ReplayError, match=r"the same numbers from \S+ as run 'b'"):
        launch(first)
    assert are_all_different(launch(lambda store: [saving(store.run(name), 3) for name in "ab"]))


@pytest.mark.parametrize("work", [saving, driving])
def test_rounds_draw_what_they_would_without_a_store(launch, work):
    def rounds(store):
        random.seed(1)
        return [[work(store.run(name), until, random.random) for name in "abc"] for until in (1, 2, 3)][-1]

    plain = random.Random(1)
    numbers = [plain.random() for _ in range(9)]
    assert launch(rounds) == [numbers[0::3], numbers[1::3], numbers[2::3]]


def test_jobs_that_start_new_runs_from_one_warm_up(launch):
    def job(store, name, until):
        saving(store.run("warm"), 2)
        return saving(store.run(name), until)

    for name in "ab":  # Neither has drawn yet, as when they start at once.
        launch(job, name, 0)
    runs = [launch(job, name, 2) for name in "abcd"]
    assert are_all_different([*runs, launch(lambda store: saving(store.run("warm"), 4))])


def test_a_run_that_began_where_another_then_went_on(launch):
    launch(lambda store: [saving(store.run("a"), 2), saving(store.run("b"), 0)])
    assert are_all_different([launch(lambda store: saving(store.run("a"), 4)), launch(lambda s: saving(s.run("b"), 2))])


@pytest.mark.parametrize("where", ["before", "init"])
def test_an_explicit_seed_wins(launch, where):
    def seeded():
        random.seed(7)
        return [random.random()]

    def sweep(store, until):
        runs = []
        for name in "abc":
            init = seeded if where == "init" else seeded().copy
            runs.append(saving(store.run(name), until, random.random, init))
        return runs

    launch(sweep, 2)
    plain = random.Random(7)
    assert launch(sweep, 4) == [[plain.random() for _ in range(5)]] * 3


def test_a_run_that_draws_nothing_takes_nothing(launch):
    def job(store, until):
        random.seed(1)
        seen = saving(store.run("main"), until, random.random)
        saving(store.run(f"report {until}"), 1, int)
        return seen

    launch(job, 2)
    plain = random.Random(1)
    assert launch(job, 4) == [plain.random() for _ in range(4)]


def test_a_finished_run_may_be_skipped(launch):
    def job(store, work):
        random.seed(1)
        return [saving(store.run(name), until, random.random) for name, until in work.items()]

    launch(job, {"a": 1, "b": 0})
    plain = random.Random(1)
    assert launch(job, {"b": 1}) == [[plain.random(), plain.random()][1:]]


def test_a_member_does_not_depend_on_which_siblings_the_process_ran(launch):
    def job(store, launches):
        random.seed(1)
        driving(warm := store.run("warm"), 1, random.random)
        ensemble = Ensemble(warm, dict.fromkeys(launches))
        ensemble.advance(lambda run, until: driving(run, until, random.random), 3)
        return ensemble["b"].load()

    straight = launch(job, "ab")
    launch(lambda store: store.delete_run("b"))
    assert launch(job, "ab") == straight


@pytest.mark.parametrize("work", [saving, driving])
def test_what_an_earlier_run_left_in_a_class_is_the_next_ones_set_up(launch, work):
    def job(store, until):
        work(store.run("calibrate"), 2, lambda: setattr(Model, "beta", Model.beta / 2))
        main = store.run("main")
        seen = work(main, until, lambda: Model.beta)
        work(main.fork(f"changed {until}"), until + 1, lambda: setattr(Model, "beta", 9))
        return seen, work(main.fork(f"same {until}"), until + 1, lambda: Model.beta)[-1]

    launch(job, 1)
    assert launch(job, 2) == ([0.25, 0.25], 0.25)


def next_id():
    Model.born += 1
    return Model.born


def in_one_loop(store, order, saves, draws="abc", act=random.random):
    random.seed(1)
    runs = {name: store.run(name) for name in order}
    states = {name: run.resume(list)[0] for name, run in runs.items()}
    for turn in range(sum(run.step for run in runs.values()), saves):
        name = "abc"[turn % len(order)]
        states[name].append(act() if name in draws else 0)
        runs[name].save(states[name])
    return states


@pytest.mark.parametrize("act", [random.random, next_id])
@pytest.mark.parametrize("order", ["ab", "ba", "abc", "cab"])
@pytest.mark.parametrize("saves", [1, 2, 3, 4, 5])
def test_runs_that_take_turns(launch, order, saves, act):
    launch(in_one_loop, order, saves, "abc", act)
    plain = random.Random(1)
    numbers = [plain.random() if act is random.random else turn + 1 for turn in range(12)]
    expected = {name: numbers[at :: len(order)] for at, name in enumerate(sorted(order))}
    assert launch(in_one_loop, order, 12, "abc", act) == expected


@pytest.mark.parametrize("turns", range(4, 10))
@pytest.mark.parametrize("records", ["checkpoints", "events", "applied events"])
def test_runs_in_one_loop_that_seldom_save_are_exact_or_say_how_to_be(launch, records, turns):
    apply = (lambda seen, event: [*seen, event]) if records == "applied events" else None

    def job(store, turns):
        random.seed(1)
        runs = [store.run(name) for name in "ab"]
        resumed = [run.resume(list, apply=apply) for run in runs]
        for turn in range(turns):
            step, run, (seen, done) = turn // 2 + 1, runs[turn % 2], resumed[turn % 2]
            if step > done:
                seen.append(random.random())
                with run.commit(step) as commit:
                    if records != "checkpoints":
                        commit.append(seen[-1])
                    if step % 2 == 0:
                        commit.save(seen)
        return [seen for seen, _ in resumed]

    launch(job, turns)
    try:
        outcome = launch(job, 10)
    except ReplayError as error:
        assert turns % 2
        step = int(re.search(r"back to its step (\d+).*rewind both", str(error))[1])
        launch(lambda store: [store.run(name).rewind(step // 2 * 2) for name in "ab"])
        outcome = launch(job, 10)
    plain = random.Random(1)
    numbers = [plain.random() for _ in range(10)]
    assert outcome == [numbers[0::2], numbers[1::2]]


@pytest.mark.parametrize("turns", [1, 2])
def test_runs_in_one_loop_whose_apply_counts_do_not_hand_out_an_id_twice(launch, turns):
    def job(store, turns):
        runs = [store.run(name) for name in "ab"]
        done = sum(run.resume(int, apply=lambda *_: next_id())[1] for run in runs)
        for turn in range(done, turns):
            runs[turn % 2].append("born")
            next_id()

    launch(job, turns)
    with pytest.raises(ReplayError, match="would repeat itself"):
        launch(job, 4)


def test_neither_of_two_runs_saves_once_one_has_wound_the_other_back(launch):
    launch(in_one_loop, "ab", 5, "a")
    with pytest.raises(ReplayError, match="resume last the run"):
        launch(in_one_loop, "ab", 6, "a")
    assert len(launch(in_one_loop, "ba", 7, "a")["a"]) == 4


def test_reseeding_reaches_a_subclass_of_a_generator(local_store):
    run, dice = local_store.run("r"), Dice(1)
    dice.sides = 6
    run.save({"dice": dice, "same": dice}, allow_pickle=True)
    states = [run.fork(name, reseed=seed).load(allow_pickle=True) for name, seed in zip("abc", (1, 1, 2), strict=True)]
    assert all(s["dice"] is s["same"] and (type(s["dice"]), s["dice"].sides) == (Dice, 6) for s in states)
    a, b, c = (state["dice"].random() for state in states)
    assert a == b
    assert len({a, c, dice.random()}) == 3


def test_reseeding_refuses_a_jax_key(local_store):
    jax = pytest.importorskip("jax")
    (run := local_store.run("r")).save({"key": jax.random.key(0)})
    with pytest.raises(UsageError, match="JAX key"):
        run.fork("f", reseed=1)
