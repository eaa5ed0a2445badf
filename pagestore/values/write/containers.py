"""Lays out columns of dicts, lists, tuples and sets: short ones as columns of their parts, long ones as pages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pagestore.trees.drafts import Array, ChunkDraft, ChunksDraft, text_bytes
from pagestore.trees.tree import Leaf
from pagestore.values import nodes
from pagestore.values.addresses import FEW, lengths
from pagestore.values.bulk import as_list, flatten, number_flags, number_keys, number_types, types_in
from pagestore.values.handler import Handler
from pagestore.values.handlers import DICT, FROZENSET, SCALAR, SET, TUPLE
from pagestore.values.nodes import LONG_ITEMS, SEQUENCE_KINDS, Node
from pagestore.values.write.cuts import Cutter
from pagestore.values.write.fields import columns_from, fetch, have_text_keys, keys_and_values, same_keys
from pagestore.values.write.graph import SHALLOW
from pagestore.values.write.leaves import rows_of
from pagestore.values.write.memo import Encoded
from pagestore.values.write.page import ColumnPlace, PageBuilder
from pagestore.values.write.placeholders import Unread

if TYPE_CHECKING:
    from pagestore.values.write.encoder import Encoder

SEPARATE_DEPTH = 4
_SEPARATE_KEYS = 64
_MAX_SHAPES, _MAX_TUPLE_FIELDS = 32, 16
_LEAF_INLINE_BYTES = 256 << 10


class PageItems(NamedTuple):
    """One page's worth of a long collection: for a dict its keys, and its items."""

    columns: list[list[Any]]
    mark: int


class Carried(NamedTuple):
    """A page of a long collection that is stored already, with the wires of its references."""

    leaves: tuple[Leaf, ...]
    wires: Array


def containers(encoder: "Encoder", handler: Handler, values: list[Any], place: ColumnPlace) -> Node:
    """The node for containers of one type."""
    if len(values) < FEW or handler is SET or handler is FROZENSET or not encoder.graph.all_read:
        sizes: Any = list(map(len, values))
        least, most = min(sizes), max(sizes)
    else:
        sizes = lengths(values)
        least, most = sizes.min(), sizes.max()
    if most > LONG_ITEMS:

        def long_or_short(is_long: bool, group: list[Any], place: ColumnPlace) -> Node:
            if is_long:
                return rows_of([long(encoder, value, place.row(index)) for index, value in enumerate(group)])
            return containers(encoder, handler, group, place)

        return encoder.split(number_flags(np.asarray(sizes) > LONG_ITEMS), long_or_short, values, place)
    if handler is DICT:
        return _dicts(encoder, values, sizes, least == most, place)
    if handler is TUPLE and least == most <= _MAX_TUPLE_FIELDS and len(values) > 1 and _is_record(encoder, values[0]):
        return nodes.Table(None, _fields(encoder, range(most), values, place))
    is_unordered = (handler is SET or handler is FROZENSET) and most > 0
    items = flatten(map(partial(_members, encoder), values) if is_unordered else values)
    column = encoder.column(items, place.inside())
    return nodes.Sequences(SEQUENCE_KINDS[handler.cls], encoder.data(as_list(sizes), place, "lengths"), column)


def long(encoder: "Encoder", value: Any, place: ColumnPlace) -> Node:
    """One collection that is too long for its parent's page."""
    if isinstance(value, Unread):
        return value.encode(encoder, place)
    cls = type(value)
    if cls is dict:
        columns = [list(value), list(value.values())]
    else:
        columns = [list(value) if cls in (list, tuple) else _members(encoder, value)]
    if cls is not dict and (entries := encoder.graph.all_entries(columns[0])) is not None:
        # The pages would hold nothing but how many references each has.
        return nodes.Sequences(
            SEQUENCE_KINDS[cls], encoder.data([len(value)], place, "lengths"), encoder.references(entries)
        )
    return paged(encoder, cls, pieces(encoder, cls, columns, place), place)


