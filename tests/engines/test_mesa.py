"""Models as users write them: what is shared, what is odd and what cannot be saved."""

import copy
import enum
import gc
import importlib
import os
import re
import signal
import threading
import weakref
from collections import Counter, deque

import numpy as np
import pytest

import pagestore
from pagestore import EnvironmentMismatchError, UnsupportedValueError, UsageError
from pagestore.engines import CheckpointPolicy
from tests.engines.test_mesa_examples import python

mesa = pytest.importorskip("mesa")

from mesa.discrete_space import Cell, CellAgent, OrthogonalMooreGrid  # noqa: E402
from mesa.experimental.continuous_space import ContinuousSpace, ContinuousSpaceAgent  # noqa: E402
from mesa.experimental.devs import ABMSimulator  # noqa: E402

from pagestore.engines.mesa import attach, internals, load, reseed, save  # noqa: E402


class Mood(enum.Enum):
    CALM = 1
    CROSS = 2


class Walker(CellAgent):
    def __init__(self, model):
        super().__init__(model)
        self.cell = model.grid.all_cells.select_random_cell()
        self.wealth = 0

    def step(self):
        self.cell = self.cell.neighborhood.select_random_cell()
        self.wealth += self.random.randrange(3)


class Town(mesa.Model):
    def __init__(self, walker=Walker, count=4, cell_klass=Cell):
        super().__init__(rng=3)
        self.grid = OrthogonalMooreGrid((4, 5), random=self.random, cell_klass=cell_klass)
        self.grid.create_property_layer("sugar", 1.0)
        self.total = 0
        self.datacollector = mesa.DataCollector(
            {"total": "total"}, {"wealth": "wealth"}, {walker: {"half": lambda a: a.wealth / 2}}, {"log": ["note"]}
        )
        walker.create_agents(self, count)

    def step(self):
        self.agents.shuffle_do("step")
        self.total = sum(self.agents.get("wealth"))
        self.datacollector.collect(self)
        self.datacollector.add_table_row("log", {"note": f"step {self.steps}"})
        self.running = self.steps < 7


class Box:
    def __init__(self, held=None):
        self.held = held

    def ring(self):
        self.held.total = -1


@pytest.fixture
def run():
    with pagestore.open("memory://") as store:
        yield store.run("town")


def restored(run, model):
    save(run, model, (run.step or 0) + 1)
    return load(run, allow_pickle=True)


def stepped(model, steps):
    for _ in range(steps):
        model.step()
    return model


def test_plain_parts_are_read_without_unpickling(run):
    model = attach(run, Town(), allow_pickle=True)
    model.agents[0].mood, model.agents[1].mood = Mood
    stepped(model, 3)
    wealth, collected = model.agents.get("wealth"), ("collected", "datacollector")
    assert list(run.series(("model", "total"), 1).values()) == model.datacollector.model_vars["total"]
    assert run.load(path=("agents", "Walker", "wealth")).tolist() == wealth
    assert run.load(path=("agents", "Walker", "mood")) == ["CALM", "CROSS", None, None]
    assert run.load(path=(*collected, "model", "total")) == model.datacollector.model_vars["total"]
    assert run.load(path=(*collected, "agents", 3, "wealth")).tolist() == wealth
    assert (run.load(path=(*collected, "agent_types", 3, "Walker", "half")) * 2).tolist() == wealth
    assert run.load(path=(*collected, "tables", "log", "note")) == ["step 1", "step 2", "step 3"]
    assert (run.load(path=("layers", "grid", "empty")) == model.grid.empty.data).all()


class Hamlet(mesa.Model):
    def __init__(self):
        super().__init__()
        self.grid = OrthogonalMooreGrid((3, 3), random=self.random)
        self.datacollector = mesa.DataCollector({"steps": "steps"})

    def step(self):
        self.datacollector.collect(self)


