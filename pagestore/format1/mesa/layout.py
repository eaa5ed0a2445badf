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


class KeptWhole(NamedTuple):
    """Wraps collected data that stayed whole, and might otherwise be taken for marks."""

    value: Any


class _Node(msgspec.Struct, frozen=True, array_like=True, tag=lambda name: name.removeprefix("Mesa")):
    """A node is stored with its class's name as its tag, less the prefix."""


class MesaScalars(_Node, frozen=True):
    packed: msgspec.Raw


class MesaSame(_Node, frozen=True):
    value: "MesaColumn"
    size: int


class MesaJoined(_Node, frozen=True):
    columns: "list[MesaColumn]"


class MesaMixed(_Node, frozen=True):
    tags: list[int]
    columns: "list[MesaColumn]"


class MesaReferences(_Node, frozen=True):
    """Numbers of objects, grouped by table and stored as differences, so that a birth or a death changes few."""

    tables: list[int]  # empty if all are in one
    differences: list[int]


class MesaSequences(_Node, frozen=True):
    kind: str
    lengths: "MesaColumn"
    items: "MesaColumn"


class MesaDeques(_Node, frozen=True):
    items: "MesaColumn"
    limits: "MesaColumn"


class MesaDicts(_Node, frozen=True):
    weak: bool
    lengths: "MesaColumn"
    keys: "MesaColumn"
    values: "MesaColumn"


class MesaRecords(_Node, frozen=True):
    """Dicts with the same text keys."""

    fields: "dict[str, MesaColumn]"


class MesaWeakMethods(_Node, frozen=True):
    functions: "MesaColumn"
    owners: "MesaColumn"


class MesaArrays(_Node, frozen=True):
    start: int
    stop: int


class MesaPickled(_Node, frozen=True):
    index: int


class MesaChoices(_Node, frozen=True):
    choices: MesaPickled
    picks: list[int]


MesaColumn = (
    MesaScalars
    | MesaSame
    | MesaJoined
    | MesaMixed
    | MesaReferences
    | MesaSequences
    | MesaDeques
    | MesaDicts
    | MesaRecords
    | MesaWeakMethods
    | MesaArrays
    | MesaPickled
    | MesaChoices
)


class ObjectTable(msgspec.Struct, frozen=True, array_like=True):
    cls: MesaPickled
    size: int
    home: list[str]  # the path of its plain part in the state, if it has one
    own_state: bool  # whether the attributes are what the class's __getstate__ gave
    published: dict[str, bool]  # attributes that are kept at `home`, and whether each holds NumPy scalars
    columns: dict[str, MesaColumn]


class ModelLayout(msgspec.Struct, frozen=True, array_like=True):
    occupant_count: int
    occupants: MesaColumn
    tables: list[ObjectTable]  # numbered from 1, and the first is the model
    pickles: int
    next_agent_ids: list[tuple[int, int | None]]  # by the number of each model
    next_event_id: int
