"""Heads in a local table.

LMDB has no checksums, so a flipped bit can hide a key. Each head's name is therefore entered in a register as well,
and a head that is in the register but cannot be found is damage, never a run that does not exist.
"""

from typing import Literal

import msgspec
from blake3 import blake3

from pagestore.backends.flips import with_one_bit_mended
from pagestore.backends.local.table import HEAD, REGISTER, KeyValueTable
from pagestore.errors import FormatError
from pagestore.pages.backend import FORMAT_VERSION, DamagedHeadError, Head, OnFault, reraise, unused_revision
from pagestore.pages.page import Buffer

_CHECKSUM_BYTES = 16


class _StoredHead(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    revision: int
    value: bytes | None
    roots: tuple[bytes, ...]
    # Format 1 lacks this field. So a process of that release, if it has the store open, can neither change a newer
    # head nor collect beside one.
    format: Literal[1, 2] = 1


_decoder = msgspec.msgpack.Decoder(_StoredHead)


def read_head(table: KeyValueTable, name: str) -> Head:
    key = name.encode()
    stored = table.get(HEAD + key)
    if stored is not None:
        return unpack_head(key, stored, table.sweeps())
    if table.has(REGISTER + key):
        raise _lost(key)
    return Head(name)


def read_heads(table: KeyValueTable, prefix: str = "", on_fault: OnFault = reraise) -> list[Head]:
    """Those under `prefix` that exist."""
    start, sweeps, heads, faults = prefix.encode(), table.sweeps(), [], []
    unseen = {key[len(REGISTER) :] for key in table.keys(REGISTER + start)}
    for rest, stored in table.scan(HEAD + start):
        unseen.discard(start + rest)
        try:
            heads.append(unpack_head(start + rest, stored, sweeps))
        except DamagedHeadError as fault:
            faults.append(fault)
    # A lost head's record under a damaged key is one fault, not two.
    for damaged in faults:
        if not any(_is_sound(key, damaged.remains) for key in unseen):
            on_fault(damaged)
    for key in sorted(unseen):
        on_fault(_lost(key))
    return [head for head in heads if head.value is not None]


def write_head(table: KeyValueTable, head: Head) -> None:
    key = head.name.encode()
    table.put(HEAD + key, pack_head(head))
    if not table.has(REGISTER + key):
        table.put(REGISTER + key, b"")


def sound_record(table: KeyValueTable, fault: DamagedHeadError) -> bytes | None:
    """The head's record, if it has only one flipped bit, or lies under a key that is itself damaged."""
    if fault.remains:
        return with_one_bit_mended(fault.remains, lambda stored: _is_sound(fault.key, stored))
    others = (bytes(stored) for key, stored in table.scan(b"") if len(key) == len(HEAD + fault.key))
    return next((stored for stored in others if _is_sound(fault.key, stored)), None)


def clear_head(table: KeyValueTable, fault: DamagedHeadError) -> None:
    """Put the head's sound record in its place if there is one, and otherwise delete the head."""
    faults: list[DamagedHeadError] = []
    read_heads(table, "", faults.append)
    if not any(other.key == fault.key for other in faults):
        return
    record = sound_record(table, fault)
    keys = HEAD + fault.key, REGISTER + fault.key
    table.purge(lambda key, stored: key in keys or (len(key) == len(keys[0]) and stored == record))
    if record is not None:
        write_head(table, unpack_head(fault.key, record))
    elif fault.name.encode() == fault.key:
        write_head(table, Head(fault.name, revision=unused_revision()))


def pack_head(head: Head) -> bytes:
    record = msgspec.msgpack.encode((head.revision, head.value, head.roots, FORMAT_VERSION))
    return _checksum(head.name.encode(), record) + record


def unpack_head(key: bytes, stored: Buffer, sweeps: int = 0) -> Head:
    stored = bytes(stored)
    if not _is_sound(key, stored):
        raise DamagedHeadError(key.decode(errors="replace"), "fails its checksum", key, stored or b"\0")
    try:
        record = _decoder.decode(stored[_CHECKSUM_BYTES:])
        return Head(key.decode(), record.value, record.roots, record.revision, sweeps)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise FormatError(f"the head {key!r} is not in a form that this release reads ({error})") from None


def _lost(key: bytes) -> DamagedHeadError:
    return DamagedHeadError(key.decode(errors="replace"), "is registered but cannot be found", key, b"")


def _is_sound(key: bytes, stored: bytes) -> bool:
    return _checksum(key, stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]


def _checksum(key: bytes, record: bytes) -> bytes:
    return blake3(key + b"\0" + record).digest(_CHECKSUM_BYTES)
