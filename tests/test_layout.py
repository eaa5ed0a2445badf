"""Rules for the source that neither ruff nor the import linter can check."""

import ast
import importlib
import inspect
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import pytest

import pagestore
from pagestore.support import signals

SOURCE = Path(pagestore.__file__).parent
MODULES = {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in sorted(SOURCE.rglob("*.py"))}
# Names of ours that are also used on objects of the standard library, Mesa, NumPy, SciPy or xarray.
ALSO_IN_LIBRARIES = {"_bit_generator", "_data", "_dict", "_fields", "_ids", "_mask", "_replace"}
PUBLIC_MODULES = ["", ".blobs", ".engines", ".engines.mesa", ".engines.mpi", ".exchange", ".inspection"]


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def trespasses(modules):
    """Private names that a module uses, and that only other modules of ours define."""
    defined = {path: set(filter(is_private, names_defined_in(tree))) for path, tree in modules.items()}
    ours = set().union(*defined.values()) - ALSO_IN_LIBRARIES
    for path, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr in ours - defined[path]:
                yield f"{path}: {ast.unparse(node)}"
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("pagestore"):
                yield from (f"{path}: {alias.name}" for alias in node.names if is_private(alias.name))


def test_a_trespass_is_seen():
    texts = {"a": "class A:\n def f(self): self._x = 1", "b": "from pagestore.a import _y\nA()._x, other._z"}
    assert list(trespasses({name: ast.parse(text) for name, text in texts.items()})) == ["b: _y", "b: A()._x"]


def test_no_module_uses_the_private_names_of_another():
    assert list(trespasses(MODULES)) == []


def test_no_two_classes_have_one_name():
    places = defaultdict(list)
    for path, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not is_private(node.name):
                places[node.name].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def undocumented(thing, name):
    text = thing.__doc__ or ""
    if not text or text.startswith((f"{name.rpartition('.')[2]}(", "Internal")):  # A dataclass makes one up.
        yield name
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        member = getattr(member, "__func__", member)
        if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property | cached_property)):
            yield from undocumented(member, f"{name}.{key}")


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(suffix):
    module = importlib.import_module("pagestore" + suffix)
    assert [missing for name in module.__all__ for missing in undocumented(getattr(module, name), name)] == []


def test_the_guard_for_signal_handlers_names_code_that_exists():
    """It knows modules and functions by name, so a move or a rename would switch it off without a sound."""
    methods = {
        f"{node.name}.{member.name}"
        for tree in MODULES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
        for member in node.body
        if isinstance(member, ast.FunctionDef)
    }
    modules = {"pagestore." + path.removesuffix(".py").replace("/", ".") for path in MODULES}
    assert (signals._HOLDERS - modules) | (signals._HOLDING_CALLS - methods) == set()
