"""Takes new steps, and commits what each of them needs to be taken again."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pagestore.engines.awaiting import Waiter
from pagestore.engines.class_attributes import AttributeChanges, attribute_notes
from pagestore.engines.modes import Calling, Mode
from pagestore.engines.notes import notes_of
from pagestore.engines.params_history import ParamsHistory
from pagestore.engines.policy import CheckpointPolicy
from pagestore.engines.recorded import sequel_of
from pagestore.engines.simulation import Simulation
from pagestore.engines.state_evidence import EvidenceTaker
from pagestore.engines.step import Step
from pagestore.engines.streams import StreamRecorder
from pagestore.history.outbox import Effect, deliveries
from pagestore.history.params import capture_params
from pagestore.history.writing.launching import commit_step_0
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.run import Run, open_run_of, view_of
from pagestore.surroundings.attributes import Place
from pagestore.surroundings.generators import State

SCENARIO_ARCHIVE = "pagestore.scenario"

_STEPS_BEHIND_A_SAVE = 1024  # how many small commits may wait for a background save

Send = Callable[[Effect], object]


@dataclass
class Recording:
    """Takes and commits the new steps of one call of `record` or `scenario`."""

    simulation: Simulation
    run: Run
    policy: CheckpointPolicy
    waiter: Waiter
    background: bool
    send: Send | None = None
    label: Any = None  # a scenario's name and choices, until its first commit has stored them

    def __post_init__(self) -> None:
        self._evidence_taker = EvidenceTaker(is_observed=self.simulation.observe is not None)
        self._open = open_run_of(self.run)
        self.run.wait()
        self._open.author.redo = None  # The driver replays the steps after a checkpoint, and never commits them again.

    async def start(self, params: Any) -> Any:
        """Commit step 0 of a new run, and return its state."""
        run = self.run
        params_draft = capture_params(view_of(run), params)
        self._open.author.start_a_new_run(view_of(run))
        state = await self.simulation.new_state(self.waiter)
        commit_step_0(
            self._open, params_draft, self._build(state, 0, None, saving=True)[0], self.simulation.time_of(state)
        )
        return state

    async def advance(
        self,
        state: Any,
        done: Callable[[int, Any], bool],
        modes: Iterator[Mode],
        history: ParamsHistory,
        known_streams: Mapping[str, State],
    ) -> Any:
        """Take steps from `state`, that of the run's newest step, until `done` or a signal, and return the last state.

        `modes` answers the calls of each step. `known_streams` is where a replay up to now leaves the generators.
        """
        run, policy, streams = self.run, self.policy, StreamRecorder(known_streams)
        step, uid = run.step or 0, view_of(run).timeline.uid
        keeper, finished = self._open.author.keeper, done(step, state)
        self._settle_first_step(state, step, history, saving=finished and run.checkpoint().step != step)
        at_checkpoint = run.checkpoint().step == step
        changes = AttributeChanges(keeper)
        changed_outside: list[Place] = []
        streams.begin(step + 1)
        with policy:
            try:
                while not (finished or policy.stopping):
                    step += 1
                    taken = Step(step, next(modes), history, self.waiter, keeper, uid)
                    state = await self.simulation.next_state(state, taken)
                    self._open.params_were_read |= taken.has_read_params
                    finished = done(step, state)
                    # Only a checkpoint keeps what a source has done to a class's container.
                    saving = policy.due(step) or finished or bool(taken.changed_by_sources)
                    # A step that noted nothing can be taken again from the one before, so it is not worth a commit.
                    # The first after a checkpoint is: in a fork or after a rewind, its event is all that tells
                    # `run.load` that the checkpoint is not the newest state.
                    if saving or at_checkpoint or taken.notes or taken.params_changed or self.label:
                        taken.notes += streams.notes(keeper.kept_generators() if saving else ())
                        taken.notes += attribute_notes(changes.take()[0], changed_outside + taken.changed_by_sources)
                        self._commit(state, step, taken, saving=saving)
                        if saving:
                            policy.saved(step)
                        changed_outside = []
                        if taken.effects and self.send:
                            by_send = AttributeChanges(keeper)
                            await self.deliver()
                            changed_outside = [place for places in by_send.take() for place in places]
                        streams.begin(step + 1)
                    at_checkpoint = saving
                    if self.waiter.may_suspend:
                        await self.waiter.let_others_run()
            finally:
                keeper.note_how_it_leaves_classes()
                run.wait()
        policy.raise_if_stopped()
        return state

    async def deliver(self) -> None:
        """Send the effects that wait in the outbox, and acknowledge each."""
        if self.send:
            for effect in deliveries(self.run.outbox):
                await self.waiter.result(self.send(effect), "send")

    def _settle_first_step(self, state: Any, step: int, history: ParamsHistory, *, saving: bool) -> None:
        """Commit the run's newest step itself, if it is to get a checkpoint or the run has a sequel.

        The replay has just checked that step against the sequel. Once the step has a commit, it needs no sequel.
        """
        taken = None
        for entry in sequel_of(self.run):
            taken = Step(step, Calling(), history, self.waiter, self._open.author.keeper)
            taken.notes += [note for note in notes_of(entry.event) or () if note.kind == "generator"]
        if taken or saving:
            self._commit(state, step, taken, saving=saving)
            self.run.wait()

    def _commit(self, state: Any, step: int, taken: Step | None, *, saving: bool) -> None:
        time = self.simulation.time_of(state)
        under_way = self.run.store.background_queue - 1 if saving else _STEPS_BEHIND_A_SAVE
        with self._open.changing(under_way if self.background else 0):
            build, drafts = self._build(state, step, taken, saving=saving)
            if self.background:
                self._open.in_background(step, time, drafts, build)
            else:
                self._open.commit(step, time, build)

    def _build(
        self, state: Any, step: int, taken: Step | None, *, saving: bool
    ) -> tuple[Callable[[OpenCommit], None], list[Any]]:
        """A function that fills the commit without looking at the state, and the drafts that still point into it."""
        saved_form, label = self.simulation.saved_form(state), self.label
        evidence = self._evidence_taker.evidence(saved_form, step, is_saved=saving)
        snapshot = (
            self._open.author.snapshot(self._open.landed, saved_form, None, self.simulation.allow_pickle)
            if saving
            else None
        )
        if taken:
            self.label = None

        def build(commit: OpenCommit) -> None:
            commit.attest(evidence)
            if taken:
                taken.write(commit)
                if label:
                    commit.retain(SCENARIO_ARCHIVE, label)
            if snapshot:
                commit.save_snapshot(snapshot)

        return build, snapshot.drafts() if snapshot else []
