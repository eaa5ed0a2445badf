"""The codecs of `compression="small"` are exact, mean the same in every floating-point mode, and refuse bad forms."""

import ctypes
import ctypes.util
import platform
import struct
from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest

from pagestore import CorruptPageError
from pagestore.backends.local.memory import MemoryDatabase
from pagestore.pages.chains import Base, whole_form
from pagestore.pages.codecs import PCO, PREDICTED, differences, pco, predicted
from pagestore.pages.codecs.planning import PredictionPlan
from pagestore.pages.form import Recipe, pack_form, parse_header
from pagestore.pages.overlay import Overlay
from pagestore.pages.page import Page, page_id
from pagestore.pages.reader import PageReader
from pagestore.pages.recent import RecentPages
from pagestore.pages.smallest import smallest_form
from tests.formats.reader.predicted import from_predicted

COUNT = 701


def awkward_versions(width, count=9):
    """Smooth floats of all sizes, among which every kind of special value and random bits come and go."""
    rng, kind = np.random.default_rng(width), f"<f{max(width, 2)}"
    info, sign = np.finfo(kind), 1 << 8 * max(width, 2) - 1
    infinity = int(np.array(np.inf, kind).view(f"<u{max(width, 2)}"))
    special = [0, 1, 77, (1 << info.nmant) - 1, 1 << info.nmant, infinity - 1, infinity, infinity + 1, sign - 1]
    special += [bits | sign for bits in special]
    versions = []
    for age in range(count):
        floats = np.sin(np.arange(COUNT) / 40 + age / 30) * np.exp2(np.linspace(info.minexp, info.maxexp - 1, COUNT))
        floats[:400] = np.sin(np.arange(400) / 40 + age / 30)
        bits = floats.astype(kind).view(f"<u{max(width, 2)}")
        bits[rng.integers(COUNT, size=20)] = np.frombuffer(rng.bytes(20 * bits.itemsize), bits.dtype)
        bits[rng.choice(COUNT, len(special), replace=False)] = np.array(special, bits.dtype)
        versions.append(bits.astype(f"<u{width}"))
    return versions


def plans(width):
    limit = differences.shift_limit(width) if width >= 4 else None
    shifts = [None] if limit is None else [None, -limit, 6 * width, limit]
    spaces = [((0, 0), (0, 0)), ((1, 40), (7, 5)), ((3, 300), (1, 7))]
    return [PredictionPlan(bases, shift, *space) for bases, shift, space in product((0, 1, 8), shifts, spaces)]


def encoded(versions, plan):
    return b"".join(predicted.encode(versions[0], versions[1 : 1 + plan.bases], plan))


def decoded(payload, versions, plan):
    bases = [version.tobytes() for version in versions[1 : 1 + plan.bases]]
    return predicted.decode(memoryview(payload), versions[0].itemsize, versions[0].nbytes, bases, None)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_every_plan_is_exact_and_a_reader_written_from_the_format_page_agrees(width):
    versions = awkward_versions(width)
    body = versions[0].tobytes()
    for plan in plans(width):
        with np.errstate(all="raise"):
            payload = encoded(versions, plan)
            assert decoded(payload, versions, plan) == body, plan
        bases = [version.tobytes() for version in versions[1 : 1 + plan.bases]]
        assert from_predicted(payload, width, len(body), bases) == body, plan


@contextmanager
def floating_point_mode(bits):
    """Set bits of this thread's MXCSR, which is the last word of glibc's `fenv_t`."""
    libm, before = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    libm.fesetenv((ctypes.c_uint32 * 8)(*before[:7], before[7] | bits))
    try:
        yield
    finally:
        libm.fesetenv(before)


