"""Archive-retention roots: cold values, and pages in an engine's own format, that checkpoints keep alive by name."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from pagestore.errors import DamageError, MissingPageError, UsageError
from pagestore.pages.chains import whole_form
from pagestore.pages.form import require_same_links
from pagestore.pages.page import Page, PageId, checked_id, parse_id
from pagestore.trees.sink import PageSink

_MAX_DOMAIN_BYTES = 255


@dataclass(frozen=True)
class PageRoot:
    """For `commit.retain`: keep this page and all that it links to, rather than a value."""

    id: str | bytes


class EnginePages:
    """A `StatePageProvider` that also takes pages. They are safe from the collector until its commit ends."""

    def __init__(self, forms: PageSink) -> None:
        self._forms = forms
        self._links: dict[PageId, tuple[PageId, ...]] = {}
        self._whole: set[PageId] = set()

    def get(self, page_id: str | bytes) -> bytes:
        """The page's bytes, checked against its id. Raises `MissingPageError` or `CorruptPageError`."""
        return self._forms.reader.get(page_id)

    def links(self, page_id: str | bytes) -> tuple[str, ...]:
        """The ids that the page links to, in the order that `put` was given them."""
        return self._forms.reader.links(page_id)

    def put(self, domain: str, data: bytes, links: Iterable[str | bytes] = (), *, id: str | bytes | None = None) -> str:
        """Store a page, and return its id, which is BLAKE3 of `domain`, a zero byte and `data`.

        Args:
            domain: Names the engine's format, such as "my-engine/1".
            links: The ids of the pages that this one keeps alive.
            id: The id that the engine has computed, to be checked.

        Raises:
            MissingPageError: A link is not in the store.
            UsageError: `id` does not match, or the page is stored already with other links.
        """
        if not isinstance(domain, str) or not domain.isprintable() or not 0 < len(domain.encode()) <= _MAX_DOMAIN_BYTES:
            raise UsageError(f"a domain is printable text of 1 to {_MAX_DOMAIN_BYTES} bytes, not {domain!r}")
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"a page is bytes, not {type(data).__name__}")
        page = Page(bytes(data), tuple(map(parse_id, links)), domain.encode())
        new_id = checked_id(page)
        if id is not None and parse_id(id) != new_id:
            raise UsageError(f"this page's id under the domain {domain!r} is {new_id.hex()}, not {parse_id(id).hex()}")
        for link in page.links:
            if link not in self._links:
                self._forms.reader.header(link)
        with suppress(DamageError):
            require_same_links(new_id, self._forms.reader.header(new_id), page.links)
        self._forms.transaction.put(new_id, whole_form(new_id, page))
        self._links[new_id] = page.links
        return new_id.hex()


def keep_all_below(pages: EnginePages, root: PageId) -> None:
    """Keep all that `root` reaches until the commit. A stored page may be garbage whose children are gone."""
    level = {root}
    while level := level - pages._whole:
        older = level - pages._links.keys()
        for absent in older - pages._forms.transaction.reuse(older):
            raise MissingPageError(absent, f"the root {root.hex()} needs it")
        pages._links.update((found, pages._forms.reader.header(found).links) for found in older)
        pages._whole |= level
        level = {link for parent in level for link in pages._links[parent]}


class ArchiveParticipant(Protocol):
    """A plugin with cold data of its own."""

    def archive_roots(self, pages: EnginePages) -> Mapping[str, Any]:
        """Asked at each checkpoint for all that it still needs, by name: values, or a `PageRoot` each."""
