"""NumPy arrays over the memory of another library's values, through which those are saved without a copy."""

from typing import Any

import numpy as np

from pagestore.trees.drafts import Array


class Loan:
    """The base of such an array. It keeps the memory's owner alive."""

    __slots__ = ("__array_interface__", "is_apart", "is_shared_with_numpy", "owner")

    def __init__(self, owner: Any, interface: dict[str, Any], *, is_apart: bool = False) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, **interface}
        self.is_apart = is_apart  # whether it is stored by itself, whatever it overlaps
        self.is_shared_with_numpy = False  # set by a save that finds one of the state's own arrays in this memory

    @property
    def bounds(self) -> tuple[int, int]:
        """Of what `lent_bytes` has lent."""
        low = self.__array_interface__["data"][0]
        return low, low + self.__array_interface__["shape"][0]


class Allocation(Loan):
    """Memory that a load has taken from a library. An array in it may be the state's own, and is then no loan."""

    __slots__ = ()


def lent_bytes(owner: Any, address: int, size: int, kind: type[Loan] = Loan) -> Array:
    return np.asarray(kind(owner, {"data": (address, False), "shape": (size,), "typestr": "|u1"}))


def apart(array: Array) -> Array:
    """The cells of an immutable value, for its state. What it shares them with cannot be seen, so it must not count."""
    if not array.nbytes:
        return np.empty(array.shape, array.dtype)
    address = array.__array_interface__["data"][0]
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
    return np.asarray(Loan(array, {"data": (address, False), **layout}, is_apart=True)).view(array.dtype)


def base_of(array: Array) -> Array:
    """The array that this one is a view of, or else itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def loan_of(value: Any) -> Loan | None:
    base: Any = base_of(value).base if isinstance(value, np.ndarray) else None
    return base if type(base) is Loan else None
