"""One call of `context.input`: its source is called, or its recorded answer is given, at once or when awaited."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from pagestore.engines import streams
from pagestore.engines.class_attributes import AttributeChanges, set_counters
from pagestore.engines.notes import Note, digest
from pagestore.engines.step import Step, inside_a_source
from pagestore.errors import PagestoreError, ReplayError, UsageError
from pagestore.support.names import checked_name
from pagestore.values.copies import private_copy

# How many seconds a recorded answer waits for its turn, beyond twice the time that it took when it was recorded.
# A scenario's step may never ask for the inputs whose answers came first, so there it does not wait long.
_PATIENCE_IN_REPLAY, _PATIENCE_IN_A_SCENARIO = 5.0, 0.1


class SourceError(PagestoreError):
    """The source of an input raised. A step that catches this gets it again in a replay, with the same attributes.

    When the source has just been called, `__cause__` is the original exception.

    Attributes:
        name: The input's name.
        type_name: The name of the original exception's type.
        message: The original exception as text.
    """

    def __init__(self, name: str, type_name: str, message: str) -> None:
        super().__init__(name, type_name, message)
        self.name, self.type_name, self.message = name, type_name, message

    def __str__(self) -> str:
        return f"the source of input {self.name!r} raised {self.type_name}: {self.message}"


class InputCall:
    """Carries out one call of `context.input`, and leaves its note in the step."""

    def __init__(self, step: Step, name: str, source: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._step, self._name, self._source, self._args, self._kwargs = step, name, source, args, kwargs
        self._cause: Exception | None = None
        self._is_live = False
        self._pending: Awaitable[Any] | None = None

    def make(self) -> Any:
        """The value, or something to await for it."""
        step, named = self._step, sorted(self._kwargs.items())
        with step.call():
            if not callable(self._source):
                raise UsageError(f"the source of input {self._name!r} must be a function; pass it without calling it")
            arguments = digest((self._args, named), f"arguments of input {self._name!r}") if self._args or named else ""
            self._asked = Note("input", checked_name(self._name, "an input"), arguments)
            self._reach = streams.within_reach(self._source, (*self._args, *(value for _, value in named)))
            note = step.note(self._asked, self._fetch)
            if step.is_async and note.turn is not None:
                self._global_moves = step.global_moves
                step.notes[-1] = self._asked._replace(kind="unanswered", turn=0)
                return self._answer_in_turn(note, len(step.notes) - 1)
        return self._given(note)

    def _fetch(self) -> Note:
        """Call the source. An async step's awaitable is only set aside, and its note stays unanswered for now."""
        self._is_live, self._moves = True, streams.watch(self._reach)
        self._changes = AttributeChanges(self._step.keeper)
        try:
            value = self._source(*self._args, **self._kwargs)
        except Exception as error:
            return self._failed(error)
        if not inspect.isawaitable(value):
            return self._answered(value)
        if self._step.is_async:
            self._pending = value
            return self._asked._replace(kind="unanswered", turn=0)
        self._step.waiter.require_no_loop(value, f"the source of input {self._name!r}")
        try:
            value = self._step.waiter.blocking(value, "a source")
        except Exception as error:
            return self._failed(error)
        return self._answered(value)

    def _answered(self, value: Any) -> Note:
        return self._with_side_effects("input", private_copy(value, name=f"input {self._name!r}"))

    def _failed(self, error: Exception) -> Note:
        self._cause = error
        return self._with_side_effects("failure", (type(error).__name__, str(error)))

    def _with_side_effects(self, kind: Literal["input", "failure"], value: Any) -> Note:
        """The finished note, with what the source did to generators and class attributes."""
        counters, others = self._changes.take()
        self._step.changed_by_sources += others
        return Note(kind, self._asked.name, self._asked.digest, value, self._moves(), counters=counters or None)

    async def _answer_in_turn(self, note: Note, place: int) -> Any:
        """Await the answer, and give it in its recorded turn. `place` is where its note stands among the step's."""
        import asyncio

        step = self._step
        patience = 2 * note.seconds + (_PATIENCE_IN_REPLAY if step.mode.is_exact else _PATIENCE_IN_A_SCENARIO)
        try:
            if self._pending is not None:
                note = await self._await_source(self._pending)
            elif note.kind == "unanswered":  # The step gave up on it, as after a timeout, and so it will again.
                await asyncio.sleep(2 * note.seconds + _PATIENCE_IN_REPLAY)
                with step.call():
                    raise ReplayError(f"the step waits for {note}, which it did not wait for when it was recorded")
            turn = await step.turns.take(note.turn or 0, patience)
        except asyncio.CancelledError:
            if not step.has_ended:
                step.notes[place] = step.notes[place]._replace(seconds=step.seconds)
                step.turns.pass_one()  # So that a later answer waits for this timeout in replay too.
            raise
        with step.call():
            if step.mode.is_exact and turn != note.turn:
                raise ReplayError(f"the step no longer awaits an input whose answer came before that of {note}")
            if self._is_live:  # Other sources may have drawn while it waited for its turn.
                note = note._replace(moves=[*note.moves, *self._global_moves()])
            step.notes[place] = note._replace(turn=turn, seconds=step.seconds)
        return self._given(note)

    async def _await_source(self, pending: Awaitable[Any]) -> Note:
        outer = inside_a_source.set(self._step)
        try:
            value = await pending
        except Exception as error:
            return self._failed(error)
        finally:
            inside_a_source.reset(outer)
        with self._step.call():
            return self._answered(value)

    def _given(self, note: Note) -> Any:
        """What the step gets for a note. If the source was not called, its side effects are repeated here."""
        if not self._is_live:
            streams.repeat_moves(self._reach, note.moves, overlapping=note.turn is not None)
            set_counters(self._step.keeper, note.counters or {})
        if note.kind == "failure":
            raise SourceError(self._name, *note.value) from self._cause
        return private_copy(note.value)
