"""The handle through which all the ranks of a job resume and save one run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from pagestore.checkpoint import Checkpoint
from pagestore.engines.mpi.agreement import note_group
from pagestore.engines.mpi.blocks import show_route
from pagestore.engines.mpi.group_notes import GroupNotes
from pagestore.engines.mpi.merging import look_closer
from pagestore.engines.mpi.outline import StateOutline
from pagestore.engines.mpi.planning import ReadPlan, ReadPlanner
from pagestore.engines.mpi.ranks import Ask, Ranks
from pagestore.engines.mpi.resizing import made_for_a_rank, value_digests, with_copies
from pagestore.engines.mpi.restoring import Restorer
from pagestore.engines.mpi.saving import LeaderSave, RankMemory, RankPages, RankSave
from pagestore.engines.mpi.starting import FirstState, RankStart, streams_by_rank
from pagestore.errors import DamageError, UsageError
from pagestore.history.lookup import find_checkpoint
from pagestore.history.params import capture_params
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.view import View
from pagestore.history.writing.launching import require_same_setting
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.history.writing.resuming import resumed
from pagestore.pages.backend import FormSource, Head
from pagestore.run import Run, open_run_of
from pagestore.support.names import checked_step, checked_time
from pagestore.surroundings.stored import Surroundings
from pagestore.trees.drafts import PageDraft
from pagestore.values.trust import Trust


class _ToRead(NamedTuple):
    """Rank 0's order to one rank of a job that resumes."""

    head: Head
    plan: ReadPlan
    is_reseeded: bool
    differ_by_rank: set[str]  # the process-wide generators that the ranks have set up differently
    fork_seeds: dict[str, int] | None  # in a fork that was not reseeded


