import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagestore import CorruptPageError, DamageError
from pagestore.backends.local.memory import MemoryDatabase
from pagestore.pages.chains import Base, dictionary_form, patch_form, whole_form
from pagestore.pages.form import parse_header
from pagestore.pages.overlay import Overlay
from pagestore.pages.page import Page, page_id
from pagestore.pages.reader import PageReader


def reader_of(forms):
    return PageReader(Overlay(forms, MemoryDatabase().read()))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    width=st.sampled_from([1, 2, 4, 8]),
    size=st.integers(0, 40_000),
    growth=st.integers(-300, 300),
    edits=st.lists(st.tuples(st.integers(0, 40_000), st.integers(1, 900)), max_size=6),
    noisy_bytes=st.integers(0, 8),
)
def test_every_codec_gives_the_page_back(width, size, growth, edits, noisy_bytes):
    rng = np.random.default_rng(size)
    old = (rng.integers(0, 256, size, np.uint8) * (np.arange(size) % width < noisy_bytes)).tobytes()
    new = bytearray((old + rng.bytes(300))[: max(size + growth, 0)])
    for start, length in edits:
        new[start : start + length] = rng.bytes(len(new[start : start + length]))
    page = Page(bytes(new), (b"\1" * 32,))
    old_id, new_id = page_id(old), page_id(*page)
    old_form = whole_form(old_id, Page(old), width)
    base = Base(old_id, parse_header(old_id, old_form), old)
    forms = [
        whole_form(new_id, page, width),
        patch_form(new_id, page, width, base, 1),
        dictionary_form(new_id, page, width, [base], 1),
        dictionary_form(new_id, page, width, [base, base], 1),
    ]
    for form in filter(None, forms):
        reader, out = reader_of({old_id: old_form, new_id: form}), np.empty(len(new), np.uint8)
        assert reader.read(new_id) == page
        reader.read(new_id, out)
        assert out.tobytes() == new


def test_no_flipped_bit_goes_unnoticed():
    page = Page(np.linspace(0, 1, 1100).tobytes(), (b"\1" * 32,))
    wanted = page_id(*page)
    form = whole_form(wanted, page, 8)
    for at in [*range(80), *range(80, len(form), 41)]:
        flipped = form[:at] + bytes([form[at] ^ 4]) + form[at + 1 :]
        with pytest.raises(CorruptPageError):
            reader_of({wanted: flipped}).read(wanted)


def test_a_cycle_of_deltas_is_damage_and_not_a_hang():
    first = np.random.default_rng(0).bytes(4000)
    pages = {page_id(body): Page(body) for body in (first, first[:-1] + b"!")}
    bases = [Base(key, parse_header(key, whole_form(key, page)), page.body) for key, page in pages.items()]
    forms = {one.id: patch_form(one.id, pages[one.id], 8, other, 1) for one, other in (bases, bases[::-1])}
    with pytest.raises(DamageError, match="lead back"):
        reader_of(forms).read(bases[0].id)