def test_a_model_needs_trust_and_only_its_lambdas_need_pickle(run):
    with pytest.raises(UnsupportedValueError, match=re.escape("trust=['mesa']")):
        attach(run, Hamlet())
    assert not save(run, Hamlet()).pickled
    with pytest.raises(UnsupportedValueError, match=re.escape("trust=['mesa']")):
        load(run)
    with pagestore.open("memory://", trust=["mesa"]) as store:
        attach(store.run("r"), Hamlet()).step()
        assert attach(store.run("r"), Hamlet).steps == 1
        with pytest.raises(UnsupportedValueError, match="allow_pickle"):
            attach(store.run("lambdas"), Town())


def test_an_update_of_a_plain_path_or_of_the_objects_changes_the_model(run):
    model = Hamlet()
    model.rate, model.size, model.mood = 1, 1, Mood.CALM
    for cell in list(model.grid)[:3]:
        agent = CellAgent(model)
        agent.cell, agent.wealth = cell, 5
    model.grid.create_property_layer("height", 2.0)
    save(run, model)
    run.update({("model", "rate"): 2, ("model", "mood"): "CROSS", ("agents", "CellAgent", "wealth", 1): 9})
    run.update({("objects", "size"): 3})
    back = load(run, allow_pickle=True)
    assert (back.rate, back.size, back.mood, back.agents.get("wealth")) == (2, 3, Mood.CROSS, [5, 9, 5])
    assert back.agents[0].cell.height == 2.0


def test_a_model_that_is_saved_without_the_adapter_loads(run):
    model = Town()
    model.step()
    model.near = [cell.neighborhood for cell in model.grid]
    assert len(run.save(model, allow_pickle=True).load(allow_pickle=True).agents) == len(model.agents)


def test_another_version_of_mesa_is_refused(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mesa, "__version__", "0.1")
        save(run, Town())
    with pytest.raises(EnvironmentMismatchError, match=r"Mesa was 0\.1"):
        load(run, allow_pickle=True)
    assert run.load(path=("model", "total")) == 0


VALUES = [
    [1, 1.0, True, None],
    [2**70, 1, 2, 3],
    [-0.0, float("nan"), float("inf"), 0.0],
    [np.float32(1.5), np.float32(2), np.float32(3), np.float32(4)],
    [np.int64(1), 1, np.bool_(True), "\ud800"],
    [(1, 2), (), (1, [2, {"a": b"x"}]), [(), [], {}]],
    [Mood.CALM, Mood.CROSS, None, Counter("aab")],
    [deque([1], 3), deque(), {1}, frozenset()],
    [np.arange(3), np.eye(2, dtype="f4"), np.array([None, 1]), np.array(3)],
    [{"a": 1, "b": 2}, {"b": 1, "a": 2}, {"a": 3, "b": 4}, {"a": Mood.CALM, "b": []}],
    [{"a": 1, "b": []}, {"a": 1.0, "b": [Mood.CALM]}, {"a": 3, "b": 4}, {"a": None, "b": ()}],
    [{"a": 1, "b": 2}, {"a": 1}, {"b": Mood.CALM}, {}],
]


@pytest.mark.parametrize("values", VALUES, ids=range(len(VALUES)))
def test_values_keep_their_types_wherever_they_are(run, values):
    model = Town(cell_klass=type("Plot", (Cell,), {}))
    for agent, cell, value in zip(model.agents, model.grid, values, strict=False):
        agent.value, cell.value = copy.deepcopy(value), copy.deepcopy(value)
    model.values, model.datacollector.model_vars["total"] = copy.deepcopy(values), copy.deepcopy(values)
    model.datacollector._agent_records[0] = [(0, 1, value) for value in copy.deepcopy(values)]
    back = restored(run, model)
    for found in (
        back.agents.get("value"),
        [cell.value for cell in back.grid if hasattr(cell, "value")],
        back.values,
        back.datacollector.model_vars["total"],
        [row[2] for row in back.datacollector._agent_records[0]],
    ):
        assert repr(found) == repr(values)


