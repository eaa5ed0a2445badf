"""NumPy arrays over the memory of another library's values, through which those are saved without a copy."""

from typing import Any

import numpy as np

from pagestore.trees.drafts import Array


class Loan:
    """The `base` of an array over another library's memory. It keeps the owner of that memory alive."""

    __slots__ = ("__array_interface__", "is_apart", "is_shared_with_numpy", "owner")

    def __init__(self, owner: Any, interface: dict[str, Any], *, is_apart: bool = False) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, **interface}
        self.is_apart = is_apart  # whether it is stored by itself, whatever it overlaps
        self.is_shared_with_numpy = False  # set by a save that finds one of the state's own arrays in this memory

    @property
    def bounds(self) -> tuple[int, int]:
        """The first address and the end of the memory, for a loan that `lent_bytes` made."""
        low = self.__array_interface__["data"][0]
        return low, low + self.__array_interface__["shape"][0]


class Allocation(Loan):
    """Memory that a load has taken from a library. An array in it may be the state's own, so `loan_of` ignores it."""

    __slots__ = ()


def lent_bytes(owner: Any, address: int, size: int, kind: type[Loan] = Loan) -> Array:
    """An array of the bytes at an address, which belong to `owner`."""
    return np.asarray(kind(owner, {"data": (address, False), "shape": (size,), "typestr": "|u1"}))


def apart(array: Array) -> Array:
    """The same cells, marked to be stored by themselves and never as a view.

    It is for immutable values, such as JAX's arrays. A program cannot tell which of those share memory, so that must
    not change a state's hash.
    """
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
    """The loan that an array's memory comes from, if there is one."""
    base: Any = base_of(value).base if isinstance(value, np.ndarray) else None
    return base if type(base) is Loan else None
