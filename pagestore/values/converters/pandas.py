"""Converters for pandas' frames, series, indexes, arrays and scalars.

A state holds only fresh objects, never pandas' own indexes or buffers. Pandas shares those between frames as it
sees fit, which must neither change a state's id nor tie two loaded frames together.
"""

import datetime as dt
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from pandas._libs.sparse import BlockIndex, IntIndex

from pagestore.values.converters import add_converter, expect, is_basic, is_position
from pagestore.values.handler import RefusedError
from pagestore.values.handlers import add_handler, converter_named
from pagestore.values.instances import refuse_attributes
from pagestore.values.pieces import Partial, StatePiece

_MASKED = {cls.__name__: cls for cls in (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)}
_INDEXES = (
    pd.Index,
    pd.RangeIndex,
    pd.MultiIndex,
    pd.DatetimeIndex,
    pd.TimedeltaIndex,
    pd.PeriodIndex,
    pd.IntervalIndex,
    pd.CategoricalIndex,
)
_MAX_LOOSE_COLUMNS = 64  # Pandas warns about a frame of many separate blocks.


def _refuse_attributes(value: Any) -> None:
    refuse_attributes(value, own=lambda name: name.startswith("_") or name == "sortorder" or hasattr(type(value), name))


def _zone_state(zone: Any) -> Any:
    """Pandas 2 turns a zone's name into pytz's class, and pandas 3 into Python's. Either is stored as just the name."""
    is_pytz = type(zone).__module__.partition(".")[0] == "pytz"
    name = zone.zone if is_pytz else getattr(zone, "key", None)
    if name and type(pd.DatetimeTZDtype(tz=name).tz).__module__ == type(zone).__module__:
        return ("named", name)
    return name or int(zone.utcoffset(None).total_seconds() // 60) if is_pytz else zone


def _in_zone(naive: Any, zone: Any) -> Any:
    if isinstance(zone, tuple):
        zone = expect(zone[1], str)
    elif isinstance(zone, str | int):
        try:
            import pytz  # type: ignore[import-untyped, unused-ignore]

            zone = pytz.timezone(zone) if isinstance(zone, str) else pytz.FixedOffset(zone)
        except ImportError:
            zone = zone if isinstance(zone, str) else dt.timezone(dt.timedelta(minutes=zone))
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(zone)


def _string_storage(dtype: Any) -> str | None:
    """None for the storage that pandas picks by itself, which depends on whether pyarrow is installed."""
    return None if dtype == _string_dtype(None, dtype.na_value is pd.NA) else dtype.storage


def _string_dtype(storage: str | None, uses_na: bool) -> Any:
    if storage and storage.startswith("pyarrow") and not find_spec("pyarrow"):
        storage = None
    return pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, np.nan)


def _values_state(holder: Any) -> Any:
    """The values of a series or an index."""
    return holder.to_numpy().view() if isinstance(holder.dtype, np.dtype) else _array_state(holder.array)


def _array_state(array: Any) -> Any:
    dtype = array.dtype
    if type(array) in _MASKED.values():
        # What lies under the mask is left over from earlier values.
        return type(array).__name__, array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)).view(), array.isna()
    if type(dtype) is pd.StringDtype:
        texts = array.to_numpy(object, na_value=None).tolist()
        return "string", _string_storage(dtype), dtype.na_value is pd.NA, texts
    if type(dtype) is pd.CategoricalDtype:
        return "categorical", array.codes.view(), _index_state(dtype.categories), dtype.ordered
    if type(dtype) is pd.DatetimeTZDtype:
        return "zoned", array.tz_convert(None).to_numpy().view(), _zone_state(dtype.tz)
    if type(dtype) is pd.PeriodDtype:
        return "period", array.asi8.view(), dtype.freq
    if type(dtype) is pd.IntervalDtype:
        return "interval", _values_state(array.left), _values_state(array.right), array.closed
    if type(dtype) is pd.SparseDtype:
        at = array.sp_index
        places = [at.indices] if array.kind == "integer" else [at.blocs, at.blengths]
        return "sparse", array.sp_values.view(), dtype.fill_value, len(array), [part.view() for part in places]
    if type(dtype) is pd.ArrowDtype:
        return "arrow", array.__arrow_array__().slice()
    raise RefusedError(f"holds values of the dtype {dtype}, which cannot be saved exactly; convert them with astype")


