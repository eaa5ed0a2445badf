"""Groups whose ranks are threads. `test_mpiexec` has those that need processes of their own."""

import dataclasses
import itertools
import threading
from collections import OrderedDict, namedtuple
from contextlib import closing
from random import Random

import numpy as np
import pytest

import pagestore
from pagestore import ConflictError, EnvironmentMismatchError, UnsupportedValueError, UsageError
from pagestore.engines.mpi import Block, Group
from pagestore.engines.mpi.planning import ReadPlanner
from pagestore.engines.mpi.saving import LeaderSave
from pagestore.history import deletion
from pagestore.pages.backend import RetryError
from pagestore.pages.page import Page
from pagestore.store import backend_of
from pagestore.trees.writer import DraftWriter
from tests.values.test_slices import random_key
from tools.bench.mpi import costs
from tools.stress.simulated_ranks import on_ranks

WHOLE = np.random.default_rng(0).random((12, 10))
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Solver:
    u: object
    other: object = None


@pytest.fixture
def memory():
    with pagestore.open("memory://") as store:
        yield store


def rows(whole, comm, *, blank=False):
    low, high = (len(whole) * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    mine = np.zeros_like(whole[low:high]) if blank else whole[low:high].copy()
    return Block(mine, (low, *[0] * (whole.ndim - 1)), whole.shape)


def save(store, count, state_of, step=None, name="r"):
    return on_ranks(count, lambda comm: Group(store.run(name), comm).save(state_of(comm), step))


def resume(store, count, init, name="r", **options):
    return on_ranks(count, lambda comm: Group(store.run(name), comm).resume(lambda: init(comm), **options)[0])


def fails_on_all(store, count, action, error, match):
    def program(comm):
        with pytest.raises(error, match=match):
            action(Group(store.run("r"), comm), comm)

    on_ranks(count, program)


def random_boxes(random, start, size, count):
    if count == 1:
        return [(start, size)]
    axis, share = random.randrange(len(size)), random.randint(1, count - 1)
    cut = random.randint(0, size[axis])

    def changed(numbers, to):
        return (*numbers[:axis], to, *numbers[axis + 1 :])

    first = random_boxes(random, start, changed(size, cut), share)
    return first + random_boxes(
        random, changed(start, start[axis] + cut), changed(size, size[axis] - cut), count - share
    )


def cells(start, size):
    return tuple(slice(at, at + length) for at, length in zip(start, size, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_any_decomposition_resumes_on_any_other(memory, seed):
    random = Random(seed)
    shape = tuple(random.randint(1, 9) for _ in range(random.randint(1, 3)))
    whole = (
        np.random.default_rng(seed).integers(0, 999, shape).astype(random.choice(["f8", ">i2", "c8", "U3", "i1,f8"]))
    )

    def patches(count, source):
        """Some ranks get several, and some none. Each is a view, inside ghost cells."""
        found = [[] for _ in range(count)]
        for start, size in random_boxes(random, (0,) * len(shape), shape, random.randint(1, 7)):
            inner = np.zeros([length + 2 for length in size], whole.dtype, random.choice("CF"))[
                cells([1] * len(size), size)
            ]
            inner[...] = source[cells(start, size)]
            random.choice(found).append(Block(inner, start, shape))
        return found

    written, blank = patches(random.randint(1, 4), whole), patches(random.randint(1, 4), np.zeros_like(whole))
    save(memory, len(written), lambda comm: {"u": written[comm.rank]})
    run = memory.run("r")
    np.testing.assert_array_equal(run.load()["u"], whole, strict=True)
    for key in (random_key(random, shape) for _ in range(10)):
        np.testing.assert_array_equal(run.load(path=("u", key)), whole[key])
    for state, mine in zip(resume(memory, len(blank), lambda comm: {"u": blank[comm.rank]}), blank, strict=True):
        assert state["u"] is mine
        for block in mine:
            np.testing.assert_array_equal(block.array, whole[cells(block.start, block.array.shape)])


def test_the_result_is_an_ordinary_run(store, tmp_path):
    whole = np.random.default_rng(1).random((600, 700))
    table = np.arange(20_000.0)

    def program(comm):
        group = Group(store.run("r"), comm)
        state, step = group.resume(lambda: {"t": 0, "u": rows(whole, comm), "table": table, "mine": [comm.rank]})
        for step in range(1, 5):
            state["t"] = step
            state["u"].array[0, step] = -1
            assert group.save(state, step, time=step / 2, meta={"by": comm.rank}).step == group.run.step == step

    on_ranks(3, program)
    run, expected = store.run("r"), whole.copy()
    expected[::200, 1:5] = -1
    assert store.usage().stored_bytes < 1.05 * (whole.nbytes + table.nbytes)
    assert (run.checkpoint().time, run.checkpoint().meta) == (2, {"by": 0})
    assert run.series(("u", 200, 2)) == {step: whole[200, 2] if step < 2 else -1 for step in range(5)}
    assert run.load(path="mine") == [[0], [1], [2]]
    assert [run.load(path=("mine", rank)) for rank in range(3)] == [[0], [1], [2]]
    run.fork("branch", 2)
    run.prune(keep_last=1)
    store.gc(compact=True)
    with pagestore.open(tmp_path / "copy") as copy:
        store.copy_to(copy)
        np.testing.assert_array_equal(copy.run("r").load(path="u"), expected)
    states = resume(store, 3, lambda comm: {"u": rows(whole, comm, blank=True)}, "branch")
    assert [(state["t"], state["mine"], state["u"].array[0, 2]) for state in states] == [(2, [n], -1) for n in range(3)]
    assert store.verify().ok
    store.delete_run("r")
    store.delete_run("branch")
    assert (store.runs(), store.gc().live_pages) == ([], 0)


def test_a_resumed_group_saves_deltas_and_can_resume_from_a_read_only_store(new_location):
    whole, location = np.random.default_rng(1).random((100, 200)), new_location("folder")

    def program(comm):
        with pagestore.open(location) as store:
            group = Group(store.run("r"), comm)
            state, _ = group.resume(lambda: {"u": rows(whole, comm), "own": whole + comm.rank})
            state["u"].array[0, 0] += 1
            state["own"][0, 0] += 1
            group.save(state)
            return store.usage().stored_bytes

    first, second = on_ranks(2, program)[0], on_ranks(2, program)[0]
    assert second - first < 5000 < whole.nbytes < first
    with pagestore.open(location, readonly=True) as store:
        assert resume(store, 2, lambda comm: {"u": rows(whole, comm)})[1]["u"].array[0, 0] == whole[50, 0] + 1 + 1


def test_equal_arrays_are_equal_in_any_decomposition(memory):
    plain = memory.run("plain").save({"t": 1, "u": WHOLE})
    changed = WHOLE.copy()
    changed[7, 3] = 5
    two, three, other = (
        save(memory, count, lambda comm, whole=whole: {"t": 1, "u": rows(whole, comm)}, name=name)[0]
        for name, count, whole in [("two", 2, WHOLE), ("three", 3, WHOLE), ("other", 3, changed)]
    )
    assert two.state_hash == three.state_hash == plain.state_hash != other.state_hash
    assert not pagestore.compare(two, three)
    assert not pagestore.compare(two, plain)
    assert len(pagestore.compare(two, other)) == 1
    (state, _) = resume(memory, 2, lambda comm: {"u": rows(WHOLE, comm, blank=True)}, "plain")
    assert (state["t"], state["u"].array.tolist()) == (1, WHOLE[:6].tolist())


def test_blocks_are_found_wherever_they_are(memory):
    def state_of(comm, blank=False):
        def block():
            return rows(WHOLE, comm, blank=blank)

        solver = Solver(block())
        solver.other = Solver(np.random.default_rng(comm.rank), solver)
        deep = [*range(600), OrderedDict(w=block())]
        return [solver, solver, [block(), block()], Pair(block(), comm.rank), deep]

    save(memory, 2, state_of)
    whole = memory.run("r").load()
    assert whole[0] is whole[1] is whole[0].other.other
    for array in whole[0].u, *whole[2], whole[3].left, whole[4][600]["w"]:
        np.testing.assert_array_equal(array, WHOLE)
    for rank, state in enumerate(resume(memory, 2, lambda comm: state_of(comm, blank=True))):
        assert state[0] is state[1] is state[0].other.other
        assert (state[0].other.u.random(), state[3].right) == (np.random.default_rng(rank).random(), rank)
        for block in state[0].u, *state[2], state[3].left, state[4][600]["w"]:
            np.testing.assert_array_equal(block.array, WHOLE[6 * rank :][:6])


def test_values_by_rank_keep_what_they_share(memory):
    def state_of(comm):
        settings, random, table = {"g": 9.8}, np.random.default_rng(comm.rank), np.arange(8.0)
        agents = [Solver(random, settings) for _ in range(600)]
        return {"u": rows(WHOLE, comm), "settings": settings, "rng": random, "agents": agents, "t": 3} | {
            "table": table,
            "view": table[comm.rank :],
        }

    def check(name):
        states = resume(memory, 2, state_of, name)
        for state in states:
            assert state["agents"][7].u is state["rng"]
            assert state["agents"][7].other is state["settings"]
            assert np.shares_memory(state["table"], state["view"])
        return [(state["t"], state["rng"].random()) for state in states]

    save(memory, 2, state_of)
    run, draws = memory.run("r"), [np.random.default_rng(rank).random() for rank in range(2)]
    assert check("r") == [(3, draw) for draw in draws]
    assert run.checkpoint().needs().classes == [f"{__name__}:Solver"]
    assert not pagestore.compare(run.checkpoint(), save(memory, 2, state_of, name="again")[0])
    changed = save(memory, 2, lambda comm: state_of(comm) | {"view": [comm.rank] * 2}, name="lists")[0]
    other = save(memory, 2, lambda comm: state_of(comm) | {"view": [comm.rank, 0]}, name="lists")[0]
    assert [difference.path for difference in pagestore.compare(changed, other)] == [("view", 1, 1)]
    run.fork("luck", reseed=1)
    assert len({draw for _, draw in check("luck")} | set(draws)) == 4
    run.update({"t": 4})
    assert check("r") == [(4, draw) for draw in draws]


def test_values_by_rank_are_an_error_on_another_count_until_they_are_put_right(memory):
    def state_of(comm):
        return {"solver": Solver(rows(WHOLE, comm), comm.rank), "t": 1}

    save(memory, 3, state_of)
    match = r"state\['solver'\]\['other'\] for each of 3 ranks, and this job has 2. Resume on 3 ranks, or"
    fails_on_all(memory, 2, lambda group, comm: group.resume(lambda: state_of(comm)), EnvironmentMismatchError, match)
    memory.run("r").update({("solver", "other"): None})
    states = resume(memory, 2, lambda comm: {"solver": Solver(rows(WHOLE, comm, blank=True))})
    np.testing.assert_array_equal(np.vstack([state["solver"].u.array for state in states]), WHOLE)


def test_long_values_that_differ_in_one_item_go_by_rank(memory):
    def state_of(comm):
        array = np.zeros(50_000)
        array[1] = comm.rank
        return {"array": array, "list": [*range(600), comm.rank], "same": list(range(600))}

    state = save(memory, 2, state_of)[0].load()
    assert [(array[1], items[600]) for array, items in zip(state["array"], state["list"], strict=True)] == [
        (0, 0),
        (1, 1),
    ]
    assert state["same"] == list(range(600))


def in_ghosts(rank):
    padded = np.zeros(4)
    return {"u": Block(padded[1:3], 2 * rank, 4), "padded": padded}


def behind_agents(rank):
    model = Solver(Block(np.zeros(2), 2 * rank, 4))
    model.other = [Solver(model, rank) for _ in range(600)]
    return model


@pytest.mark.parametrize(
    ("state_of", "error", "match"),
    [
        (lambda rank: {"u": Block(np.zeros(2), 3 * rank, 5)}, UsageError, r"state\['u'\] leave out the cell \(2,\)"),
        (lambda rank: {"u": Block(np.zeros(2), rank, 3)}, UsageError, r"overlap at the cell \(1,\)"),
        (lambda rank: [Block(np.zeros(2), 0, 2), Block(np.zeros(1), rank, 2)], UsageError, "overlap"),
        (lambda rank: {"u": Block(np.zeros(2), 2 * rank, 4 + rank)}, UsageError, r"shape \(4,\) on rank 0, and \(5,\)"),
        (
            lambda rank: {"u": Block(np.zeros(2, "fd"[rank]), 2 * rank, 4)},
            UsageError,
            "dtype float32 on rank 0, and float64",
        ),
        (lambda rank: {"uv"[rank]: Block(np.zeros(2), 2 * rank, 4)}, UsageError, "on rank 0 and not on rank 1"),
        (lambda rank: {"u": Block(np.zeros(2), 2 * rank, 4), f"{rank}": 1}, UsageError, "has other keys"),
        (lambda rank: dict([("u", Block(np.zeros(2), 2 * rank, 4)), ("t", 1)][:: 1 - 2 * rank]), UsageError, "order"),
        (lambda rank: [Solver(Block(np.zeros(1), at, 4)) for at in (rank, rank + 2)], UsageError, "are patches"),
        (lambda rank: [Solver(Block(np.zeros(1), at, 3)) for at in range(rank, 3, 2)], UsageError, "are patches"),
        (in_ghosts, UsageError, r"state\['padded'\] shares memory with the Block at state\['u'\]"),
        (lambda rank: {"l": [*[rank] * 600, (x for x in [])]}, UnsupportedValueError, r"^state\['l'\]\[600\] is a"),
        (behind_agents, UnsupportedValueError, "is a Block"),
        (lambda rank: {"f": (x for x in []) if rank else None}, UnsupportedValueError, r"state\['f'\] is a generator"),
    ],
)
def test_a_bad_state_is_an_error_on_every_rank(memory, state_of, error, match):
    fails_on_all(memory, 2, lambda group, comm: group.save(state_of(comm.rank)), error, match)
    assert memory.runs() == []


def test_bad_blocks_and_calls_are_refused(memory):
    for arguments in [
        (WHOLE, (1, 0), WHOLE.shape),
        (WHOLE, 0, 12),
        ([1], 0, 1),
        (np.zeros(1, object), 0, 1),
        (WHOLE, "ab", 1),
    ]:
        with pytest.raises(UsageError):
            Block(*arguments)
    with pytest.raises(UnsupportedValueError, match=r"state\['u'\] is a Block. Only Group.save"):
        memory.run("r").save({"u": Block(WHOLE, (0, 0), WHOLE.shape)})
    for action, error, match in [
        (lambda group, comm: group.save(1, comm.rank), UsageError, "the step is 0 on rank 0 and 1 on rank 1"),
        (lambda group, comm: group.save(1, "x" if comm.rank else 1), UsageError, "step"),
        (lambda group, comm: group.save(1) if comm.rank else group.resume(int), UsageError, "different calls"),
        (lambda group, comm: group.resume(lambda: 1 / (comm.rank - 1)), ZeroDivisionError, "division"),
        (lambda group, comm: Group(memory.run(f"r{comm.rank}"), comm).save(1), UsageError, "the run is 'r0'"),
    ]:
        fails_on_all(memory, 2, action, error, match)
    on_ranks(2, lambda comm: Group(memory.run("r"), comm).resume(lambda: {"u": rows(WHOLE, comm)}, {"g": 1}))
    for init, params, match in [
        (lambda comm: {"u": rows(WHOLE, comm)}, {"g": 2}, "other parameters"),
        (lambda comm: {"u": rows(WHOLE[:8], comm)}, None, r"of shape \(12, 10\) in step 0"),
        (lambda comm: {"u": rows(WHOLE.astype("f4"), comm)}, None, "Blocks of float32"),
        (lambda comm: {"v": rows(WHOLE, comm)}, None, "has no array"),
        (lambda comm: {}, None, r"gives Blocks for, at state\['u'\]"),
    ]:
        action = lambda group, comm: group.resume(lambda: init(comm), params)  # noqa: B023, E731
        fails_on_all(memory, 2, action, EnvironmentMismatchError, match)


def test_a_failed_write_or_commit_is_raised_on_all_and_the_group_goes_on(store, monkeypatch):
    real, calls = type(backend_of(store)).contribute, itertools.count()

    def contribute(*arguments):
        if next(calls) == 3:
            raise OSError("the disk is on fire")
        return real(*arguments)

    def program(comm):
        group, state = Group(store.run("r"), comm), {"u": rows(WHOLE, comm)}
        group.save(state, 0)
        with pytest.raises(OSError, match="on fire"):
            group.save(state, 1)
        group.save(state, 1)
        if comm.rank == 0:
            store.run("r").append("from elsewhere", 1)
        with pytest.raises(ConflictError):
            group.save(state, 2)

    monkeypatch.setattr(type(backend_of(store)), "contribute", contribute)
    on_ranks(2, program)
    assert [checkpoint.step for checkpoint in store.run("r").checkpoints()] == [0, 1]
    assert store.gc().pending_bytes == 0


@pytest.mark.parametrize("kind", ["lmdb", "folder"])
def test_ranks_with_stores_of_their_own_are_refused(new_location, kind):
    locations = new_location(kind), new_location(kind)

    def program(comm):
        with pagestore.open(locations[comm.rank]) as store:
            with pytest.raises(pagestore.BackendError, match="not the same store"):
                Group(store.run("r"), comm).save(rows(WHOLE, comm))
            assert store.runs() == []

    on_ranks(2, program)


def test_collections_between_the_writes_and_the_commit_lose_nothing(store, monkeypatch):
    """The states go back to earlier ones, whose pages are then garbage that a rank stores again."""
    real, wholes = LeaderSave.build, [np.random.default_rng(2).random((90, 200)) for _ in range(3)]
    wholes[1][3, 3] = wholes[2][80, 3] = 7

    def build(self, commit, ask):
        def ask_and_collect(*arguments):
            answers = ask(*arguments)
            store.gc(compact=True)
            return answers

        real(self, commit, ask_and_collect)

    def program(comm):
        group = Group(store.run("r"), comm)
        if comm.rank == 0:
            group.run.set_retention(keep_last=1)
        for number in 0, 1, 2, 0, 1, 1:
            saved = group.save({"u": rows(wholes[number], comm)})
            np.testing.assert_array_equal(saved.load("u"), wholes[number])

    monkeypatch.setattr(LeaderSave, "build", build)
    on_ranks(2, program)
    assert store.verify().ok


def test_a_ranks_cost_does_not_grow_with_their_number():
    few, many = costs(4), costs(32)
    for what in "save", "resume":
        assert many[what].requests <= few[what].requests <= 8
        assert many[what].stored_bytes <= 1.1 * few[what].stored_bytes
        assert many[what].message_bytes <= 1.2 * few[what].message_bytes
    assert few["save"].requests == 1
    assert few["save"].stored_bytes < 2000  # It is a delta.


def test_all_ranks_can_overwrite_the_run_at_once(store, monkeypatch):
    store.run("r").save("old")
    barrier, real = threading.Barrier(2, timeout=30), deletion.swap

    def swap(*arguments):
        barrier.wait()
        return real(*arguments)

    monkeypatch.setattr(deletion, "swap", swap)
    on_ranks(2, lambda comm: Group(store.run("r", overwrite=True), comm).resume(lambda: "new"))
    assert (store.run("r").load(), store.undo("r").load()) == ("new", "old")


def test_a_commit_never_names_the_pages_of_a_rank_that_died_and_was_collected(local_store):
    backend, page = backend_of(local_store), Page(b"a rank's own")
    with closing(backend.begin(backend.head("run/r"))) as transaction:
        contribution = backend.contribute(transaction.invite([], None), None)
        root = DraftWriter(contribution).write_page(page)
        transaction.include(contribution.hand_over())
        assert local_store.gc().deleted_pages == 0
        contribution.close()
        assert local_store.gc().deleted_pages == 1
        with pytest.raises(RetryError):
            transaction.commit(b"", [root])


def test_a_resume_outlives_a_compaction_after_its_plan_was_made(new_location, monkeypatch):
    whole, location, real = np.random.default_rng(1).random((100, 200)), new_location("folder"), ReadPlanner.plans

    def plans(self):
        made = real(self)
        assert store.gc(compact=True).live_pages
        return made

    def program(comm):
        with pagestore.open(location) as own:
            return Group(own.run("r"), comm).resume(lambda: rows(whole, comm, blank=True))[0].array

    with pagestore.open(location) as store:
        save(store, 2, lambda comm: rows(whole, comm))
        monkeypatch.setattr(ReadPlanner, "plans", plans)
        np.testing.assert_array_equal(np.vstack(on_ranks(3, program)), whole)
