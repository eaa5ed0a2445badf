"""When a blob store is due for an automatic collection.

A head counts what was written to it since it was last stamped, so a writer that is not due makes no request. All else
here is a hint, on which no page's safety depends.
"""

from collections.abc import Callable
from contextlib import suppress

from pagestore.backends.objects import layout
from pagestore.backends.objects.layout import UPKEEP_KEY, HeadRecord, UpkeepRecord
from pagestore.backends.objects.requests import BlobClient
from pagestore.errors import BackendError, FormatError

# Work and cost are both counted in small commits.
_BYTES_FOR_A_COMMIT = 2 << 20
_PAGES_FOR_A_COMMIT = 200
_FIXED_COST = 10
_WORK_FOR_A_COST = 6
_BYTES_FOR_A_FILE = 64 << 10  # A file server has quotas of files too, and gives each a whole block.


def collection_cost(heads: int, live_pages: int) -> int:
    return _FIXED_COST + heads + live_pages // _PAGES_FOR_A_COMMIT


def _is_new(head: HeadRecord) -> bool:
    return head.commits_since_stamp >= head.revision


def _share(name: str, head: HeadRecord) -> float:
    """The part of the usual work, from above 0 to 1, after which this head is due.

    Of many short runs, none would ever be due by itself. So a head that no collection has seen yet gets a share that is
    drawn from its name. Together such runs collect as often as one long run, and need no request to add up their work.
    """
    if not _is_new(head):
        return 1.0
    return (int.from_bytes(layout.digest(name.encode())[:2]) + 1) / 2**16


class Pacer:
    """Decides for one handle when to collect. Writers share what the last collection cost in the `upkeep` record."""

    def __init__(self, blobs: BlobClient) -> None:
        self._blobs = blobs
        self._needed = -1, 0  # a stamp, and the work that it takes under that stamp to be due
        self._may_delete = False

    def run_if_due(self, name: str, head: HeadRecord, least_bytes: int, collect: Callable[[], int]) -> None:
        """Call `collect`, which returns its cost, if enough has been written to the head to pay for that."""
        share = _share(name, head)
        work = (head.commits_since_stamp + head.bytes_since_stamp // _BYTES_FOR_A_COMMIT) / share
        needed = self._needed[1] if self._needed[0] == head.stamp else _WORK_FOR_A_COST * _FIXED_COST
        files = head.commits_since_stamp if self._blobs.lagging else 0
        if max(head.bytes_since_stamp, files * _BYTES_FOR_A_FILE) < least_bytes * share or work < needed:
            return
        last, stored = UpkeepRecord(_FIXED_COST, 0, b""), self._blobs.get(UPKEEP_KEY)
        with suppress(FormatError):
            last = layout.unseal(self._blobs.location, UPKEEP_KEY, stored.body, UpkeepRecord) if stored else last
        # If another writer has begun to collect, wait as long again in case that one was killed.
        needed = _WORK_FOR_A_COST * last.cost * (2 if last.begun > head.stamp and not _is_new(head) else 1)
        self._needed = head.stamp, needed
        if work >= needed:
            self._require_right_to_delete()
            if etag := self._note(last.cost, head, stored.etag if stored else None):
                self._note(collect(), head, etag)

    def _note(self, cost: int, head: HeadRecord, etag: str | None) -> str | None:
        record = UpkeepRecord(cost, head.stamp + 1, layout.nonce())
        return self._blobs.put_if(UPKEEP_KEY, layout.seal(UPKEEP_KEY, record), etag).etag

    def _require_right_to_delete(self) -> None:
        """A collection that rewrote packs and could then delete none would only make the store grow."""
        if not self._may_delete:
            for reason in self._blobs.delete([layout.pack_key(f"{layout.new_family(0)}-0")]).values():
                raise BackendError(f"{self._blobs.location} refuses deletes ({reason}); gc takes s3:DeleteObject")
            self._may_delete = True
