"""What an open commit relies on: its own head, the heads that it has adopted, and the pin that keeps their packs.

A commit names only packs of the version that it replaces, packs that it uploaded under that version's stamp, and packs
of another head that was seen with a stamp at least as high. docs/blob-stores.md says why that is enough.
"""

from msgspec.structs import replace

from pagestore.backends.objects import layout
from pagestore.backends.objects.catalog import Catalog
from pagestore.backends.objects.heads import MAX_SWAPS, Heads, Version
from pagestore.backends.objects.layout import Pin, Ref
from pagestore.backends.objects.packs import Packs
from pagestore.pages.backend import Head, RetryError, conflict


class CommitDependencies:
    """Follows those heads while collectors change them.

    `version` is the one that the commit will replace, and `catalog` finds the stored pages that the commit may name.
    """

    def __init__(self, heads: Heads, packs: Packs, head: Head) -> None:
        self.version = heads.version_of(head)
        self.damaged = set(self.version.record.damaged)
        self.pin: Pin | None = None
        self.catalog = Catalog(packs, self.version.record.tiers)
        self.has_adopted = False
        self._heads = heads
        self._packs = packs
        self._name = head.name
        self._revision = head.revision
        self._claimed = self.version.record.value is not None
        self._adopted: list[Version] = []  # those that the pin does not cover yet
        self._pinned_adopted: tuple[Ref, ...] = ()
        self._family: str | None = None  # of the last pin that was sent, which may have landed unanswered

    @property
    def tiers_to_commit(self) -> tuple[Ref, ...]:
        """The current tiers, so that a compaction is not undone, and the adopted ones."""
        return tuple(dict.fromkeys((*self.version.record.tiers, *self._pinned_adopted, *self._adopted_tiers)))

    def adopt(self, other: Head) -> None:
        version = self._heads.version_of(other)
        if version.record.revision != other.revision:
            raise _moved_on(other.name)
        self._adopted.append(version)
        self.damaged.update(version.record.damaged)
        self.has_adopted = True
        self._update_catalog()

    def prepare(self) -> None:
        """Make it safe to name the catalog's packs in a swap of `version`."""
        self.move_to(self.version)
        if not self._claimed:
            self.move_to(self._heads.claim(self.version))
            self._claimed = True
        for number, other in enumerate(self._adopted):
            if other.record.stamp < self.version.record.stamp:
                self._readopt(number, self._heads.stamp(other, self.version.record.stamp))

    def reload(self, *, newest: bool) -> None:
        self.move_to(self._heads.read(self._name, newest=newest))
        for number, other in enumerate(self._adopted):
            self._readopt(number, self._heads.read(other.record.name, newest=newest))

    def move_to(self, version: Version) -> None:
        """Go on from another version, which a stamp, a compaction or a pin has made."""
        if version.record.revision != self._revision:
            raise conflict(self._name)
        self._check_damage(version)
        self.version = version
        self._update_catalog()

    def hold(self) -> Pin:
        """Record in the head what the catalog needs, and a family of packs to upload, so that collectors keep both."""
        for _ in range(MAX_SWAPS):
            if self.pin and not self._adopted:
                return self.pin
            self.prepare()
            record = self.version.record
            others = [pin for pin in record.pending if pin.family != self._family]
            # Until a pin is known to stand, nothing is uploaded, and the family can follow the stamp.
            self._family = self.pin.family if self.pin else layout.new_family(record.stamp)
            pin = Pin(self._family, self.catalog.refs)
            version = self._heads.swap(self.version, replace(record, pending=(*others, pin)))[0]
            version = version or self._heads.read(self._name)
            if pin in version.record.pending:
                self._pinned_adopted += self._adopted_tiers
                self.pin, self._adopted = pin, []
            self.move_to(version)
        raise self._heads.too_busy(self._name)

    def release(self) -> None:
        """Take back the pin of a commit that will not happen."""
        family, self._family = self._family, None
        if family:
            self._heads.change(
                self._heads.read(self._name),
                lambda record: replace(record, pending=tuple(pin for pin in record.pending if pin.family != family)),
            )

    def committed(self) -> None:
        """The commit has cleared its pin, so `release` has nothing to do."""
        self._family = None

    @property
    def _adopted_tiers(self) -> tuple[Ref, ...]:
        return tuple(tier for other in self._adopted for tier in other.record.tiers)

    def _readopt(self, number: int, version: Version) -> None:
        if version.record.revision != self._adopted[number].record.revision:
            raise _moved_on(version.record.name)
        self._check_damage(version)
        self._adopted[number] = version
        self._update_catalog()

    def _check_damage(self, version: Version) -> None:
        if not self.damaged.issuperset(version.record.damaged):
            raise RetryError("verify found damaged pages while this commit was open; commit again")

    def _update_catalog(self) -> None:
        own = self.pin.tiers if self.pin else self.version.record.tiers
        catalog = Catalog(self._packs, (*own, *self._adopted_tiers))
        if catalog.refs != self.catalog.refs:
            self.catalog = catalog


def _moved_on(name: str) -> RetryError:
    return RetryError(f"{name!r} changed and was collected during this commit; try again")
