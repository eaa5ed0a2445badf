"""The page that is a checkpoint, and the page of what it inherits: its environment and its archives."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from pagestore.errors import FormatError
from pagestore.history.environment import Environment
from pagestore.history.segments import Position
from pagestore.pages.page import ID_BYTES, Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.support.records import Record, pack, unpack


class _ManifestBody(Record):
    step: int
    time: float | None
    parent: bytes
    journal: Position
    decisions: Position
    has_meta: bool
    has_context: bool
    migrated_from: list[Environment | None]
    # A checkpoint that needs none of the rest leaves it out.
    surroundings: Literal["", "apart", "joint"] = ""
    corrected_note: bytes = b""


_ContextBody = tuple[Environment | None, list[tuple[str, bool]]]


class Manifest(NamedTuple):
    """The page whose id is a checkpoint's id.

    It holds no run name and no wall-clock time, so equal histories have equal ids in every store.
    """

    state: PageId
    meta: PageId  # this and the next two are empty where there is none
    context: PageId
    parent: PageId  # an id, not a link: a checkpoint does not keep its ancestors alive
    step: int
    time: float | None
    journal: Position
    decisions: Position
    migrated_from: list[Environment | None]  # one item if this checkpoint is a migration
    surroundings: PageId = b""
    is_joint: bool = False  # whether the surroundings hold the state too, because the two share objects
    corrected: PageId = b""  # the checkpoint of the same step that this one replaced, which it keeps alive
    corrected_note: bytes = b""  # that one's note in the log of checkpoints

    def page(self) -> Page:
        body: list[object] = [
            self.step,
            self.time,
            self.parent,
            self.journal,
            self.decisions,
            bool(self.meta),
            bool(self.context),
        ]
        body.append(self.migrated_from)
        if self.surroundings or self.corrected:
            body += ("joint" if self.is_joint else "apart" if self.surroundings else ""), self.corrected_note
        links = self.state, self.meta, self.context, self.surroundings, self.corrected
        return Page(pack(body), tuple(filter(None, links)))

    @classmethod
    def read(cls, reader: PageReader, page_id: PageId) -> Self:
        stored, links, _ = reader.read(page_id)
        body: _ManifestBody = unpack(stored, _ManifestBody)
        present = True, body.has_meta, body.has_context, bool(body.surroundings), bool(body.corrected_note)
        if len(links) != sum(present) or len(body.corrected_note) not in (0, ID_BYTES + 1):
            raise FormatError(f"page {page_id.hex()} is not a checkpoint")
        remaining = iter(links)
        state, meta, context, surroundings, corrected = (next(remaining) if has else b"" for has in present)
        place = body.parent, body.step, body.time, body.journal, body.decisions, body.migrated_from
        return cls(
            state, meta, context, *place, surroundings, body.surroundings == "joint", corrected, body.corrected_note
        )


class ArchiveRoot(NamedTuple):
    page: PageId
    is_value: bool  # or else pages that an engine wrote


@dataclass(frozen=True)
class CommitContext:
    """What a checkpoint inherits from the commits before it, unless its own commit changes that."""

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
