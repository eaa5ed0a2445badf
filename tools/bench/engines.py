"""Third-party engines, unchanged, beside cloudpickle + zstd. The tests of real engines use the same set-ups."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.measure import print_table
from tools.bench.peers import PausedCloudpickleZstd, TrustingPagestore
from tools.bench.states import RATIOS, beside, race

_STEPS = 40


@dataclass(frozen=True)
class Engine:
    """`result` gives, by the engine's own means, the array that `path` leads to in a saved state."""

    package: str
    build: Callable[[float], Any]
    step: Callable[[Any], object]
    result: Callable[[Any], Any]
    path: tuple[Any, ...]
    trust: tuple[str, ...]
    needs_pickle: bool = False

    def states(self, scale: float = 1.0) -> Iterator[Any]:
        state = self.build(scale)
        while True:
            yield state
            self.step(state)


def epidemic(scale: float) -> Any:
    import starsim

    sim = starsim.Sim(n_agents=int(20_000 * scale), diseases="sir", networks="random", dur=200, verbose=0)
    sim.init()
    return sim


def copper(scale: float) -> Any:
    from ase import units
    from ase.build import bulk
    from ase.calculators.emt import EMT
    from ase.md.langevin import Langevin

    atoms = bulk("Cu", cubic=True) * max(round(4 * scale ** (1 / 3)), 2)
    atoms.calc = EMT()
    with warnings.catch_warnings(action="ignore"):
        return Langevin(atoms, 2 * units.fs, temperature_K=600, friction=0.01, rng=np.random.default_rng(0))


def voters(scale: float) -> Any:
    import networkx

    graph = networkx.barabasi_albert_graph(int(20_000 * scale), 3, seed=0)
    rng = np.random.default_rng(0)
    networkx.set_node_attributes(graph, {node: rng.random() for node in graph}, "opinion")
    return {"graph": graph, "rng": rng, "sampled": np.zeros(100)}


def vote(state: Any) -> None:
    graph, rng = state["graph"], state["rng"]
    for node in rng.integers(len(graph), size=len(graph) // 100).tolist():
        if neighbours := list(graph[node]):
            other = neighbours[rng.integers(len(neighbours))]
            graph.nodes[node]["opinion"] = graph.nodes[other]["opinion"]
            if rng.random() < 0.1:
                graph.remove_edge(node, other)
                graph.add_edge(node, int(rng.integers(len(graph))))
    state["sampled"] += [graph.nodes[node]["opinion"] for node in range(100)]


def traders(scale: float) -> Any:
    from tools.bench.engine_models import Market

    model = Market({"agents": int(5000 * scale), "seed": 1})
    model.sim_setup(steps=10_000)
    return model


def pendulum(scale: float) -> Any:
    import gymnasium

    env = gymnasium.make("Pendulum-v1")
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    return {
        "env": env,
        "observation": observation,
        "buffer": np.random.default_rng(0).random((int(2e5 * scale), 5)),
        "n": 0,
    }


def act(state: Any) -> None:
    env = state["env"]
    for _ in range(50):
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        state["buffer"][state["n"] % len(state["buffer"])] = *state["observation"], *action, reward
        state["observation"], state["n"] = env.reset()[0] if terminated or truncated else observation, state["n"] + 1


def planets(scale: float) -> Any:
    import rebound

    sim, rng = rebound.Simulation(), np.random.default_rng(0)
    sim.integrator, sim.dt = "whfast", 0.01
    sim.add(m=1)
    for distance in np.linspace(1, 30, int(300 * scale) + 2):
        sim.add(m=1e-9, a=distance, f=6 * rng.random())
    return {"sim": sim, "x": np.zeros(sim.N)}


def orbit(state: Any) -> None:
    state["sim"].steps(10)
    state["x"][:] = [particle.x for particle in state["sim"].particles]


def log_density(point: Any) -> float:
    return float(-0.5 * point @ point)


def walkers(scale: float) -> Any:
    import emcee

    sampler = emcee.EnsembleSampler(int(500 * scale) + 20, 8, log_density)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(np.random.default_rng(0).normal(size=(sampler.nwalkers, 8)), 1)
    return sampler


def population(scale: float) -> Any:
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.problems import get_problem

    algorithm = NSGA2(pop_size=int(300 * scale) + 10)
    algorithm.setup(get_problem("zdt1"), termination=("n_gen", 10_000), seed=1)
    algorithm.next()
    return algorithm


ENGINES = {
    "Starsim": Engine(
        "starsim",
        epidemic,
        lambda sim: sim.run_one_step(),
        lambda sim: sim.diseases.sir.results.n_infected.values,
        ("diseases", "sir", "results", "n_infected", "values"),
        ("numpy", "pandas", "scipy", "sciris", "starsim"),
    ),
    "ASE": Engine(
        "ase", copper, lambda md: md.run(1), lambda md: md.atoms.positions, ("atoms", "arrays", "positions"), (), True
    ),
    "networkx": Engine("networkx", voters, vote, lambda state: state["sampled"], ("sampled",), ("networkx",)),
    "agentpy": Engine(
        "agentpy",
        traders,
        lambda model: model.sim_step(),
        lambda model: model.log["gini"],
        ("log", "gini"),
        ("agentpy",),
    ),
    "Gymnasium": Engine(
        "gymnasium",
        pendulum,
        act,
        lambda state: state["env"].unwrapped.state,
        ("env", "env", "env", "env", "state"),
        ("gymnasium",),
    ),
    "REBOUND": Engine("rebound", planets, orbit, lambda state: state["x"], ("x",), ("rebound",)),
    "emcee": Engine(
        "emcee",
        walkers,
        lambda sampler: sampler.run_mcmc(None, 1),
        lambda sampler: sampler.get_chain(),
        ("backend", "chain"),
        ("emcee",),
    ),
    "pymoo": Engine(
        "pymoo",
        population,
        lambda algorithm: algorithm.next(),
        lambda algorithm: algorithm.off[0].X,
        ("off", 0, "_X"),
        ("numpy", "pymoo"),
    ),
}
WORKLOADS = {name: engine.states for name, engine in ENGINES.items()}


def run(scale: float, *only: str) -> None:
    def rows() -> Iterator[list[str]]:
        for name in only or ENGINES:
            engine, peers = ENGINES[name], [TrustingPagestore, PausedCloudpickleZstd]
            with tempfile.TemporaryDirectory() as root:
                results = race(engine.states(scale), _STEPS, peers, Path(root), partial(_fingerprint, engine), every=4)
                yield [name, *beside(*results)]

    print_table(["Engine", *RATIOS], rows())


def _fingerprint(engine: Engine, state: Any) -> bytes:
    return np.asarray(engine.result(state)).tobytes()
