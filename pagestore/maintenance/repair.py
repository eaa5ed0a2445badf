"""Stores bad pages again, from another store or a packed file."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from pagestore.errors import ConflictError, DamageError
from pagestore.maintenance.survey import DamageSurvey, Surveyor
from pagestore.pages.backend import Backend, FormSource, Head, RetryError, retrying
from pagestore.pages.chains import whole_form
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader

# Where all heads share their pages, these are stored under a head that never exists, and no writer is disturbed.
_NO_RUN = "repair/pages"


def mend(surveyor: Surveyor, survey: DamageSurvey, other: FormSource | None, repaired: set[PageId]) -> DamageSurvey:
    """Store what can be had, add it to `repaired`, and return the survey of what is still bad.

    It goes in rounds, because a lost page hides its children, and a bad base hides faults in its deltas.
    """
    done: set[PageId] = set()
    while survey.bad and (stored := _store_again(surveyor.backend, survey, other, done)):
        done |= stored
        survey = surveyor.survey(surveyor.reread(survey.heads))
    repaired |= done - survey.bad.keys()
    return survey


def _store_again(backend: Backend, survey: DamageSurvey, other: FormSource | None, done: set[PageId]) -> set[PageId]:
    def attempt() -> set[PageId]:
        head: Head = backend.head(_NO_RUN if backend.shares_pages() else survey.heads[0].name)
        stored = set()
        with closing(backend.begin(head)) as transaction:
            for page_id, form in _whole_forms(survey, other, done):
                transaction.put(page_id, form)
                stored.add(page_id)
            try:
                if stored:
                    transaction.commit(head.value, head.roots)
            except ConflictError:
                raise RetryError(f"{head.name!r} keeps changing; stop its writer and repair again") from None
        return stored

    # A backend replaces only a form that it knows to be bad.
    backend.record_damage(survey.heads[0], survey.causes)
    return retrying(attempt)


def _whole_forms(survey: DamageSurvey, other: FormSource | None, done: set[PageId]) -> Iterator[tuple[PageId, bytes]]:
    """The bad pages that can be had and, for a base that cannot, the deltas on it, which then no longer need it."""
    others = [] if other is None else [PageReader(other)]
    level, seen = survey.causes, set(done)
    while level := [page_id for page_id in dict.fromkeys(level) if page_id not in seen]:
        seen.update(level)
        if other is not None:
            other.prefetch([page_id for page_id in level if page_id in survey.bad])
        unavailable = []
        for page_id in level:
            if form := _whole_form(page_id, others if page_id in survey.bad else [survey.reader]):
                yield page_id, form
            else:
                unavailable.append(page_id)
        level = [delta for base in unavailable for delta in survey.deltas.get(base, ())]


def _whole_form(page_id: PageId, readers: Sequence[PageReader]) -> bytes | None:
    for reader in readers:
        with suppress(DamageError):
            return whole_form(page_id, reader.read(page_id), reader.header(page_id).width)
    return None
