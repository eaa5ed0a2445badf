"""The opt-in pickle that holds whatever in a state has no exact form. Its large buffers are paged like any array."""

import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

from pagestore.errors import EnvironmentMismatchError, UnsupportedValueError
from pagestore.paging.drafts import ArrayDraft, BlobDraft
from pagestore.state.draft_page import PageBuilder, Place
from pagestore.state.nodes import LONG_BYTES, Pickle
from pagestore.state.registry import RefusedError

_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def add_pickle(objects: list[Any], page: PageBuilder, apart_from: Mapping[int, Any]) -> Pickle:
    """Pickle the objects together. Refuses if they hold any of `apart_from`, which would then load twice."""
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
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise UnsupportedValueError(f"the state cannot be pickled: {error}; leave that part out") from error
    if apart_from and not apart_from.keys().isdisjoint(pickler.memo.copy()):
        raise RefusedError("is also held by a pickled object")
    return Pickle(_PYTHON, page.link(BlobDraft([stream.getvalue()]), Place(), "pickle"), buffers)


def load_pickle(stored: Pickle, stream: bytes, buffers: list[Any]) -> list[Any]:
    if stored.python != _PYTHON:
        raise EnvironmentMismatchError(f"this state was pickled by {stored.python}; load it there, not on {_PYTHON}")
    try:
        return list(pickle.loads(stream, buffers=buffers))
    except (pickle.UnpicklingError, ImportError, AttributeError) as error:
        raise UnsupportedValueError(f"this state's pickled part cannot be loaded: {error}") from error
