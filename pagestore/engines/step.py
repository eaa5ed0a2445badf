"""The driver's side of one step, and the two plain ways to answer its calls: by calling, and from the journal."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol

from pagestore.engines import streams
from pagestore.engines.awaiting import Turns, Waiter
from pagestore.engines.notes import Note, as_event
from pagestore.engines.params_history import ParamsHistory
from pagestore.errors import ReplayError, UsageError
from pagestore.history.decisions import Key
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.surroundings.attributes import Place
from pagestore.surroundings.keeper import Keeper

inside_a_source: ContextVar["Step | None"] = ContextVar("inside_a_source", default=None)


class Mode(Protocol):
    """Answers the calls of one step."""

    is_exact: bool  # whether the step must go just as it was recorded

    def answer(self, asked: Note, fetch: Callable[[], Note], *, in_any_order: bool) -> Note:
        """The complete note for a call. `fetch` makes it afresh, which for an input calls the source."""

    def finish(self) -> None:
        """Raise if the step left out a call that it had to make."""


class Calling:
    is_exact = False

    def answer(self, asked: Note, fetch: Callable[[], Note], *, in_any_order: bool) -> Note:
        return fetch()

    def finish(self) -> None:
        """Any step will do."""


class Replaying:
    is_exact = True

    def __init__(self, notes: Iterable[Note]) -> None:
        self._left = [note for note in notes if note.is_call][::-1]

    def answer(self, asked: Note, fetch: Callable[[], Note], *, in_any_order: bool) -> Note:
        if not self._left:
            raise ReplayError(f"the step has {asked}, which was not recorded")
        for at in range(len(self._left))[:: -1 if in_any_order else -len(self._left)]:
            if asked.is_same_call(self._left[at]):
                return self._left.pop(at)
        recorded = self._left[-1]
        if asked.kind != "effect" and asked.call == recorded.call:
            other = "other arguments" if asked.is_input else "another record"
            raise ReplayError(f"the step has {asked} with {other} than it was recorded with")
        raise ReplayError(f"the step has {asked} where {recorded} was recorded")

    def finish(self) -> None:
        if self._left:
            raise ReplayError(f"the step ended without the recorded {self._left[-1]}")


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
        self.changed_by_sources: list[Place] = []  # class attributes, in a way that replay cannot repeat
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
        """Since the step's first awaited input. Those of sources that run at once cannot be told apart."""
        return streams.watch({})

    @property
    def seconds(self) -> int:
        """Since an async step began, in whole seconds so that equal runs mostly have equal journals."""
        return int(time.monotonic() - self._began)

    async def take(self, function: Callable[[Any, Any], Any], state: Any, context: Any) -> Any:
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
        commit.append(as_event(self.notes))
        for key, record in self.records.items():
            commit.decide(key, record)
        for note in self.effects:
            commit.emit(note.value)
        if self.params_changed:
            self.params.keep(commit)

    def note(self, asked: Note, fetch: Callable[[], Note]) -> Note:
        # The tasks of an async step may reach their calls in another order, if they also wait for other things.
        self.notes.append(self.mode.answer(asked, fetch, in_any_order=self.is_async))
        return self.notes[-1]

    @contextmanager
    def call(self) -> Iterator[None]:
        """A call that fails leaves no note, so the step must fail too, even if it catches the error."""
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
