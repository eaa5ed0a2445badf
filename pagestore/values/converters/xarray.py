"""Converters for xarray's variables, arrays, datasets and trees.

Each state is `(contents, details)`. A dataset's contents are its variables as `DataArray`s, which have their
coordinates in common, so that a path to one of them reads nothing else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core.indexing import ExplicitlyIndexed, PandasIndexingAdapter, PandasMultiIndexingAdapter
from xarray.indexes import PandasIndex, PandasMultiIndex

from pagestore.trees.reading import require_room
from pagestore.values.converters import expect, is_basic, named_part
from pagestore.values.handler import Handler
from pagestore.values.handlers import add_handler
from pagestore.values.loans import apart
from pagestore.values.pieces import Partial, StatePiece

State = tuple[Any, dict[str, Any]]


def _variable_state(variable: Any, read: dict[Any, Any] | None = None) -> State:
    data, details = variable._data, {"dims": variable.dims, **_annotations(variable)}
    if isinstance(data, PandasIndexingAdapter):
        details["index"] = isinstance(variable, xr.IndexVariable), _index_dtype(data), getattr(data, "level", None)
        if isinstance(data.array, xr.CFTimeIndex):  # The adapter makes one of its dates again.
            return np.array(data.array), details
        return data.array.copy(deep=True), details  # It may lie in the memory of an array that is in the state too.
    if variable.chunks is not None:
        return _computed(variable), details | {"chunks": variable.chunks}
    if not isinstance(data, ExplicitlyIndexed):
        return variable.data, details
    read = {} if read is None else read  # Whatever shares a file's cells now shares the array that they load as.
    if id(data) not in read:
        read[id(data)] = data, _computed(variable)
    return read[id(data)][1], details


def _computed(variable: Any) -> Any:
    require_room(variable.nbytes)
    data = variable[...].compute().data  # Of a slice, so that the variable itself does not keep the result.
    return apart(data) if type(data) is np.ndarray and not data.dtype.hasobject else data


def _index_dtype(data: Any) -> Any:
    """None for one of pandas' dtypes, which the index has too."""
    return data.dtype if isinstance(data.dtype, np.dtype) else None


def _annotations(value: Any) -> dict[str, Any]:
    return {name: dict(found) for name in ("attrs", "encoding") if (found := getattr(value, name))}


def _variable(state: State) -> Any:
    data, details = np.asarray(state[0]) if isinstance(state[0], np.generic) else state[0], expect(state[1], dict)
    cls: Any = xr.Variable
    if "index" in details:
        is_index_variable, dtype, level = details["index"]
        cls = xr.IndexVariable if is_index_variable else cls
        is_multi = getattr(data, "levels", None) is not None
        data = PandasMultiIndexingAdapter(data, dtype, level) if is_multi else PandasIndexingAdapter(data, dtype)
    is_ready = isinstance(data, np.ndarray | PandasIndexingAdapter)  # Otherwise xarray would convert dates.
    variable = cls(details["dims"], data, details.get("attrs"), details.get("encoding"), fastpath=is_ready)
    return variable.chunk(details["chunks"]) if "chunks" in details else variable


def _array_state(array: Any, read: dict[Any, Any] | None = None) -> State:
    """An index that its coordinate holds already is stored as None."""
    data, details = _variable_state(array.variable, read)
    coords = dict(array.coords.variables)
    indexes = {name: None if _is_held_by(index, coords[name]) else index for name, index in array.xindexes.items()}
    return data, details | {"name": array.name, "coords": coords, "indexes": indexes}


def _is_held_by(index: Any, coordinate: Any) -> bool:
    return type(index) in (PandasIndex, PandasMultiIndex) and isinstance(coordinate._data, PandasIndexingAdapter)


