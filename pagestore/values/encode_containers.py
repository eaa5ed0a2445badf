"""Lays out columns of dicts, lists, tuples and sets: short ones as columns of their parts, long ones as pages.

`extra`, throughout, is added to the holders of the items: the containers may be the encoder's own, or immutable.
"""

from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from pagestore.trees.drafts import Chunk, ChunksDraft
from pagestore.trees.tree import Leaf
from pagestore.values import nodes
from pagestore.values.columns import Unread, flatten, kinds_of, types_in
from pagestore.values.cuts import Piece, cut_dict, cut_into_pieces
from pagestore.values.draft_page import PageBuilder, Place
from pagestore.values.encode_leaves import is_plain_text, long_leaf, rows_of
from pagestore.values.nodes import LONG_ITEMS, SCALAR_TYPES, SEQUENCE_KINDS, Node
from pagestore.values.ordering import sorted_members
from pagestore.values.sharing import UNCOUNTED

if TYPE_CHECKING:
    from pagestore.values.encoder import Encoder

_MAX_FIELDS, _MAX_SHAPES, _MAX_TUPLE_FIELDS = 256, 32, 16
_SEPARATE_KEYS, _SEPARATE_DEPTH = 64, 4


def containers(encoder: "Encoder", cls: type, values: list[Any], place: Place, extra: int) -> Node:
    lengths = list(map(len, values))
    uniform = lengths.count(lengths[0]) == len(lengths)
    if (lengths[0] if uniform else max(lengths)) > LONG_ITEMS:

        def long_or_short(is_long: bool, group: list[Any], place: Place, _: int) -> Node:
            if is_long:
                return rows_of([long(encoder, value, place.row(index), extra) for index, value in enumerate(group)])
            return containers(encoder, cls, group, place, extra)

        return encoder.split([length > LONG_ITEMS for length in lengths], long_or_short, values, place, 0)
    if cls is dict:
        return _dicts(encoder, values, lengths, uniform, place, extra)
    tabular = cls is tuple and uniform and len(values) > 1 and lengths[0] <= _MAX_TUPLE_FIELDS
    if tabular and len(set(kinds_of(first := list(values[0]), types_in(first)))) > 1:
        return nodes.Table(None, _fields(encoder, range(lengths[0]), values, place, extra))
    hashed = cls in (set, frozenset)
    items = flatten(map(sorted_members, values) if hashed else values)
    column = encoder.keys(items, place.inside()) if hashed else encoder.column(items, place.inside(), extra + 1)
    return nodes.Sequences(SEQUENCE_KINDS[cls], encoder.data(lengths, place, "lengths"), column)


def long(encoder: "Encoder", value: Any, place: Place, extra: int) -> Node:
    """One value of any kind that is too long for its parent's page."""
    cls = type(value)
    if cls is dict:
        return paged(encoder, cls, cut_dict(value), place, extra + 1)
    if cls is list:
        return paged(encoder, cls, cut_into_pieces(value), place, extra + 1)
    if isinstance(value, Unread) or cls not in SEQUENCE_KINDS:
        return long_leaf(encoder, value, place)
    members = list(value) if cls is tuple else sorted_members(value)
    return paged(encoder, cls, cut_into_pieces(members), place, UNCOUNTED)


def paged(
    encoder: "Encoder", cls: type, pieces: Iterable[Piece | tuple[Leaf, ...]], place: Place, holders: int
) -> Node:
    """A long collection, from pieces and from leaves that are already stored."""
    keys: list[Chunk] = []
    items: list[Chunk] = []
    owner, depth = encoder.page, max(place.depth + 1, _SEPARATE_DEPTH)
    for piece in pieces:
        if not isinstance(piece, Piece):
            keys += [Chunk(*leaf) for leaf in piece[:-1]]
            items.append(Chunk(*piece[-1]))
            continue
        if piece.keys is not None:
            page = encoder.page = PageBuilder()
            keys.append(Chunk(page.finish(encoder.keys(piece.keys, Place("", depth))), len(piece.keys), piece.mark))
        page = encoder.page = PageBuilder()
        inner, hashed = Place("", depth, piece.keys), cls in (set, frozenset)
        column = encoder.keys(piece.items, inner) if hashed else encoder.column(piece.items, inner, holders)
        items.append(Chunk(page.finish(column), len(piece.items), piece.mark))
    encoder.page = owner
    length = sum(chunk.size for chunk in items)
    if cls is dict:
        key_link = owner.link(ChunksDraft(keys), place, "keys")
        return nodes.LongDict(length, key_link, owner.link(ChunksDraft(items), place, "values"))
    return nodes.LongSequence(SEQUENCE_KINDS[cls], length, owner.link(ChunksDraft(items), place, "items"))


def _dicts(encoder: "Encoder", values: list[Any], lengths: list[int], uniform: bool, place: Place, extra: int) -> Node:
    keys = list(chain.from_iterable(values))
    if len(values) > 1 and types_in(keys) == {str}:
        fields = keys[: lengths[0]]
        if uniform and keys == fields * len(values):
            if len(fields) <= _MAX_FIELDS and is_plain_text("".join(fields)):
                return nodes.Table(fields, _fields(encoder, fields, values, place, extra))
        elif 1 < len(set(shapes := list(map(tuple, values)))) <= min(_MAX_SHAPES, len(values) // 4):
            return encoder.split(
                shapes, lambda _, group, at, __: containers(encoder, dict, group, at, extra), values, place, 0
            )
    key_column = encoder.keys(keys, place.field("keys")._replace(names=None))
    items, inner = flatten(map(dict.values, values)), place.inside(keys)
    if len(values) == 1 and len(keys) <= _SEPARATE_KEYS and place.depth < _SEPARATE_DEPTH:
        column = _separately(encoder, items, inner)
    else:
        column = encoder.column(items, inner, extra + 1)
    return nodes.Dicts(encoder.data(lengths, place, "lengths"), key_column, column)


def _fields(encoder: "Encoder", names: Iterable[Any], rows: list[Any], place: Place, extra: int) -> list[Node]:
    return [encoder.column(list(map(itemgetter(name), rows)), place.field(name), extra + 1) for name in names]


def _separately(encoder: "Encoder", items: list[Any], place: Place) -> Node:
    """Near the root, a dict's values are unrelated things that users load one at a time."""
    types = types_in(items)
    if types <= SCALAR_TYPES or SCALAR_TYPES.issuperset(kinds_of(items, types)):
        return encoder.column(items, place, UNCOUNTED)
    rows = []
    for index, item in enumerate(items):
        links_before, row = len(encoder.page.children), place.row(index)
        rows.append(encoder.page.set_apart(encoder.column([item], row, UNCOUNTED), links_before, row))
    return nodes.Rows(rows)
