"""Takes the same steps in many values at once, a column at a time, so that no value is looked at by itself."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values.paths import ATTRIBUTES, Path
from pagestore.values.read.columns import Column, Holding, StateColumn
from pagestore.values.read.container_columns import TableColumn
from pagestore.values.read.loader import Loader


class Reached(NamedTuple):
    """The values at these `places` of the result are these `rows` of a column, after `steps_taken` of the steps."""

    places: Array
    column: Column
    rows: Array
    steps_taken: int

    def each_row(self) -> Iterator[tuple[int, int]]:
        return zip(self.places.tolist(), self.rows.tolist(), strict=True)


def walk_across(holdings: Iterable[Holding], steps: Path, taken: int = 0) -> Iterator[Reached]:
    """Take the steps after the first `taken` in all these rows, for as long as a group can go on as one column."""
    for places, column, rows in holdings:
        if not len(rows):
            continue
        if taken == len(steps):
            yield Reached(places, column, rows, taken)
        elif (inner := column.holders_of(rows)) is not None:
            yield from walk_across((each._replace(which=places[each.which]) for each in inner), steps, taken)
        elif _has_attribute(column, steps[taken]):
            yield from walk_across([Holding(places, column.states, rows)], steps, taken)  # type: ignore[attr-defined]
        elif (field := _field(column, steps[taken])) is not None:
            yield from walk_across([Holding(places, field, rows)], steps, taken + 1)
        else:
            yield Reached(places, column, rows, taken)


def load_reached(groups: list[Reached], count: int) -> list[Any]:
    """A list with each row's live value at its place. What they share with each other, they still do."""
    values: list[Any] = [None] * count
    by_root: dict[Any, list[Reached]] = {}  # There are several only in a value by rank.
    for group in groups:
        by_root.setdefault(group.column.source.root, []).append(group)
    for root, its_groups in by_root.items():
        _load_into(values, Loader(root), its_groups)
    return values


def _load_into(values: list[Any], loader: Loader, groups: list[Reached]) -> None:
    distinct = [np.unique(group.rows, return_inverse=True) for group in groups]
    wanted = [(group.column, rows.tolist()) for group, (rows, _) in zip(groups, distinct, strict=True)]
    loaded = loader.load_groups(wanted)
    first = 0
    for group, (rows, which) in zip(groups, distinct, strict=True):
        for place, at in zip(group.places.tolist(), (first + which).tolist(), strict=True):
            values[place] = loaded[at]
        first += len(rows)


def _has_attribute(column: Column, key: Any) -> bool:
    """Whether the step is looked up in states that are just dicts of attributes."""
    is_plain = isinstance(column, StateColumn) and column.kind in ("object", "dataclass")
    return is_plain and type(key) is str and key != ATTRIBUTES


def _field(column: Column, key: Any) -> Column | None:
    """The column of one field of all these records, or None if the step is not simply a field."""
    if isinstance(column, StateColumn) and column.kind == "namedtuple":
        return _field(column.states, column.cls.fields.index(key) if _is_among(key, column.cls.fields) else key)
    if not isinstance(column, TableColumn):
        return None
    if column.node.keys is None:
        return column.field(key) if type(key) is int and 0 <= key < len(column.node.columns) else None
    return column.field(column.node.keys.index(key)) if _is_among(key, column.node.keys) else None


def _is_among(key: Any, names: list[str]) -> bool:
    return type(key) is str and key in names
