import pickle
import random
from contextlib import suppress

import numpy as np
import pytest

import pagestore
from pagestore import (
    ConflictError,
    Environment,
    EnvironmentMismatchError,
    NotFoundError,
    ReplayError,
    UnsupportedValueError,
    UsageError,
    exchange,
    state_hash,
)
from pagestore.engines import Choice, DivergenceError, Driver, SourceError, find_divergence, recorded_inputs
from pagestore.run import view_of
from tests.engines import shop

OFFLINE = shop.driver(shop.unreachable)


@pytest.fixture
def run():
    with pagestore.open("memory://") as store:
        yield store.run("shop")


@pytest.fixture
def recorded(run):
    shop.driver().record(run, 20)
    return run


def doing(action, **options):
    """A driver whose state is the list of what `action(context)` returned at each step."""
    return Driver(list, lambda state, context: [*state, action(context)], **options)


def hash_at(step):
    return state_hash(shop.driver().live(step))


def steps_of(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


def test_the_modes_agree_on_every_backend(store):
    run, calls = store.run("shop"), []
    state = shop.driver(lambda day: calls.append(day) or shop.price_of(day)).record(run, 8)
    assert calls == [1, 2, 4, 5, 7, 8]
    assert steps_of(run) == [0, 5, 8]
    assert run.decisions["day 2"] == {"buy": True}
    revision = view_of(run).head.revision
    assert state_hash(OFFLINE.replay(run)) == state_hash(state) == hash_at(8) == run.checkpoint().state_hash
    assert view_of(run).newest().head.revision == revision
    fork = OFFLINE.scenario(run, "dear", [Choice("price", 100.0, step=4)])
    assert fork.load()["cash"] == state["cash"] - shop.price_of(4) + 100


def test_every_step_can_be_loaded_and_forked(recorded):
    for step in range(21):
        assert state_hash(OFFLINE.load(recorded, step)) == hash_at(step)
        assert state_hash(shop.driver().record(recorded.fork(f"at {step}", step), 20)) == hash_at(20)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_crashes_forks_rewinds_and_prunes_ends_alike(run, seed):
    chance = random.Random(seed)
    for turn in range(10):
        fatal = (run.step or 0) + chance.randint(1, 9)
        crashing = shop.stepper(fee=lambda day, fatal=fatal: 0 / (day != fatal))
        with pytest.raises(ZeroDivisionError):
            Driver(shop.init, crashing, every_steps=chance.randint(1, 7)).record(run, None, params={"p": 1})
        back = chance.randint(max(run.step - 4, 0), run.step)
        match chance.choice(["fork", "rewind", "prune"]):
            case "fork":
                run = run.fork(f"fork {turn}", back)
            case "rewind":
                run.rewind(back)
            case "prune":
                run.prune(keep_last=1)
                run.store.gc()
    assert state_hash(shop.driver().record(run, 100)) == hash_at(100) == state_hash(OFFLINE.replay(run))


def test_the_slower_of_two_recorders_is_refused(run):
    shop.driver().record(run, 3)
    slower = run.store.run("shop")
    shop.driver().record(run, 6)
    with pytest.raises(ConflictError):
        shop.driver(lambda day: 99.0).record(slower, 8)
    assert state_hash(OFFLINE.replay(run.store.run("shop"))) == hash_at(6)


def test_recording_again_changes_nothing(recorded):
    assert state_hash(OFFLINE.record(recorded, 20)) == hash_at(20)
    assert state_hash(OFFLINE.record(recorded, 7)) == hash_at(7)
    assert steps_of(recorded) == [0, 5, 10, 15, 20]


def test_a_run_that_is_already_at_the_end_gets_its_checkpoint(recorded):
    fork = recorded.fork("fork", 12)
    OFFLINE.record(fork, 12)
    assert fork.checkpoint(12).state_hash == hash_at(12) == state_hash(OFFLINE.replay(fork))


def test_until_can_be_a_test_and_commits_get_their_time(run):
    state = shop.driver(time=lambda state: state["day"] / 2).record(run, lambda state: state["cash"] > 20)
    assert (state["day"], run.checkpoint().step, run.time) == (7, 7, 3.5)


def test_quiet_steps_cost_no_commit(run):
    Driver(lambda: 0, lambda count, context: count + 1, every_steps=500).record(run, 1000)
    assert view_of(run).timeline.version == 5  # three checkpoints, and the steps right after two of them
    assert run.load() == 1000


def test_an_input_is_the_same_private_copy_in_every_mode(run):
    feed = {"ticks": [1], "grid": np.arange(6).reshape(2, 3)[:, ::2], "names": {"b", "a", "c"}}

    def action(context):
        value = context.input("feed", lambda: feed)
        value["ticks"].append(2)
        return value["ticks"], value["grid"].strides, list(value["names"])

    driver = doing(action)
    assert driver.live(2) == driver.record(run, 2) == driver.replay(run)
    assert feed["ticks"] == next(recorded_inputs(run)).value["ticks"] == [1]


def test_a_failure_of_a_source_is_recorded_if_the_step_goes_on(run):
    def asking(source):
        def action(context):
            try:
                return context.input("feed", source)
            except SourceError as error:
                return error.name, error.type_name, error.message

        return doing(action)

    expected = [("feed", "ZeroDivisionError", "division by zero")]
    assert asking(lambda: 1 / 0).record(run, 1) == asking(shop.unreachable).replay(run) == expected
    assert [given.failed for given in recorded_inputs(run)] == [True]
    assert asking(shop.unreachable).scenario(run, "up", [Choice("feed", 5)]).load() == [5]


def test_a_step_that_raises_commits_nothing(run):
    def step(state, context):
        shop.stepper()(state, context)
        return context.input("rate", lambda: 1 / 0) if context.step == 8 else state

    with pytest.raises(SourceError, match="in step 8") as caught:
        Driver(shop.init, step, every_steps=5).record(run, 20)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (run.step, "day 8" in run.decisions) == (7, False)
    assert [effect.step for effect in run.outbox.pending()] == [2, 5]
    assert state_hash(shop.driver().record(run, 20)) == hash_at(20)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda c: c.input("x", lambda: lambda: 1), UnsupportedValueError, "input 'x'"),
        (lambda c: c.input("x", repr, lambda: 1), UnsupportedValueError, "arguments of input 'x'"),
        (lambda c: c.input("x", 5), UsageError, "must be a function"),
        (lambda c: c.input(5, int), UsageError, "name of an input"),
        (lambda c: c.input("x", lambda: c.emit(1)), UsageError, "one call at a time"),
        (lambda c: (c.decide("k", 1), c.decide("k", 2)), UsageError, "already decided"),
    ],
)
def test_a_bad_call_fails_the_step_even_if_it_is_caught(run, action, error, text):
    def careless(context):
        with suppress(Exception):
            action(context)

    with pytest.raises(error, match=text):
        doing(careless).record(run, 1)
    assert run.step == 0


