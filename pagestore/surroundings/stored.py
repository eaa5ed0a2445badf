"""The surroundings of a state, in the form in which they are stored."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from pagestore.errors import FormatError
from pagestore.surroundings.attributes import ABSENT, METHOD_KINDS, Place
from pagestore.surroundings.generators import State
from pagestore.trees.drafts import Draft
from pagestore.values.trust import FULL_TRUST, Trust
from pagestore.values.write.capture import capture

STATE = "state"  # the key of the state, in surroundings that share objects with it

_Key = Annotated[bytes, msgspec.Meta(min_length=624 * 4, max_length=624 * 4)]
_Position = Annotated[int, msgspec.Meta(ge=0, le=624)]
_TWISTERS = {"random": tuple[_Key, _Position, float | None], "numpy.random": tuple[_Key, _Position, tuple[int, float]]}


class Kept(NamedTuple):
    """Surroundings that are ready to be stored."""

    draft: Draft
    is_joint: bool = False
    value: Any = None  # what the draft was made of, for a group to compare between its ranks


@dataclass(frozen=True)
class Surroundings:
    """What a checkpoint keeps of the process.

    If an attribute may share objects with the state, the two are stored as one value, and `state` is that copy.
    """

    generators: dict[str, State] = field(default_factory=dict)
    attributes: dict[Place, Any] = field(default_factory=dict)
    first_values: dict[Place, Any] = field(default_factory=dict)  # of attributes, before the run changed them
    state: Any = ABSENT
    deleted: list[Place] = field(default_factory=list)  # attributes
    by_rank: Any = ABSENT  # in a group's checkpoint, the parts that differ between its ranks
    ranks: int = 0  # see `lockstep`

    @classmethod
    def of(cls, stored: Any) -> Self:
        try:
            kinds = stored.pop("methods", {})
            found = cls(**stored)
            found._require_its_shape()
            methods = {place: METHOD_KINDS[kind](found.attributes[place]) for place, kind in kinds.items()}
            return replace(found, attributes=found.attributes | methods)
        except (TypeError, AttributeError, LookupError, msgspec.ValidationError):
            raise FormatError("a checkpoint's surroundings are not in a form that this release reads") from None

    def _require_its_shape(self) -> None:
        """NumPy does not check a generator's position, and would read memory that lies beyond the key."""
        msgspec.convert(
            (self.attributes, self.first_values, self.deleted, self.ranks),
            tuple[dict[Place, Any], dict[Place, Any], list[Place], int],
        )
        for name, state in self.generators.items():
            is_twister = name == "random" or (name == "numpy.random" and not isinstance(state[0], dict))
            msgspec.convert(state, _TWISTERS[name] if is_twister else State)

    def kept(self, trust: Trust = FULL_TRUST, allow_pickle: bool = False) -> Kept | None:
        """None if there is nothing to keep."""
        if not (self.generators or self.attributes or self.deleted or self.ranks):
            return None
        value = {name: part for name, part in vars(self).items() if part is not ABSENT}
        if kinds := {place: type(v).__name__ for place, v in self.attributes.items() if savable(v) is not v}:
            value |= {"methods": kinds, "attributes": {place: savable(v) for place, v in self.attributes.items()}}
        draft = capture([value], trust=trust, allow_pickle=allow_pickle, name="surroundings").draft
        return Kept(draft, self.state is not ABSENT, value)


def savable(value: Any) -> Any:
    """A static method or a class method is stored as its function and its kind."""
    return value.__func__ if type(value) in METHOD_KINDS.values() else value
