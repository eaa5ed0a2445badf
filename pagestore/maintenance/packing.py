"""Packs a run or one checkpoint into a file, and brings such a file into a store."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pagestore.errors import (
    ConflictError,
    CorruptPageError,
    DamageError,
    FormatError,
    MissingPageError,
    NotFoundError,
    ReplayError,
)
from pagestore.history import decisions, journal, outbox
from pagestore.history.branching import part_if_unpacked_again, provenance_of
from pagestore.history.log import Log
from pagestore.history.manifest import Manifest
from pagestore.history.outbox import Acknowledged, read_acknowledged
from pagestore.history.segments import Chain, Segment, in_steps
from pagestore.history.tails import Tails
from pagestore.history.timeline import Origin, Timeline, Witness, state_of
from pagestore.history.view import OUTBOX, RUN, View
from pagestore.maintenance.packed_file import Description, PackedContents, PackedFile, contents_of, write_packed
from pagestore.maintenance.transfer import transfer
from pagestore.maintenance.verify import check_chain
from pagestore.pages.backend import Backend, Progress, retrying, swap
from pagestore.pages.bulk import BulkReader, batches, map_pages
from pagestore.pages.form import MAX_RANK, Header, least_rank, parse_header
from pagestore.pages.graph import Walk, bases_first
from pagestore.pages.page import ID_BYTES, PageId
from pagestore.pages.ranks import breaks_rule
from pagestore.pages.reader import PageReader
from pagestore.pages.smallest import encode_again
from pagestore.support import records
from pagestore.support.names import checked_name
from pagestore.support.user_files import FileName, new_file


@dataclass(frozen=True)
class PackReport:
    """What `Store.pack` wrote, or `Store.unpack` added.

    Attributes:
        run: The run's name in the file or, after `unpack`, in the store.
        checkpoints: How many checkpoints it has.
        step: Its newest step.
        pages: How many pages the file holds.
        file_bytes: The size of the file.
    """

    run: str
    checkpoints: int
    step: int | None
    pages: int
    file_bytes: int


def pack(known: View, file: FileName, step: int | None, *, overwrite: bool, progress: Progress) -> PackReport:
    def write(view: View) -> PackReport:
        timeline = view.timeline.with_policy(None) if step is None else _alone(view, step)
        acknowledged = read_acknowledged(view.backend, view.name, timeline)[1]
        delivered = records.pack(acknowledged) if acknowledged.below or acknowledged.others else None
        walk = Walk(view.reader.source)
        headers = dict(walk.visit(timeline.roots()))
        content = {page_id: headers[page_id] for page_id in reversed(headers) if page_id in walk.linked}
        with new_file(Path(file), overwrite=overwrite) as stream:
            description = Description(view.name, timeline.to_bytes(), delivered)
            write_packed(stream, description, len(content), _forms(BulkReader(view.reader.source), content, progress))
            return PackReport(view.name, timeline.checkpoints.size, timeline.step, len(content), stream.tell())

    return known.read(write)


def unpack(backend: Backend, file: PackedFile, name: str | None, progress: Progress) -> PackReport:
    packed = contents_of(file)
    description = packed.description
    name = checked_name(description.name if name is None else name, "a run")
    taken = ConflictError(f"run {name!r} already exists, and is unchanged; choose another name with --as (name=)")

    def attempt() -> None:
        head = backend.head(RUN + name)
        if head.value is not None:
            raise taken
        with closing(backend.begin(head)) as transaction:
            transfer(packed, transaction, timeline.roots(), progress)
            transaction.commit(timeline.with_policy(None).to_bytes(), timeline.roots())

    if backend.head(RUN + name).value is not None:
        raise taken
    timeline = _checked_timeline(packed, progress)
    try:
        retrying(attempt)
    except ConflictError:
        raise taken from None
    # Only now is the name ours. Should this fail, effects are delivered again, which their contract allows.
    if description.acknowledged is not None:
        swap(backend, backend.head(OUTBOX + name), description.acknowledged)
    retrying(lambda: part_if_unpacked_again(View(backend, backend.head(RUN + name)), description.name))
    return PackReport(name, timeline.checkpoints.size, timeline.step, len(file), file.size)


def _alone(view: View, step: int) -> Timeline:
    """A run that has just this checkpoint, with the decisions and archives that it includes."""
    reader = view.reader
    entry = view.timeline.checkpoint_before(reader, step)
    if entry is None or entry.step != step:
        raise NotFoundError(f"the checkpoint at step {step} of {view.name!r} was pruned and collected")
    manifest = Manifest.read(reader, entry.id)
    alone = view.timeline.branched(reader, Origin(view.name, step))
    own = [
        witness
        for witness in in_steps(alone.witnesses, reader, step, None)
        if (witness.start, Witness.of(witness).context) == (entry.start, manifest.context)
    ]
    alone.checkpoints, alone.witnesses = Log([[entry]]), Log([own[:1]] if own else [])
    alone.journal = Chain(Log(), manifest.journal)
    decided = alone.decisions.log.through(reader, lambda segment: segment.start < manifest.decisions.size)
    alone.decisions = Chain(decided, manifest.decisions)
    alone.key_index = alone.key_index.before(manifest.decisions.size)
    alone.context, alone.contexts, alone.surroundings = manifest.context, Log(), b""
    alone.streams, alone.tails = {}, Tails()
    if view.timeline.is_inherited(entry):  # A new fork must not make its parent's random streams its own.
        alone.provenance = provenance_of(view, alone)
    return alone


def _forms(reader: BulkReader, content: Mapping[PageId, Header], progress: Progress) -> Iterator[tuple[PageId, bytes]]:
    done = 0
    for batch in batches(content, content):
        reader.source.prefetch(batch)
        yield from zip(batch, map_pages(lambda page: _form(reader, page, content), batch, content), strict=True)
        done += len(batch)
        progress("packing", done, len(content))


def _form(reader: BulkReader, page_id: PageId, content: Mapping[PageId, Header]) -> bytes:
    """The form to pack for a page.

    A delta is encoded anew if its base is not in `content`, or the file would give away states that it leaves out. So
    is one that breaks the rank rule among the headers in `content`, as after a compaction meanwhile.
    """
    form, page = reader.checked_form(page_id)
    header = parse_header(page_id, form)
    ranks = [content[base].rank if base in content else MAX_RANK for base in header.bases]
    fits = not header.bases or (header.rank <= content[page_id].rank and not breaks_rule(header, ranks))
    return form if fits else encode_again(page_id, page, form)


def _checked_timeline(packed: PackedContents, progress: Progress) -> Timeline:
    """Anyone can work out a checksum, so the pages are checked too, even those that the store has already."""
    timeline, reader = Timeline.from_bytes(packed.description.timeline), BulkReader(packed)
    if packed.description.acknowledged is not None:
        records.unpack(packed.description.acknowledged, Acknowledged)
    if timeline.step is None or any(log.levels and not log.levels[0] for log in timeline.logs().values()):
        raise packed.refusal("describes no run")
    try:
        headers, done = dict(Walk(packed).visit(timeline.roots())), 0
        _check_depths(headers)
        for batch in batches(reversed(headers), headers):
            done += len(map_pages(lambda page_id: len(reader.read(page_id).body), batch, headers))
            progress("checking", done, len(headers))
        _check_history(reader, timeline, timeline.step)
    except (ReplayError, FormatError) as error:
        raise packed.refusal(f"is altered: {error}") from None
    except MissingPageError as error:
        raise packed.refusal(f"is incomplete: it lacks the page {error.page_id}") from None
    except DamageError as error:
        raise packed.refusal(f"is altered: the page {error.page_id} is corrupt ({error.cause})") from None
    return timeline


def _check_depths(headers: Mapping[PageId, Header]) -> None:
    """No release packs a chain that is too deep, and checking one could take a very long time."""
    depths: dict[PageId, int] = {}
    for page_id in bases_first(headers, lambda page_id: headers[page_id].bases):
        bases = headers[page_id].bases
        depths[page_id] = least_rank(headers[page_id].codec, [depths[base] for base in bases])
        if depths[page_id] > MAX_RANK:
            raise CorruptPageError(page_id, "its delta chain is too deep")


def _check_history(reader: PageReader, timeline: Timeline, newest: int) -> None:
    """No page id covers the timeline itself, so compare it with the pages that it names."""
    before = None
    for entry in timeline.checkpoints.entries(reader):
        manifest = Manifest.read(reader, entry.id)
        listed = state_of(entry), entry.step, entry.time, entry.start, entry.size, len(entry.note)
        actual = manifest.state, manifest.step, manifest.time, manifest.journal.size, 1, ID_BYTES + 1
        if listed != actual or entry.step > newest or (before is not None and entry.step <= before):
            raise FormatError(f"the checkpoint at step {entry.step} is listed wrongly")
        before = entry.step
    for kind, chain in ((journal.KIND, timeline.journal), (decisions.KIND, timeline.decisions)):
        check_chain(reader, kind, chain, set())
    for entry in timeline.effects.log.entries(reader):
        Segment.read(reader, entry, outbox.KIND)
