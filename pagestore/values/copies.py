"""What a value would be if it were saved, without a store: its hash, its size, and the copy that a load would give."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from pagestore.pages.codecs import RAW
from pagestore.pages.form import Header, Recipe, pack_form, parse_header
from pagestore.pages.page import Page, PageId, page_id
from pagestore.pages.reader import PageReader
from pagestore.trees.writer import draft_id
from pagestore.values.fingerprints import Fingerprint
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.paths import Path, show_path
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import FULL_TRUST, Trust
from pagestore.values.write.capture import capture

_only_scalars = SCALAR_TYPES.issuperset


class _NotPlainError(Exception):
    """The value needs more than `_plain_copy` can do."""


def state_hash(state: Any) -> str:
    """The `state_hash` that a checkpoint of this state would have. Nothing is stored, so no trust is needed.

    Args:
        state: Any value that `Run.save` takes without `allow_pickle=True`.

    Returns:
        64 hexadecimal digits. They depend on the values, their types, the order of each dict's keys, and which objects
        and memory the state shares. They do not depend on the process, the store or the run's history.

    Raises:
        UnsupportedValueError: The state cannot be saved, or only with `allow_pickle=True`.
    """
    return fingerprint(state).hash


def fingerprint(value: Any, name: str = "state") -> Fingerprint:
    """The value's hash, and what that can be compared with. Errors call the value `name`."""
    captured = capture([value], name=name)
    form: Any = "neither" if not captured.comparable else "both" if captured.as_in_format_1 else "format 2"
    return Fingerprint(draft_id(captured.root).hex(), form)


def private_copy(
    value: Any, path: Path = (), *, trust: Trust = FULL_TRUST, allow_pickle: bool = False, name: str = "state"
) -> Any:
    """What saving and loading `value` would give. Raises as saving it under `trust` would."""
    cls = type(value)
    if cls in SCALAR_TYPES:
        return value
    if cls is dict and _only_scalars(map(type, value.values())) and _only_scalars(map(type, value)):
        return value.copy()
    try:
        return _plain_copy(value, set())
    except (_NotPlainError, RecursionError):
        pass
    return stored_copy(value, trust=trust, allow_pickle=allow_pickle, name=show_path(path, name)).load()


def stored_copy(value: Any, **options: Any) -> StoredRoot:
    """The value as pages in memory. The options are those of `capture`."""
    scratch = Scratch()
    return StoredRoot(PageReader(scratch), draft_id(capture([value], **options).draft, scratch.add), FULL_TRUST)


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


class Scratch:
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
