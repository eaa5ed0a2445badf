"""A step's only contact with the outside, and the two plain ways to answer it: by calling, and from the journal."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from pagestore.commit import Commit
from pagestore.engines.evidence import Note, ParamsHistory, as_event, digest
from pagestore.errors import PagestoreError, ReplayError, UsageError
from pagestore.history.decisions import Key, check_key, require_same_record
from pagestore.history.outbox import delivery_id
from pagestore.names import checked_name
from pagestore.values.copies import private_copy

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class SourceError(PagestoreError):
    """An input's source raised. A step that catches this gets it again in replay, with the same three fields."""

    def __init__(self, name: str, type_name: str, message: str) -> None:
        super().__init__(name, type_name, message)
        self.name, self.type_name, self.message = name, type_name, message

    def __str__(self) -> str:
        return f"the source of input {self.name!r} raised {self.type_name}: {self.message}"


class Mode(Protocol):
    """Answers the calls of one step."""

    def answer(self, asked: Note, fetch: Callable[[], Note]) -> Note:
        """The complete note for a call. `fetch` makes it afresh, which for an input calls the source."""

    def finish(self) -> None:
        """Raise if the step left out a call that it had to make."""


class Calling:
    def answer(self, asked: Note, fetch: Callable[[], Note]) -> Note:
        return fetch()

    def finish(self) -> None:
        """Any step will do."""


class Replaying:
    def __init__(self, notes: Iterable[Note]) -> None:
        self._left = deque(notes)

    def answer(self, asked: Note, fetch: Callable[[], Note]) -> Note:
        if not self._left:
            raise ReplayError(f"the step has {asked}, which was not recorded")
        recorded = self._left.popleft()
        if asked.is_same_call(recorded):
            return recorded
        if asked.kind != "effect" and asked.call == recorded.call:
            other = "other arguments" if asked.is_input else "another record"
            raise ReplayError(f"the step has {asked} with {other} than it was recorded with")
        raise ReplayError(f"the step has {asked} where {recorded} was recorded")

    def finish(self) -> None:
        if self._left:
            raise ReplayError(f"the step ended without the recorded {self._left[0]}")


class Step:
    """The driver's side of one step: what it was given, and what it noted."""

    def __init__(self, number: int, mode: Mode, params: ParamsHistory, uid: bytes = b"") -> None:
        self.number, self.params, self.uid = number, params, uid
        self.notes: list[Note] = []
        self.records: dict[Key, Any] = {}
        self.effects: list[Note] = []
        self._mode = mode
        self._fault: BaseException | None = None
        self._busy = self._ended = False

    @property
    def params_changed(self) -> bool:
        return self.number in self.params.changes

    def take(self, function: Callable[[Any, "Context"], Any], state: Any) -> Any:
        try:
            state = function(state, Context(self))
        except Exception as error:
            if self._fault is None:
                error.add_note(f"in step {self.number}")
                raise
        finally:
            self._ended = True
        if self._fault:
            raise self._fault
        self._mode.finish()
        return require_state(state, "the step function")

    def write(self, commit: Commit) -> None:
        commit.append(as_event(self.notes))
        for key, record in self.records.items():
            commit.decide(key, record)
        for note in self.effects:
            commit.emit(note.value)
        if self.params_changed:
            self.params.keep(commit)

    def note(self, asked: Note, fetch: Callable[[], Note]) -> Note:
        self.notes.append(self._mode.answer(asked, fetch))
        return self.notes[-1]

    @contextmanager
    def call(self) -> Iterator[None]:
        """A call that fails leaves no note, so the step must fail too, even if it catches the error."""
        if self._ended:
            raise UsageError(f"step {self.number} has ended; use the context of the step that is running")
        try:
            if self._busy:
                raise UsageError("a context takes one call at a time; a source or another thread must not use it")
            if self._fault:
                raise self._fault
            self._busy = True
            yield
            self._busy = False
        except BaseException as error:
            self._fault = self._fault or error
            raise


class Context:
    """The second argument of a step function. It serves that one step, and one call at a time."""

    def __init__(self, step: Step) -> None:
        self.step = step.number
        self._step = step

    @cached_property
    def params(self) -> Any:
        """The parameters of the run that first took this step."""
        return deepcopy(self._step.params.at(self.step))

    @property
    def params_changed(self) -> bool:
        """Whether this is the first step with these parameters, as after a fork. It is the place to reseed."""
        return self._step.params_changed

    def input(
        self, name: str, source: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Value:
        """`source(*args, **kwargs)`, or its recorded value. In every mode it is a copy, as loading would give it."""
        cause: Exception | None = None

        def fetch() -> Note:
            nonlocal cause
            try:
                value = source(*args, **kwargs)
            except Exception as error:
                cause = error
                return asked._replace(kind="failure", value=(type(error).__name__, str(error)))
            return asked._replace(value=private_copy(value, name=f"input {name!r}"))

        with self._step.call():
            if not callable(source):
                raise UsageError(f"the source of input {name!r} must be a function; pass it without calling it")
            arguments = ""
            if args or kwargs:
                arguments = digest((args, sorted(kwargs.items())), f"arguments of input {name!r}")
            asked = Note("input", checked_name(name, "an input"), arguments)
            note = self._step.note(asked, fetch)
        if note.kind == "failure":
            raise SourceError(name, *note.value) from cause
        return cast(Value, private_copy(note.value))

    def decide(self, key: Key, record: Any) -> None:
        """Add an immutable record to the run's decisions, with this step."""
        with self._step.call():
            key = check_key(key)
            record = private_copy(record, name="decision")
            require_same_record(key, self._step.records.setdefault(key, record), record)
            asked = Note("decision", key, digest(record))
            self._step.note(asked, lambda: asked)

    def emit(self, effect: Any) -> str:
        """Put an effect in the run's outbox, with this step, and return its delivery id."""
        with self._step.call():
            effect = private_copy(effect, name="effect")
            asked, index = Note("effect", None, digest(effect), effect), len(self._step.effects)
            uid = self._step.uid
            note = self._step.note(asked, lambda: asked._replace(name=delivery_id(uid, self.step, index, effect)))
            self._step.effects.append(note)
        return cast(str, note.name)


def require_state(state: Any, giver: str) -> Any:
    if state is None:
        raise UsageError(f"{giver} returned None; it must return the state, even one that it changed in place")
    return state
