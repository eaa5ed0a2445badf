"""Turns whole values into a draft: finds their entries, encodes them, and names whatever cannot be saved."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from blake3 import blake3

from pagestore.errors import LimitError, UnsupportedValueError
from pagestore.support.cycle_collector import paused_cycle_collector
from pagestore.trees.drafts import Array, BlobDraft, Draft, PageDraft
from pagestore.values import nodes
from pagestore.values.addresses import addresses
from pagestore.values.bulk import flatten
from pagestore.values.classifier import Classifier
from pagestore.values.fingerprints import has_format_1_form
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import ARRAY, DICT
from pagestore.values.paths import contents_of, part_of, show_path
from pagestore.values.trust import FULL_TRUST, Trust, UntrustedError
from pagestore.values.write import containers
from pagestore.values.write.encoder import Encoder
from pagestore.values.write.graph import LiveGraph, NotATreeError, Survey, Tree
from pagestore.values.write.memo import Memo
from pagestore.values.write.page import ColumnPlace, PageBuilder
from pagestore.values.write.placeholders import Unread

_INLINE_WIRES = 1024
_LONGEST_PATH = 2000  # characters


@dataclass(frozen=True)
class Capture:
    draft: PageDraft  # what to store
    root: PageDraft  # the page in it whose id is the hash of the values
    pickled: bool
    comparable: bool  # whether equal values are sure to have equal hashes
    shares: bool
    as_in_format_1: bool  # whether the hash is the one that format 1 gave


def capture(
    values: list[Any],
    *,
    trust: Trust = FULL_TRUST,
    allow_pickle: bool = False,
    memo: Memo | None = None,
    name: str = "state",
    about: object = None,
) -> Capture:
    """A column of values as one root page. Large arrays are not copied, so store the draft before they change.

    It raises unless a load under `trust` could rebuild them.
    """
    classifier, memo = Classifier(allow_pickle), memo or Memo()
    checking = FULL_TRUST if allow_pickle else Trust(trust.packages, trust.everything, set())
    try:
        with checking.applied(), paused_cycle_collector():
            try:
                captured = _capture(values, classifier, memo, about)
            except RefusedError as refusal:
                places = " and ".join(_find(values, classifier, refusal, name))
                raise UnsupportedValueError(f"{places} {refusal.reason}") from None
            finally:
                classifier.close()  # Before the collector resumes, or it would first walk all that the table holds.
    except RecursionError:
        raise LimitError(f"the {name} has a value whose saved form holds another like it, without end") from None
    finally:
        memo.before = None
    if checking.lacking:
        raise UntrustedError(trust, checking.lacking, name)
    return captured


def _capture(values: list[Any], classifier: Classifier, memo: Memo, about: object) -> Capture:
    if not (memo.before and memo.before.had_entries):
        with suppress(NotATreeError):
            tree = Tree(classifier)
            encoder = Encoder(tree, memo)
            column = encoder.column(values, ColumnPlace())
            tree.confirm()
            return finish(encoder, column, [], about)
        classifier.start_pass()
    graph = Survey(classifier, values, memo)
    memo.had_entries = bool(graph.tables)
    encoder = Encoder(graph, memo)
    column = encoder.column(values, ColumnPlace())
    return finish(encoder, column, [entries_of(encoder, *rows) for rows in graph.tables], about)


def entries_of(encoder: Encoder, handler: Handler, rows: Any) -> nodes.Entries:
    place, links_before = ColumnPlace(f"table {handler.name}"), len(encoder.page.children)
    encode = partial(encoder.contents, handler)
    if isinstance(rows, Unread):
        node = rows.encode(encoder, place, encode)
    elif len(rows) > nodes.LONG_ITEMS:
        node = containers.paged(
            encoder, list, containers.pieces(encoder, list, [rows], place, rows=True), place, encode
        )
    else:
        node = encoder.page.set_apart(
            encode(rows, place._replace(depth=containers.SEPARATE_DEPTH - (len(rows) == 1))), links_before, place
        )
    return nodes.Entries(handler.kind, handler.class_name, len(rows), node)


def finish(
    encoder: Encoder, column: nodes.Node, tables: list[nodes.Entries], about: object, labels: Array | None = None
) -> Capture:
    graph = encoder.graph
    record: list[Any] = [column, None, None, about]
    wires = encoder.wires()
    if tables:
        is_large = len(wires) > _INLINE_WIRES
        record.append(
            nodes.Graph(tables, blake3(wires.tobytes()).digest() if is_large else wires.tobytes(), graph.editable)
        )
    draft = root = encoder.page.finish(record)
    if len(wires) > _INLINE_WIRES:
        draft = _labelled(root, wires, _labels(graph, encoder.memo) if labels is None else labels)
    pickled = any(handler.kind == "pickled" for handler in encoder.met)
    as_in_format_1 = encoder.as_in_format_1 and not tables and all(map(has_format_1_form, encoder.met))
    return Capture(draft, root, pickled, not (pickled or graph.ambiguous), bool(tables), as_in_format_1)


def _labels(graph: LiveGraph, memo: Memo) -> Array:
    return memo.labels(addresses(flatten(rows for _, rows in graph.tables)))


def _labelled(root: PageDraft, wires: Array, labels: Array) -> PageDraft:
    """One death renumbers every later entry, which would change most wires. So they are stored as lasting labels.

    Those depend on the run's history, and stay out of the root, which has a hash of the wires' own numbers instead.
    """
    page, labels = PageBuilder(), labels.astype("<i4")
    parts: dict[str, Draft] = {"root": root, "wires": BlobDraft([labels[wires]], 4), "labels": BlobDraft([labels], 4)}
    return page.finish([nodes.Labelled(*(page.link(draft, ColumnPlace(), role) for role, draft in parts.items()))])


def _find(roots: list[Any], classifier: Classifier, refusal: RefusedError, name: str) -> list[str]:
    """Where each refused object is. It is slow, and only for error messages."""
    wanted = {id(value) for value in refusal.values}
    found: dict[int, str] = {}
    waiting = deque((root, name if len(roots) == 1 else f"{name} {index}", None) for index, root in enumerate(roots))
    visited = {}
    while waiting and len(found) < len(wanted):
        value, path, owner = waiting.popleft()
        if id(value) in visited or type(value) in nodes.SCALAR_TYPES:
            continue
        visited[id(value)] = value
        if id(value) in wanted:
            found[id(value)] = path
            if owner and len(wanted) == 1 and refusal.can_be_omitted:
                refusal.reason += "; to leave it out, call pagestore.register({}, omit=[{!r}])".format(*owner)
        path = path if len(path) < _LONGEST_PATH else f"{path[: _LONGEST_PATH // 4]}...{path[-_LONGEST_PATH // 4 :]}"
        try:
            waiting.extend((part, path + step, inner or owner) for step, part, inner in _parts(value, classifier))
        except RefusedError:
            continue
    return [found.get(id(value), f"a part of the {name}") for value in refusal.values or [None]]


def _parts(value: Any, classifier: Classifier) -> Iterator[tuple[str, Any, Any]]:
    """Each part with its step in a path and, if it is an attribute, its owner's class and its name."""
    handler = classifier.of(value)
    if handler is DICT:
        for key, item in value.items():
            yield " (in a key)", key, None
            if type(item) not in nodes.SCALAR_TYPES:
                yield show_path([key], ""), item, None
    elif handler.kind == "container":
        is_set = isinstance(value, set | frozenset)
        yield from ((" (in a member)" if is_set else f"[{index}]", item, None) for index, item in enumerate(value))
    elif not (handler.leaf or handler is ARRAY or isinstance(value, Unread)):
        state = classifier.state(handler, value)
        for path in contents_of(handler.kind, handler.name):
            holder = part_of(state, path)
            if type(holder) is dict and handler.kind != "converted":
                for key, item in holder.items():
                    yield show_path([key], ""), item, (handler.cls.__qualname__, key) if type(key) is str else None
            if type(holder) in (dict, list, tuple, set):
                yield "", holder, None
        yield f" (in its {handler.cls.__name__})", state, None
