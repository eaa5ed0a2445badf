"""If `verify` says ok, every checkpoint of every run and tag loads: in a sound store, and in one that is damaged."""

from collections import Counter
from random import Random

from pagestore import Checkpoint, DamageError, Store
from pagestore.store import backend_of
from tests import damage
from tools.stress import harms
from tools.stress.model import require_equal
from tools.stress.sites import Site
from tools.stress.states import fingerprint

Loads = dict[str, str | DamageError]

_PAGE_HARMS = (damage.delete_page, damage.corrupt_page, harms.corrupt_header)
_CHAIN_HARMS = (harms.close_cycle, harms.lower_rank)
# A quick verify reads no payload, and cannot know of these.
_PAYLOAD_HARMS = (damage.corrupt_page, harms.corrupt_pack)


def check_verdicts(store: Store, *, payloads_are_sound: bool = True) -> Loads:
    """Returns the fingerprint of each checkpoint, or the error that its load raised."""
    loads = _load_everything(store)
    lost = [f"{name}: {result}" for name, result in loads.items() if isinstance(result, DamageError)]
    if lost:
        # The quick one goes first, as the full one would leave it a record of the damage.
        for quick in (True, False) if payloads_are_sound else (False,):
            assert not store.verify(quick=quick).ok, f"verify({quick=}) says ok, and {len(lost)} loads fail: {lost[0]}"
    return loads


def check_verdicts_after_damage(site: Site, store: Store, chance: Random) -> Counter[str]:
    """Do one harm to a copy of the store. What still loads must be right, and `verify` must know of the rest."""
    expected = _load_everything(store)
    if site.bucket:
        copy, harm = site.copied(), chance.choice(harms.PACK_HARMS)
        with copy.open() as tidied:
            tidied.gc()  # Or else most packs would be garbage.
        if packs := sorted(copy.bucket.packs()):
            harm(copy.bucket.objects, chance.choice(packs))
        harmed = copy.open()
    else:
        store.copy_to(harmed := Site("memory://").open())
        headers = damage.reached_pages(harmed)
        deltas = sorted(page_id for page_id, header in headers.items() if header.bases)
        harm = chance.choice(_PAGE_HARMS + _CHAIN_HARMS if deltas else _PAGE_HARMS)
        harm(harmed, chance.choice(deltas if harm in _CHAIN_HARMS else sorted(headers)))
    with harmed:
        try:
            loads = check_verdicts(harmed, payloads_are_sound=harm not in _PAYLOAD_HARMS)
            sound = {name: result for name, result in loads.items() if not isinstance(result, DamageError)}
            require_equal("what still loads", sound, {name: expected[name] for name in sound})
            if len(sound) == len(loads):
                require_equal("the checkpoints", loads.keys(), expected.keys())
        except Exception as error:
            error.add_note(f"after {harm.__name__}")
            raise
    return Counter(harms=1, harms_that_lost_checkpoints=int(len(sound) < len(loads)))


def _load_everything(store: Store) -> Loads:
    loads: Loads = {}
    for head in [*backend_of(store).heads("run/"), *backend_of(store).heads("tag/")]:
        kind, _, name = head.name.partition("/")
        try:
            checkpoints = store.run(name).checkpoints() if kind == "run" else [store.tagged(name)]
        except DamageError as error:
            loads[head.name] = error
            continue
        loads |= {f"{head.name}@{checkpoint.step}": _loaded(checkpoint) for checkpoint in checkpoints}
    return loads


def _loaded(checkpoint: Checkpoint) -> str | DamageError:
    try:
        archives = {name: archive.load() for name, archive in checkpoint.archives.items()}
        return fingerprint(checkpoint.load() | {"archives": archives, "meta": checkpoint.meta})
    except DamageError as error:
        return error