def test_mistakes_are_named(run):
    with pytest.raises(NotFoundError, match="record it first"):
        OFFLINE.replay(run)
    with pytest.raises(UsageError, match="are functions"):
        Driver({}, shop.stepper())
    with pytest.raises(UsageError, match="integer"):
        OFFLINE.record(run, 1.5)
    assert run.step is None
    with pytest.raises(UsageError, match="must return the state"):
        Driver(list, lambda state, context: None).record(run, 1)
    with pytest.raises(NotFoundError, match="newest is 0"):
        OFFLINE.replay(run, 3)
    with pytest.raises(UsageError, match="has ended"):
        doing(lambda context: context).live(1)[0].emit(1)


def calls(name="a", argument=1, record=1, effect=1, more=False, fewer=False):
    def action(context):
        with suppress(ReplayError):
            context.input(name, abs, argument)
            context.decide("key", record)
            if not fewer:
                context.emit(effect)
            if more:
                context.input("b", shop.unreachable)

    return doing(action)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"name": "z"}, "input 'z' where input 'a' was recorded"),
        ({"argument": -1}, "input 'a' with other arguments"),
        ({"record": 1.0}, "decision 'key' with another record"),
        ({"effect": 2}, "effect 2 where effect 1 was recorded"),
        ({"more": True}, "input 'b', which was not recorded"),
        ({"fewer": True}, "ended without the recorded effect 1"),
    ],
)
def test_replay_fails_closed(run, change, reason):
    calls().record(run, 1)
    with pytest.raises(ReplayError, match=f"at step 1: .*{reason}"):
        calls(**change).replay(run)


def test_an_input_in_a_quiet_step_is_missing_evidence(run):
    doing(lambda context: 1).record(run, 3)
    with pytest.raises(ReplayError, match=r"step 1: .*not recorded"):
        doing(lambda context: context.input("x", shop.unreachable)).replay(run)


