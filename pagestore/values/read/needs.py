"""Lists the code that a stored value names, without building any of it."""

from typing import TYPE_CHECKING, NamedTuple

from pagestore.values.handlers import USER
from pagestore.values.instances import hook_modules
from pagestore.values.names import find, given_class, is_own, package_of
from pagestore.values.read.columns import StateColumn
from pagestore.values.read.lazy_tree import resolve
from pagestore.values.read.source import decoding
from pagestore.values.trust import is_plain_type

if TYPE_CHECKING:
    from pagestore.values.read.root import StoredRoot


class Needs(NamedTuple):
    """What a program must have to load a state, as `Checkpoint.needs` gives it.

    Attributes:
        classes: The classes of the state's instances, as `module:QualifiedName`. Each must be imported or registered.
        packages: What `trust=` must list. A module that this process has not imported counts as an installed one.
    """

    classes: list[str]
    packages: list[str]


def needs_of(root: "StoredRoot") -> Needs:
    """Walk all columns of a root, and collect the names in them."""
    classes: set[str] = set()
    packages: set[str] = set()
    named: set[str] = set()
    with decoding():
        waiting = [iter([root.column, *(table.rows for table in root.tables)])]
        while waiting:
            if (column := next(waiting[-1], None)) is None:
                waiting.pop()
                continue
            waiting.append(column.parts())
            if not isinstance(column, StateColumn):
                continue
            if column.cls.name == "python.name":
                named.update(name for name in column.states.peek_all(0, column.count) if type(name) is str)
            elif column.kind in ("hooked", "reduced"):
                for state in map(resolve, column.states.peek_all(0, column.count)):
                    arguments, called_packages = state.item(1), state.item(6)  # as `hooks` lays the state out
                    packages.update(called_packages.split())
                    classes.update([column.cls.name] if arguments is not None else [])
            elif column.kind not in ("converted", "pickled") or column.cls.name.startswith(USER):
                classes.add(column.cls.name.removeprefix(USER))
                if isinstance(cls := find(column.cls.name), type):
                    packages.update(map(package_of, hook_modules(cls, "__del__", "__array_finalize__")))
    modules = {name.partition(":")[0] for name in named if not (given_class(name) or is_plain_type(find(name)))}
    packages.update(package_of(module) for module in modules if not is_own(module))
    return Needs(sorted(classes), sorted(packages))
