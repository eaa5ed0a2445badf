"""Turns whole values into a draft: finds the right plan, adds the shared table and the pickle, and names faults."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from pagestore import records
from pagestore.errors import LimitError, UnsupportedValueError
from pagestore.trees.drafts import PageDraft
from pagestore.values import nodes
from pagestore.values.cuts import cut_into_pieces
from pagestore.values.draft_page import PageBuilder, Place
from pagestore.values.encoder import Encoder, States, Surveyor
from pagestore.values.paths import find_paths
from pagestore.values.registry import RefusedError, converter_for, name_of
from pagestore.values.sharing import Plan, nodes_on_cycles

_MAX_PASSES = 6
_LABEL_CHARACTERS = 200
_NO_SHARING = Plan()


@dataclass(frozen=True)
class Capture:
    draft: PageDraft
    pickled: bool  # if so, its id may differ between equal states
    shares: bool
    plan: Plan  # a good guess for the next capture of the same objects


def capture(
    values: list[Any],
    *,
    allow_pickle: bool = False,
    guess: Plan = _NO_SHARING,
    name: str = "state",
    about: object = None,
    is_slice: bool = False,
) -> Capture:
    """A column of values as one root page. Large arrays are not copied, so store the draft before they change.

    `is_slice` says that `values` was sliced from a list that is still alive, which then counts as their owner.
    """
    try:
        try:
            return _capture(values, allow_pickle, guess, about, 1 + is_slice)
        except (RefusedError, LimitError, RecursionError) as error:
            if not allow_pickle or (isinstance(error, RefusedError) and error.final):
                raise
        return _capture_pickled(values)
    except RefusedError as refusal:
        raise UnsupportedValueError(f"{' and '.join(find_paths(values, refusal, name))} {refusal.reason}") from None
    except RecursionError:
        raise LimitError(f"the {name} is nested too deeply; keep long chains in a list or dict") from None


def _capture(values: list[Any], allow_pickle: bool, plan: Plan, about: object, holders: int) -> Capture:
    states: States = {}
    surveyed = False
    for _ in range(_MAX_PASSES):
        encoder = Encoder(plan, states, allow_pickle)
        try:
            root = nodes.Root(encoder.column(values[:], Place(), holders), about=about)
            groups, fragile = _shared_groups(encoder) if encoder.entries else ([], {})
        except (LimitError, RecursionError):
            if surveyed:
                raise
            plan, surveyed = Surveyor(states, allow_pickle).survey(values), True
            continue
        found = encoder.sightings.true_plan()
        if found == plan:
            break
        plan = found
    else:
        raise UnsupportedValueError("the state changed while it was being saved; save it while nothing else runs")
    if fragile and (cyclic := nodes_on_cycles([group.needs for group in groups]) & fragile.keys()):
        raise RefusedError(
            "is part of a cycle, but can only be built from parts that are complete; break the cycle, "
            "use plain containers or dataclasses for it, or save with allow_pickle=True",
            fragile[min(cyclic)],
        )
    if groups:
        root.shared = encoder.page.data(records.pack(groups), Place(), "shared")
    if encoder.to_pickle:
        from pagestore.values.pickling import add_pickle

        objects = [value for _, value in encoder.to_pickle.values()]
        root.pickle = add_pickle(objects, encoder.page, encoder.sightings)
    return Capture(
        encoder.page.finish(root), root.pickle is not None, bool(groups), _NO_SHARING if plan.views else plan
    )


def _capture_pickled(values: list[Any]) -> Capture:
    from pagestore.values.pickling import add_pickle

    page = PageBuilder()
    root = nodes.Root(nodes.Pickled(records.pack(list(range(len(values))))), None, add_pickle(values, page, None))
    return Capture(page.finish(root), True, False, _NO_SHARING)


def _shared_groups(encoder: Encoder) -> tuple[list[nodes.Group], dict[int, Any]]:
    """The table, and the groups that cannot be on a cycle, with a value of each. Entries add more entries."""
    groups: list[nodes.Group] = []
    referred, fragile, done = [], {}, 0
    while done < len(encoder.entries):
        for values, place in _batches(encoder, encoder.entries[done:]):
            encoder.referred, encoder.needs_complete = set(), False
            cls, links_before = type(values[0]), len(encoder.page.children)
            column = encoder.page.set_apart(encoder.contents(cls, values, place), links_before, place)
            if encoder.needs_complete:
                fragile[len(groups)] = values[0]
            groups.append(nodes.Group(len(values), _blank(cls), [], column))
            referred.append(encoder.referred)
            done += len(values)
    group_of = np.repeat(np.arange(len(groups)), [group.size for group in groups]).tolist()
    for group, entries in zip(groups, referred, strict=True):
        group.needs = sorted(set(map(group_of.__getitem__, entries)))
    return groups, fragile


def _batches(encoder: Encoder, entries: list[tuple[Any, Place]]) -> Iterator[tuple[list[Any], Place]]:
    plan = encoder.sightings.plan

    def batch_key(entry: tuple[Any, Place]) -> object:
        value = entry[0]
        if type(value) is np.ndarray:
            alone = value.nbytes > nodes.LONG_BYTES or id(value) in plan.views or value.dtype.hasobject
        else:
            alone = type(value) in (list, dict, set) and len(value) > nodes.LONG_ITEMS
        return id(value) if alone or plan.ordered else type(value)

    for _, run in groupby(entries, batch_key):
        values, places = map(list, zip(*run, strict=True))
        for piece in cut_into_pieces(values):
            yield piece.items, Place(f"{places[0].path[-_LABEL_CHARACTERS:]}{piece.mark or ''}")


def _blank(cls: type) -> nodes.ClassName | str | None:
    if cls in (list, dict, set):
        return cls.__name__
    if cls is np.ndarray:
        return None
    if converter := converter_for(cls):
        return converter.name if converter.refill else None
    return name_of(cls)