CHANGED = Driver(shop.init, shop.stepper(shop.unreachable, fee=lambda day: day == 7))


def test_a_divergence_has_its_step_paths_and_inputs(recorded):
    with pytest.raises(DivergenceError) as caught:
        CHANGED.replay(recorded)
    found = pickle.loads(pickle.dumps(caught.value)).divergence
    cash = recorded.load(10, path="cash")
    assert (found.step, found.agreed_at, found.differences_at) == (7, 6, 10)
    assert [(d.path, d.before, d.after) for d in found.differences] == [(("cash",), repr(cash), repr(cash - 1))]
    assert [(given.step, given.value) for given in found.inputs] == [(day, shop.price_of(day)) for day in (7,)]
    assert state_hash(CHANGED.replay(recorded, start=12)) == hash_at(20)


def test_pruned_checkpoints_still_show_the_step(run):
    shop.driver(every_steps=1).record(run, 20)
    run.prune(keep_every=10)
    run.store.gc()
    with pytest.raises(DivergenceError) as caught:
        CHANGED.replay(run)
    found = caught.value.divergence
    assert (found.step, found.agreed_at, found.differences_at, len(found.differences)) == (7, 6, 10, 1)
    with pytest.raises(DivergenceError, match="at step 7"):
        CHANGED.load(run, 8)


def test_replay_starts_where_the_journal_does(recorded):
    recorded.prune(keep_last=3, drop_journal=True)
    recorded.store.gc()
    assert state_hash(CHANGED.replay(recorded)) == hash_at(20)
    with pytest.raises(NotFoundError):
        OFFLINE.replay(recorded, start=5)
    assert OFFLINE.scenario(recorded, "late", [Choice("price", 0.0, step=11)]).step == 20
    recorded.prune(keep_last=1, drop_journal=True)
    assert state_hash(shop.driver().record(recorded, 24)) == hash_at(24) == state_hash(OFFLINE.replay(recorded))


def test_pickled_states_do_not_diverge_by_their_bytes(run):
    def driver(noise, fee=0):
        def step(state, context):
            return {"total": state["total"] + context.input("x", lambda: 2) - fee, "rule": lambda: noise}

        return Driver(lambda: {"total": 0}, step, every_steps=1, allow_pickle=True)

    other = run.store.run("other")
    driver("a").record(run, 3)
    driver("b").record(other, 3)
    assert run.checkpoint().state_hash != other.checkpoint().state_hash
    assert driver("b").replay(run)["total"] == 6
    assert find_divergence(run, other) is None
    with pytest.raises(DivergenceError, match=r"(?s)at step 1.*total"):
        driver("a", fee=1).replay(run)
    driver("a", fee=1).record(other, 4)
    driver("a").record(run, 4)
    assert [d.path for d in find_divergence(run, other).differences] == [("total",)]


def test_replay_restarts_from_a_correction(recorded, tmp_path):
    (tmp_path / "fix.toml").write_text("cash = -1000.0")
    exchange.edit(recorded, tmp_path / "fix.toml", reason="a fine")
    state = shop.driver().record(recorded, 27)
    recorded.prune(keep_last=1)
    assert state["cash"] < -900
    assert state_hash(OFFLINE.replay(recorded)) == state_hash(state)
    with pytest.raises(DivergenceError, match="at step 7"):
        CHANGED.replay(recorded)
    with pytest.raises(UsageError, match="outside the driver at step 20"):
        OFFLINE.scenario(recorded, "fork", [Choice("price", 0.0, step=19)])


def test_replay_keeps_to_the_declared_environment(run):
    old, new = (
        lambda version=version: run.store.run("shop", environment=Environment("e", version)) for version in "12"
    )
    shop.driver().record(old(), 10)
    with pytest.raises(EnvironmentMismatchError):
        shop.driver().record(new(), 20)
    new().migrate(lambda state: state | {"extra": 1})
    state = shop.driver().record(new(), 20)
    assert state_hash(CHANGED.replay(new())) == state_hash(state)
    assert state_hash(OFFLINE.replay(old(), 10)) == hash_at(10)
    with pytest.raises(EnvironmentMismatchError):
        OFFLINE.replay(old())


