"""The keys and the records of a store on a blob store. Every record is a MessagePack array, decoded strictly."""

import os
import re
from typing import Annotated, TypeAlias, TypeVar
from urllib.parse import quote, unquote, unquote_to_bytes

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from pagestore.errors import FormatError
from pagestore.pages.form import Header, parse_header
from pagestore.pages.page import ID_BYTES, Buffer

FORMAT_KEY, EPOCH_KEY, UPKEEP_KEY, HEADS, PACKS = "format", "epoch", "upkeep", "heads/", "packs/"
ROSTER_KEY = "roster"  # only in a shared folder
MAX_PART_BYTES = 1 << 30
SLOT_BITS = 12

_DIGEST_BYTES = 16
_READABLE_CHARACTERS = 120  # With the digest, within the 255 bytes that MinIO allows between slashes.
_LONGEST_NAME_BYTES = 256
_FAMILY = r"[0-9]{10}-[0-9a-f]{16}"
_PACK_KEY = re.compile(rf"{PACKS}({_FAMILY}-[0-9]+)\.pack")
_HEAD_KEY = re.compile(rf"{HEADS}(?!\._)([A-Za-z0-9_.~=-]{{0,{_READABLE_CHARACTERS}}})\.[0-9a-f]{{32}}\.head")

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]  # MessagePack then has room for the next one.
Size: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_PART_BYTES)]
Id: TypeAlias = Annotated[bytes, Meta(min_length=ID_BYTES, max_length=ID_BYTES)]
Family: TypeAlias = Annotated[str, Meta(pattern=rf"^{_FAMILY}\Z")]
Door: TypeAlias = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
PackName: TypeAlias = Annotated[str, Meta(pattern=rf"^{_FAMILY}-[0-9]+\Z")]


class _Record(Struct, array_like=True, frozen=True, forbid_unknown_fields=True, gc=False):
    pass


Record = TypeVar("Record", bound=_Record)


class PackRange(_Record, frozen=True):
    """A range of a pack."""

    pack: PackName
    offset: Count
    length: Size

    @property
    def end(self) -> int:
        return self.offset + self.length


class Ref(_Record, frozen=True):
    """Where a tier or a block lies, as a zstd frame of `size` bytes of content."""

    extent: PackRange
    size: Size
    digest: bytes


class IndexEntry(_Record, frozen=True):
    """One stored form of a page."""

    id: Id
    form: bytes  # the whole form or, if there is an extent, a copy of its header
    extent: PackRange | None = None
    edition: Count = 0  # above that of the damaged form that this one replaces

    @property
    def header(self) -> Header:
        return parse_header(self.id, self.form, self.stored_bytes)

    @property
    def stored_bytes(self) -> int:
        return self.extent.length if self.extent else len(self.form)

    @property
    def index_bytes(self) -> int:
        """About what the entry takes in a block."""
        return len(self.form) + (80 if self.extent else 40)


class IndexBlock(_Record, frozen=True):
    """Entries that were written at about the same time. It is never rewritten by a commit."""

    entries: Annotated[tuple[IndexEntry, ...], Meta(max_length=1 << SLOT_BITS)]


class TierRecord(_Record, frozen=True):
    """A part of a head's index, with the manifest of the packs that this part needs."""

    packs: tuple[PackName, ...]
    blocks: tuple[Ref, ...]
    prefixes: bytes  # sorted uint64: the first 8 bytes of the id of each entry that the tier has in a block
    places: bytes  # uint32, one for each prefix: the block's number, then SLOT_BITS for the entry's
    loose: tuple[IndexEntry, ...]  # entries too few to fill a block


class PackSet(_Record, frozen=True):
    """The packs that some tiers lie in or list, and all packs of some families."""

    tiers: tuple[Ref, ...] = ()
    families: tuple[Family, ...] = ()


class Pin(_Record, frozen=True):
    """What a commit under way needs: the packs that it uploads, and the tiers whose pages it relies on."""

    family: Family
    tiers: tuple[Ref, ...]


