"""TOML and JSON as plain trees: read strictly, with the line of any fault, and written in the tree's own order."""

import io
import json
import math
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from pagestore.errors import FormatError, LimitError

MAX_TEXT_BYTES = 64 << 20
MAX_DEPTH = 100

_WIDTH = 100
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|[{}]')
# tomllib's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    rf"""(?:^|[{{,])[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""", re.M
)


class _DuplicateKeyError(Exception):
    pass


def read_toml(stream: BinaryIO) -> Any:
    return _parsed(stream, _parse_toml)


def read_json(stream: BinaryIO) -> Any:
    return _parsed(stream, _parse_json)


def _parsed(stream: BinaryIO, parse: Callable[[str], Any]) -> Any:
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise LimitError(f"it is over the {MAX_TEXT_BYTES >> 20} MiB limit for text; put arrays in .npy or .npz")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FormatError(f"line {line}: it is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise FormatError(f"line {_line(text, text.index(chr(0)))}: it is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise FormatError("it is empty")
    try:
        return parse(text)
    except RecursionError:
        raise too_deep() from None
    except OverflowError as error:
        line = _line(text, text.find(str(error)))
        raise FormatError(f"line {line}: {error!s:.40} is too large for a float") from None
    except ValueError:  # Python will not convert thousands of decimal digits.
        digits = re.search(r"[0-9_]{640}", text)
        line = _line(text, digits.start() if digits else 0)
        raise LimitError(f"line {line}: an integer is too long; write it in hexadecimal, under $int") from None


def too_deep() -> LimitError:
    return LimitError(f"it is nested more than {MAX_DEPTH} deep")


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _float(text: str) -> float:
    value = float(text)
    if math.isinf(value) and "inf" not in text:
        raise OverflowError(text)
    return value


def _parse_toml(text: str) -> Any:
    if _DEEP_KEY.search(text):
        raise too_deep()
    try:
        return tomllib.loads(text, parse_float=_float)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        if not place.startswith("line"):
            place = f"line {_line(text, len(text.rstrip()))}, at the end"
        cause = cause.replace("Cannot overwrite a value", "this key is given twice")
        if numbers := re.fullmatch(r"line (\d+), column (\d+)\)", place):
            cause += _found(text.split("\n")[int(numbers[1]) - 1][int(numbers[2]) - 1 :])
        raise FormatError(f"{place.rstrip(')')}: {cause}") from None


def _parse_json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise _DuplicateKeyError
        return result

    try:
        return json.loads(text, object_pairs_hook=table, parse_float=_float)
    except json.JSONDecodeError as error:
        raise FormatError(f"line {error.lineno}, column {error.colno}: {error.msg}{_json_hint(error)}") from None
    except _DuplicateKeyError:
        key, offset = next(_repeated_keys(text))
        raise FormatError(f"line {_line(text, offset)}: the key {key!r:.60} is given twice") from None


def _json_hint(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return " (JSON has no comments; TOML does)"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return " (JSON allows no comma after the last item)"
    return _found(rest.partition("\n")[0]) if rest.strip() else " (the file ends too soon)"


def _found(rest: str) -> str:
    """Quotes the text at a fault in ASCII, so that a curly quote or a no-break space shows for what it is."""
    return f", at {rest[:20]!a}" if rest else ""


def _repeated_keys(text: str) -> Iterator[tuple[str, int]]:
    """Each key that a JSON object has twice, with its offset, which the parser does not tell."""
    open_tables: list[set[str]] = []
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            open_tables.append(set())
        elif token[0] == "}":
            open_tables.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in open_tables[-1]:
                yield key, token.start()
            open_tables[-1].add(key)


def json_text(tree: Any) -> str:
    return _json(tree, "") + "\n"


def _json(tree: Any, indent: str) -> str:
    """Short things, and rows of numbers, stay on one line."""
    if not isinstance(tree, dict | list) or (isinstance(tree, list) and _is_flat(tree)):
        return json.dumps(tree, ensure_ascii=False)
    inner = indent + "  "
    if isinstance(tree, list):
        return _bracketed("[", [_json(item, inner) for item in tree], "]", indent, "")
    parts = [f"{json.dumps(key, ensure_ascii=False)}: {_json(item, inner)}" for key, item in tree.items()]
    return _bracketed("{", parts, "}", indent, "", one_line=bool(indent) or not parts)


def _is_flat(items: list[Any]) -> bool:
    return {dict, list}.isdisjoint(map(type, items))


def _bracketed(start: str, parts: list[str], end: str, indent: str, last: str, *, one_line: bool = True) -> str:
    if one_line and sum(map(len, parts)) + 2 * len(parts) + len(indent) < _WIDTH and "\n" not in "".join(parts):
        return start + ", ".join(parts) + end
    return f"{start}\n{indent}  " + f",\n{indent}  ".join(parts) + f"{last}\n{indent}{end}"


def toml_text(tree: dict[str, Any]) -> str:
    """The tree as TOML.

    A library would move tables after other values, which changes a dict's order and so the state.
    """
    return "".join(_sections(tree, ())).lstrip("\n") or "# An empty table.\n"


def _sections(table: dict[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    items = list(table.items())
    # A header can be used only for tables that no plain value follows.
    split = len(items)
    while split and _is_plain_table(items[split - 1][1]):
        split -= 1
    if path and split:
        yield f"\n[{_dotted(path)}]\n"
    for key, value in items[:split]:
        yield from _assignments(value, (key,))
    for key, value in items[split:]:
        yield from _sections(value, (*path, key))


def _assignments(value: Any, path: tuple[str, ...]) -> Iterator[str]:
    if _is_plain_table(value):
        for key, item in value.items():
            yield from _assignments(item, (*path, key))
    else:
        yield f"{_dotted(path)} = {_toml(value, '')}\n"


def _is_plain_table(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and not any(key.startswith("$") for key in value)


def _dotted(path: tuple[str, ...]) -> str:
    return ".".join(key if _BARE_KEY.fullmatch(key) else _toml(key, "") for key in path)


def _toml(value: Any, indent: str) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{_dotted((key,))} = {_toml(item, indent)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        parts = [_toml(item, indent + "  ") for item in value]
        return f"[{', '.join(parts)}]" if _is_flat(value) else _bracketed("[", parts, "]", indent, ",")
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    return repr(value)
