"""A state's hash together with what it proves, so that hashes which mean different things are never compared."""

from typing import Literal, NamedTuple

from pagestore.values.handler import Handler

_UNCHANGED_KINDS = "number", "container", "array", "dataclass", "namedtuple", "enum"
_UNCHANGED_CONVERTERS = "python.", "numpy.", "scipy.", "user."
_CHANGED_AMONG_THOSE = "python.name", "numpy.void"


class Fingerprint(NamedTuple):
    """A state's hash. `form` says which of the formats give this state this hash.

    With "neither", equal states may have different hashes, as those with pickled code do.
    """

    hash: str  # empty if it is not known
    form: Literal["format 1", "format 2", "both", "neither"]

    def equals(self, other: "Fingerprint") -> bool | None:
        """Whether the two states are equal, or None if their hashes cannot tell."""
        if not (self.hash and other.hash):
            return None
        if self.hash == other.hash:
            return True
        forms = {self.form, other.form}
        return None if "neither" in forms or forms == {"format 1", "format 2"} else False


def has_format_1_form(handler: Handler) -> bool:
    """Whether this handler's values are stored byte for byte as in format 1, so that their hashes are the same.

    It is False also for what format 1 could only pickle, or stored as a dataclass in spite of its hooks.
    """
    if handler.kind == "converted":
        return handler.name.startswith(_UNCHANGED_CONVERTERS) and not handler.name.startswith(_CHANGED_AMONG_THOSE)
    return handler.kind in _UNCHANGED_KINDS
