"""Writers, forks and collectors, interleaved: nothing is lost, and each rule of the protocol is needed for that.

PAGESTORE_SCHEDULES sets how many random schedules are run.
"""

import os
from contextlib import suppress

import pytest
from msgspec.structs import replace

from pagestore.backends.objects import heads, layout
from pagestore.backends.objects.catalog import Catalog
from pagestore.backends.objects.collector import Collector
from pagestore.backends.objects.compaction import Compaction
from pagestore.backends.objects.dependencies import CommitDependencies
from pagestore.backends.objects.heads import Heads, Version
from pagestore.backends.objects.layout import HeadRecord, PackSet
from pagestore.backends.objects.transaction import ObjectTransaction
from pagestore.errors import BackendError
from tests.backends.s3.scenes import (
    delete,
    fork,
    gc,
    in_turn,
    play_at_random,
    require_nothing_left,
    require_that_it_matters,
    revive,
    save,
)

pytestmark = pytest.mark.usefixtures("small_packs")


@pytest.mark.parametrize("part", range(4))
def test_random_schedules_lose_nothing_and_leave_nothing_behind(monkeypatch, part):
    for seed in range(part, int(os.environ.get("PAGESTORE_SCHEDULES", "160")), 4):
        require_nothing_left(play_at_random(seed, monkeypatch))


def test_a_seed_decides_the_schedule(monkeypatch):
    first, again, other = (play_at_random(seed, monkeypatch).trace for seed in (1, 1, 2))
    assert first == again != other


def read_the_epoch_before_creating(patch):
    def claim(self, version):
        epoch = self.epoch()
        return self.change(version, lambda record: replace(record, stamp=epoch, nonce=record.nonce or b"new"))

    patch(Heads, "claim", claim)


def trust_the_stamp_of_a_head_with_no_commit(patch):
    claim = Heads.claim
    patch(Heads, "claim", lambda self, version: version if version.etag else claim(self, version))


def keep_a_pack_from_before_the_stamp(patch):
    upload = ObjectTransaction._upload

    def upload_once(self):
        self.first_tiers = getattr(self, "first_tiers", None) or upload(self).tiers
        return replace(self._dependencies.version.record, tiers=self.first_tiers)

    patch(ObjectTransaction, "_upload", upload_once)


def adopt_without_stamping_the_source(patch):
    def prepare(self):
        if self.version.record.value is None:
            self.move_to(self._heads.claim(self.version))

    patch(CommitDependencies, "prepare", prepare)


def sweep_without_stamping(patch):
    def pretend(self, versions, epoch, only_live=False):
        return [Version(heads.stamped(version.record, epoch), version.etag) for version in versions]

    patch(Collector, "_stamp", pretend)


def _with_each_record(patch, edit):
    held = Collector._held

    def edited(self, versions, epoch):
        return held(self, [Version(edit(version.record, epoch), version.etag) for version in versions], epoch)

    patch(Collector, "_held", edited)


def keep_the_current_packs_instead_of_the_held(patch):
    _with_each_record(patch, lambda record, epoch: heads.stamped(replace(record, stamp=0), record.stamp))


def accept_a_higher_stamp(patch):
    _with_each_record(patch, lambda record, epoch: replace(record, stamp=epoch))


def skip_a_head_that_cannot_be_read(patch):
    read = Heads._read_key

    def read_or_skip(self, key, newest=False):
        with suppress(BackendError):
            return read(self, key)
        return Version(HeadRecord("skipped", stamp=self._known_epoch), None)

    patch(Heads, "_read_key", read_or_skip)


def leave_out_the_packs_that_hold_tiers(patch):
    patch(Catalog, "pack_names", lambda self: {pack for tier in self.tiers.values() for pack in tier.packs})


def _stamp_with_each_pin(patch, edit):
    stamped = heads.stamped

    def forgetful(record, epoch):
        pins = tuple(map(edit, record.pending))
        return replace(stamped(replace(record, pending=pins), epoch), pending=record.pending)

    patch(heads, "stamped", forgetful)


def hold_no_pending_uploads(patch):
    _stamp_with_each_pin(patch, lambda pin: replace(pin, family=layout.new_family(0)))


def hold_no_reused_packs(patch):
    _stamp_with_each_pin(patch, lambda pin: replace(pin, tiers=()))


def let_a_tombstone_drop_what_it_held(patch):
    emptied = ObjectTransaction._emptied
    patch(ObjectTransaction, "_emptied", lambda self: replace(emptied(self), held=PackSet()))


def let_a_reused_name_drop_what_it_held(patch):
    claim = Heads.claim

    def afresh(self, version):
        return claim(self, self.change(version, lambda record: replace(record, held=PackSet())))

    patch(Heads, "claim", afresh)


def compact_without_marking_the_version_replaced(patch):
    patch(Compaction, "_mark_new", lambda *_: {})


def compact_under_a_newer_stamp(patch):
    def may_replace(self, head, version):
        return version.record.generation == head.version.record.generation

    patch(Compaction, "_may_replace", may_replace)


def stamp_and_sweep(host):
    """The second half of a collection."""
    Collector(host.backend._heads, lambda *progress: None)._sweep(host.backend._heads.epoch())


FORK_BESIDE_DELETE = {"scripts": [gc, fork("a", "b"), delete("a")]}

# Each way to break a rule, and a scene in which that matters.
BREAKS = {
    read_the_epoch_before_creating: {"scripts": [gc, save("b")]},
    trust_the_stamp_of_a_head_with_no_commit: {"scripts": [gc, save("b"), save("b", [2])]},
    keep_a_pack_from_before_the_stamp: {"scripts": [gc, save("a")]},
    adopt_without_stamping_the_source: FORK_BESIDE_DELETE,
    sweep_without_stamping: {"scripts": [gc, save("a")]},
    keep_the_current_packs_instead_of_the_held: FORK_BESIDE_DELETE,
    accept_a_higher_stamp: {"scripts": [gc, in_turn(fork("a", "b"), delete("a"), gc)]},
    skip_a_head_that_cannot_be_read: {"scripts": [gc], "fault_rate": 0.05, "faults": ["outage"]},
    leave_out_the_packs_that_hold_tiers: {"scripts": [gc, fork("a", "b")]},
    hold_no_pending_uploads: {"scripts": [gc, save("a", range(1, 7))]},
    hold_no_reused_packs: {"scripts": [gc, revive("a")], "garbage": True},
    let_a_tombstone_drop_what_it_held: FORK_BESIDE_DELETE,
    let_a_reused_name_drop_what_it_held: {"scripts": [gc, fork("a", "b"), in_turn(delete("a"), save("a"))]},
    compact_without_marking_the_version_replaced: {"scripts": [gc, save("a")], "garbage": True},
    compact_under_a_newer_stamp: {"scripts": [gc, stamp_and_sweep], "garbage": True},
}


@pytest.mark.parametrize("break_rule", BREAKS, ids=lambda break_rule: break_rule.__name__)
def test_breaking_a_rule_loses_a_commit(monkeypatch, break_rule):
    require_that_it_matters(break_rule, monkeypatch, BREAKS[break_rule])