HOLDERS = {
    "agent": lambda model: model.agents[0],
    "other agent": lambda model: model.agents[1],
    "model": lambda model: model,
    "grid": lambda model: model.grid,
    "box": lambda model: model.box,
}


@pytest.mark.parametrize("make", [list, dict, deque, Box, lambda: np.zeros(3), lambda: np.zeros(9000)])
@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: [x, 1], lambda x: {0: x}, None])
def test_what_two_holders_share_stays_shared(run, make, wrap):
    names = list(HOLDERS)
    for pair in zip(names, names[1:] + names[:1], strict=True):
        model = Town(count=2)
        model.box = Box()
        first, second = (HOLDERS[name](model) for name in pair)
        first.shared = make()
        second.shared = wrap(first.shared) if wrap else first.shared
        back = restored(run, model)
        first, second = (HOLDERS[name](back) for name in pair)
        assert first.shared is (second.shared[0] if wrap else second.shared), pair


def test_a_list_in_a_shared_tuple_stays_shared_and_equal_lists_stay_apart(run):
    model = Town()
    model.agents[0].pair = model.grid.pair = (1, [])
    for agent in model.agents:
        agent.own = []
    back = restored(run, model)
    assert back.agents[0].pair[1] is back.grid.pair[1]
    assert len({id(agent.own) for agent in back.agents}) == 4


def test_sharing_is_found_between_distant_parts_of_a_long_column(run):
    model = Town()
    model.grid.notes = [{"n": [number]} for number in range(20_000)]
    model.grid.notes[-1]["n"] = model.grid.notes[0]["n"]
    notes = restored(run, model).grid.notes
    assert notes == model.grid.notes
    assert notes[-1]["n"] is notes[0]["n"]


def test_aliases_of_mesas_own_containers_survive(run):
    model = stepped(Town(), 2)
    collector = model.datacollector
    model.box = Box([model.grid[0, 0]._agents, collector.model_vars["total"], collector._agent_records[1]])
    model.tables, model.sugar, model.some = collector.tables, model.grid.sugar.data, model.grid[1, 1].neighborhood
    back = restored(run, model)
    collector = back.datacollector
    expected = [back.grid[0, 0]._agents, collector.model_vars["total"], collector._agent_records[1]]
    assert list(map(id, back.box.held)) == list(map(id, expected))
    assert back.tables is collector.tables
    assert back.sugar is back.grid.sugar.data
    assert all(back.some[cell] is cell._agents for cell in back.some)
    assert run.load(path=("collected", "datacollector", "model", "total")) == collector.model_vars["total"]


def test_long_chains_removed_agents_and_ids(run):
    model = Town(count=3000)
    agents = list(model.agents)
    for agent, friend in zip(agents, agents[1:] + agents[:1], strict=True):
        agent.friend = friend
    model.rich = model.agents.select(lambda agent: agent.unique_id in (2, 5))
    model.box = Box({agents[7]: agents[-1]})
    for agent in agents[-3:]:
        agent.remove()
    back = restored(run, model)
    assert list(back.rich) == [back.agents[1], back.agents[4]]
    assert back.box.held[back.agents[7]] is back.agents[-1].friend.friend.friend
    assert back.box.held[back.agents[7]].friend is back.agents[0]
    assert Walker(back).unique_id == 3001


def test_a_removed_agent_leaves_the_weak_sets_of_a_loaded_model(run):
    model = Town()
    model.chosen = model.agents.select(at_most=2)
    gc.disable()
    try:
        back = restored(run, model)
        back.agents[0].remove()
        assert back.chosen.get("unique_id") == [2]
    finally:
        gc.enable()


def test_changes_to_old_records_and_to_connections_are_saved(run):
    model = stepped(Town(), 2)
    save(run, model)
    step, agent_id, wealth = model.datacollector._agent_records[1][0]
    model.datacollector._agent_records[1][0] = step, agent_id, float(wealth)
    model.grid.add_connection(model.grid[0, 0], model.grid[3, 4])
    model.grid.remove_connection(model.grid[0, 0], model.grid[0, 1])
    back = restored(run, model)
    assert repr(back.datacollector._agent_records) == repr(model.datacollector._agent_records)
    assert back.datacollector._agenttype_records == model.datacollector._agenttype_records
    assert {cell.coordinate for cell in back.grid[0, 0].neighborhood} == {(1, 0), (1, 1), (3, 4)}


