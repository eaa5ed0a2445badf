"""A state's hash together with what it proves, so that hashes which mean different things are never compared."""

from typing import Literal, NamedTuple


class Fingerprint(NamedTuple):
    """`form` says which formats give this hash to this state. With "neither", equal states may have other hashes."""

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
