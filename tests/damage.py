"""Damages the pages of a local store, as a failing disk would."""

from pagestore.backends.local.table import PAGE
from pagestore.pages.graph import Walk
from pagestore.pages.page import ID_BYTES, parse_id
from pagestore.store import backend_of


def reached_pages(store):
    """The header of each page that a head keeps, by hex id."""
    roots = [root for head in backend_of(store).heads() for root in head.roots]
    return {page_id.hex(): header for page_id, header in Walk(backend_of(store).source()).visit(roots)}


def stored_pages(store):
    with backend_of(store).view() as table:
        return {key[len(PAGE) : len(PAGE) + ID_BYTES].hex() for key in table.keys(PAGE)}


def delete_page(store, page_id):
    with backend_of(store)._database.write() as table:
        assert table.form(parse_id(page_id)) is not None
        table.delete_form(parse_id(page_id))


def corrupt_page(store, page_id):
    """Inverts the second half of the payload, and leaves the header sound."""
    page_id = parse_id(page_id)
    with backend_of(store)._database.write() as table:
        form = bytearray(table.form(page_id))
        start = (table.header(page_id).header_bytes + len(form)) // 2
        form[start:] = form[start:].translate(bytes(range(255, -1, -1)))
        table.put_forms({page_id: bytes(form)})
