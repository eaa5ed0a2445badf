"""Chooses the smallest form of a page of numbers, for `compression="small"`.

A predicted form's bases are the versions just before it. Each may have one base more than the last, and the chain ends
when it has used up its rank. The next version is then predicted from its neighbours alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import TypeAlias

import numpy as np

from pagestore.pages.chains import Base, encode_whole, first_size, form_without_bases, whole_form
from pagestore.pages.codecs import CODECS, PREDICTED, predicted
from pagestore.pages.codecs.patch import words
from pagestore.pages.codecs.planning import choose_plan
from pagestore.pages.form import MAX_RANK, Header, Recipe, least_rank, pack_form, parse_header
from pagestore.pages.page import Buffer, Page, PageId, octets

_Encoder: TypeAlias = Callable[[Buffer, int], tuple[int, list[Buffer]]]  # gives a codec and its payload

_LEAST_BYTES = 1024
_SAMPLE_PIECES, _PIECE_BYTES = 4, 4096
_SCATTERED_NUMBERS, _LEAST_REPEATS, _LARGE_PRIME = 2048, 8, 1_000_003
_CLEAR_LEAD = 1.1  # A codec whose sample is this many times the best size is not tried on the whole page.


def versions(page_id: PageId, header: Header) -> tuple[PageId, ...]:
    """A page and its versions just before, newest first: all that the next version may be predicted from."""
    return (page_id, *(header.bases if header.codec == PREDICTED else ()))[: predicted.MOST_BASES]


def can_predict_from(previous: Header) -> bool:
    return least_rank(PREDICTED, [previous.rank]) <= MAX_RANK


def smallest_form(page_id: PageId, page: Page, width: int, strides: tuple[int, int], earlier: Sequence[Base]) -> bytes:
    """A form predicted from neighbours `strides` away and from `earlier` versions, or another if that is smaller."""
    size = len(page.body)
    if not width or size % width or not _LEAST_BYTES <= size <= predicted.MOST_BYTES:
        return whole_form(page_id, page, width)
    bases = list(takewhile(lambda base: len(base.body) == size and can_predict_from(base.header), earlier))
    numbers, *past = (words(octets(body), width) for body in (page.body, *(base.body for base in bases)))
    plan = choose_plan(numbers, past, strides)
    del bases[plan.bases :]
    choices = []
    if bases or any(plan.orders):
        choices.append((PREDICTED, predicted.encode(numbers, past[: plan.bases], plan)))
    # Prediction beat the other codecs when this chain began. They are tried again only if it is now hardly smaller.
    if len(bases) < 2 or _size(choices[0]) * _CLEAR_LEAD > first_size(bases[0].header):
        choices += _unpredicted(page.body, width, _size(choices[0]) if choices else size)
    codec, payload = min(choices, key=_size)
    if codec != PREDICTED or not bases:
        return form_without_bases(page_id, page, width, codec, payload)
    rank = least_rank(PREDICTED, [base.header.rank for base in bases])
    recipe = Recipe(PREDICTED, width, tuple(base.id for base in bases), rank, budget=bases[0].header.budget)
    return pack_form(page_id, page, recipe, payload)


def encode_again(page_id: PageId, page: Page, old_form: Buffer, earlier: Sequence[Base] = ()) -> bytes:
    """A form for a page that cannot keep its bases. One that was predicted still is, from `earlier` alone."""
    header = parse_header(page_id, old_form)
    if header.codec != PREDICTED:
        return whole_form(page_id, page, header.width)
    strides = predicted.strides_of(old_form[header.header_bytes :], header.width)
    return smallest_form(page_id, page, header.width, strides, earlier)


def _unpredicted(body: Buffer, width: int, size_to_beat: int) -> list[tuple[int, list[Buffer]]]:
    """The codecs and payloads that store the body as it is, and of which a sample shows that they may be the best."""
    encoders: list[_Encoder] = [encode_whole]
    for number, codec in CODECS.items():
        if codec.encode and len(body) <= codec.most_bytes:
            encoders.append(partial(_encode_with, number, codec.encode))
    if len(body) > 2 * _SAMPLE_PIECES * _PIECE_BYTES:
        apart = len(body) // _SAMPLE_PIECES // width * width
        sample = b"".join([body[at * apart :][:_PIECE_BYTES] for at in range(_SAMPLE_PIECES)])
        guesses = {encode: _size(encode(sample, width)) * len(body) / len(sample) for encode in encoders}
        best = min(size_to_beat, *guesses.values())
        encoders = [encode for encode in encoders if guesses[encode] <= best * _CLEAR_LEAD]
        if _repeats_itself(body):
            encoders.append(_encode_zstd)
    return [encode(body, width) for encode in encoders]


def _repeats_itself(body: Buffer) -> bool:
    """Whether values recur far apart, as they do in a symmetric field. A sample of a few pieces would not show that."""
    numbers = words(octets(body), 8)
    scattered = np.arange(_SCATTERED_NUMBERS, dtype=np.int64) ** 3 % _LARGE_PRIME  # so as to follow no period
    sample = np.sort(numbers[np.unique(scattered % len(numbers))])
    return bool(np.count_nonzero(sample[1:] == sample[:-1]) >= _LEAST_REPEATS)


def _encode_zstd(body: Buffer, width: int) -> tuple[int, list[Buffer]]:
    return encode_whole(body, 0)


def _encode_with(
    codec: int, encode: Callable[[Buffer, int], list[Buffer]], body: Buffer, width: int
) -> tuple[int, list[Buffer]]:
    return codec, encode(body, width)


def _size(choice: tuple[int, list[Buffer]]) -> int:
    return sum(map(len, choice[1]))
