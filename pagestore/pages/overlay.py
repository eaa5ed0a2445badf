"""Forms that are not stored yet, shown in front of those that are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from pagestore.pages.backend import FormSource, FormView
from pagestore.pages.form import Header, parse_header
from pagestore.pages.page import Buffer, PageId


class Overlay:
    """Shows new forms in front of an open view. It is a `FormSource` too, for as long as that view is open."""

    def __init__(self, forms: Mapping[PageId, bytes], under: FormView) -> None:
        self.forms = forms
        self.under = under

    def form(self, page_id: PageId) -> Buffer | None:
        return self.new_form(page_id) or self.under.form(page_id)

    def header(self, page_id: PageId) -> Header | None:
        form = self.new_form(page_id)
        return self.under.header(page_id) if form is None else parse_header(page_id, form)

    def view(self) -> AbstractContextManager[FormView]:
        return nullcontext(self)

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        """An open view fetches as it goes."""

    def new_form(self, page_id: PageId) -> bytes | None:
        return self.forms.get(page_id)


class OverlaidSource:
    """Shows new forms in front of a source. Each of its views opens a view of that source."""

    def __init__(self, forms: Mapping[PageId, bytes], under: FormSource) -> None:
        self.forms = forms
        self.under = under

    @contextmanager
    def view(self) -> Iterator[FormView]:
        with self.under.view() as view:
            yield Overlay(self.forms, view)

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        self.under.prefetch([page_id for page_id in page_ids if page_id not in self.forms])
