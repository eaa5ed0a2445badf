"""Applies changes to a stored state while reading, and writing again, only the pages that they touch.

The state is loaded with a `Paged` in place of each long value, changed like any other, and captured by the usual
encoder. So the result has the id that loading all of it and saving it would give.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import index as as_index
from typing import Any

import numpy as np
from msgspec.structs import replace

from pagestore.errors import FormatError, UnsupportedValueError, UsageError
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.trees.tree import Leaf
from pagestore.values import nodes
from pagestore.values.capture import Capture, capture
from pagestore.values.columns import Unread
from pagestore.values.cursor import key_pages
from pagestore.values.cuts import Piece, find_cuts
from pagestore.values.decoder import Decoder, decoding
from pagestore.values.draft_page import Place
from pagestore.values.encode_containers import long, paged
from pagestore.values.encoder import Encoder
from pagestore.values.paths import Path, assign, follow, remove
from pagestore.values.sharing import UNCOUNTED
from pagestore.values.snapshot import private_copy
from pagestore.values.source import Source

_ROLES = {
    nodes.LongArray: {"data": "array"},
    nodes.LongText: {"data": "text"},
    nodes.LongSequence: {"items": "items"},
    nodes.LongDict: {"keys": "keys", "values": "values"},
}


class _NeedsWholeStateError(Exception):
    """The change alters how the value is laid out."""


class Paged(Unread):
    """A long value. Lists and dicts open page by page as they are indexed; anything else is loaded when it is."""

    def __init__(self, decoder: Decoder, wanted: list[Any], node: nodes.Long, source: Source) -> None:
        self.node = node
        self.kind = _kind(node)
        self._decoder = decoder
        self._wanted = wanted
        self._source = source
        self._length = self._stored_length = getattr(node, "length", nodes.LONG_BYTES + 1)
        if not nodes.LONG_ITEMS < self._length <= sys.maxsize:
            raise FormatError(f"a paged collection claims to have {self._length} items")
        self._open: dict[int, Any] = {}
        self._page_of_key: dict[Any, int] = {}
        self._whole: Any = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        page, key = self._find(key)
        return page[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        page, key = self._find(key)
        before = len(page)
        page[key] = value
        self._length += len(page) - before

    def __delitem__(self, key: Any) -> None:
        page, key = self._find(key)
        del page[key]
        self._page_of_key.pop(key, None)
        self._length -= 1
        if self._length <= nodes.LONG_ITEMS:
            raise _NeedsWholeStateError

    def encode(self, encoder: Encoder, place: Place) -> nodes.Node:
        if self._whole is not None:
            return long(encoder, self._whole, place, UNCOUNTED)
        if self._open:
            return paged(encoder, self.kind, self._pieces(), place, UNCOUNTED)
        links = {
            field: encoder.page.link(self._source.target(getattr(self.node, field)), place, role)
            for field, role in _ROLES[type(self.node)].items()
        }
        return replace(self.node, **links)

    @cached_property
    def _leaves(self) -> list[tuple[Leaf, ...]]:
        """For each page, the leaf of its keys, if it has keys, and that of its items."""
        trees = [
            self._source.leaves(getattr(self.node, field), self._stored_length) for field in _ROLES[type(self.node)]
        ]
        with decoding():
            return list(zip(*trees, strict=True))

    @cached_property
    def _unsearched(self) -> Iterator[tuple[int, list[Any]]]:
        return key_pages(self._decoder, self._source, [leaves[0] for leaves in self._leaves], self._wanted)

    def _find(self, key: Any) -> tuple[Any, Any]:
        """The open page that holds `key`, or would get it, and the key within that page."""
        if isinstance(key, slice) and self.kind is not np.ndarray:
            raise _NeedsWholeStateError
        if self.kind is dict:
            wanted = set(self._wanted)
            while key not in self._page_of_key and (found := next(self._unsearched, None)):
                self._page_of_key |= dict.fromkeys(wanted.intersection(found[1]), found[0])
            return self._page(self._page_of_key.get(key, len(self._leaves) - 1)), key
        if self.kind is list:
            position = range(self._length)[as_index(key)]
            for number, (leaf,) in enumerate(self._leaves):
                size = len(self._open[number]) if number in self._open else leaf.size
                if position < size:
                    return self._page(number), position
                position -= size
        if self._whole is None:
            self._whole = self._decoder.load_whole(self.node, 1, self._source)[0]
        return self._whole, key

    def _page(self, number: int) -> Any:
        if number not in self._open:
            *keys, items = self._source.chunks(self._leaves[number])
            values = self._decoder.load(*items)
            with decoding():
                page = dict(zip(self._decoder.load_whole(*keys[0]), values, strict=True)) if keys else values
            self._open[number] = page
        return self._open[number]

    def _pieces(self) -> Iterator[Piece | tuple[Leaf, ...]]:
        """Open pages are cut again, along with as many that follow as it takes to reach an old cut."""
        keys: list[Any] = []
        items: list[Any] = []
        is_dict = self.kind is dict
        for number, leaves in enumerate(self._leaves):
            if number not in self._open and not items:
                yield leaves
                continue
            page = self._page(number)
            keys += page if is_dict else ()
            items += page.values() if is_dict else page
            start = 0
            for stop, mark in find_cuts(keys if is_dict else items, keys=is_dict):
                yield Piece(keys[start:stop] if is_dict else None, items[start:stop], mark)
                start = stop
            keys, items = keys[start:], items[start:]
        if items:
            yield Piece(keys if is_dict else None, items, 0)


def edited(
    reader: PageReader,
    root_id: PageId,
    changes: Sequence[tuple[Path, Any]],
    deletions: Sequence[Path],
    *,
    whole: bool = False,
    allow_pickle: bool = False,
) -> Capture:
    """The state with copies of `changes` assigned, in order, and then `deletions` made. `whole` reads all of it."""
    decoder = Decoder(reader, root_id, allow_pickle=allow_pickle)
    paths = [path for path, _ in changes] + list(deletions)
    # Which objects are shared can only be learnt from the whole state.
    if not (whole or decoder.root.shared or decoder.root.pickle):
        wanted = list({key for path in paths for key in path if _can_be_key(key)})
        decoder.leave_unread = lambda node, source: Paged(decoder, wanted, node, source)
    (state,) = decoder.load(decoder.root.column, 1, decoder.source)
    try:
        for path, value in changes:
            copy = private_copy(value, path, allow_pickle=allow_pickle)
            if path:
                assign(follow(state, path[:-1]), path, copy)
            else:
                state = copy
        for path in deletions:
            if not path:
                raise UsageError("the empty path is the whole state, which cannot be deleted")
            remove(follow(state, path[:-1]), path)
    except _NeedsWholeStateError:
        return edited(reader, root_id, changes, deletions, whole=True, allow_pickle=allow_pickle)
    if allow_pickle and decoder.leave_unread:
        try:
            return capture([state])
        except UnsupportedValueError:  # A pickle must never see a stand-in.
            return edited(reader, root_id, changes, deletions, whole=True, allow_pickle=True)
    return capture([state], allow_pickle=allow_pickle)


def _can_be_key(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _kind(node: nodes.Long) -> type:
    if isinstance(node, nodes.LongSequence):
        return nodes.SEQUENCE_TYPES[node.kind]
    if isinstance(node, nodes.LongText):
        return str if node.kind == "str" else bytes
    return dict if isinstance(node, nodes.LongDict) else np.ndarray
