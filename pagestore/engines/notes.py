"""The notes in which the driver records a step, and their stored form: one journal event for the step.

A step that noted nothing needs no event. The journal's hash chain shows that no event is lost, and a replayed step that
asks for anything where there is no event fails.
"""

import reprlib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pagestore.history.journal import DRIVER_EVENT, is_drivers
from pagestore.values.copies import fingerprint
from pagestore.values.fingerprints import Fingerprint

_DIGITS = 32
_SIGNS = {"format 1": "", "format 2": "+", "both": "=", "neither": "?"}
_FORMS: dict[str, Any] = {sign: form for form, sign in _SIGNS.items()}


class Note(NamedTuple):
    """One thing that a step did: a call on its context, or a change that the driver saw in the process.

    kind        name          digest            value
    input       its name      of the arguments  what the source returned
    failure     its name      of the arguments  the type and message of what the source raised
    unanswered  its name      of the arguments  None, since the step stopped waiting for it
    decision    its key       of the record     None, since the decision archive has it
    effect      delivery id   of the effect     the effect, since the outbox lets go of it
    generator   its module    empty             a step, and the generator's state before that step
    attributes  empty         empty             the counters that changed, and the attributes changed outside a step
    """

    kind: Literal["input", "failure", "unanswered", "decision", "effect", "generator", "attributes"]
    name: Any
    digest: str
    value: Any = None
    # Only inputs have the other fields. They are left out of the event if they all have their defaults.
    moves: Any = ()  # how far the source moved each generator that it drew from
    turn: int | None = None  # if it was awaited: how many of the step's awaited inputs were answered before it
    seconds: int = 0  # if it was awaited: from the step's start until the answer
    counters: Any = None  # the class attributes that the source set to numbers or text

    @property
    def is_input(self) -> bool:
        return self.kind in ("input", "failure", "unanswered")

    @property
    def is_call(self) -> bool:
        """Whether the step made it by calling its context. The driver adds the other kinds by itself."""
        return self.kind not in ("generator", "attributes")

    @property
    def call(self) -> tuple[Any, ...]:
        """What was called. With the digest, this is the part that the step function chooses, and must choose again."""
        return "input" if self.is_input else self.kind, None if self.kind == "effect" else self.name

    def is_same_call(self, other: "Note") -> bool:
        return self.call == other.call and may_be_equal(self.digest, other.digest)

    def __str__(self) -> str:
        what = self.value if self.kind == "effect" else self.name
        return f"{self.call[0]} {reprlib.repr(what)}"


def digest(value: Any, name: str = "value") -> str:
    """A short hash of the value, and a sign for which formats' hashes it compares with. Format 1 wrote no sign."""
    found = fingerprint(value, name)
    return found.hash[:_DIGITS] + _SIGNS[found.form]


def may_be_equal(digest: str, other: str) -> bool:
    """False only if the two digests prove that their values differ."""
    ours, theirs = (Fingerprint(each[:_DIGITS], _FORMS.get(each[_DIGITS:], "format 1")) for each in (digest, other))
    return ours.equals(theirs) is not False


def as_event(notes: Iterable[Note]) -> dict[str, Any]:
    """The journal event for a step's notes."""
    return {
        DRIVER_EVENT: [
            tuple(note) if note.moves or note.counters or note.turn is not None else note[:4] for note in notes
        ]
    }


def notes_of(event: Any) -> list[Note] | None:
    """The notes in a journal event, or None if the event is not the driver's."""
    return [Note(*note) for note in event[DRIVER_EVENT]] if is_drivers(event) else None
