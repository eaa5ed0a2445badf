"""Takes a run's recorded steps again, and checks the state wherever one was saved."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pagestore.checkpoint import Checkpoint
from pagestore.compare import compare
from pagestore.engines.context import Context, Replaying, Step, require_state
from pagestore.engines.divergence import Divergence, DivergenceError, Mark, inputs_before, marks_from
from pagestore.engines.evidence import Note, ParamsHistory, by_step, kept_journal, notes_of
from pagestore.errors import NotFoundError, ReplayError, UnsupportedValueError
from pagestore.history.journal import JournalEntry, Reducer
from pagestore.run import Run
from pagestore.store import open as open_store
from pagestore.values.copies import fingerprint


@dataclass(frozen=True)
class Simulation:
    """The user's code. See `Driver`."""

    init: Callable[[], Any]
    step: Callable[[Any, Context], Any]
    observe: Callable[[Any], Any] | None
    apply: Reducer | None
    allow_pickle: bool

    def new_state(self) -> Any:
        return require_state(self.init(), "init")

    def saved_form(self, state: Any) -> Any:
        return self.observe(state) if self.observe else state


def nearest_checkpoint(run: Run, step: int) -> Checkpoint:
    return run.checkpoint(run.view.read(lambda view: view.timeline.base_for(view.reader, step)).step)


def earliest_checkpoint(run: Run, until: int) -> Checkpoint:
    """The first from which the kept journal and the handle's environment reach `until`."""
    base = run.view.read(lambda view: view.timeline.journal_base(view.reader))
    dropped = run.view.timeline.journal.start
    usable = [cp for cp in run.checkpoints(base.step if base else None, until + 1) if cp.journal_position >= dropped]
    starts = usable[:1] + [cp for cp in usable[1:] if cp.discontinuity] or [nearest_checkpoint(run, until)]
    first = starts.pop()
    while starts and starts[-1].environment == first.environment:
        first = starts.pop()
    return first


class Replay:
    """One pass over a run, from the checkpoint `base` to the end of step `until`."""

    def __init__(self, simulation: Simulation, run: Run, base: Checkpoint, until: int) -> None:
        self._simulation = simulation
        self._run = run
        self._base = run.checkpoint(0) if simulation.observe else base
        self._until = until
        self._params = ParamsHistory.of(run)
        self._state: Any = None
        self._agreed_at: int | None = None
        self._unexplained: Divergence | None = None  # seen at a pruned checkpoint, whose paths cannot be compared

    def finish(self) -> Any:
        """The state at `until`."""
        run, base = self._run, self._base
        if base.journal_position < run.view.timeline.journal.start and base.step < self._until:
            raise NotFoundError(f"the journal of {run.name!r} after step {base.step} was dropped")
        marks = marks_from(run, base, self._until)
        entries = (e for e in kept_journal(run, base.step, self._until + 1) if e.position >= base.journal_position)
        try:
            for step, events in by_step(entries, range(base.step, self._until + 1)):
                self._pass(step, events, marks.get(step))
        except DivergenceError:
            raise
        except Exception:
            if self._unexplained is None:  # Otherwise it only follows from the state being wrong.
                raise
        if self._unexplained:
            raise DivergenceError(run.name, self._unexplained)
        return self._state

    def _pass(self, step: int, events: list[JournalEntry], mark: Mark | None) -> None:
        included = [entry for entry in events if mark is None or entry.position < mark.position]
        if mark and mark.checkpoint and (step == self._base.step or mark.checkpoint.discontinuity):
            self._restart(mark.checkpoint, mark)
        else:
            if not included:
                self._take_step(step, [])
            self._follow(included, may_step=True)
            if mark:
                self._check(step, mark)
        self._follow(events[len(included) :], may_step=False)

    def _restart(self, checkpoint: Checkpoint, mark: Mark) -> None:
        checkpoint.check_environment(self._run.declared_environment)
        if self._simulation.observe is None:
            self._state = checkpoint.load(allow_pickle=self._simulation.allow_pickle)
            self._agreed_at = checkpoint.step
        elif checkpoint.discontinuity:
            raise ReplayError(
                f"step {checkpoint.step} of {self._run.name!r} is a correction or a migration, and a state that is "
                "only observed cannot be loaded from it; rewind or fork the run before that step"
            )
        else:
            self._state = self._simulation.new_state()
            self._check(checkpoint.step, mark)

    def _follow(self, events: list[JournalEntry], *, may_step: bool) -> None:
        for entry in events:
            notes = notes_of(entry.event)
            if notes is not None and may_step:
                self._take_step(entry.step, notes)
                may_step = False
            elif notes is not None:
                raise ReplayError(f"step {entry.step} of {self._run.name!r} is recorded twice; rewind to before it")
            elif self._simulation.apply:
                self._state = require_state(self._simulation.apply(self._state, entry.event), "apply")
            else:
                raise ReplayError(
                    f"step {entry.step} of {self._run.name!r} has an event that the driver did not write; "
                    "say what it does to the state with Driver(..., apply=)"
                )

    def _take_step(self, step: int, notes: list[Note]) -> None:
        try:
            self._state = Step(step, Replaying(notes), self._params).take(self._simulation.step, self._state)
        except ReplayError as error:
            raise DivergenceError(self._run.name, self._divergence(step, str(error))) from error

    def _check(self, step: int, mark: Mark) -> None:
        saved = self._simulation.saved_form(self._state)
        # If hashing fails the state needs pickling, so it is not one that has a hash to go by.
        same = None if mark.fingerprint.form == "neither" else False
        with suppress(UnsupportedValueError):
            same = None if same is None else fingerprint(saved).equals(mark.fingerprint)
        if same:
            self._agreed_at = step
            return
        found = []
        if mark.checkpoint:
            with open_store("memory://") as scratch:
                found = compare(mark.checkpoint, scratch.run("replay").save(saved, allow_pickle=True))
        if found or same is False:
            self._unexplained = self._divergence(step, "the state is not the one that was saved")
            if mark.checkpoint:
                divergence = replace(self._unexplained, differences=found, differences_at=step)
                raise DivergenceError(self._run.name, divergence)

    def _divergence(self, step: int, reason: str) -> Divergence:
        return self._unexplained or Divergence(
            step, reason, self._agreed_at, inputs=inputs_before(self._run, self._agreed_at, step)
        )
