"""The driver's side of one step: it calls the step function, and collects what that notes through its context."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from pagestore.engines import streams
from pagestore.engines.awaiting import Turns, Waiter
from pagestore.engines.modes import Mode
from pagestore.engines.notes import Note, as_event
from pagestore.engines.params_history import ParamsHistory
from pagestore.errors import UsageError
from pagestore.history.decisions import Key
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.surroundings.attributes import Place
from pagestore.surroundings.keeper import Keeper

inside_a_source: ContextVar["Step | None"] = ContextVar("inside_a_source", default=None)


class Step:
    """What one step was given, and what it noted."""

    def __init__(
        self, number: int, mode: Mode, params: ParamsHistory, waiter: Waiter, keeper: Keeper, uid: bytes = b""
    ) -> None:
        self.keeper = keeper
        self.number, self.mode, self.params, self.waiter, self.uid = number, mode, params, waiter, uid
        self.notes: list[Note] = []
        self.records: dict[Key, Any] = {}
        self.effects: list[Note] = []
        self.changed_by_sources: list[Place] = []  # class attributes whose change a replay cannot repeat
        self.has_read_params = False
        self.is_async = self.has_ended = False
        self._fault: BaseException | None = None
        self._busy = False

    @property
    def params_changed(self) -> bool:
        return self.number in self.params.changes

    @cached_property
    def turns(self) -> Turns:
        return Turns()

    @cached_property
    def global_moves(self) -> Callable[[], streams.Moves]:
        """Tells how the process-wide generators have moved since the step's first awaited input.

        The draws of sources that run at the same time cannot be told apart, so they are recorded together.
        """
        return streams.watch({})

    @property
    def seconds(self) -> int:
        """Since an async step began, in whole seconds so that equal runs mostly have equal journals."""
        return int(time.monotonic() - self._began)

    async def take(self, function: Callable[[Any, Any], Any], state: Any, context: Any) -> Any:
        """Call the step function, and return the next state. A failed call on the context is raised even if caught."""
        try:
            state = function(state, context)
            if inspect.isawaitable(state):
                self.is_async, self._began = True, time.monotonic()
                state = await self.waiter.result(state, "the step function")
        except Exception as error:
            if self._fault is None:
                error.add_note(f"in step {self.number}")
                raise
        finally:
            self.has_ended = True
        if self._fault:
            raise self._fault
        self.mode.finish()
        return require_state(state, "the step function")

    def write(self, commit: OpenCommit) -> None:
        """Add the step's event, decisions and effects to a commit."""
        commit.append(as_event(self.notes))
        for key, record in self.records.items():
            commit.decide(key, record)
        for note in self.effects:
            commit.emit(note.value)
        if self.params_changed:
            self.params.keep(commit)

    def note(self, asked: Note, fetch: Callable[[], Note]) -> Note:
        """Have the mode answer a call, and keep the answer among the step's notes."""
        # The tasks of an async step may reach their calls in another order, if they also wait for other things.
        self.notes.append(self.mode.answer(asked, fetch, in_any_order=self.is_async))
        return self.notes[-1]

    @contextmanager
    def call(self) -> Iterator[None]:
        """Surrounds each call on the context. A call that fails leaves no note, so the step must then fail too."""
        if self.has_ended:
            raise UsageError(f"step {self.number} has ended; use the context of the step that is running")
        try:
            if self._busy or inside_a_source.get() is self:
                raise UsageError("a context takes one call at a time; a source or another thread must not use it")
            if self._fault:
                raise self._fault
            self._busy = True
            yield
            self._busy = False
        except BaseException as error:
            self._fault = self._fault or error
            raise


def require_state(state: Any, giver: str) -> Any:
    if state is None:
        raise UsageError(f"{giver} returned None; it must return the state, even one that it changed in place")
    return state