def _values(state: Any) -> Any:
    match state:
        case np.ndarray():
            return state
        case (str(kind), np.ndarray() as data, np.ndarray() as mask) if kind in _MASKED:
            return _MASKED[kind](data, mask)
        case ("string", storage, uses_na, list(texts)):
            return pd.array(texts, _string_dtype(storage, uses_na))
        case ("categorical", np.ndarray() as codes, categories, ordered):
            return pd.Categorical.from_codes(codes, dtype=pd.CategoricalDtype(_index(categories), ordered))
        case ("zoned", np.ndarray() as instants, zone):
            return _in_zone(pd.DatetimeIndex(instants), zone).array
        case ("period", np.ndarray() as ordinals, freq):
            return pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(freq))
        case ("interval", left, right, closed):
            return pd.arrays.IntervalArray.from_arrays(_values(left), _values(right), closed)
        case ("arrow", column):
            return pd.arrays.ArrowExtensionArray(column)
        case ("sparse", np.ndarray() as data, fill, length, list(places)):
            at = (IntIndex if len(places) == 1 else BlockIndex)(length, *(expect(part, np.ndarray) for part in places))
            if at.npoints == len(data):  # No public constructor takes either kind of index in every release.
                return pd.arrays.SparseArray._simple_new(data, at, pd.SparseDtype(data.dtype, fill))
    raise ValueError("its values are of no known kind")


def _index_state(index: Any) -> tuple[Any, ...]:
    if type(index) not in _INDEXES:
        raise RefusedError(f"has a {type(index).__name__}, which cannot be saved exactly; use one of pandas' indexes")
    _refuse_attributes(index)
    if type(index) is pd.RangeIndex:
        return "range", range(index.start, index.stop, index.step), index.name
    if type(index) is pd.MultiIndex:
        codes = [level.view(np.ndarray) for level in index.codes]
        return "multi", list(map(_index_state, index.levels)), codes, list(index.names), index.sortorder
    freq = index.freq if type(index) in (pd.DatetimeIndex, pd.TimedeltaIndex) else None
    state = "flat", _values_state(index), index.name, freq
    if freq is not None:
        try:
            _index(state)
        except ValueError:
            raise RefusedError(f"has an index that does not follow its freq {freq}; set the freq to None") from None
    return state


def _index(state: tuple[Any, ...]) -> Any:
    match state:
        case ("range", range() as steps, name):
            return pd.RangeIndex(steps.start, steps.stop, steps.step, name=name)
        case ("multi", list(levels), list(codes), list(names), sortorder):
            codes = [expect(level, np.ndarray) for level in codes]
            return pd.MultiIndex(list(map(_index, levels)), codes, sortorder, names)
        case ("flat", stored, name, freq):
            values = _values(stored)
            index = pd.Index(values, dtype=values.dtype, name=name, copy=False, tupleize_cols=False)
            return index if freq is None else type(index)(index, freq=freq, name=name)
    raise ValueError("its index is of no known kind")


def _extras_state(value: Any) -> tuple[Any, bool]:
    _refuse_attributes(value)
    return dict(value.attrs), value.flags.allows_duplicate_labels


def _with_extras(value: Any, extras: tuple[Any, bool]) -> Any:
    value.attrs, value.flags.allows_duplicate_labels = expect(extras[0], dict), extras[1]
    return value


def _column(state: Any) -> Any:
    values = _values(state)
    return pd.Series(values, dtype=values.dtype, copy=False)  # With the dtype, so that none is inferred for objects.


def _series_state(series: Any) -> tuple[Any, ...]:
    return _values_state(series), _index_state(series.index), series.name, _extras_state(series)


def _series(state: tuple[Any, ...]) -> Any:
    series = _column(state[0])
    series.index, series.name = _index(state[1]), state[2]
    return _with_extras(series, state[3])


def _frame_state(frame: Any) -> tuple[Any, ...]:
    columns = [_values_state(column) for _, column in frame.items()]
    return columns, _index_state(frame.index), _index_state(frame.columns), _extras_state(frame)


def _frame(state: tuple[Any, ...]) -> Any:
    columns, index = dict(enumerate(map(_column, expect(state[0], list)))), _index(state[1])
    if any(len(column) != len(index) for column in columns.values()):
        raise ValueError("its columns do not match its index")
    are_views = any(type(values) is np.ndarray and values.base is not None for values in state[0])
    frame = pd.DataFrame(columns, pd.RangeIndex(len(index)), copy=len(columns) > _MAX_LOOSE_COLUMNS and not are_views)
    frame.index, frame.columns = index, _index(state[2])
    return _with_extras(frame, state[3])


