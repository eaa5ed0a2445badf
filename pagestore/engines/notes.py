"""What the driver keeps in a run: one journal event of notes for a step, and the parameters that each step had.

A step that noted nothing needs no event. The journal's hash chain shows that none is lost, and a replayed step that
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


class Note(NamedTuple):
    """One call on a step's context.

    kind        name          digest            value
    input       its name      of the arguments  what the source returned
    failure     its name      of the arguments  the type and message of what the source raised
    unanswered  its name      of the arguments  None, since the step stopped waiting for it
    decision    its key       of the record     None, since the decision archive has it
    effect      delivery id   of the effect     the effect, since the outbox lets go of it
    generator   its module    empty             a step, and the generator's state before that step
    attributes  empty         empty             the counters of classes that have changed, and what no step changed
    """

    kind: Literal["input", "failure", "unanswered", "decision", "effect", "generator", "attributes"]
    name: Any
    digest: str
    value: Any = None
    # The rest is of inputs alone, and is not stored if it is all as here.
    moves: Any = ()  # of the generators that the source drew from
    turn: int | None = None  # if it was awaited: how many of the step's awaited inputs were answered before it
    seconds: int = 0  # from the step's start until then
    counters: Any = None  # the class attributes that the source set to numbers or text

    @property
    def is_input(self) -> bool:
        return self.kind in ("input", "failure", "unanswered")

    @property
    def is_call(self) -> bool:
        """As opposed to what the driver noted by itself."""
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
    """A short hash, and a sign for what it can be compared with. Format 1 wrote no sign."""
    found = fingerprint(value, name)
    return found.hash[:_DIGITS] + _SIGNS[found.form]


def may_be_equal(digest: str, other: str) -> bool:
    """False only if the two digests prove that their values differ."""
    forms: dict[str, Any] = {sign: form for form, sign in _SIGNS.items()}
    ours, theirs = (Fingerprint(each[:_DIGITS], forms.get(each[_DIGITS:], "format 1")) for each in (digest, other))
    return ours.equals(theirs) is not False


def as_event(notes: Iterable[Note]) -> dict[str, Any]:
    return {
        DRIVER_EVENT: [
            tuple(note) if note.moves or note.counters or note.turn is not None else note[:4] for note in notes
        ]
    }


def notes_of(event: Any) -> list[Note] | None:
    """None for an event that is not the driver's."""
    return [Note(*note) for note in event[DRIVER_EVENT]] if is_drivers(event) else None