def _array(state: State) -> Any:
    variable, details = _variable(state), state[1]
    coords, indexes = expect(details["coords"], dict), dict(expect(details["indexes"], dict))
    for name in [name for name, index in indexes.items() if index is None]:
        data, (dim,) = coords[name]._data, coords[name].dims
        if not isinstance(data, PandasMultiIndexingAdapter):
            indexes[name] = PandasIndex(data.array, dim, data.dtype)
        elif indexes[name] is None:
            levels = {level: coords[level].dtype for level in data.array.names}
            indexes |= dict.fromkeys([dim, *levels], PandasMultiIndex(data.array, dim, levels))
    return xr.DataArray(variable, coords, name=details["name"], indexes=indexes, fastpath=True)


def _dataset_state(dataset: Any) -> State:
    details = {"coords": list(dataset.coords), "dims": list(dataset.sizes), **_annotations(dataset)}
    return {name: dataset[name] for name in dataset.variables}, details


def _dataset(state: State) -> Any:
    arrays, details = expect(state[0], dict), expect(state[1], dict)
    variables, sizes = {}, {}
    indexes: dict[Any, Any] = {}
    for name, array in arrays.items():
        variables[name] = expect(array, xr.DataArray).coords.variables.get(name, array.variable)
        sizes.update(array.sizes)
        for index, covered in array.xindexes.group_by_index() if name not in indexes else ():
            indexes |= dict.fromkeys(covered, index) if name in covered else {}
    return xr.Dataset._construct_direct(
        variables,
        set(expect(details["coords"], list)),
        {dim: sizes[dim] for dim in expect(details["dims"], list)},
        details.get("attrs"),
        indexes,
        details.get("encoding"),
    )


def _tree_state(tree: Any) -> State:
    """A node is stored with the coordinates that it inherits, and without its parent, so it can be loaded by itself."""
    arrays, details = _dataset_state(tree.to_dataset())
    return arrays | dict(tree.children), details | {"name": tree.name}


def _tree(state: State) -> Any:
    children = {name: part for name, part in expect(state[0], dict).items() if isinstance(part, xr.DataTree)}
    tree = xr.DataTree(name=state[1]["name"])
    # The constructor would copy the variables and the children, which the state may hold elsewhere too.
    tree._set_node_data(_dataset(({name: part for name, part in state[0].items() if name not in children}, state[1])))
    tree.children = children
    return tree


def _slice(
    name: str, to_state: Callable[[Any], State], build: Callable[[State], Any], state: StatePiece, key: Any
) -> Any:
    """xarray works out the dimensions and coordinates, on a value that has no cells of its own."""
    cells = state[0]
    if cells.shape is None or not (is_basic(key) or type(key) is str):
        return NotImplemented
    details = {name: detail for name, detail in state[1].load().items() if name != "chunks"}
    hollow = build((np.broadcast_to(np.zeros((), cells.dtype), cells.shape), details))[key]
    data, details = to_state(hollow)
    if "coords" in details:  # A slice of a coordinate would keep all of it in memory.
        details["coords"] = {label: each.copy(deep=True) for label, each in details["coords"].items()}
    return Partial(name, (data if type(key) is str else cells[key], details))


def _array_handler(cls: type, to_state: Any, build: Callable[[State], Any]) -> Handler:
    name = f"xarray.{cls.__name__}"
    part = partial(_slice, name, to_state, build)
    return Handler("converted", name, cls, to_state, build, part=part, to_state_among=to_state)


_VARIABLE = _array_handler(xr.Variable, _variable_state, _variable)
_DATASET = Handler("converted", "xarray.Dataset", xr.Dataset, _dataset_state, _dataset, part=named_part)
add_handler(_VARIABLE)
add_handler(_VARIABLE, xr.IndexVariable)
add_handler(_DATASET)
add_handler(_array_handler(xr.DataArray, _array_state, _array))
if hasattr(xr, "DataTree"):  # It came with xarray 2024.10.
    add_handler(_DATASET, xr.core.datatree.DatasetView)
    add_handler(Handler("converted", "xarray.DataTree", xr.DataTree, _tree_state, _tree, part=named_part))
