"""The page that is a checkpoint, and the page of what it inherits: its environment and its archives."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from pagestore.errors import FormatError
from pagestore.history.environment import Environment
from pagestore.history.segments import Position
from pagestore.pages.page import Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.records import pack, unpack

_ManifestBody = tuple[int, float | None, bytes, Position, Position, bool, bool, list[Environment | None]]
_ContextBody = tuple[Environment | None, list[tuple[str, bool]]]


class Manifest(NamedTuple):
    """It holds no run name and no wall-clock time, so equal histories have equal ids in every store."""

    state: PageId
    meta: PageId  # this and the next two are empty where there is none
    context: PageId
    parent: PageId  # an id, not a link: a checkpoint does not keep its ancestors alive
    step: int
    time: float | None
    journal: Position
    decisions: Position
    migrated_from: list[Environment | None]  # one item if this checkpoint is a migration

    def page(self) -> Page:
        flags = bool(self.meta), bool(self.context)
        body = pack((self.step, self.time, self.parent, self.journal, self.decisions, *flags, self.migrated_from))
        return Page(body, tuple(filter(None, (self.state, self.meta, self.context))))

    @classmethod
    def read(cls, reader: PageReader, page_id: PageId) -> Self:
        body, links, _ = reader.read(page_id)
        step, time, parent, journal, decisions, has_meta, has_context, migrated_from = unpack(body, _ManifestBody)
        if len(links) != 1 + has_meta + has_context:
            raise FormatError(f"page {page_id.hex()} is not a checkpoint")
        meta, context = links[1] if has_meta else b"", links[-1] if has_context else b""
        return cls(links[0], meta, context, parent, step, time, journal, decisions, migrated_from)


class ArchiveRoot(NamedTuple):
    page: PageId
    is_value: bool  # or else pages that an engine wrote


@dataclass(frozen=True)
class Context:
    environment: Environment | None = None
    archives: dict[str, ArchiveRoot] = field(default_factory=dict)

    def page(self) -> Page:
        archives = sorted(self.archives.items())
        body = pack((self.environment, [(name, root.is_value) for name, root in archives]))
        return Page(body, tuple(root.page for _, root in archives))

    @classmethod
    def read(cls, reader: PageReader, page_id: PageId) -> Self:
        if not page_id:
            return cls()
        body, links, _ = reader.read(page_id)
        environment, archives = unpack(body, _ContextBody)
        if len(links) != len(archives):
            raise FormatError(f"page {page_id.hex()} is not a checkpoint's list of archives")
        pairs = zip(archives, links, strict=True)
        return cls(environment, {name: ArchiveRoot(link, is_value) for (name, is_value), link in pairs})