def pieces(
    encoder: "Encoder", cls: type, columns: list[list[Any]], place: ColumnPlace, rows: bool = False
) -> Iterator[PageItems | Encoded]:
    """Cut a long collection into pages. Those that the memo has from the last save come already encoded.

    With `rows`, the items are the entries of a table, and not references to them.
    """
    cutter, start = Cutter(encoder.graph, columns, rows=rows), 0
    remembers = not rows and place.depth < SHALLOW and all(handler.mutable for handler, _ in encoder.graph.tables)
    while start < len(columns[0]):
        if remembers and (known := encoder.memo.page(cls, columns, start)):
            yield known
            start += len(known.columns[0])
        else:
            stop, mark = cutter.next_cut(start)
            yield PageItems([column[start:stop] for column in columns], mark)
            start = stop


def paged(
    encoder: "Encoder",
    cls: type,
    parts: Iterable[PageItems | Encoded | Carried],
    place: ColumnPlace,
    encode: Callable[[list[Any], ColumnPlace], Node] | None = None,
) -> Node:
    """The node for a long collection, given its pages. `encode` takes the place of `encoder.column` for new ones."""
    trees: list[list[ChunkDraft]] = [[], []] if cls is dict else [[]]
    owner, first_wire, counts = encoder.page, encoder.wire_count, []
    for part in parts:
        wires_before = encoder.wire_count
        if isinstance(part, Carried):
            chunks = [ChunkDraft(*leaf) for leaf in part.leaves]
            encoder.add_wires(part.wires)
        else:
            if isinstance(part, PageItems):
                part = _encoded(encoder, part, max(place.depth + 1, SEPARATE_DEPTH), encode or encoder.column)
            if part.drafts[0].lasting:
                encoder.memo.keep_page(cls, part)
            chunks = [ChunkDraft(draft, len(part.columns[0]), part.mark) for draft in part.drafts]
        for tree, chunk in zip(trees, chunks, strict=True):
            tree.append(chunk)
        counts.append(encoder.wire_count - wires_before)
    encoder.page, encoder.as_in_format_1 = owner, False
    length = sum(chunk.size for chunk in trees[0])
    links = [owner.link(ChunksDraft(tree), place, role) for tree, role in zip(trees, roles_of(cls), strict=True)]
    node = nodes.LongDict(length, *links) if cls is dict else nodes.LongSequence(SEQUENCE_KINDS[cls], length, *links)
    return nodes.Wired(first_wire - owner.first_wire, counts, node) if any(counts) else node


def roles_of(cls: type) -> tuple[str, ...]:
    """The names of the links in the node for a long collection of this type."""
    return ("keys", "values") if cls is dict else ("items",)


def _encoded(
    encoder: "Encoder", piece: PageItems, depth: int, encode: Callable[[list[Any], ColumnPlace], Node]
) -> Encoded:
    """Encode one page. Its drafts are marked as lasting if none of its values can ever change."""
    first_wire, changeable, drafts = encoder.wire_count, encoder.changeable, []
    for number, column in enumerate(piece.columns):
        page = encoder.page = PageBuilder(first_wire, _LEAF_INLINE_BYTES)
        drafts.append(page.finish(encode(column, ColumnPlace("", depth, piece.columns[0] if number else None))))
    if encoder.changeable != changeable:
        return Encoded(piece.columns, drafts, piece.mark, 0)
    for draft in drafts:
        draft.lasting = True
    return Encoded(piece.columns, drafts, piece.mark, sum(map(text_bytes, drafts)))


def _members(encoder: "Encoder", value: Any) -> list[Any]:
    members = encoder.graph.members(value)
    encoder.as_in_format_1 &= len(members) < 2 or types_in(members) in ({int}, {str}, {bytes})
    return members


def _is_record(encoder: "Encoder", first: tuple[Any, ...]) -> bool:
    """Whether a tuple's fields are of different kinds, so that each is better off in a column of its own."""
    fields = list(first)
    handlers = list(map(encoder.classifier.of, fields))
    entries = encoder.graph.entries(fields, handlers) if fields else None
    kinds: set[object] = set()
    for at, (field, handler) in enumerate(zip(fields, handlers, strict=True)):
        if entries is not None and entries[at] >= 0:
            kinds.add("reference")
        else:
            kinds.add(handler if handler is not SCALAR else field.cls if isinstance(field, Unread) else type(field))
    return len(kinds) > 1