@pytest.mark.parametrize(("step", "expected"), [(2, [1, 2, "gift", 3, 4]), (None, [1, 2, "gift", 4])])
def test_other_events_need_apply(run, step, expected):
    doing(lambda context: context.step).record(run, 2)
    run.append("gift", step)
    with pytest.raises(ReplayError, match="the driver did not write"):
        doing(lambda context: context.step).record(run, 4)
    driver = doing(lambda context: context.step, apply=lambda state, event: [*state, event])
    assert driver.record(run, 4) == driver.replay(run) == expected


def test_a_fork_replays_inherited_steps_with_their_own_params(run):
    driver = doing(lambda context: (context.params, context.params_changed), every_steps=100)
    driver.record(run, 4, params="a")
    child = run.fork("child", 2, params="b")
    driver.record(child, 6)
    grandchild = child.fork("grandchild", 4, params="c")
    expected = [("a", True), ("a", False), ("b", True), ("b", False), ("c", True)]
    assert driver.record(grandchild, 5) == driver.replay(grandchild) == expected
    assert driver.live(2, params="a") == expected[:2]
    with pytest.raises(EnvironmentMismatchError):
        driver.record(child, 7, params="a")


def test_a_scenario_repeats_a_change_of_params(run):
    driver = doing(lambda context: (context.params, context.input("x", int)))
    driver.record(run, 2, params="a")
    child = run.fork("child", params="b")
    driver.record(child, 3)
    fork = driver.scenario(child, "fork", [Choice("x", 9, step=2)])
    assert fork.load() == driver.replay(fork) == [("a", 0), ("a", 9), ("b", 0)]


def test_a_scenario_is_a_run_like_any_other(recorded):
    fork = OFFLINE.scenario(recorded, "cheap", [Choice("price", 0.5, step=14), Choice("price", 0.25, step=7)])
    assert (fork.origin, fork.step) == (("shop", 6), 20)
    assert (recorded.decisions["day 7"], fork.decisions["day 7"]) == ({"buy": False}, {"buy": True})
    assert state_hash(OFFLINE.replay(fork)) == fork.checkpoint().state_hash
    found = find_divergence(recorded, fork)
    assert (found.step, found.agreed_at, found.differences_at) == (7, 6, 10)
    assert [d.path for d in found.differences] == [("cash",)]
    assert (found.inputs[-1].value, found.other_inputs[-1].value) == (5.0, 0.25)
    with pytest.raises(ConflictError, match="not with these choices"):
        OFFLINE.scenario(recorded, "cheap", [Choice("price", 0.75, step=7)])


@pytest.mark.parametrize(
    ("choices", "error", "text"),
    [
        ([], UsageError, "one or more"),
        ({"a": 1}, UsageError, "one or more"),
        (Choice("a", 1, step=1), UsageError, "a list"),
        ([Choice("z", 1)], UsageError, "matches no input"),
        ([Choice("a", 1, step=3)], UsageError, "matches no input"),
        ([Choice("b", 1, step=1, occurrence=2)], UsageError, "matches no input"),
        ([Choice("a", 1)], UsageError, "ambiguous"),
        ([Choice("b", 1, step=1)], UsageError, "ambiguous"),
        ([Choice("a", 1, step=1), Choice("a", 1, step=1, occurrence=0)], UsageError, "duplicate"),
        ([Choice("a", lambda: 1, step=1)], UnsupportedValueError, "choice of 'a'"),
    ],
)
def test_bad_choices_are_refused_before_anything_runs(run, choices, error, text):
    doing(lambda context: [context.input(name, int) for name in "abb"]).record(run, 2)
    with pytest.raises(error, match=text):
        Driver(shop.unreachable, shop.unreachable).scenario(run, "fork", choices)
    assert run.store.runs() == ["shop"]


def test_a_scenario_calls_a_source_only_when_allowed(run):
    driver = doing(lambda context: context.input("answer", str, context.input("question", int)))
    driver.record(run, 2)
    choices = [Choice("question", 7, step=2)]
    with pytest.raises(ReplayError, match="'answer', which was recorded with other arguments"):
        driver.scenario(run, "fork", choices)
    assert driver.scenario(run, "fork", choices, allow_live=True).load() == ["0", "7"]


def test_a_choice_that_is_never_asked_for_is_an_error(run):
    driver = doing(lambda context: context.input("open", lambda: True) and context.input("price", int))
    driver.record(run, 1)
    assert driver.scenario(run, "shut", [Choice("open", False)]).load() == [False]
    with pytest.raises(ReplayError, match="never asked for the chosen input 'price'"):
        driver.scenario(run, "both", [Choice("open", False), Choice("price", 1)])


