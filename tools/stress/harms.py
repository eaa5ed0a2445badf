"""More ways to damage a store than `tests.damage` has: a local store's headers and chains, and a bucket's packs."""

from typing import Any

from pagestore import Store
from pagestore.backends.local.slabs import NUMBER_BYTES
from pagestore.backends.local.table import LARGE, PAGE, SLAB
from pagestore.pages.form import Recipe, pack_form
from pagestore.pages.page import Page
from pagestore.store import backend_of


def corrupt_header(store: Store, page_id: str) -> None:
    key = bytes.fromhex(page_id)
    with backend_of(store)._database.write() as table:
        place = bytes(table.get(PAGE + key))
        name = SLAB + place[:NUMBER_BYTES]
        for holder in (name, LARGE + key):
            if (value := table.get(holder)) is not None:
                entry = bytearray(value)
                slot = int.from_bytes(place[NUMBER_BYTES:], "little")
                start = int.from_bytes(entry[4 + 4 * slot : 8 + 4 * slot], "little") if holder == name else 0
                entry[start + 12] ^= 1
                table.put(holder, bytes(entry))


def close_cycle(store: Store, page_id: str) -> None:
    """Base the lowest delta under this one on this one. Every header stays sound, and every page is there."""
    lowest = top = bytes.fromhex(page_id)
    with backend_of(store).view() as table:
        while table.header(base := table.header(lowest).bases[0]).bases:
            lowest = base
        bases = (top, *table.header(lowest).bases[1:])
    _rewrite_header(store, lowest, bases=bases)


def lower_rank(store: Store, page_id: str) -> None:
    """Give a delta the least rank, whatever its bases have. No bytes are lost."""
    _rewrite_header(store, bytes.fromhex(page_id), rank=1)


def _rewrite_header(store: Store, page_id: bytes, **fields: Any) -> None:
    with backend_of(store)._database.write() as table:
        header = table.header(page_id)._replace(**fields)
        payload = bytes(table.form(page_id)[header.header_bytes :])
        page = Page(bytes(header.body_bytes), header.links, header.domain)
        recipe = Recipe(*(getattr(header, field) for field in Recipe._fields))
        table.put_forms({page_id: pack_form(page_id, page, recipe, [payload])})


def delete_pack(objects: dict[str, bytes], key: str) -> None:
    del objects[key]


def cut_pack(objects: dict[str, bytes], key: str) -> None:
    objects[key] = objects[key][: len(objects[key]) // 2]


def corrupt_pack(objects: dict[str, bytes], key: str) -> None:
    body = bytearray(objects[key])
    body[len(body) // 3] ^= 0xFF
    objects[key] = bytes(body)


PACK_HARMS = (delete_pack, cut_pack, corrupt_pack)
