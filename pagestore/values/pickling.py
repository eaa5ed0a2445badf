"""The opt-in pickle that holds whatever in a state has no exact form. Its large buffers are paged like any array."""

import io
import pickle
import sys
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

from pagestore.errors import EnvironmentMismatchError, UnsupportedValueError
from pagestore.trees.drafts import ArrayDraft, BlobDraft
from pagestore.values.draft_page import PageBuilder, Place
from pagestore.values.nodes import LONG_BYTES, Pickle
from pagestore.values.paths import walk
from pagestore.values.registry import RefusedError
from pagestore.values.sharing import Sightings, overlapping_pairs

_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def add_pickle(objects: list[Any], page: PageBuilder, plain: Sightings | None) -> Pickle:
    """Pickle the objects together. `plain` is what the rest of the state holds, or None if there is no rest."""
    buffers: list[tuple[int, int]] = []

    def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if len(data) > LONG_BYTES:
            width = next(width for width in (8, 4, 2, 1) if memoryview(buffer).itemsize % width == 0)
            buffers.append((len(data), page.link(ArrayDraft(data, width), Place(f"pickle {len(data)}"), "array")))
        return len(data) <= LONG_BYTES

    stream = io.BytesIO()
    pickler = cloudpickle.Pickler(stream, 5, buffer_callback=stays_in_stream)
    try:
        pickler.dump(objects)
    except Exception as error:  # It runs the objects' own code.
        reason = f"cannot be pickled ({error}); leave that part out"
        raise RefusedError(reason, next(filter(_fails, objects), objects[0]), final=True) from error
    memo = pickler.memo.copy()
    if plain and not plain.seen.keys().isdisjoint(memo):
        raise RefusedError("is also held by a pickled object")  # It would load twice, so all must be pickled.
    _refuse_lost_views([value for _, value in memo.values() if type(value) is np.ndarray], objects, plain)
    return Pickle(_PYTHON, page.link(BlobDraft([stream.getvalue()]), Place(), "pickle"), buffers)


def _fails(value: Any) -> bool:
    with suppress(Exception):
        cloudpickle.dumps(value, 5, buffer_callback=lambda _: False)
        return False
    return True


def _refuse_lost_views(pickled: list[Any], objects: list[Any], plain: Sightings | None) -> None:
    """Pickle turns views into copies. That is its own affair inside an object, but not for the state's own arrays."""
    if plain is None:
        if next(overlapping_pairs(pickled), None) is None:
            return
        own = {id(value) for value, _, _ in walk(objects, "", {})}
        lost = (pair for pair in overlapping_pairs(pickled) if not own.isdisjoint(map(id, pair)))
    else:
        pairs = overlapping_pairs(pickled + plain.buffers) if pickled else ()
        lost = (pair for pair in pairs if (id(pair[0]) in plain.seen) != (id(pair[1]) in plain.seen))
    if pair := next(lost, None):
        raise RefusedError("share memory, which pickling would undo; copy one of them", *pair, final=True)


def load_pickle(stored: Pickle, stream: bytes, buffers: list[Any]) -> list[Any]:
    if stored.python != _PYTHON:
        raise EnvironmentMismatchError(f"this state was pickled by {stored.python}; load it there, not on {_PYTHON}")
    try:
        return list(pickle.loads(stream, buffers=buffers))
    except Exception as error:
        raise UnsupportedValueError(f"this state's pickled part cannot be loaded: {error}") from error