def _frame_part(state: StatePiece, key: Any) -> Any:
    if type(key) is slice:
        columns = [state[0][at] for at in range(len(state[0]))]
        if (index := _rows_of_index(state[1], key)) is None or any(column.shape is None for column in columns):
            return NotImplemented
        return Partial("pandas.DataFrame", ([column[key] for column in columns], index, state[2], state[3]))
    labels = _index(state[2].load())
    at = _position(labels, key)
    return NotImplemented if at is None else Partial("pandas.Series", (state[0][at], state[1], labels[at], state[3]))


def _series_part(state: StatePiece, key: Any) -> Any:
    if (dtype := state[0].dtype) is None:
        return NotImplemented
    if type(key) is slice:
        index = _rows_of_index(state[1], key)
        return NotImplemented if index is None else Partial("pandas.Series", (state[0][key], index, state[2], state[3]))
    at = _position(_index(state[1].load()), key) if dtype.kind in "biufc" else None
    return NotImplemented if at is None else state[0][at]


def _position(index: Any, label: Any) -> int | None:
    """Where the label is, if it names one row or column and pandas would not take it to mean anything else."""
    if type(index) not in (pd.Index, pd.RangeIndex) or not (type(label) is str or is_position(label)):
        return None
    at = index.get_loc(label) if label in index else None
    return int(at) if at is not None and is_position(at) else None


def _rows_of_index(state: StatePiece, rows: slice) -> Any:
    """The state of a slice of an index. None if pandas might take the slice's ends for labels."""
    if not is_basic(rows):
        return None
    index = _index(state.load())
    return None if index.dtype.kind == "f" or type(index) is pd.IntervalIndex else _index_state(index[rows])


def _offset_state(offset: Any) -> tuple[Any, ...]:
    options = dict(sorted(offset.kwds.items()))
    calendar = options.pop("calendar", None)
    state = offset.n, offset.normalize, options
    rebuilt = _offset(type(offset), state)
    if rebuilt != offset or (calendar is not None and (calendar.weekmask != rebuilt.calendar.weekmask).any()):
        raise RefusedError("is an offset with a calendar of its own; give it weekmask= and holidays= instead", offset)
    return state


def _offset(cls: Any, state: tuple[Any, ...]) -> Any:
    return cls(n=state[0], normalize=state[1], **state[2])


def _timestamp(state: tuple[Any, ...]) -> Any:
    stamp = _in_zone(pd.Timestamp(expect(state[0], np.datetime64)), state[1])
    return stamp if stamp.fold == state[2] else stamp.replace(fold=state[2])


_add = partial(add_converter, "pandas", private_arrays=True)


_add(pd.DataFrame, _frame_state, _frame, part=_frame_part)
_add(pd.Series, _series_state, _series, part=_series_part)
for _cls in _INDEXES:
    _add(_cls, _index_state, _index)
for _cls in (
    *_MASKED.values(),
    pd.Categorical,
    pd.arrays.StringArray,
    pd.arrays.ArrowStringArray,
    pd.arrays.ArrowExtensionArray,
    pd.arrays.PeriodArray,
    pd.arrays.IntervalArray,
    pd.arrays.SparseArray,
):
    _add(_cls, _array_state, _values)
add_handler(converter_named("pandas.StringArray"), cls=pd.arrays.ArrowStringArray)
for _cls in (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray):  # As indexes, to keep their freq.
    _add(_cls, lambda array: _index_state(pd.Index(array)), lambda state: _index(state).array)
for _cls in vars(pd.offsets).values():
    if isinstance(_cls, type) and issubclass(_cls, pd.offsets.BaseOffset):
        _add(_cls, _offset_state, partial(_offset, _cls), mutable=False)
_add(pd.Timestamp, lambda value: (value.asm8, _zone_state(value.tz), value.fold), _timestamp, mutable=False)
_add(pd.Timedelta, lambda value: value.asm8, pd.Timedelta, mutable=False)
_add(pd.Period, lambda value: (value.ordinal, value.freq), lambda s: pd.Period(ordinal=s[0], freq=s[1]), mutable=False)
_add(pd.Interval, lambda value: (value.left, value.right, value.closed), lambda s: pd.Interval(*s), mutable=False)
_add(type(pd.NA), lambda _: None, lambda _: pd.NA, mutable=False)
_add(type(pd.NaT), lambda _: None, lambda _: pd.NaT, mutable=False)
