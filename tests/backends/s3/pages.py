"""Commits and reads at the level of the backend contract. A head's roots are simply its content."""

import random

from pagestore.pages.backend import no_progress
from pagestore.pages.chains import Base, patch_form, whole_form
from pagestore.pages.form import parse_header
from pagestore.pages.graph import Walk
from pagestore.pages.page import Page, page_id
from pagestore.pages.reader import PageReader


def noise(seed, size=2048):
    return random.Random(seed).randbytes(size)


def changed(body, seed):
    at = seed * 8 % (len(body) - 8)
    return body[:at] + noise(seed, 8) + body[at + 8 :]


def whole(body, links=()):
    """The id and the form."""
    wanted = page_id(body, links)
    return wanted, whole_form(wanted, Page(body, tuple(links)))


def delta(body, base_body, base_form=None):
    base_id, whole_base = whole(base_body)
    base = Base(base_id, parse_header(base_id, base_form or whole_base), base_body)
    return page_id(body), patch_form(page_id(body), Page(body), 8, base, base.header.age + 1)


def commit(backend, head, *forms, keep=True):
    """Add the pages to the head's roots, or with `keep=False` replace those."""
    head = backend.head(head) if isinstance(head, str) else head
    transaction = backend.begin(head)
    try:
        for form in forms:
            transaction.put(*form)
        return transaction.commit(b"value", [*(head.roots if keep else ()), *(wanted for wanted, _ in forms)])
    finally:
        transaction.close()


def retain(backend, name, roots):
    """Keep only these roots, or with None delete the head."""
    return backend.begin(backend.head(name)).commit(None if roots is None else b"value", roots or ())


def fork(backend, source, name):
    transaction = backend.begin(backend.head(name))
    transaction.adopt(source)
    marker = whole(name.encode())
    transaction.put(*marker)
    return transaction.commit(b"fork", [*source.roots, marker[0]])


def collect(backend, *, dry_run=False, compact=False):
    return backend.collect(dry_run=dry_run, compact=compact, progress=no_progress)


def restore(backend, name):
    """Read, past every cache and checked against their ids, all pages that the head reaches. Return the roots'."""
    head = backend.head(name)
    source = backend.source(head, cached=False)
    walk = Walk(source)
    walk.add(head.roots)
    ids = list(walk.linked)
    source.prefetch(ids)
    reader = PageReader(source)
    bodies = {wanted: bytes(reader.read(wanted).body) for wanted in ids}
    return [bodies[root] for root in head.roots]
