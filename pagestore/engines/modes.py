"""How a step's calls on its context are answered: afresh, or from the journal. Scenarios add a mode of their own."""

from collections.abc import Callable, Iterable
from typing import Protocol

from pagestore.engines.notes import Note
from pagestore.errors import ReplayError


class Mode(Protocol):
    """Answers the calls of one step."""

    is_exact: bool  # whether the step must go just as it was recorded

    def answer(self, asked: Note, fetch: Callable[[], Note], *, in_any_order: bool) -> Note:
        """The complete note for a call. `fetch` makes it afresh, which for an input calls the source."""

    def finish(self) -> None:
        """Raise if the step left out a call that it had to make."""


class Calling:
    """The mode of a new step: every source is called."""

    is_exact = False

    def answer(self, asked: Note, fetch: Callable[[], Note], *, in_any_order: bool) -> Note:
        return fetch()

    def finish(self) -> None:
        """Any step will do."""


class Replaying:
    """The mode of a recorded step: each call must match the next recorded note, which answers it."""

    is_exact = True

    def __init__(self, notes: Iterable[Note]) -> None:
        self._left = [note for note in notes if note.is_call][::-1]  # The next one is last.

    def answer(self, asked: Note, fetch: Callable[[], Note], *, in_any_order: bool) -> Note:
        if not self._left:
            raise ReplayError(f"the step has {asked}, which was not recorded")
        last = len(self._left) - 1
        for at in range(last, -1, -1) if in_any_order else [last]:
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