def test_each_loaded_grid_has_its_own_layers(run):
    model = Town()
    model.box = Box(OrthogonalMooreGrid((50, 50), random=model.random))
    first, second = restored(run, model), load(run, allow_pickle=True)
    first.grid[1, 2].sugar = 5
    first.box.held[49, 49].empty = False
    assert [each.grid.sugar.data[1, 2] for each in (model, first, second)] == [1, 5, 1]
    assert [each.box.held.empty.data.all() for each in (model, first, second)] == [True, False, True]


def test_continuous_and_older_spaces(run):
    model = Town(count=0)
    model.space = ContinuousSpace([[0, 1], [0, 1]], random=model.random)
    model.old = mesa.space.MultiGrid(3, 3, torus=True)
    ContinuousSpaceAgent(model.space, model).position = [0.1, 0.2]
    model.old.place_agent(mesa.Agent(model), (1, 2))
    back = restored(run, model)
    back.agents[0].position = [0.5, 0.5]
    assert back.space.agent_positions.tolist() == back.space._agent_positions[:1].tolist() == [[0.5, 0.5]]
    assert back.old.get_cell_list_contents([(1, 2)]) == [back.agents[1]]


def test_local_classes_with_slots_hashes_and_their_own_state(run):
    class Careful(Walker):
        __slots__ = ("extra",)

        def __hash__(self):
            return hash(getattr(self, "name", 0))

    class Locking(Walker):
        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "lock"}

        def __setstate__(self, state):
            vars(self).update(state, lock="new", cell_was=state["_mesa_cell"].coordinate)

    model = Town(Careful)
    model.agents[0].extra = [model.agents[1]]
    Locking(model).lock = threading.Lock()
    model.box = Box({model.agents[2]})
    back = restored(run, model)
    assert back.agents[0].extra == [back.agents[1]]
    assert not hasattr(back.agents[1], "extra")
    assert back.box.held == {back.agents[2]}
    assert (back.agents[4].lock, back.agents[4].cell_was) == ("new", model.agents[4].cell.coordinate)


def test_weak_references_and_events_whose_target_only_the_script_holds(run):
    model = Town()
    bell = Box(model)
    model.events = internals.EventList()
    model.events.add_event(internals.Event(1, bell.ring))
    model.owned = Box()
    model.weak = [weakref.ref(model.owned), weakref.ref(Box()), weakref.WeakValueDictionary(a=model.agents[0])]
    back = restored(run, restored(run, model))
    gc.collect()
    back.events.pop_event().execute()
    assert (back.total, model.total) == (-1, 0)
    assert (back.weak[0](), back.weak[1](), back.weak[2]["a"]) == (back.owned, None, back.agents[0])
    del back.owned
    assert back.weak[0]() is None


def test_what_cannot_be_saved_is_refused_and_nothing_is_committed(run):
    model = Town()
    model.agents[0].lock = threading.Lock()
    with pytest.raises(UnsupportedValueError, match="lock"):
        save(run, model)
    with pytest.raises(UnsupportedValueError, match="Odd"):
        save(run, Town(cell_klass=type("Odd", (Cell,), {"__getstate__": lambda self: {}})))
    assert run.step is None


def test_misuse_is_named(run):
    with pytest.raises(UsageError, match="not a dict"):
        save(run, {})
    with pytest.raises(UsageError, match="seed"):
        reseed(Town(), -1)
    with pytest.raises(UsageError, match="either"):
        attach(run, Town(), every_steps=2, policy=CheckpointPolicy(), allow_pickle=True)
    model = attach(run, Town(), allow_pickle=True)
    with pytest.raises(UsageError, match="already attached"):
        attach(run.store.run("second"), model, allow_pickle=True)
    with pytest.raises(UsageError, match="holds a Town"):
        attach(run, mesa.Model(), allow_pickle=True)
    run.save({"x": 1})
    with pytest.raises(UsageError, match="not a Mesa checkpoint"):
        load(run, allow_pickle=True)


