"""The heads of a shared folder, for a collector that must find them all and cannot trust a listing.

A new head enrols by making a file in a directory called the door. A collector opens a new door, copies the names in
the old one to the roster, and removes it. The server removes only an empty directory, and makes no file in one that is
gone. So each head is either on the roster, or came through a later door and knows the collector's epoch.
"""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from pagestore.backends.objects import layout
from pagestore.backends.objects.folder_files import Files, Staleness, discard, names_in, prove_absent
from pagestore.backends.objects.folder_records import FolderRecords
from pagestore.backends.objects.layout import HEADS, ROSTER_KEY, RosterRecord
from pagestore.errors import FormatError

DOORS = "doors"

_NO_ROSTER = RosterRecord(0, None, (), ())


class Roster:
    """The `roster` record and the doors of the store in the directory `base`."""

    def __init__(self, files: Files, records: FolderRecords, base: str) -> None:
        self._files = files
        self._records = records
        self._record = f"{base}/{ROSTER_KEY}"
        self._doors = f"{base}/{DOORS}"

    def enrolled(self) -> set[str]:
        """The keys of the members and of the heads that wait in a door, as far as this host can see them."""
        roster = self._read()[0]
        doors = [f"{self._doors}/{door}" for door in (*roster.closing, roster.door) if door]
        return {*roster.members, *(_key_of(name) for door in doors for name in names_in(self._files, door))}

    def enrol(self, key: str) -> int:
        """Put the head's name in the open door, and return that door's epoch."""
        staleness, shut = Staleness(self._files, self._doors), None
        while True:
            roster, version = self._read()
            if roster.door in (None, shut):  # A copy of the store may lack the door, since it was empty.
                self._open_door(roster, version, roster.epoch)
                shut = None
                continue
            door = f"{self._doors}/{roster.door}"
            try:
                self._files.write(f"{door}/{key.removeprefix(HEADS)}~{layout.nonce().hex()}", b"")
                self._files.sync(door)
                return roster.epoch
            except FileNotFoundError:
                shut = roster.door
                staleness.wait()

    def roll_call(self, epoch: int, listed: Iterable[str]) -> tuple[str, ...]:
        """Open a new door with this epoch, close the old ones, and return all members.

        The heads that are `listed` become members too, in case the roster was once lost.
        """
        while not (opened := self._open_door(*self._read(), epoch)):
            pass
        for door in opened.closing:
            self._close(f"{self._doors}/{door}")
        self._files.sync(self._doors)
        # Another collector may have emptied a door. Only a swap is sure to see the names that it added.
        return self._add(listed, closed=opened.closing)

    def _open_door(self, roster: RosterRecord, version: str | None, epoch: int) -> RosterRecord | None:
        """The new roster, or None if `version` is not the current one."""
        door = layout.nonce().hex()
        self._files.mkdir(self._doors)
        self._files.mkdir(f"{self._doors}/{door}")
        self._files.sync(self._doors)
        closing = (*roster.closing, roster.door) if roster.door else roster.closing
        opened = RosterRecord(max(roster.epoch, epoch), door, closing, roster.members)
        swap = self._records.put_if(self._record, layout.seal(ROSTER_KEY, opened), version)
        if not swap.etag and not swap.resent:
            discard(self._files, f"{self._doors}/{door}")
        return opened if swap.etag else None

    def _close(self, door: str) -> None:
        """Make members of the heads in a door, and remove it, until the server proves that it is gone."""
        staleness = Staleness(self._files, door)
        while True:
            if names := names_in(self._files, door):
                self._add(filter(layout.is_head_key, map(_key_of, names)))
            discard(self._files, *(f"{door}/{name}" for name in names))
            for stray in (name for name in names if not layout.is_head_key(_key_of(name))):
                with suppress(OSError):  # Another program's directory, which would keep the door open.
                    self._files.rename(f"{door}/{stray}", f"{self._doors}/stray-{layout.nonce().hex()}")
            discard(self._files, door)
            if prove_absent(self._files, door):
                return
            staleness.wait()

    def _add(self, keys: Iterable[str], closed: Iterable[str] = ()) -> tuple[str, ...]:
        new, gone = set(keys), set(closed)
        while True:
            roster, version = self._read()
            members = tuple(sorted(new.union(roster.members)))
            roster = replace(roster, members=members, closing=tuple(sorted({*roster.closing} - gone)))
            if self._records.put_if(self._record, layout.seal(ROSTER_KEY, roster), version).etag:
                return members

    def _read(self) -> tuple[RosterRecord, str | None]:
        stored = self._records.get(self._record)
        if stored is None:
            return _NO_ROSTER, None
        if not layout.is_sealed(ROSTER_KEY, stored.body):
            raise FormatError(
                f"{self._files.root}/{self._record} fails its checksum; delete it while nothing uses the store, and "
                "run `pagestore gc`, which makes it anew"
            )
        return layout.unseal(self._files.root, ROSTER_KEY, stored.body, RosterRecord), stored.etag


def _key_of(name_in_a_door: str) -> str:
    return HEADS + name_in_a_door.rpartition("~")[0]
