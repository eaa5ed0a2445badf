"""Jobs that are launched again, each time in a process that has run nothing of them."""

import importlib
import random
import sys
from collections import defaultdict

import numpy as np
import pytest

from pagestore import ReplayError, UnsupportedValueError
from pagestore.engines import Choice, DivergenceError, Driver

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def slow():
    return 1


def fast():
    return 2


class Shop:
    sold = 0
    manager = None
    rule = staticmethod(slow)
    orders = [*range(20)]  # noqa: RUF012
    log = []  # noqa: RUF012

    def price(self):
        return 1

    def sale_price(self):
        return 2


class Branch(Shop):
    pass


def saving(store, act, until, name="r"):
    run = store.run(name)
    seen, done = run.resume(list)
    for step in range(done + 1, until + 1):
        seen.append(act(step))
        run.save(seen, step)
    return seen


def driving(store, act, until, name="r"):
    driver = Driver(list, lambda seen, context: [*seen, act(context.step)], every_steps=2)
    seen = driver.record(store.run(name), until)
    assert driver.replay(store.run(name)) == seen
    return seen


@pytest.mark.parametrize("job", [saving, driving])
def test_a_class_that_changes_in_the_step_that_imports_it(launch, job, tmp_path, monkeypatch):
    (tmp_path / "tickets.py").write_text("class Ticket:\n    count = 0\n")
    monkeypatch.syspath_prepend(tmp_path)

    def act(step):
        if step in (2, 6):
            module = importlib.import_module("tickets")
            assert type(module.__loader__).__name__ == "SourceFileLoader"
            module.Ticket.count += 1
            return module.Ticket.count
        return None

    for until in 3, 4:
        launch(job, act, until)
    assert launch(job, act, 6) == [None, 1, None, None, None, 2]


def test_a_class_that_is_defined_only_after_resuming_is_an_error(launch):
    def act(step):
        if not hasattr(module := sys.modules[__name__], "Late"):
            module.Late = type("Late", (), {"count": 0, "__module__": __name__})
        else:
            module.Late.count += 1

    launch(saving, act, 2)
    with pytest.raises(ReplayError, match="Define the class before resuming"):
        launch(saving, act, 3)


@pytest.mark.parametrize("job", [saving, driving])
def test_swapped_methods(launch, job):
    def act(step):
        if step == 2:
            Shop.rule, Shop.price = staticmethod(fast), Shop.sale_price
        return Shop().rule(), Shop().price()

    launch(job, act, 3)
    assert launch(job, act, 4) == [(1, 1), (2, 2), (2, 2), (2, 2)]


def test_a_later_launch_rewinds_to_before_attributes_changed(launch):
    def act(step):
        before = Shop.sold, Shop.manager, Branch.sold
        if step > 2:
            Shop.sold, Shop.manager, Branch.sold = Shop.sold + 1, step, 9
        return before

    def again(store):
        saving(store, act, 4)
        store.run("r").rewind(1)
        return saving(store, act, 4)

    assert launch(saving, act, 4) == launch(again)


@pytest.mark.parametrize(
    ("make", "change"),
    [(lambda: (n for n in range(9)), next), (lambda: defaultdict(lambda: 0, a=0), lambda counts: counts.update(a=1))],
)
def test_a_change_inside_what_cannot_be_saved_is_an_error(launch, monkeypatch, make, change):
    monkeypatch.setattr(Shop, "stock", make(), raising=False)
    launch(saving, lambda step: step, 1)
    with pytest.raises(UnsupportedValueError, match=r"omit=\['stock'\]"):
        launch(saving, lambda step: change(Shop.stock), 2)


@pytest.mark.parametrize("change", [lambda n: setattr(Shop, "sold", Shop.sold + n), lambda n: Shop.log.append(n)])
def test_replay_compares_class_attributes(launch, change):
    launch(driving, lambda step: change(1), 4)
    with pytest.raises(DivergenceError, match=r"class attribute .*Shop"):
        launch(driving, lambda step: change(2), 4)


def test_what_a_source_and_send_do_to_classes_lasts_through_a_crash(launch):
    def job(store, crash_at):
        def step(seen, context):
            if context.step == crash_at:
                return seen + 1
            context.emit(context.step)
            return [*seen, context.input("order", lambda: Shop.orders.pop(0))]

        driver = Driver(list, step, every_steps=4)
        seen = driver.record(store.run("r"), 8, send=lambda _: setattr(Shop, "sold", Shop.sold + 1))
        return seen, driver.replay(store.run("r"))

    with pytest.raises(TypeError):
        launch(job, 7)
    assert launch(job, None) == ([*range(8)], [*range(8)])


def journalling(store, name, until, log_after_saving=False):
    run = store.run(name)
    seen, done = run.resume(list)
    for step in range(done + 1, until + 1):
        seen.append(random.random() + np.random.random())
        with run.commit(step) as commit:
            commit.append(seen[-1])
            if step % 5 == 0:
                commit.save(seen)
        if log_after_saving:
            run.append(random.random(), step)
    return seen, [entry.event for entry in run.journal()]