def _dicts(encoder: "Encoder", values: list[Any], sizes: Any, uniform: bool, place: ColumnPlace) -> Node:
    """The node for short dicts: a table for each list of text keys if there are few of those, or else `Dicts`."""
    if uniform and len(values) >= FEW and (known := encoder.graph.fields(values)):
        return nodes.Table(known.keys, _fields(encoder, known.keys, values, place, known.columns))
    are_empty = uniform and not sizes[0]
    fetched = fetch(values) if len(values) >= FEW and not are_empty else []
    both = ([], []) if are_empty else keys_and_values(values, fetched) if fetched else None
    are_ragged_records = not uniform and bool(fetched) and have_text_keys(sizes, fetched)
    if are_ragged_records and (mixed := _by_shape(encoder, values, place)):
        return mixed
    keys: list[Any] = both[0] if both else flatten(values)
    if len(values) > 1 and keys and type(keys[0]) is str and not are_ragged_records:
        if uniform and (fields := same_keys(keys, len(values))):
            columns = columns_from(values, fetched) if fetched else None
            return nodes.Table(fields, _fields(encoder, fields, values, place, columns))
        if len(values) >= 8 and types_in(keys) == {str} and (mixed := _by_shape(encoder, values, place)):
            return mixed
    key_column = encoder.column(keys, ColumnPlace(place.path + "/keys", place.depth + 1))
    items, inner = both[1] if both else flatten(map(dict.values, values)), place.inside(keys)
    if len(values) == 1 and len(keys) <= _SEPARATE_KEYS and place.depth < SEPARATE_DEPTH:
        column = _separately(encoder, items, inner)
    else:
        column = encoder.column(items, inner)
    return nodes.Dicts(encoder.data(as_list(sizes), place, "lengths"), key_column, column)


def _by_shape(encoder: "Encoder", values: list[Any], place: ColumnPlace) -> Node | None:
    """For dicts with text keys, a table for each list of keys, if there are few of those."""
    keys, tags = number_keys(list(map(tuple, values)))
    if not 1 < len(keys) <= min(_MAX_SHAPES, len(values) // 4):
        return None
    shapes = keys, tags if len(tags) < 4 * FEW else np.frombuffer(bytes(tags), np.uint8)
    return encoder.split(shapes, partial(_of_one_shape, encoder), values, place)


def _of_one_shape(encoder: "Encoder", keys: tuple[str, ...], values: list[Any], place: ColumnPlace) -> Node:
    if len(values) > 1 and (fields := same_keys(list(keys), 1)):
        columns = columns_from(values, fetch(values)) if len(values) >= FEW else None
        return nodes.Table(fields, _fields(encoder, fields, values, place, columns))
    return containers(encoder, DICT, values, place)


def _fields(
    encoder: "Encoder", names: Sequence[Any], rows: list[Any], place: ColumnPlace, known: list[list[Any]] | None = None
) -> list[Node]:
    columns = known or (list(map(itemgetter(name), rows)) for name in names)
    return [encoder.column(column, place.field(name)) for name, column in zip(names, columns, strict=True)]


def _separately(encoder: "Encoder", items: list[Any], place: ColumnPlace) -> Node:
    """Give each value of a dict a node of its own. Near the root they are unrelated, and users load one at a time."""
    types, _ = typed = number_types(items)
    are_scalars = nodes.SCALAR_TYPES.issuperset(types)
    # A placeholder for long text is a scalar too, which only its handler tells.
    if are_scalars or (dict not in types and encoder.classifier.number(items, typed)[0] == [SCALAR]):
        return encoder.column(items, place)
    rows = []
    for index, item in enumerate(items):
        links_before, row = len(encoder.page.children), place.row(index)
        rows.append(encoder.page.set_apart(encoder.column([item], row), links_before, row))
    return nodes.Rows(rows)