def test_runs_are_compared_across_stores_and_without_journals(recorded, local_store):
    twin, changed, plain, sparse = map(local_store.run, ["twin", "changed", "plain", "sparse"])
    shop.driver(every_steps=4).record(twin, 13)
    assert find_divergence(recorded, twin) is None
    Driver(shop.init, shop.stepper(fee=lambda day: day == 7), every_steps=5).record(changed, 20)
    for step in 0, 5, 10:
        plain.save(changed.load(step), step)
    for other, steps in (changed, (7, 6)), (plain, (10, 5)):
        found = find_divergence(recorded, other)
        assert (found.step, found.agreed_at, [d.path for d in found.differences]) == (*steps, [("cash",)])
    sparse.save(1, step=3)
    with pytest.raises(NotFoundError, match="cannot be compared"):
        find_divergence(recorded, sparse)


def test_an_observed_state_is_rebuilt_by_replay(run):
    def driver(start):
        def step(state, context):
            return state[0], state[1] + next(state[0]) * context.input("x", lambda: 2)

        return Driver(lambda: ((n for n in range(start, 99)), 0), step, every_steps=2, observe=lambda state: state[1])

    driver(1).record(run, 3)
    assert driver(1).record(run, 5)[1] == run.load() == 30
    with pytest.raises(DivergenceError, match="at step 2"):
        driver(2).record(run, 6)


class TestOutbox:
    EMITTING = doing(lambda context: [context.emit("ping"), context.emit("ping")], every_steps=2)

    def ids(self, run):
        return [effect.delivery_id for effect in run.outbox.pending()]

    def test_replay_gives_the_same_ids_and_sends_nothing(self, run):
        sent = []
        state = self.EMITTING.record(run, 3, send=sent.append)
        assert [effect.delivery_id for effect in sent] == [each for pair in state for each in pair]
        assert len({effect.delivery_id for effect in sent}) == 6
        assert self.EMITTING.replay(run) == state
        assert self.ids(run) == []

    def test_live_sends_each_effect(self):
        sent = []
        assert self.EMITTING.live(1, send=sent.append) == [[effect.delivery_id for effect in sent]]

    def test_a_fork_replays_its_parents_ids_and_sends_only_its_own(self, run):
        parent = self.EMITTING.record(run, 4)
        fork = run.fork("fork", 3)
        state = self.EMITTING.record(fork, 4)
        assert self.EMITTING.replay(fork) == state
        assert state[:3] == parent[:3]
        assert self.ids(fork) == state[3]
        assert not set(state[3]) & set(parent[3])

    def test_after_a_rewind_only_the_same_effect_has_the_same_id(self, run):
        first = self.EMITTING.record(run, 3)
        run.rewind(2)
        again = doing(lambda context: [context.emit("ping"), context.emit("pong")]).record(run, 3)
        assert again[2][0] == first[2][0]
        assert again[2][1] != first[2][1]
        assert self.ids(run)[4:] == again[2]

    def test_acknowledgements_are_durable_and_pruning_keeps_the_rest(self, durable_location):
        with pagestore.open(durable_location) as store:
            run = store.run("shop")
            self.EMITTING.record(run, 4)
            ids = self.ids(run)
            run.outbox.acknowledge(ids[0], ids[1], ids[4])
            run.prune(keep_last=1, drop_journal=True)
            store.gc()
        with pagestore.open(durable_location) as store:
            assert self.ids(store.run("shop")) == ids[2:4] + ids[5:]

    def test_a_send_that_fails_is_tried_again_on_the_next_start(self, run):
        with pytest.raises(ZeroDivisionError):
            self.EMITTING.record(run, 1, send=lambda effect: 1 / 0)
        sent = []
        assert self.EMITTING.record(run, 1, send=sent.append) == [[effect.delivery_id for effect in sent]]


@pytest.mark.parametrize("step", [1, 7, 11, 17])
def test_a_checkpoint_never_passes_for_a_later_step_that_noted_nothing(run, step):
    driver = Driver(int, lambda state, context: state + 1, every_steps=10)
    driver.record(run, 10)
    driver.record(run, 20)
    fork = run.fork("between", step)
    run.rewind(step)
    for cut in (fork, run):
        with pytest.raises(ReplayError, match="after its checkpoint"):
            cut.load()
        with pytest.raises(ReplayError, match="after its checkpoint"):
            cut.resume(int)
        assert driver.load(cut) == step
        assert driver.record(cut, 25) == driver.replay(cut) == 25
