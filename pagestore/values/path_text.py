"""Paths as people type them: `fields.u[5, 10:20]`, `agents.17.x`, `people[:].wealth`, or `['a.b'][0]`."""

import ast
import re
from keyword import iskeyword

from pagestore.errors import UsageError
from pagestore.values.paths import Described, Path, show_key


def parse_key(text: str) -> str | int:
    """Digits are an integer, and anything else is text."""
    return int(text) if re.fullmatch(r"-?[0-9]{1,30}", text) else text


def parse_path(text: str | None) -> Path:
    """Keys with dots between them, and from the first bracket on, Python's own syntax. Nothing is run."""
    if not text:
        return ()
    dotted, bracket, rest = text.partition("[")
    first = [] if bracket and dotted in ("", "state") else list(map(parse_key, dotted.split(".")))
    keys: list[object] = []
    try:
        node = ast.parse("state" + bracket + rest, mode="eval").body
        while isinstance(node, ast.Subscript | ast.Attribute):
            keys.append(node.attr if isinstance(node, ast.Attribute) else _key(node.slice))
            node = node.value
        if isinstance(node, ast.Name):
            return (*first, *reversed(keys))
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pass
    raise UsageError(
        f"{text!r} is not a path; write agents.17.x, fields.u[5, 10:20], people[:].wealth or ['agents'][17]['x']"
    )


def path_text(path: Path) -> str:
    """The shortest text that `parse_path` reads as this path."""
    text = ""
    for key in path:
        is_name = type(key) is str and key.isidentifier() and key.isascii() and not iskeyword(key)
        is_number = type(key) is int and "[" not in text
        text += f".{key}" if is_name or is_number else f"[{show_key(key)}]"
    # Before a bracket, the word "state" stands for the whole state.
    return "['state']" + text.removeprefix(".state") if text.startswith(".state[") else text.removeprefix(".")


def _key(node: ast.expr) -> object:
    """A key that is no literal, such as `Mood.CALM` or `Agent@17`, is matched by how it is shown."""
    if isinstance(node, ast.Slice):
        return slice(*(end and ast.literal_eval(end) for end in (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple) and any(isinstance(each, ast.Slice) for each in node.elts):
        return tuple(map(_key, node.elts))
    try:
        return ast.literal_eval(node)
    except ValueError:
        called = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else "Class"
        if called.islower() and called not in ("frozenset", "range"):
            raise
        return Described(ast.unparse(node))
