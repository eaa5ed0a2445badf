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
    """The second argument of a step function, through which the step reads and affects the outside world.

    The driver makes one for each step. It serves only that step, and one call at a time. Apart from a `SourceError`, an
    error from any of its methods fails the step, even if the step catches the error.

    Attributes:
        step: The number of the step that is being taken, from 1.
    """

    def __init__(self, step: Step) -> None:
        self.step = step.number
        self._step = step

    @cached_property
    def params(self) -> Any:
        """A copy of the run's parameters. A step that a fork has inherited gets those of the run that first took it."""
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
        """Return `source(*args, **kwargs)` and record it or, in a replay, return the recorded value.

        In an `async def` step, await the result if the source is async. Several may be awaited at once.

        Args:
            name: What the input is called in errors and in a `Choice`. A step may use one name several times.
            source: The function that fetches the value. The value, and the arguments, must be savable without pickling.

        Returns:
            In every mode a copy of the value, as saving and loading would give it.

        Raises:
            SourceError: The source raised, now or when it was recorded.
            UnsupportedValueError: The value or an argument cannot be saved.
            ReplayError: The step is being replayed, and did not make this call when it was recorded.
        """
        return cast(Value, InputCall(self._step, name, source, args, kwargs).make())

    def decide(self, key: Key, record: Any) -> None:
        """Add `record` to `run.decisions` under `key`. It commits with this step, and never changes afterwards.

        Raises:
            UsageError: The key is not valid, or already has another record.
            UnsupportedValueError: The record cannot be saved.
            ReplayError: The step is being replayed, and did not make this decision when it was recorded.
        """
        with self._step.call():
            key = check_key(key)
            record = private_copy(record, name="decision")
            require_same_record(key, self._step.records.setdefault(key, record), record)
            asked = Note("decision", key, digest(record))
            self._step.note(asked, lambda: asked)

    def emit(self, effect: Any) -> str:
        """Put `effect`, which is any savable value, in the run's outbox. It is sent only after this step commits.

        Returns:
            The effect's delivery id, by which a receiver can drop repeats. A replay gives the same id, and sends
                nothing.

        Raises:
            UnsupportedValueError: The effect cannot be saved.
            ReplayError: The step is being replayed, and did not emit this effect when it was recorded.
        """
        with self._step.call():
            effect = private_copy(effect, name="effect")
            asked, index = Note("effect", None, digest(effect), effect), len(self._step.effects)
            uid = self._step.uid
            note = self._step.note(asked, lambda: asked._replace(name=delivery_id(uid, self.step, index, effect)))
            self._step.effects.append(note)
        return cast(str, note.name)
