"""The scheduler on a shared folder, one system call at a time, where any read may be stale and any change sent twice.

PAGESTORE_SCHEDULES sets how many random schedules are run.
"""

import errno
import os
from contextlib import suppress

import pytest

from pagestore.backends.objects import folder_records, folder_roster, layout
from pagestore.backends.objects.folder import FolderBlobs
from pagestore.backends.objects.folder_roster import Roster
from pagestore.backends.objects.packs import PackError, PackListing
from tests.backends.folder.fake import FakeFolder, failure
from tests.backends.s3.scenes import (
    gc,
    play_at_random,
    read,
    require_nothing_left,
    require_that_it_matters,
    save,
)
from tests.backends.s3.scheduler import Schedule

pytestmark = pytest.mark.usefixtures("small_packs")


class FolderSchedule(Schedule):
    pause_rates = (0.005, 0.04)
    refusals = (OSError,)

    def new_bucket(self):
        return FakeFolder()

    def connect(self, chance):
        return self.bucket.open(chance)

    def _send(self, host, request, send, fault):
        if request.verb != "GET" and (fault == "repeat" or self._random.random() < 0.1):
            with suppress(OSError):  # The caller hears only what becomes of the second copy.
                self._apply(request, send)
            self._maybe_pause(host, 0.2)
        elif fault in ("outage", "lost reply", "late arrival"):  # as on a soft mount
            host.had_outage = True
            if fault == "lost reply":
                self._apply(request, send)
            elif fault == "late arrival" and request.verb != "GET":
                self._late.append((request, send))
            raise failure(errno.EIO)
        return self._apply(request, send)

    def _look_after(self, request):
        if request.is_("unlink", "packs/") and request.key.endswith(".pack"):
            self._check_all()
        elif request.verb == "rename" and layout.is_head_key(key := "/".join(request.key.split("/")[:2])):
            self._check_swap(key, self.bucket.blobs().get(key).body)


def test_random_schedules_lose_nothing_and_leave_nothing_behind(monkeypatch):
    for seed in range(int(os.environ.get("PAGESTORE_SCHEDULES", "12"))):
        require_nothing_left(play_at_random(seed, monkeypatch, FolderSchedule, fault_rate=0.003))


def collect_by_the_listing(patch):
    roll_call = Roster.roll_call
    patch(Roster, "roll_call", lambda self, epoch, listed: [roll_call(self, epoch, listed), listed][1])
    patch(Roster, "enrolled", lambda self: set())


def stamp_a_new_head_by_reading_the_epoch(patch):
    enrol = FolderBlobs.enrol

    def enrol_and_read(self, key):
        enrol(self, key)
        return layout.unseal("", "epoch", self.get("epoch").body, layout.EpochRecord).epoch

    patch(FolderBlobs, "enrol", enrol_and_read)


def take_a_door_for_closed_without_proof(patch):
    patch(folder_roster, "prove_absent", lambda files, name: True)


def name_versions_by_their_number_alone(patch):
    patch(folder_records, "_new_version", lambda number: f"{number}-{0:016}")


def believe_no_such_file(patch):
    patch(FolderBlobs, "_is_absent", lambda self, path: True)


def believe_an_old_head(patch):
    patch(FolderBlobs, "get_newest", FolderBlobs.get)


def believe_the_listing_of_packs(patch):
    def require(self, extent):
        if extent.pack not in self.sizes:
            raise PackError(extent.pack)

    patch(PackListing, "require", require)


NEW_RUN_BESIDE_GC = {"scripts": [gc, save("b")]}
READER_BESIDE_WRITER = {"scripts": [save("a"), read("a")]}

BREAKS = {
    collect_by_the_listing: NEW_RUN_BESIDE_GC,
    stamp_a_new_head_by_reading_the_epoch: NEW_RUN_BESIDE_GC,
    take_a_door_for_closed_without_proof: NEW_RUN_BESIDE_GC,
    name_versions_by_their_number_alone: {"scripts": [save("a"), save("a", [2])]},
    believe_no_such_file: READER_BESIDE_WRITER,
    believe_an_old_head: {"scripts": [gc, *[read("a")] * 3], "small": True},
    believe_the_listing_of_packs: READER_BESIDE_WRITER,
}


@pytest.mark.parametrize("break_rule", BREAKS, ids=lambda break_rule: break_rule.__name__)
def test_breaking_a_rule_loses_a_commit(monkeypatch, break_rule):
    require_that_it_matters(break_rule, monkeypatch, BREAKS[break_rule] | {"kind": FolderSchedule}, intact_seeds=5)
