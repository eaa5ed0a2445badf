"""What a resumed group gets when its blocks have changed since `init`, or its ranks are not those that saved."""

import numpy as np
import pytest

import pagestore
from pagestore import EnvironmentMismatchError
from pagestore.engines.mpi import Block, Group
from tests.mpi.test_group import Solver, resume
from tools.stress.simulated_ranks import on_ranks


@pytest.fixture
def memory():
    with pagestore.open("memory://") as store:
        yield store


def block(comm, fill=0, length=6, cuts=None):
    cuts = cuts or [length * rank // comm.size for rank in range(comm.size + 1)]
    low, high = cuts[comm.rank : comm.rank + 2]
    return Block(np.arange(low, high) + 10.0 * fill, low, length)


def job(store, count, init, *changes):
    """Resume, and save after each change. Returns each rank's last state."""

    def program(comm):
        group = Group(store.run("r"), comm)
        state, _ = group.resume(lambda: init(comm))
        for change in changes:
            state = change(state, comm) or state
            group.save(state)
        return state

    return on_ranks(count, program)


def plain(value):
    if isinstance(value, Block):
        return value.start, value.shape, value.array.dtype, value.array.tolist()
    if isinstance(value, dict | list | tuple):
        return type(value), [(key, plain(value[key])) for key in (value if type(value) is dict else range(len(value)))]
    return plain(vars(value)) if isinstance(value, Solver) else value


def patches(comm, shift):
    return {at: Block(np.full(1, at + shift), at, 5) for at in range(5) if (at + shift) % comm.size == comm.rank}


CHANGING = {
    "balanced": lambda comm, k: {"u": block(comm, k, cuts=k and [0, 5, 6]), "v": block(comm, k)},
    "patches": lambda comm, k: {"u": patches(comm, k)},
    "longer": lambda comm, k: {"x": block(comm, k, 6 + k)},
    "late": lambda comm, k: Solver(block(comm, k), block(comm, 7) if k else None),
    "more": lambda comm, k: {"levels": [block(comm, level) for level in range(k + 1)]},
    "dropped": lambda comm, k: {"u": block(comm, k)} | ({} if k else {"scratch": block(comm)}),
}


@pytest.mark.parametrize("name", CHANGING)
def test_ranks_get_the_blocks_that_they_saved(memory, name):
    def init(comm):
        return CHANGING[name](comm, 0)

    saved = job(memory, 2, init, lambda state, comm: CHANGING[name](comm, 1))
    assert plain(job(memory, 2, init, lambda state, comm: None)) == plain(saved)
    assert plain(resume(memory, 2, init)) == plain(saved)
    memory.run("r").fork("luck", reseed=1)
    assert plain(resume(memory, 2, init, "luck")) == plain(saved)
    if name not in ("balanced", "patches"):
        with pytest.raises(EnvironmentMismatchError, match=r"Resume on 2 ranks .* or make init\(\) give Blocks"):
            resume(memory, 3, init)
        states = resume(memory, 3, lambda comm: CHANGING[name](comm, 1))
        assert plain(states) == plain(on_ranks(3, lambda comm: CHANGING[name](comm, 1)))


def test_a_division_that_the_user_chooses_counts_unless_other_values_follow_from_the_old_one(memory):
    def state_of(cuts):
        return lambda comm: {"u": block(comm, cuts=cuts), "cuts": cuts}

    job(memory, 2, state_of([0, 3, 6]), lambda state, comm: state_of([0, 5, 6])(comm))
    assert resume(memory, 2, state_of([0, 5, 6]))[1]["u"].start == (5,)
    with pytest.raises(EnvironmentMismatchError, match=r"other Blocks .* state\['cuts'\]"):
        resume(memory, 2, state_of([0, 1, 6]))
    memory.run("r").update(delete=["cuts"])
    assert job(memory, 2, state_of([0, 1, 6]), lambda state, comm: None)[1]["u"].array.tolist() == [1, 2, 3, 4, 5]
    assert resume(memory, 2, state_of([0, 1, 6]))[1]["u"].start == (1,)


@pytest.mark.parametrize("count", [2, 3])
def test_blocks_share_what_they_did_when_saved_and_not_what_they_do_in_init(memory, count):
    def init(comm):
        u, a = block(comm), block(comm, 1)
        at_rest = {"u": u, "old": Block(u.array, u.start, u.shape)}
        return at_rest | {"now": a, "a": a, "b": block(comm, 2), "c": block(comm, 3), "d": block(comm, 4)}

    def change(state, comm):
        state["u"].array = state["u"].array + 100
        state["now"], state["d"].array = state["b"], state["c"].array

    job(memory, 2, init, change)
    expected = on_ranks(count, init)
    for state, wanted in zip(resume(memory, count, init), expected, strict=True):
        change(wanted, None)
        assert plain(state) == plain(wanted)
        assert state["now"] is state["b"]
        assert state["d"].array is state["c"].array and state["d"] is not state["c"]
    memory.run("r").update({"d": np.zeros(6)})
    state = resume(memory, count, init)[0]
    assert (state["c"].array[0], state["d"].array[0]) == (30, 0)


def test_blocks_that_overlap_in_memory_do_so_again_or_are_refused(memory):
    def init(comm, overlap=True):
        both = np.zeros((1, 2))
        first = both[:, 0] if overlap else np.zeros(1)
        return {"both": Block(both, (comm.rank, 0), (2, 2)), "first": Block(first, comm.rank, 2)}

    job(memory, 2, init, lambda state, comm: state["both"].array.fill(3))
    state = resume(memory, 2, init)[1]
    state["first"].array += 1
    assert state["both"].array.tolist() == [[4, 3]]
    with pytest.raises(EnvironmentMismatchError, match="shared memory when they were saved"):
        resume(memory, 2, lambda comm: init(comm, overlap=False))


def test_one_list_of_blocks_in_two_places_stays_one(memory):
    def init(comm):
        return {"new": patches(comm, 0), "old": patches(comm, 0)}

    saved = job(memory, 2, init, lambda state, comm: state.update(old=state["new"]))
    states = resume(memory, 2, init)
    assert plain(states) == plain(saved)
    assert states[1]["old"] is states[1]["new"]
    assert all(state["old"] is state["new"] for state in resume(memory, 3, init))


@pytest.mark.parametrize(
    ("before", "after", "value_of"),
    [
        (1, 3, lambda comm: np.arange(comm.rank, 12, comm.size)),
        (1, 2, lambda comm: np.random.default_rng(comm.rank)),
        (2, 3, lambda comm: 6 // comm.size),
        (2, 1, lambda comm: np.zeros(6 // comm.size)),
    ],
)
def test_what_init_makes_for_a_rank_is_refused_on_another_count(memory, before, after, value_of):
    def init(comm):
        return {"u": block(comm), "mine": value_of(comm), "t": 0}

    job(memory, before, init, lambda state, comm: state.update(t=1))
    with pytest.raises(EnvironmentMismatchError, match=r"gives for state\['mine'\] depends on the rank"):
        resume(memory, after, init)
    memory.run("r").update(delete=["mine"])
    assert [state["t"] for state in resume(memory, after, init)] == [1] * after


def test_a_plain_runs_values_are_not_copied_to_ranks_that_have_their_own(memory):
    memory.run("r").save({"ids": [0, 1]})
    with pytest.raises(EnvironmentMismatchError, match=r"state\['ids'\] depends on the rank"):
        resume(memory, 2, lambda comm: {"ids": [comm.rank]})


def test_a_single_ranks_value_that_turns_out_to_be_its_own_is_not_saved_as_everyones(memory):
    def init(comm):
        return {"particles": [], "log": [], "unused": []}

    def add(key, value_of):
        return lambda state, comm: state[key].append(value_of(comm))

    job(memory, 1, init, add("particles", lambda comm: 1), add("log", lambda comm: 1))
    job(memory, 2, init, add("log", lambda comm: 2), add("log", lambda c: c.rank), add("unused", lambda c: c.rank))
    with pytest.raises(EnvironmentMismatchError, match=r"state\['particles'\] now differs by rank, but at step 2"):
        job(memory, 2, init, add("particles", lambda comm: comm.rank))
    assert memory.run("r").step == 5


def test_a_value_stays_by_rank_when_the_ranks_agree_by_chance(memory):
    def init(comm):
        return {"n": 0}

    job(memory, 2, init, lambda state, comm: {"n": 1 + comm.rank}, lambda state, comm: {"n": 2})
    job(memory, 2, init, lambda state, comm: {"n": 3})
    on_ranks(2, lambda comm: Group(memory.run("r"), comm).save({"n": 4}))
    assert memory.run("r").series("n") == {0: 0, 1: [1, 2], 2: [2, 2], 3: [3, 3], 4: [4, 4]}
    with pytest.raises(EnvironmentMismatchError, match="for each of 2 ranks"):
        resume(memory, 3, init)


def test_a_path_can_take_a_slice_of_the_ranks(memory):
    def init(comm):
        shared = [comm.rank]
        return {"p": np.arange(3.0) + comm.rank, "agents": [Solver(shared, shared), Solver(comm.rank * 2)]}

    job(memory, 3, init)
    run = memory.run("r")
    assert [each.tolist() for each in run.load(path=("p", np.s_[1:]))] == [[1, 2, 3], [2, 3, 4]]
    assert run.load(path=("p", np.s_[::-1], 0)) == [2, 1, 0]
    assert run.load(path=("agents", np.s_[:], 1, "u")) == [0, 2, 4]
    firsts = run.load(path=("agents", np.s_[:], 0))
    assert [(each.u, each.u is each.other) for each in firsts] == [([rank], True) for rank in range(3)]