class Group:
    """The ranks of an MPI job, as the one writer of a run. See docs/clusters.md.

    Make one on every rank. Each call is collective: all ranks make it, and all return or all raise the same error.

    Args:
        run: This rank's handle on the run. All ranks open the same store, and the same name in it.
        comm: An mpi4py communicator, by default `MPI.COMM_WORLD`. A `CheckpointPolicy` in this process then agrees over
            it too.

    Attributes:
        run: The handle that was given. Make any other change to the run through rank 0's.
    """

    def __init__(self, run: Run, comm: Any = None) -> None:
        if not isinstance(run, Run):
            raise UsageError(f"a Group takes a run, such as store.run(name), and not a {type(run).__name__}")
        if comm is None:
            from mpi4py import MPI

            comm = MPI.COMM_WORLD
        if not hasattr(comm, "Ibarrier"):
            raise UsageError(f"a Group takes an mpi4py communicator, and not a {type(comm).__name__}")
        self.run = run
        self._open = open_run_of(run)
        self._ranks = Ranks(comm)
        self._memory = RankMemory()
        note_group(comm)

    def resume(self, init: Callable[[], Any], params: Any = None, *, allow_pickle: bool = False) -> tuple[Any, int]:
        """This rank's newest state, and its step. A new run gets `init()`, saved as step 0.

        `init` is called either way. Its blocks say which part of each global array this rank reads, and are filled in
        place, so the job may have any number of ranks. But if the run's blocks have changed since it began, and the
        number of ranks and `init`'s blocks have not, each rank gets new blocks like those that it saved. All else in
        the state is loaded, as are this rank's process-wide random generators and class attributes.

        Args:
            init: `init()` returns this rank's first state, with a `Block` for its part of each global array.
            params: Stored with a new run, and compared with those of one that exists. Only rank 0's are used.
            allow_pickle: Store and load lambdas, closures and local classes by value.

        Raises:
            EnvironmentMismatchError: The run has other parameters, another environment or other global arrays, or it
                has values that belong to the ranks of a job of another size.
        """
        run, memory, trust = self.run, self._memory, Trust(self.run.store.trust)
        self._open.author.succession.is_on = False  # That follows one stream a run, and ranks have one each.
        state: Any = None
        first: FirstState
        params_draft: PageDraft | None = None  # on rank 0

        def build(_: None) -> RankStart:
            nonlocal state, first
            first = FirstState(self._open, init, allow_pickle)
            state, memory.streams_after_init, memory.set_by_init = first.state, first.streams, first.moved
            return first.start()

        def read(order: _ToRead) -> None:
            nonlocal state
            if order.fork_seeds is not None:
                memory.streams_after_init = first.reseed_for_a_fork(order.fork_seeds)
            state = self._read(order, first.outline, Trust(run.store.trust, allow_pickle))

        def lead(ask: Ask) -> tuple[bool, int]:
            nonlocal params_draft
            run.refresh()
            if is_new := self._open.view.timeline.step is None:
                self._open.store.require_writable()
                params_draft = capture_params(self._open.view, params)
            else:
                require_same_setting(self._open, params)
            starts: list[RankStart] = ask("build", None)
            _require_same("the run", tuple(start.run_name for start in starts))
            if is_new:
                memory.notes = GroupNotes(len(starts), first_values=value_digests(first.outline.summary(trust)))
                return True, 0
            return False, self._lead_reading(ask, starts, first, lambda: StateOutline(state, {}, allow_pickle))

        tasks: dict[str, Callable[[Any], Any]] = {
            "build": build,
            "describe init": lambda _: first.outline.summary(trust),
            "digest": lambda routes: first.outline.digests(routes, trust),
            "read": read,
        }
        is_new, step = self._ranks.together(lead, tasks)
        # A change through one rank's handle, such as `update`, must not store that rank's surroundings as everyone's.
        self._open.author.keeper.is_following = False
        if is_new:
            self._save(state, 0, None, None, allow_pickle, params_draft)
        return state, step

    def save(
        self,
        state: Any,
        step: int | None = None,
        *,
        time: float | None = None,
        meta: Any = None,
        allow_pickle: bool = False,
    ) -> Checkpoint:
        """Commit one checkpoint of all the ranks' states, atomically and durably, and return it.

        The blocks at one place in the states become one array. Any other value is stored once if all ranks have it
        alike, and otherwise for each rank, as it then is at all later saves.

        Args:
            state: This rank's state, with a `Block` for its part of each global array.
            step: By default the newest step plus one. All ranks give the same, and the same `time`.
            time: The simulated time, which never decreases.
            meta: Any value to keep beside the state. Only rank 0's is used.
            allow_pickle: Store lambdas, closures and local classes by value.

        Raises:
            UsageError: Blocks leave a gap or overlap, or the ranks disagree on their shape or dtype, or on the step.
            UnsupportedValueError: A part of some rank's state cannot be saved. The message has its path.
            EnvironmentMismatchError: A value that `resume` copied from a single rank to all now differs among them.
            ConflictError: Someone else has changed the run.
        """
        return self._save(state, step, time, meta, allow_pickle, None)

    def __repr__(self) -> str:
        return f"<Group on {self.run.name!r}, rank {self._ranks.rank} of {self._ranks.size}>"

    def _save(
        self, state: Any, step: int | None, time: float | None, meta: Any, allow_pickle: bool, params: PageDraft | None
    ) -> Checkpoint:
        run, shares = self.run, []

        def describe(_: None) -> Any:
            at, when = None if step is None else checked_step(step), None if time is None else checked_time(time)
            shares.append(RankSave(self._open, self._ranks.rank, self._memory, state, allow_pickle))
            return run.name, at, when, shares[0].outline.summary(shares[0].trust)

        def lead(ask: Ask) -> Head:
            names, steps, times, summaries = zip(*ask("describe", None), strict=True)
            for what, given in ("the run", names), ("the step", steps), ("the time", times):
                _require_same(what, given)
            look_closer(summaries, ask)
            assembly = LeaderSave(self._open, self._memory, shares[0], list(summaries), meta)

            def build(commit: OpenCommit) -> None:
                commit.require_free_step()
                assembly.build(commit, ask)
                if params:
                    commit.set_params(params)

            with self._open.changing():
                assembly.landed(self._open.checkpoint(steps[0], times[0], build).entry.id)
            return self._open.view.head

        tasks: dict[str, Callable[[Any], Any]] = {
            "describe": describe,
            "digest": lambda routes: shares[0].digests(routes),
            "write": lambda order: shares[0].write(order),
        }
        try:
            self._follow(self._ranks.together(lead, tasks))
        finally:
            for share in shares:
                share.close()
        newest = self._open.view.timeline.checkpoints.newest
        assert newest is not None
        return Checkpoint(StoredCheckpoint(self._open.view, newest))

    def _lead_reading(
        self, ask: Ask, starts: list[RankStart], first: FirstState, loaded: Callable[[], StateOutline]
    ) -> int:
        """Have all ranks read the newest checkpoint, and return its step. `loaded` outlines what rank 0 then has."""
        memory, trust = self._memory, Trust(self.run.store.trust)
        checkpoint, timeline = find_checkpoint(self._open.view), self._open.view.timeline
        made, is_inherited = timeline.provenance, timeline.is_inherited(checkpoint.entry)
        is_reseeded = bool(made and made.reseed and timeline.origin and timeline.origin.step == checkpoint.step)
        has_parted = timeline.parts_at is not None and timeline.parts_at <= checkpoint.step

        def plan(view: View) -> tuple[list[ReadPlan], list[RankPages], GroupNotes, int]:
            planner = ReadPlanner(view, checkpoint.entry.id, starts, not (is_inherited or is_reseeded))
            notes = saved = planner.saved
            if planner.asked.is_new_to(saved):
                summaries = ask("describe init", None)
                notes = saved if saved.ranks == len(starts) else GroupNotes(len(starts))
                notes = replace(notes, first_values=value_digests(summaries[0]))
                look_closer(summaries, ask)
                planner.require_none_stored(made_for_a_rank(first.outline, summaries, planner.asked.arrays, saved))
            return *planner.plans(), planner.asked.noted_as_first(notes), saved.ranks

        plans, stored, notes, ranks_before = self._open.view.read(plan)
        how = is_reseeded, streams_by_rank(starts), first.fork_seeds if has_parted else None
        ask("read", [_ToRead(self._open.view.head, plan, *how) for plan in plans])
        if ranks_before == 1 < len(starts):
            notes = with_copies(notes, loaded().summary(trust), checkpoint.step)
        memory.checkpoint, memory.stored, memory.notes = checkpoint.entry.id, stored, notes
        return checkpoint.step

    def _read(self, order: _ToRead, first: StateOutline, trust: Trust) -> Any:
        """On every rank: load this rank's state, and set its generators and class attributes."""

        def restore(source: FormSource) -> tuple[Any, Surroundings]:
            restorer = Restorer(source, order.plan, self._ranks.rank, trust)
            state, kept = restorer.load(first)
            return state, restorer.surroundings(kept, order.is_reseeded, order.differ_by_rank)

        def load(checkpoint: StoredCheckpoint) -> tuple[Any, Surroundings]:
            with suppress(DamageError):  # A collection may have moved the pages, and then only the head can say where.
                return restore(self._open.store.backend.excerpt_source(order.plan.excerpts))
            return checkpoint.read(lambda reader: restore(reader.source))

        for route, block in first.blocks.items():
            if block.array.size and not block.array.flags.writeable:
                raise UsageError(f"the Block at {show_route(route)} is read-only, so resume cannot fill it")
        if self._ranks.rank == 0:
            return resumed(self._open.view, self._open.author, load, None)[0]
        # Whatever the run has after its last checkpoint is rank 0's, and so are the streams that go with it.
        self._follow(order.head)
        view = self._open.view
        alone = view.at(view.head, replace(view.timeline, streams={}))
        return resumed(alone, self._open.author, load, None)[0]

    def _follow(self, head: Head) -> None:
        """Rank 0 alone reads the head, and the others' handles take it from there."""
        if self._ranks.rank:
            self._open.landed = self._open.view.at(head)


def _require_same(what: str, given: tuple[Any, ...]) -> None:
    for rank, value in enumerate(given):
        if value != given[0]:
            raise UsageError(f"{what} is {given[0]!r} on rank 0 and {value!r} on rank {rank}; all must give the same")
