"""How a model's objects are laid out: a table for each class, and a tree of columns for each attribute."""

from enum import Enum
from typing import Any, NamedTuple

import msgspec

ROW_BITS = 32  # An object's number is its table's, followed by so many bits for its row.
OCCUPANTS = 0  # the table of the cells' lists of agents
WHOLE_STATE = "__state__"  # the one attribute of an object whose own __getstate__ gives something other than a dict


class Absent(Enum):
    """Stands for an attribute that only other rows have."""

    ABSENT = 0


class Kept(NamedTuple):
    """Wraps collected data that stayed whole, and might otherwise be taken for marks."""

    value: Any


class _Node(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Scalars(_Node, frozen=True):
    packed: msgspec.Raw


class Same(_Node, frozen=True):
    value: "Column"
    size: int


class Joined(_Node, frozen=True):
    columns: "list[Column]"


class Mixed(_Node, frozen=True):
    tags: list[int]
    columns: "list[Column]"


class References(_Node, frozen=True):
    """Numbers of objects, grouped by table and stored as differences, so that a birth or a death changes few."""

    tables: list[int]  # empty if all are in one
    differences: list[int]


class Sequences(_Node, frozen=True):
    kind: str
    lengths: "Column"
    items: "Column"


class Deques(_Node, frozen=True):
    items: "Column"
    limits: "Column"


class Dicts(_Node, frozen=True):
    weak: bool
    lengths: "Column"
    keys: "Column"
    values: "Column"


class Records(_Node, frozen=True):
    """Dicts with the same text keys."""

    fields: "dict[str, Column]"


class WeakMethods(_Node, frozen=True):
    functions: "Column"
    owners: "Column"


class Arrays(_Node, frozen=True):
    start: int
    stop: int


class Pickled(_Node, frozen=True):
    index: int


class Choices(_Node, frozen=True):
    choices: Pickled
    picks: list[int]


Column = (
    Scalars
    | Same
    | Joined
    | Mixed
    | References
    | Sequences
    | Deques
    | Dicts
    | Records
    | WeakMethods
    | Arrays
    | Pickled
    | Choices
)


class Table(msgspec.Struct, frozen=True, array_like=True):
    cls: Pickled
    size: int
    home: list[str]  # the path of its plain part in the state, if it has one
    own_state: bool  # whether the attributes are what the class's __getstate__ gave
    published: dict[str, bool]  # attributes that are kept at `home`, and whether each holds NumPy scalars
    columns: dict[str, Column]


class Layout(msgspec.Struct, frozen=True, array_like=True):
    occupant_count: int
    occupants: Column
    tables: list[Table]  # numbered from 1, and the first is the model
    pickles: int
    next_agent_ids: list[tuple[int, int | None]]  # by the number of each model
    next_event_id: int
