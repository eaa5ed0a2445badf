"""What pagestore knows about one type: how its values come apart, and how they go together again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pagestore.values.nodes import ClassName, InstanceKind
from pagestore.values.pieces import StatePiece

Kind: TypeAlias = Literal["scalar", "number", "container", "array", "sealed", "converted"] | InstanceKind
"""The first five have nodes of their own. A value of any other kind is stored as its *state*: another value."""
HOOKED_KINDS = "hooked", "reduced", "pickled"  # those that a load builds by calling their own code


class RefusedError(Exception):
    """Some `values` cannot be saved. A save keeps no paths, so `capture` finds theirs and puts it before `reason`."""

    def __init__(self, reason: str, *values: object, can_be_omitted: bool = False) -> None:
        self.reason = reason
        self.can_be_omitted = can_be_omitted  # whether leaving it out is a likely cure
        self.values = values

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the values out. Dask pickles an error's causes too, and refused values often cannot be pickled."""
        return RefusedError, (self.reason,)


def hashes_by_identity(cls: Any) -> bool:
    return bool(cls.__hash__ is object.__hash__)


def itself(value: Any) -> Any:
    return value


@dataclass(frozen=True, eq=False)
class Handler:
    """One row of the table of types.

    A value is built in one step, as `from_state(state)`, or, so that cycles can pass through it, in two: `from_state`
    gets only the first `head` items of the state, and `fill(value, state)` does the rest.
    """

    kind: Kind
    name: str  # what is stored, and what a load finds the handler by
    cls: Any
    to_state: Callable[[Any], Any] = itself
    from_state: Callable[[Any], Any] = itself
    fill: Callable[[Any, Any], object] | None = None
    head: int = 0
    fields: tuple[str, ...] = ()  # stored beside the name, so that a load notices a class that has changed

    # What is true of the type.
    mutable: bool = True  # whether holding one object in two places is part of a state
    leaf: bool = False  # its states never hold an object with identity, so there is no need to look inside
    passive: bool = False  # `from_state` and `fill` only store the parts, which therefore need not be complete
    keeps_state: bool = False  # the state itself becomes part of the value, so even the state need not be complete
    repeatable: bool = False  # `to_state` is cheap and makes nothing that could be shared, so it may run twice
    private_arrays: bool = False  # its arrays are not tied to those of other such values, even if they share memory
    contents: tuple[int, ...] | None = None  # for a container: the path in its state to its items

    # For unusual types.
    choose: Callable[[Any], "Handler"] | None = None  # gives the handler for one value, where those differ by value
    adopt: Callable[[Any, Any], object] | None = None  # on a cycle, turns a blank into a value built in one step
    part: Callable[[StatePiece, Any], Any] | None = None  # indexes a stored value without loading it; see `pieces`
    put: Callable[[Any, Any, Any], object] | None = None  # for `update`, where `value[key] = item` will not do
    empty: Callable[..., Any] | None = None  # in place of `np.empty`, for the long arrays that a load puts in its state
    # In a save, in place of `to_state`. It also gets a dict that all values of that save have in common.
    to_state_among: Callable[[Any, dict[Any, Any]], Any] | None = None
    settle: Callable[[Any], Any] | None = None  # completes a state when it is known which arrays share memory

    # Quicker ways for many values at once. Those that build take a list of blanks to fill, or None.
    to_states: Callable[[list[Any]], list[Any]] | None = None
    from_states: Callable[[list[Any], list[Any] | None], list[Any]] | None = None
    # For states that are dicts with the same keys: the keys and a column for each, without making the dicts.
    to_fields: Callable[[list[Any]], tuple[list[str], list[list[Any]]] | None] | None = None
    # The reverse. Given the keys, it returns a function that builds the values from the columns, or None if it cannot.
    from_fields: Callable[[list[str]], Callable[[list[list[Any]], list[Any] | None], list[Any]] | None] | None = None

    @property
    def class_name(self) -> ClassName:
        return ClassName(self.name, list(self.fields))

    @property
    def is_attributes(self) -> bool:
        """Whether a state is just a dict of attributes."""
        return self.kind in ("object", "dataclass")

    @property
    def starts_blank(self) -> bool:
        """Whether a value can be created before any of its parts."""
        return self.fill is not None and not self.head

    def states(self, values: list[Any]) -> list[Any]:
        """The state of each value."""
        return self.to_states(values) if self.to_states else list(map(self.to_state, values))

    def build(self, state: Any, blank: Any = None) -> Any:
        """The value, from a state that is complete. It is put into `blank`, if there is one."""
        if self.fill is None:
            return self.from_state(state)
        value = self.from_state(state[: self.head] if self.head else ()) if blank is None else blank
        self.fill(value, state)
        return value
