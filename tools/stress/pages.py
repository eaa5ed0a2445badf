"""Deletes and corrupts each page of a small store in turn, and each pack of a small bucket or shared folder."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pagestore import CorruptPageError, DamageError, MissingPageError, PagestoreError, Store
from pagestore.store import backend_of, open_store_of
from tests import damage
from tools.stress import specimen
from tools.stress.harms import PACK_HARMS, corrupt_header
from tools.stress.model import require_equal
from tools.stress.sites import NewSite, require_sound
from tools.stress.states import apply, fingerprint, first_state

_HARMS = {
    damage.delete_page: MissingPageError,
    damage.corrupt_page: CorruptPageError,
    corrupt_header: CorruptPageError,
}


@contextmanager
def _restored_afterwards(store: Store) -> Iterator[None]:
    def keys(table: Any) -> list[bytes]:
        return [key for first in range(256) for key in table.keys(bytes([first]))]

    with backend_of(store).view() as table:
        entries = {key: bytes(table.get(key)) for key in keys(table)}
    yield
    with backend_of(store)._database.write() as table:
        for key in keys(table):
            table.delete(key)
        for key, entry in entries.items():
            table.put(key, entry)


def _failed_reads(store: Store, expected: dict[str, Any], error: type[PagestoreError]) -> set[str]:
    results = specimen.read_all(store, error)
    failed = {name for name, result in results.items() if isinstance(result, error)}
    for name in results.keys() - failed:
        require_equal(f"the read {name!r}", results[name], expected[name])
    return failed


def _check_harmed(store: Store, expected: dict[str, Any], error: type[PagestoreError], page_id: str | None) -> int:
    failed = _failed_reads(store, expected, error)
    report = store.verify()
    assert not (report.ok and (failed or page_id)), f"verify finds nothing, and these reads fail: {failed}"
    if page_id:
        require_equal("the pages that verify names", [fault.page_id for fault in report.faults], [page_id])
        (fault,) = report.faults
        named = {f"{hit.run}@{hit.step}" for hit in fault.checkpoints if not hit.is_tag}
        lost = {name for name in failed if "@" in name}
        assert lost <= named or any("checkpoints" in part for part in fault.parts), f"verify leaves out {lost - named}"
    for compact in (False, True):
        with suppress(DamageError):
            store.gc(compact=compact)
    more = _failed_reads(store, expected, error) - failed
    assert not more, f"after gc these reads fail too: {more}"
    # Once verify has seen the damage, a save must not rest on it.
    state = apply(first_state(), ("count", 0))
    for name in ("branch", "new"):
        with suppress(*[DamageError] * (name == "branch")):
            store.run(name).save(state)
            open_store_of(store).cache.clear()
            saved = store.run(name)
            try:
                require_equal(f"a save to {name!r} after verify", fingerprint(saved.load()), fingerprint(state))
            except DamageError as lost_again:
                raise AssertionError(f"a save to {name!r} after verify cannot be loaded: {lost_again}") from None
    return len(failed)


def run_pages(new_site: NewSite, seed: int, count: int | None) -> Counter[str]:
    """`count` pages or packs, chosen by the seed, or all of them."""
    site, counts = new_site(), Counter[str]()
    with site.open() as store:
        specimen.fill(store)
        expected = specimen.read_all(store)
        contents = site.contents() if site.has_packs else {}
        packs = [key for key in contents if key.startswith("packs/")]
        victims = sorted(packs or damage.stored_pages(store))
        try_harm = partial(_harm_pack, new_site, contents) if packs else partial(_harm_page, store)
        counts["in the store"] = len(victims)
        for victim in random.Random(seed).sample(victims, min(count or len(victims), len(victims))):
            for harm in PACK_HARMS if packs else _HARMS:
                try:
                    counts["failed reads"] += try_harm(expected, victim, harm)
                except Exception as error:
                    error.add_note(f"after {harm.__name__} on {victim}")
                    raise
                counts["harms"] += 1
        require_sound(store)
    return counts


def _harm_page(store: Store, expected: dict[str, Any], page_id: str, harm: Any) -> int:
    with _restored_afterwards(store):
        harm(store, page_id)
        return _check_harmed(store, expected, _HARMS[harm], page_id)


def _harm_pack(new_site: NewSite, contents: dict[str, bytes], expected: dict[str, Any], key: str, harm: Any) -> int:
    harm(harmed := dict(contents), key)
    with new_site().filled(harmed).open() as other:
        return _check_harmed(other, expected, DamageError, None)
