"""A state's pages, without a store."""

from pagestore.pages.page import Page, page_id
from pagestore.trees.writer import draft_id
from pagestore.values.write.capture import capture


def pages_of(state, **options):
    """By id, with the root last."""
    pages = {}

    def keep(page):
        pages[page_id(*page)] = Page(bytes(page.body), page.links)
        return page_id(*page)

    draft_id(capture([state], **options).draft, keep)
    return pages