@pytest.mark.skipif((platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="sets MXCSR")
@pytest.mark.parametrize(
    "mode", [0x8040, 0x2000, 0x4000, 0x6000, 0xC040], ids=["flush", "down", "up", "cut", "flush-up"]
)
@pytest.mark.parametrize("width", [4, 8])
def test_no_floating_point_mode_changes_a_payload_or_its_meaning(width, mode):
    def arithmetic():
        return (np.array([1.0, -1.0, 1e-310]) / 10).tobytes()

    versions, usual = awkward_versions(width), arithmetic()
    payloads = {plan: encoded(versions, plan) for plan in plans(width)}
    tenths = (np.arange(5000) * 7 % 900 / 10).astype(f"<f{width}").tobytes()
    from_pcodec = b"".join(pco.encode(tenths, width))
    with floating_point_mode(mode):
        assert arithmetic() != usual
        for plan, payload in payloads.items():
            assert encoded(versions, plan) == payload, plan
            assert decoded(payload, versions, plan) == versions[0].tobytes(), plan
        assert pco.decode(from_pcodec, width, len(tenths), (), None) == tenths


def read(forms, wanted, recent=None):
    return PageReader(Overlay(forms, MemoryDatabase().read()), recent).read(wanted).body


@pytest.fixture(scope="module")
def chain():
    """The forms of ten steps of a page, by id, oldest first."""
    forms, earlier = {}, []
    phases = np.random.default_rng(0).random(2000) * 6
    for step in range(10):
        body = (3 + np.sin(phases + step / 50)).tobytes()
        key = page_id(body)
        forms[key] = smallest_form(key, Page(body), 8, (1, 0), earlier[:8])
        earlier.insert(0, Base(key, parse_header(key, forms[key]), body))
    assert len(earlier[0].header.bases) > 4
    return forms


def with_plan(*fields):
    return lambda recipe, payload: (recipe, struct.pack("<?hIIBB", *fields) + payload[13:])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_plan(True, 2000, 1, 0, 0, 0), "outside the format's limits"),
        (with_plan(False, 0, 1, 0, 255, 0), "outside the format's limits"),
        (with_plan(False, 0, 1, 0, 0, 1), "outside the format's limits"),
        (with_plan(False, 0, 2**32 - 1, 1, 7, 7), "do not match its id"),
        (lambda recipe, payload: (recipe, payload + b"\0"), "something follows"),
        (lambda recipe, payload: (recipe, payload[:-1]), "do not fit"),
        (lambda recipe, payload: (recipe._replace(width=0), payload), "outside the format's limits"),
        (lambda recipe, payload: (recipe._replace(bases=recipe.bases * 2), payload), "outside the format's limits"),
        (lambda recipe, payload: (recipe._replace(bases=recipe.bases[::-1]), payload), "do not match its id"),
        (lambda recipe, payload: (recipe._replace(bases=(page_id(b"short"),)), payload), "the same whole number"),
        (lambda recipe, payload: (Recipe(PCO, 8), payload), "pcodec says"),
        (lambda recipe, payload: (Recipe(PCO, 8), *pco.encode(bytes(800), 8)), "not of the size"),
    ],
)
def test_a_malformed_form_is_refused(chain, change, cause):
    key, form = list(chain.items())[-1]
    header = parse_header(key, form)
    recipe, payload = change(Recipe(*header[:6]), form[header.header_bytes :])
    forms = chain | {key: pack_form(key, Page(read(chain, key)), recipe, [payload])}
    forms[page_id(b"short")] = whole_form(page_id(b"short"), Page(b"short"))
    with pytest.raises(CorruptPageError, match=cause):
        read(forms, key)


@pytest.mark.parametrize("codec", [PREDICTED, PCO])
def test_a_form_cannot_claim_more_than_a_page_of_an_array(codec):
    with pytest.raises(CorruptPageError, match="outside the format's limits"):
        parse_header(bytes(32), pack_form(bytes(32), Page(bytes(2 << 20)), Recipe(codec, 8), []))


def test_a_wrong_base_is_not_remembered(chain):
    keys, recent = list(chain), RecentPages(1 << 20)
    wrong = chain | {keys[0]: whole_form(keys[0], Page(bytes(16000)))}
    with pytest.raises(CorruptPageError) as caught:
        read(wrong, keys[2], recent)
    assert caught.value.page_id == keys[0].hex()
    assert page_id(read(chain, keys[2], recent)) == keys[2]


def test_bases_that_lead_back_to_a_page_are_damage(chain):
    keys = list(chain)
    header = parse_header(keys[1], chain[keys[1]])
    looped = pack_form(keys[1], Page(read(chain, keys[1])), Recipe(PREDICTED, 8, (keys[-1],), header.rank), [])
    with pytest.raises(CorruptPageError, match="lead back to it"):
        read(chain | {keys[1]: looped}, keys[-1])