def test_attach_saves_by_policy_and_at_the_end_and_resumes(run):
    stepped(attach(run, Town, every_steps=3, allow_pickle=True), 4)
    stepped(load(run, allow_pickle=True), 3)
    assert run.step == 3  # A loaded model is not attached.
    model = attach(run, lambda: pytest.fail("the run exists"), every_steps=3, allow_pickle=True)
    model.run_model()
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [0, 3, 6, 7]
    assert model.datacollector._agent_records == stepped(Town(), 7).datacollector._agent_records


@pytest.mark.skipif(not hasattr(mesa.Model, "run_for"), reason="this Mesa's models have no clock")
def test_steps_within_one_run_for_are_saved_with_the_next_one_pending(run):
    attach(run, Town(), allow_pickle=True).run_for(4.5)
    model = load(run, 2, allow_pickle=True)
    model.run_until(4)
    assert list(run.series(("model", "total"), 1).values()) == model.datacollector.model_vars["total"]


def test_sigterm_saves_the_step_and_stops(run):
    with CheckpointPolicy(every_steps=100) as policy:
        model = stepped(attach(run, Town(), policy=policy, allow_pickle=True), 2)
        os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(SystemExit):
            model.run_model()
    assert run.step == model.steps == 3


def test_a_background_save_holds_the_state_at_the_call(run):
    model = stepped(Town(), 1)
    save(run, model, background=True)
    model.grid.sugar.data[:] = 9
    stepped(model, 2)
    back = load(run, allow_pickle=True)
    assert (back.steps, len(back.datacollector.model_vars["total"]), back.grid[0, 0].sugar) == (1, 1, 1)


SCRIPT = """
import sys, mesa, pagestore
from pagestore.engines.mesa import attach

class Wolf(mesa.Agent): ...

class Wood(mesa.Model):
    def step(self):
        Wolf(self)

with pagestore.open(sys.argv[1]) as store:
    model = attach(store.run("wood"), Wood(), allow_pickle=True)
    model.step()
    print(type(model) is Wood, model.agents_by_type[Wolf].get("unique_id"))
"""


def test_classes_of_a_script_are_the_scripts_own_after_a_restart(tmp_path):
    assert [python("-c", SCRIPT, tmp_path / "s").strip() for _ in range(2)] == [b"True [1]", b"True [1, 2]"]
    with pagestore.open(tmp_path / "s") as store, pytest.raises(UnsupportedValueError, match="__main__:Wo"):
        load(store.run("wood"), allow_pickle=True)


class Ticking(mesa.Model):
    def __init__(self):
        super().__init__()
        self.ticks = 0
        self.simulator = ABMSimulator()
        self.simulator.setup(self)

    def step(self):
        self.ticks += 1


@pytest.mark.filterwarnings("ignore:ABMSimulator is deprecated")
def test_steps_taken_one_event_at_a_time_are_saved(run):
    attach(run, Ticking, allow_pickle=True).simulator.run_next_event()
    assert run.series(("model", "ticks")) == {0: 0, 1: 1}
    load(run, 0, allow_pickle=True).simulator.run_next_event()
    assert run.step == 1
    attach(run.fork("again", 0), Ticking, allow_pickle=True).simulator.run_next_event()
    assert run.store.run("again").step == 1


def test_mesa_4_is_refused_with_what_to_do(monkeypatch):
    monkeypatch.setattr(mesa, "__version__", "4.0.0a0")
    with pytest.raises(ImportError, match=r'this is Mesa 4\.0\.0a0.*"mesa>=3\.3,<4"'):
        importlib.reload(importlib.import_module("pagestore.engines.mesa"))
