"""The handle through which all the ranks of a job resume and save one run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from pagestore.checkpoint import Checkpoint
from pagestore.commit import Commit
from pagestore.engines.mpi.agreement import note_group
from pagestore.engines.mpi.blocks import show_route
from pagestore.engines.mpi.merging import look_closer
from pagestore.engines.mpi.outline import Outline
from pagestore.engines.mpi.planning import Plan, Planner
from pagestore.engines.mpi.ranks import Ask, Ranks
from pagestore.engines.mpi.restoring import Restorer
from pagestore.engines.mpi.saving import Assembly, Memory, Share
from pagestore.errors import DamageError, UsageError
from pagestore.history.params import capture_params
from pagestore.names import checked_step, checked_time
from pagestore.pages.backend import FormSource, Head
from pagestore.resuming import resumed
from pagestore.run import Run
from pagestore.surroundings import generators
from pagestore.surroundings.stored import Surroundings
from pagestore.trees.drafts import PageDraft
from pagestore.values.names import Trust


class _ToRead(NamedTuple):
    head: Head
    plan: Plan
    is_reseeded: bool
    differ_by_rank: set[str]


class Group:
    """The ranks of an MPI job, as the one writer of a run.

    Make one on every rank. Each call is collective: all ranks make it, and all return or all raise the same error.

    Args:
        run: This rank's handle on the run. All ranks open the same store, and the same name in it.
        comm: An mpi4py communicator, by default `MPI.COMM_WORLD`. A `CheckpointPolicy` in this process then agrees
            over it too.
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
        self._ranks = Ranks(comm)
        self._memory = Memory()
        note_group(comm)

    def resume(self, init: Callable[[], Any], params: Any = None, *, allow_pickle: bool = False) -> tuple[Any, int]:
        """This rank's newest state, and its step. A new run gets `init()`, saved as step 0.

        `init` is called either way. Its blocks say which part of each global array this rank reads, and are filled in
        place, so the job may have any number of ranks. All else in the state is loaded, as are this rank's
        process-wide random generators and class attributes.

        Args:
            params: Stored with a new run, and compared with those of one that exists. Rank 0's count.
            allow_pickle: Store and load lambdas, closures and local classes by value.

        Raises:
            EnvironmentMismatchError: The run has other parameters, another environment or other global arrays, or it
                has values for each rank of another number of them.
        """
        run, memory = self.run, self._memory
        state: Any = None
        outline: Outline | None = None
        params_draft: PageDraft | None = None  # on rank 0

        def build(_: None) -> Any:
            nonlocal state, outline
            if not callable(init):
                raise UsageError("resume takes a function that builds this rank's first state")
            state = run._first_state(init)
            memory.streams_after_init = generators.read_all()
            outline = Outline(state, {}, allow_pickle)
            checksums = {name: generators.checksum(stream) for name, stream in memory.streams_after_init.items()}
            return run.name, outline.layout(), checksums

        def read(order: _ToRead) -> None:
            nonlocal state
            assert outline is not None
            state = self._read(order, outline, Trust(run.store.trust, allow_pickle))

        def lead(ask: Ask) -> tuple[bool, int]:
            nonlocal params_draft
            run.refresh()
            if is_new := run.view.timeline.step is None:
                run.store.require_writable()
                params_draft = capture_params(run.view, params)
            else:
                run._require_same_setting(params)
            names, layouts, checksums = zip(*ask("build", None), strict=True)
            _require_same("the run", names)
            if is_new:
                return True, 0
            differing = {name for each in checksums for name in each if each[name] != checksums[0].get(name)}
            checkpoint, timeline = run.checkpoint(), run.view.timeline
            made, is_inherited = timeline.provenance, timeline.is_inherited(checkpoint._entry)
            is_reseeded = bool(made and made.reseed and timeline.origin and timeline.origin.step == checkpoint.step)
            has_own_streams = not (is_inherited or is_reseeded)
            plans, stored = run.view.read(
                lambda at: Planner(at, checkpoint._entry.id, layouts, has_own_streams).plans()
            )
            ask("read", [_ToRead(run.view.head, plan, is_reseeded, differing) for plan in plans])
            memory.checkpoint, memory.stored = checkpoint._entry.id, stored
            return False, checkpoint.step

        is_new, step = self._ranks.together(lead, {"build": build, "read": read})
        # A change through one rank's handle, such as `update`, must not store that rank's surroundings as everyone's.
        run._author.keeper.is_following = False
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
        alike, and otherwise for each rank.

        Args:
            step: By default the newest step plus one. All ranks give the same, and the same `time`.
            time: The simulated time, which never decreases.
            meta: Any value to keep beside the state. Rank 0's counts.
            allow_pickle: Store lambdas, closures and local classes by value.

        Raises:
            UsageError: Blocks leave a gap or overlap, or the ranks disagree on their shape or dtype, or on the step.
            UnsupportedValueError: A part of some rank's state cannot be saved. The message has its path.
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
            shares.append(Share(run, self._ranks.rank, self._memory, state, allow_pickle))
            return run.name, at, when, shares[0].outline.summary(shares[0].trust)

        def lead(ask: Ask) -> Head:
            names, steps, times, summaries = zip(*ask("describe", None), strict=True)
            for what, given in ("the run", names), ("the step", steps), ("the time", times):
                _require_same(what, given)
            look_closer(summaries, ask)
            assembly = Assembly(run, self._memory, shares[0], list(summaries), meta)

            def build(commit: Commit) -> None:
                commit._require_free_step()
                assembly.build(commit, ask)
                if params:
                    commit._set_params(params)

            with run._changing():
                assembly.landed(run._checkpoint(steps[0], times[0], build)._entry.id)
            return run.view.head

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
        newest = run.view.timeline.checkpoints.newest
        assert newest is not None
        return Checkpoint(run.view, newest)

    def _read(self, order: _ToRead, first: Outline, trust: Trust) -> Any:
        def restore(source: FormSource) -> tuple[Any, Surroundings]:
            restorer = Restorer(source, order.plan, self._ranks.rank, trust)
            kept = restorer.surroundings(is_reseeded=order.is_reseeded, differ_by_rank=order.differ_by_rank)
            return restorer.state(first), kept

        def load(checkpoint: Checkpoint) -> tuple[Any, Surroundings]:
            with suppress(DamageError):  # A collection may have moved the pages, and then only the head can say where.
                return restore(self.run.store.backend.excerpt_source(order.plan.excerpts))
            return checkpoint.read(lambda reader: restore(reader.source))

        for route, block in first.blocks.items():
            if block.array.size and not block.array.flags.writeable:
                raise UsageError(f"the Block at {show_route(route)} is read-only, so resume cannot fill it")
        if self._ranks.rank == 0:
            return self.run._resumed(load, None)[0]
        # Whatever the run has after its last checkpoint is rank 0's, and so are the streams that go with it.
        self._follow(order.head)
        view = self.run.view
        alone = view.at(view.head, replace(view.timeline, streams={}))
        return resumed(alone, self.run._author.keeper, load, None, None)[0]

    def _follow(self, head: Head) -> None:
        """Rank 0 alone reads the head, and the others' handles take it from there."""
        if self._ranks.rank:
            self.run._view = self.run.view.at(head)


def _require_same(what: str, given: tuple[Any, ...]) -> None:
    for rank, value in enumerate(given):
        if value != given[0]:
            raise UsageError(f"{what} is {given[0]!r} on rank 0 and {value!r} on rank {rank}; all must give the same")
