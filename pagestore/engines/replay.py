"""Takes a run's recorded steps again, and checks the state against whatever was recorded of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from pagestore.checkpoint import Checkpoint, as_stored, compare
from pagestore.engines.awaiting import Waiter
from pagestore.engines.class_attributes import AttributeFollower
from pagestore.engines.divergence import Divergence, DivergenceError, inputs_before
from pagestore.engines.marks import Mark, marks_from
from pagestore.engines.modes import Replaying
from pagestore.engines.notes import Note, notes_of
from pagestore.engines.params_history import ParamsHistory
from pagestore.engines.recorded import by_step, kept_journal, sequel_of
from pagestore.engines.simulation import Simulation
from pagestore.engines.sketch import Sketcher, covers_the_state, sketches_differ
from pagestore.engines.step import Step, require_state
from pagestore.engines.stopover import Stopover, stopover_at
from pagestore.engines.streams import streams_at
from pagestore.errors import NotFoundError, ReplayError, UnsupportedValueError
from pagestore.history.journal import JournalEntry
from pagestore.run import Run, view_of
from pagestore.store import open as open_store
from pagestore.support.awaitables import not_awaitable
from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.stored import Surroundings
from pagestore.values.copies import fingerprint

_STEPS_WORTH_A_STOPOVER = 16  # Fewer are taken again, which is likely to cost less than copying the state.


class Replay:
    """One pass over a run's recorded steps, from the checkpoint `base`. It leaves the process set as the steps do."""

    def __init__(
        self,
        simulation: Simulation,
        run: Run,
        base: Checkpoint,
        waiter: Waiter,
        keeper: Keeper,
        *,
        strict: bool = False,
        after_each_step: Callable[[int, Any], None] | None = None,
    ) -> None:
        self._attributes = AttributeFollower(keeper, strict=strict, allow_pickle=simulation.allow_pickle)
        self._after_each_step = after_each_step
        self._simulation, self._run, self._waiter, self._keeper = simulation, run, waiter, keeper
        self._base = run.checkpoint(0) if simulation.observe else base
        self._params = ParamsHistory.of(run)
        self._sketcher = Sketcher()
        self._state: Any = None
        self._streams: set[str] = set()
        self._only_checks: int | None = None  # in a look-ahead, its last step, whose state nobody wants
        self._agreed_at: int | None = None
        self._stopover_step: int | None = None
        self._stopover: Stopover | None = None
        # A difference that a hash or a sketch has shown. The replay goes on to a checkpoint, to find its paths.
        self._unexplained: Divergence | None = None

    def streams(self) -> dict[str, State]:
        """Where the generators stand that this replay has set."""
        return {name: state for name, state in generators.read_all().items() if name in self._streams}

    async def look_ahead(self, until: int, wanted: int, stopover_step: int) -> Stopover | None:
        """Replay to `until` only to confirm the state at the earlier step `wanted`, and raise if the steps diverge.

        If later steps cannot be taken for another reason, such as a dropped journal, the checks so far have to do.
        It returns a stopover at `stopover_step` for the second pass, if one is possible and worth its cost.
        """
        self._only_checks = until
        if self._simulation.observe is None and self._base.step + _STEPS_WORTH_A_STOPOVER <= stopover_step < until:
            self._stopover_step = stopover_step
        try:
            await self.state_at(until)
        except DivergenceError as error:
            if error.divergence.step > (self._run.step or 0):
                raise _unconfirmed(self._run, wanted, error.divergence) from None
            raise
        except (ReplayError, NotFoundError):
            pass
        return self._stopover

    async def state_at(self, until: int, stopover: Stopover | None = None) -> Any:
        """Take the steps up to `until`, check each state that has a mark, and return the last state."""
        run, base = self._run, self._base
        if base.journal_position < view_of(run).timeline.journal.start and base.step < until:
            raise NotFoundError(f"the journal of {run.name!r} after step {base.step} was dropped")
        marks = marks_from(run, base, until)
        entries = chain(
            (e for e in kept_journal(run, base.step, None) if e.position >= base.journal_position), sequel_of(run)
        )
        first = self._go_on_from(stopover) if stopover else base.step
        try:
            for step, events, ahead in by_step((e for e in entries if e.step >= first), range(first, until + 1)):
                if ahead and (streams := streams_at(step, ahead)):
                    self._keeper.streams.set(streams)
                    self._streams.update(streams)
                await self._pass(step, events, marks.get(step), is_before_the_end=step < until)
                if step == self._stopover_step:
                    self._stopover = stopover_at(step, self._state, self._keeper, self._streams, self._agreed_at)
        except DivergenceError:
            raise
        except Exception:
            if self._unexplained is None:  # Otherwise the error only follows from the state being wrong.
                raise
        if self._unexplained:
            raise DivergenceError(run.name, self._unexplained)
        return self._state

    async def _pass(self, step: int, events: list[JournalEntry], mark: Mark | None, is_before_the_end: bool) -> None:
        """Go through one step: take it, check its result, load any correction of it, and apply the later events."""
        included = [entry for entry in events if mark is None or entry.position < mark.position]
        checkpoint = mark.checkpoint if mark else None
        restarts = checkpoint is not None and (step == self._base.step or checkpoint.discontinuity)
        reached = _before_corrections(checkpoint) if restarts and step != self._base.step else mark
        if step != self._base.step and (reached or not restarts):
            leading = [entry for entry in included if reached is None or entry.position < reached.position]
            if not leading:
                await self._take_step(step, [])
            await self._follow(leading, may_step=True)
            if reached:
                self._check(step, reached)
                if reached.checkpoint:
                    with self._as_a_divergence(step):
                        self._attributes.at_a_checkpoint(reached.checkpoint)
            if self._after_each_step:
                self._after_each_step(step, self._state)
        if step == self._only_checks:
            return
        if checkpoint and restarts:
            start = checkpoint if is_before_the_end else as_declared(checkpoint, self._run)
            await self._restart(start, has_steps_to_take=is_before_the_end)
        await self._follow(events[len(included) :], may_step=False)

    async def _restart(self, checkpoint: Checkpoint, *, has_steps_to_take: bool) -> None:
        """Go on from a checkpoint: the replay's first, or a correction or a migration, which no step leads to."""
        checkpoint.check_environment(self._run.declared_environment)
        first_values = self._first_values(checkpoint) if has_steps_to_take else {}
        set_up = view_of(self._run).timeline.set_up
        if self._simulation.observe is None:
            self._state, kept = as_stored(checkpoint).load_with_surroundings(self._simulation.allow_pickle)
            self._keeper.restore(replace(kept, attributes=first_values | kept.attributes), set_up)
            self._agreed_at = checkpoint.step
        elif checkpoint.discontinuity:
            raise ReplayError(
                f"step {checkpoint.step} of {self._run.name!r} is a correction or a migration, and a state that is "
                "only observed cannot be loaded from it; rewind or fork the run before that step"
            )
        else:
            kept = as_stored(checkpoint).surroundings(self._simulation.allow_pickle)
            self._keeper.restore(Surroundings(attributes=first_values | kept.first_values), set_up)
            self._state = await self._simulation.new_state(self._waiter)
            self._keeper.streams.set(kept.generators)
            self._check(checkpoint.step, Mark.of(checkpoint))
        self._streams.update(kept.generators)

    def _go_on_from(self, stopover: Stopover) -> int:
        """Set the state and the process as the first pass had them there, and return the next step."""
        kept = as_stored(self._base).surroundings(self._simulation.allow_pickle)
        self._keeper.restore(kept, view_of(self._run).timeline.set_up)
        generators.write_all(stopover.streams)
        self._state, self._streams, self._agreed_at = stopover.state, stopover.set_streams, stopover.agreed_at
        self._keeper.streams.set(self.streams())
        return stopover.step + 1

    def _first_values(self, checkpoint: Checkpoint) -> dict[Any, Any]:
        """The starting values of the class attributes that the run changed only after this checkpoint.

        The checkpoint does not keep them, and this process may have changed them since it started.
        """
        newest = self._run.checkpoint()
        with suppress(UnsupportedValueError):
            return {} if newest == checkpoint else as_stored(newest).first_class_values()
        return {}

    async def _follow(self, events: list[JournalEntry], *, may_step: bool) -> None:
        """Take the step for the driver's event, and give any other event to `apply`."""
        for entry in events:
            notes = notes_of(entry.event)
            if notes is not None and may_step:
                await self._take_step(entry.step, notes)
                may_step = False
            elif notes is not None:
                raise ReplayError(f"step {entry.step} of {self._run.name!r} is recorded twice; rewind to before it")
            elif self._simulation.apply:
                applied = not_awaitable(self._simulation.apply(self._state, entry.event), "apply")
                self._state = require_state(applied, "apply")
            else:
                raise ReplayError(
                    f"step {entry.step} of {self._run.name!r} has an event that the driver did not write; "
                    "say what it does to the state with Driver(..., apply=)"
                )

    async def _take_step(self, step: int, notes: list[Note]) -> None:
        with self._as_a_divergence(step):
            taken = Step(step, Replaying(notes), self._params, self._waiter, self._keeper)
            self._state = await self._simulation.next_state(self._state, taken)
            self._attributes.after_a_step(notes)

    @contextmanager
    def _as_a_divergence(self, step: int) -> Iterator[None]:
        try:
            yield
        except ReplayError as error:
            raise DivergenceError(self._run.name, self._divergence(step, str(error))) from error

    def _check(self, step: int, mark: Mark) -> None:
        """Compare the state with a mark. With no checkpoint to show the paths, a difference is only remembered."""
        saved = self._simulation.saved_form(self._state)
        same: bool | None = None
        if mark.fingerprint.form != "neither":
            same = False  # If hashing fails the state needs pickling, which the recorded one did not.
            with suppress(UnsupportedValueError):
                same = fingerprint(saved).equals(mark.fingerprint)
        if same is None and mark.sketch and not mark.checkpoint:
            differs = sketches_differ(self._sketcher.sketch(saved, step), mark.sketch)
            same = False if differs else covers_the_state(mark.sketch) or None
        if same:
            self._agreed_at = step
            return
        found = []
        if mark.checkpoint:
            with open_store("memory://") as scratch:
                found = compare(mark.checkpoint, scratch.run("replay").save(saved, allow_pickle=True))
        if found or same is False:
            self._unexplained = self._divergence(
                step, f"the state is not the one that was {'saved' if mark.checkpoint else 'recorded'}"
            )
            if mark.checkpoint:
                divergence = replace(self._unexplained, differences=found, differences_at=step)
                raise DivergenceError(self._run.name, divergence)

    def _divergence(self, step: int, reason: str) -> Divergence:
        return self._unexplained or Divergence(
            step, reason, self._agreed_at, inputs=inputs_before(self._run, self._agreed_at, step)
        )


def _unconfirmed(run: Run, step: int, divergence: Divergence) -> DivergenceError:
    """The error for a replay that diverges only in the sequel, and so perhaps after the step that was asked for."""
    committed = view_of(run).read(lambda view: view.timeline.last_step_with_a_state(view.reader, step))
    reason = (
        f"{divergence.reason}. The run was forked or rewound before that, but nothing else can confirm step {step}, "
        f"which has no commit. To go on with other code, rewind to step {committed}, or first call "
        f"record(run, until={run.step}) with the old code"
    )
    return DivergenceError(run.name, replace(divergence, reason=reason))


def _before_corrections(checkpoint: Checkpoint | None) -> Mark | None:
    """The mark of the state that the step itself led to, before any correction. None if no step led to it."""
    while checkpoint and checkpoint.discontinuity:
        checkpoint = checkpoint.corrected
    return Mark.of(checkpoint) if checkpoint else None


def as_declared(checkpoint: Checkpoint, run: Run) -> Checkpoint:
    """The checkpoint as it was under the handle's environment, which may be before a migration of that step."""
    return Checkpoint(as_stored(checkpoint).as_under(run.declared_environment))