class HeadRecord(_Record, frozen=True):
    """A head as it is stored. docs/blob-stores.md explains `pending`, `stamp` and `held`."""

    name: str
    nonce: bytes = b""  # so that no two versions have one ETag
    revision: Count = 0
    commits: tuple[bytes, ...] = ()  # the ids of the commits that made the last few revisions, oldest first
    value: bytes | None = None
    roots: tuple[Id, ...] = ()
    tiers: tuple[Ref, ...] = ()
    generation: Count = 0  # raised whenever an id that the tiers had may have come to mean another form, or none
    damaged: tuple[Id, ...] = ()
    pending: tuple[Pin, ...] = ()
    stamp: Count = 0
    held: PackSet = PackSet()
    released: tuple[Ref, ...] = ()  # the tiers that a delete let go of; only for the collector's report
    # These pace automatic collection. Format 1 lacks them, so that release can neither change nor collect this head.
    commits_since_stamp: Count = 0
    bytes_since_stamp: Count = 0


class EpochRecord(_Record, frozen=True):
    epoch: Count
    nonce: bytes
    waiting_for: str | None = None  # the head whose writer keeps beating a collector


class UpkeepRecord(_Record, frozen=True):
    """What writers know of the last automatic collection."""

    cost: Count  # in small commits
    begun: Count  # the epoch that it set out to reach
    nonce: bytes


class RosterRecord(_Record, frozen=True):
    """The heads of a shared folder. Each is a member, or has a file in the open door or in one that is closing."""

    epoch: Count  # the highest of any collector that has opened a door
    door: Door | None
    closing: tuple[Door, ...]
    members: tuple[str, ...]  # keys


def digest(data: Buffer) -> bytes:
    return blake3(data).digest(_DIGEST_BYTES)


def nonce() -> bytes:
    return os.urandom(8)


def seal(key: str, record: _Record) -> bytes:
    """The record's bytes, behind a checksum that covers its key too."""
    body = msgspec.msgpack.encode(record)
    return digest(key.encode() + body) + body


def is_sealed(key: str, stored: bytes) -> bool:
    return digest(key.encode() + stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]


def unseal(location: str, key: str, stored: bytes, kind: type[Record]) -> Record:
    if not is_sealed(key, stored):
        raise FormatError(f"{location}/{key} fails its checksum; restore it from a copy")
    return decode(f"{location}/{key}", stored[_DIGEST_BYTES:], kind)


def decode(what: str, body: bytes, kind: type[Record]) -> Record:
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{what} is not in a format that this release reads ({error}); upgrade pagestore") from None


def head_key_start(name_prefix: str) -> str:
    return HEADS + quote(name_prefix, safe="").replace("%", "=")[:_READABLE_CHARACTERS]


def head_key(name: str) -> str:
    return f"{head_key_start(name)}.{digest(name.encode()).hex()}.head"


def head_name(key: str, remains: bytes) -> str:
    """The name of a head whose record cannot be read. A long one, which its key cuts short, is sought in the record."""
    start = unquote_to_bytes(key.removeprefix(HEADS).rsplit(".", 2)[0].replace("=", "%"))
    at = max(remains.find(start[:-2]), 0)
    for name in (start, *(remains[at:end] for end in range(at, at + _LONGEST_NAME_BYTES))):
        if head_key(text := name.decode(errors="replace")) == key:
            return text
    return start.decode(errors="replace")


def is_head_key(key: str) -> bool:
    """Other programs make files that are named after ours, as macOS does with "._" in front."""
    if not (match := _HEAD_KEY.fullmatch(key)):
        return False
    return len(match[1]) == _READABLE_CHARACTERS or head_key(unquote(match[1].replace("=", "%"))) == key


def new_family(epoch: int) -> str:
    """The start of the names of the packs that one writer uploads for one purpose."""
    return f"{epoch:010}-{nonce().hex()}"


def pack_key(pack: str) -> str:
    return f"{PACKS}{pack}.pack"


def pack_of(key: str) -> str | None:
    """The name of the pack, or None if the key is not of our making."""
    match = _PACK_KEY.fullmatch(key)
    return match[1] if match else None


def family_of(pack: str) -> str:
    return pack.rpartition("-")[0]


def epoch_of(pack: str) -> int:
    return int(pack.partition("-")[0])
