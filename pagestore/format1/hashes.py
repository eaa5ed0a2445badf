"""Which hashes that format 1 recorded still say something about a value today.

Small trees of plain values are stored as they were, byte for byte, so their hashes can be compared. Any other value
has another hash now, and a mismatch with a recorded one proves nothing.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pagestore.values.handler import Handler

_UNCHANGED_KINDS = "number", "container", "array", "dataclass", "namedtuple", "enum"
_CHANGED_NAMES = "pandas.", "python.name", "numpy.void", "torch.", "jax.", "xarray.", "polars.", "pyarrow."


def has_format_1_form(handler: "Handler") -> bool:
    """False also for what format 1 could only pickle, or stored as a dataclass in spite of its hooks."""
    if handler.kind == "converted":
        return not handler.name.startswith(_CHANGED_NAMES)
    return handler.kind in _UNCHANGED_KINDS
