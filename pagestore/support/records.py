"""MessagePack records, decoded strictly against a schema."""

from typing import Any, TypeVar

import msgspec

from pagestore.errors import FormatError

Parsed = TypeVar("Parsed")


class Record(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """The base of everything that pagestore stores as MessagePack."""


pack = msgspec.msgpack.encode
_decoders: dict[object, msgspec.msgpack.Decoder[Any]] = {}


def unpack(data: bytes | memoryview, schema: type[Parsed] | Any) -> Parsed | Any:
    decoder = _decoders.get(schema) or _decoders.setdefault(schema, msgspec.msgpack.Decoder(schema))
    try:
        return decoder.decode(data)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise FormatError(f"stored data is not in a form that this release reads ({error})") from None
