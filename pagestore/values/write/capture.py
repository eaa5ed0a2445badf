"""Turns whole values into a draft: finds their entries, encodes them, and names whatever cannot be saved."""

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
from pagestore.values.trust import FULL_TRUST, Trust, UntrustedError
from pagestore.values.write import containers
from pagestore.values.write.encoder import Encoder
from pagestore.values.write.graph import LiveGraph, NotATreeError, Tree
from pagestore.values.write.memo import Memo
from pagestore.values.write.page import ColumnPlace, PageBuilder
from pagestore.values.write.placeholders import Unread
from pagestore.values.write.refusals import paths_of_refused
from pagestore.values.write.survey import Survey

_INLINE_WIRES = 1024


@dataclass(frozen=True)
class Capture:
    """Values that have been encoded and are ready to store, with what was learnt about them."""

    draft: PageDraft  # what to store
    root: PageDraft  # the page in it whose id is the hash of the values
    pickled: bool  # whether any code is stored by value
    comparable: bool  # whether equal values are sure to have equal hashes
    shares: bool  # whether there are entries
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
    """Encode a column of values as one root page. Large arrays are not copied, so store the draft before they change.

    Args:
        values: One state, or a batch of records.
        trust: What a load will trust. Values that such a load could not rebuild are refused.
        allow_pickle: Whether code without a name may be stored by value.
        memo: Holds the last save's memo, and takes what this save leaves for the next.
        name: What errors call a value.
        about: Plain data to store in the root beside the values.
    """
    classifier, memo = Classifier(allow_pickle), memo or Memo()
    checking = FULL_TRUST if allow_pickle else Trust(trust.packages, trust.everything, set())
    try:
        with checking.applied(), paused_cycle_collector():
            try:
                captured = _capture(values, classifier, memo, about)
            except RefusedError as refusal:
                places = " and ".join(paths_of_refused(values, classifier, refusal, name))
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
    """Encode one table of entries."""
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
    """Make the root page from the values' node, the tables of entries, and the encoder's wires."""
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
    """Put a page above the root that holds the wires as labels, which an entry keeps from save to save.

    Entries are numbered in order, so one death renumbers all later ones and would change most wires. Labels depend on
    the run's history, so they stay out of the root and out of the state's hash. The root has a hash of the wires
    instead.
    """
    page, labels = PageBuilder(), labels.astype("<i4")
    parts: dict[str, Draft] = {"root": root, "wires": BlobDraft([labels[wires]], 4), "labels": BlobDraft([labels], 4)}
    return page.finish([nodes.Labelled(*(page.link(draft, ColumnPlace(), role) for role, draft in parts.items()))])
