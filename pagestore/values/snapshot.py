"""Private copies of values, for calls that must capture a value now and store it later."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from pagestore.pages.form import RAW, Header, Recipe, pack_form, parse_header
from pagestore.pages.page import Page, PageId, page_id
from pagestore.pages.reader import PageReader
from pagestore.trees.writer import draft_id
from pagestore.values.capture import capture
from pagestore.values.decoder import load_values
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.paths import Path, show_path

_only_scalars = SCALAR_TYPES.issuperset


class _NotPlainError(Exception):
    pass


def state_hash(state: Any) -> str:
    """The `state_hash` that a checkpoint of this state would have. Nothing is stored."""
    return draft_id(capture([state]).draft).hex()


def private_copy(value: Any, path: Path = (), *, allow_pickle: bool = False, name: str = "state") -> Any:
    """What saving and loading `value` would give. Raises as saving it would."""
    cls = type(value)
    if cls in SCALAR_TYPES:
        return value
    if cls is dict and _only_scalars(map(type, value.values())) and _only_scalars(map(type, value)):
        return value.copy()
    try:
        return _plain_copy(value, set())
    except (_NotPlainError, RecursionError):
        pass
    scratch = _Scratch()
    root = draft_id(capture([value], allow_pickle=allow_pickle, name=show_path(path, name)).draft, scratch.add)
    return load_values(PageReader(scratch), root, allow_pickle=allow_pickle)[0]


def _plain_copy(value: Any, seen: set[int]) -> Any:
    """Quick for small nests of dicts, lists and tuples that share nothing."""
    cls = type(value)
    if cls in SCALAR_TYPES:
        return value
    if cls is not tuple:
        if cls not in (dict, list) or id(value) in seen:
            raise _NotPlainError
        seen.add(id(value))
    if cls is dict:
        return {_plain_copy(key, seen): _plain_copy(item, seen) for key, item in value.items()}
    return cls(value if _only_scalars(map(type, value)) else [_plain_copy(item, seen) for item in value])


class _Scratch:
    """Uncompressed pages in memory."""

    def __init__(self) -> None:
        self._forms: dict[PageId, bytes] = {}

    def add(self, page: Page) -> PageId:
        new_id = page_id(*page)
        self._forms[new_id] = pack_form(new_id, page, Recipe(RAW, 0), [page.body])
        return new_id

    @contextmanager
    def view(self) -> Iterator[Self]:
        yield self

    def form(self, page_id: PageId) -> bytes | None:
        return self._forms.get(page_id)

    def header(self, page_id: PageId) -> Header | None:
        return parse_header(page_id, self._forms[page_id])

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        """Nothing is remote."""


def content_size(value: Any) -> int:
    """About how many bytes the value takes when it is stored without compression."""
    sizes: list[int] = []

    def measure(page: Page) -> PageId:
        sizes.append(len(page.body))
        return page_id(*page)

    draft_id(capture([value]).draft, measure)
    return sum(sizes)
