"""Looks up the handler for the kind and the name in a stored node, and checks that the class is still of that kind."""

import enum
from contextlib import suppress

from pagestore.values import hooks, instances, stand_ins
from pagestore.values.classifier import Classifier
from pagestore.values.handler import HOOKED_KINDS, Handler
from pagestore.values.handlers import FAMILIES, converter_named, derived_by_library
from pagestore.values.names import MissingCodeError
from pagestore.values.nodes import ClassName
from pagestore.values.trust import FULL_TRUST, find_or_import

_ALIKE_KINDS = {"subclass": ("subclass", "namedtuple")}  # A named tuple with attributes is stored as a subclass.
_CODE = "python.name", "python.method", "python.builtin_method", "python.partial"
_WEAK = "python.Weak", "python.ref", "python.ProxyType", "python.CallableProxyType"  # Their targets would die.


def stored_handler(kind: str, stored: ClassName) -> Handler:
    """The handler that builds what a node describes, under the current trust."""
    if not stand_ins.wanted.get():
        return _stored_handler(kind, stored.name, stored.fields)
    handler = None
    with suppress(MissingCodeError):
        handler = None if kind in HOOKED_KINDS else _stored_handler(kind, stored.name, stored.fields)
    if handler and _is_saved_as_it_was(handler):
        return handler
    return stand_ins.stand_in_handler(kind, stored.name, tuple(stored.fields), handler if kind == "converted" else None)


def _is_saved_as_it_was(handler: Handler) -> bool:
    """Whether a value that this builds would be stored in the same way again, with no call of anyone's code."""
    if handler.kind == "converted":
        return not handler.name.startswith(_CODE + _WEAK) and handler.name.partition(".")[0] in (*FAMILIES, "user")
    if handler.kind in ("container", "array", "hooked"):
        return handler.kind != "hooked"
    with FULL_TRUST.applied():
        if derived_by_library(handler.cls, handler.name):  # Its state is not its `__dict__`, and paths go by the state.
            return False
        return Classifier().for_class(handler.cls).kind in _ALIKE_KINDS.get(handler.kind, (handler.kind,))


def _stored_handler(kind: str, name: str, fields: list[str]) -> Handler:
    """The real handler, with no stand-in. Raises if the class is missing, or is no longer of this kind."""
    if kind in ("converted", "container", "array"):
        handler = converter_named(name)
        if handler.kind != kind:
            raise ValueError(f"{name} is not of the kind {kind}")
        return handler
    if kind in ("reduced", "pickled"):
        return hooks.stored_handler(kind, name, fields)
    cls = find_or_import(name)
    if not isinstance(cls, type):
        raise MissingCodeError(
            f"this state holds the class {name}, which is not defined; "
            f"import its module before loading, or call pagestore.register(TheClass, name={name!r})"
        )
    base = instances.built_in_base(cls)
    if issubclass(cls, enum.Enum):
        if kind == "enum":
            return instances.enum_handler(cls, name)
    elif kind in ("object", "dataclass") and base is object:
        if (derived := derived_by_library(cls, name)) and derived.is_attributes:
            return derived
        migrating = tuple(fields) != hooks.PASSED_OVER and hooks.gained_setstate_handler(cls, name, kind)
        return migrating or instances.attribute_handler(cls, name, saved=fields)
    elif kind == "hooked" and base in (object, dict, list):
        return hooks.hooked_handler(cls, name, base)
    elif kind == "subclass" and base not in (None, object):
        return instances.subclass_handler(cls, name, base)
    elif kind == "namedtuple" and instances.namedtuple_base(cls):
        handler = instances.namedtuple_handler(cls, name)
        if list(handler.fields) != fields:
            raise instances.changed_class(
                name, f"was saved with the fields {fields} and now has {list(handler.fields)}"
            )
        return handler
    raise instances.changed_class(name, f"is no longer the kind of class that was saved ({kind})")