def test_unseeded_draws_are_journalled_before_any_checkpoint_keeps_their_generator(launch):
    first = launch(journalling, "r", 3)[0]
    seen, events = launch(journalling, "r", 6)
    assert (seen[:3], events) == (first, seen)


@pytest.mark.parametrize("fork_step", [5, 7])
def test_plain_forks_die_before_their_first_checkpoint(launch, fork_step):
    runs = [launch(journalling, "r", 9)[0]]
    for name in "ab":
        launch(lambda store, name: store.run("r").fork(name, fork_step).step, name)
        first = launch(journalling, name, 9)[0]
        seen, events = launch(journalling, name, 11)
        assert (seen[:fork_step], seen[:9], events) == (runs[0][:fork_step], first, seen)
        runs.append(seen)
    assert len({seen[fork_step] for seen in runs}) == 3


@pytest.mark.parametrize("crash_after", [5, 7])
def test_events_that_follow_a_checkpoint_within_its_step(launch, crash_after):
    def job(store, name, until):
        random.seed(1)
        np.random.seed(1)
        return journalling(store, name, until, log_after_saving=True)

    launch(job, "crashed", crash_after)
    assert launch(job, "crashed", 11) == launch(job, "straight", 11)


def test_a_packed_checkpoint_goes_on_exactly_once(launch, tmp_path):
    def draw(step):
        return random.random()

    def unpack(store):
        store.pack(store.run("r").checkpoint(2), tmp_path / "packed")
        store.delete_run("r")
        for name in "abc":
            store.unpack(tmp_path / "packed", name)

    straight = launch(saving, draw, 3)
    launch(unpack)
    a, b, c = (launch(saving, draw, 3, name) for name in "abc")
    assert a == straight
    assert len({a[2], b[2], c[2]}) == 3


@pytest.mark.parametrize("cut", ["fork", "rewind"])
def test_steps_that_the_driver_never_committed_are_checked_at_a_cut(local_store, cut):
    def driver(late_gain):
        def step(seen, context):
            return [*seen, context.step > 3 and late_gain * random.random()]

        return Driver(list, step, every_steps=10)

    recorded = driver(1).record(run := local_store.run("r"), 10)
    run = run.fork("f", 7) if cut == "fork" else run.rewind(7) or run
    local_store.delete_run("r") if cut == "fork" else None
    local_store.gc()
    for call in (lambda: driver(2).load(run), lambda: driver(2).record(run, 12)):
        with pytest.raises(DivergenceError, match="nothing else can confirm step 7"):
            call()
    seen = driver(1).record(run, 12)
    assert (seen[:7], driver(1).replay(run)) == (recorded[:7], seen)
    assert (seen[7] == recorded[7]) == (cut == "rewind")


def test_the_driver_replays_each_step_at_most_twice(local_store):
    taken = []

    def step(count, context):
        taken.append(context.step)
        return count + (context.input("i", int, 1) if context.step == 40 else 1)

    driver = Driver(lambda: 0, step, time=float, every_steps=64)
    driver.record(run := local_store.run("r"), 64)
    for call in (lambda: driver.load(run, time=20.5), lambda: driver.scenario(run, "s", [Choice("i", 2, step=40)])):
        taken.clear()
        call()
        assert taken.count(2) in (1, 2)


def test_a_policy_waits_for_the_handles_first_commit(local_store):
    run = local_store.run("r")
    run.set_retention(keep_last=1)
    for step in range(2):
        local_store.run("r").save(step)
        run.refresh()
    run.save(2)
    assert [checkpoint.step for checkpoint in local_store.run("r").checkpoints()] == [2]


@pytest.mark.parametrize("moved", ["random", "Shop.sold"])
def test_events_do_not_lead_past_a_cut_to_what_moved_outside_them(launch, moved):
    def job(store, apply=lambda seen, event: [*seen, event]):
        run = store.run("r")
        seen, done = run.resume(list, apply=apply)
        for step in range(done + 1, 6):
            Shop.sold += moved == "Shop.sold"
            seen.append(random.random() if moved == "random" else Shop.sold)
            run.append(seen[-1], step)
        return seen

    straight = launch(job)
    launch(lambda store: store.run("r").rewind(3))
    with pytest.raises(ReplayError, match=f"not known where .*{moved} stood"):
        launch(job)
    assert launch(job, None) == straight


def test_a_rewind_to_before_a_generator_was_first_used(launch):
    def job(store):
        first = saving(store, lambda _: random.random(), 2)
        store.run("r").rewind(0)
        return first == saving(store, lambda _: random.random(), 2)

    assert launch(job)


def test_a_fork_inherits_unseeded_draws_that_no_checkpoint_before_it_kept(launch):
    parents = launch(journalling, "r", 6)[0]
    launch(lambda store: store.run("r").fork("f", 3).step)
    seen = launch(journalling, "f", 6)[0]
    assert [a == b for a, b in zip(seen, parents, strict=True)] == [True] * 3 + [False] * 3
    launch(lambda store: store.run("f").rewind(0))
    assert launch(journalling, "f", 1)[0] != parents[:1]
