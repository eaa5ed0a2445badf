"""A step's only contact with the outside."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, cast

from pagestore.engines.inputs import InputCall
from pagestore.engines.notes import Note, digest
from pagestore.engines.step import Step
from pagestore.history.decisions import Key, check_key, require_same_record
from pagestore.history.outbox import delivery_id
from pagestore.values.copies import private_copy

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class Context:
    """The second argument of a step function. It serves that one step, on one thread."""

    def __init__(self, step: Step) -> None:
        self.step = step.number
        self._step = step

    @cached_property
    def params(self) -> Any:
        """The parameters of the run that first took this step."""
        self._step.has_read_params = True
        return deepcopy(self._step.params.at(self.step))

    @property
    def params_changed(self) -> bool:
        """Whether this is the first step with these parameters, as after a fork."""
        self._step.has_read_params = True
        return self._step.params_changed

    def input(
        self, name: str, source: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Value:
        """`source(*args, **kwargs)`, or its recorded value. In every mode it is a copy, as loading would give it.

        In an `async def` step, await the result if the source is async. Several may be awaited at once.

        Raises:
            SourceError: The source raised, now or when it was recorded.
        """
        return cast(Value, InputCall(self._step, name, source, args, kwargs).make())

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
