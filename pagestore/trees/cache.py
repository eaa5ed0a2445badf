"""Keeps the pages of each run's last save, so that the next save can compare with them instead of reading them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias, TypeVar

from pagestore.errors import LimitError
from pagestore.pages.backend import FormSource
from pagestore.pages.page import Buffer, Page, PageId, page_id
from pagestore.pages.reader import PageReader
from pagestore.pages.recent import RecentPages
from pagestore.support.after_fork import now_and_after_fork
from pagestore.support.limits import memory_limit

Result = TypeVar("Result")
Compression: TypeAlias = Literal["fast", "small"]

_MOST_BY_DEFAULT = 2 << 30


class Baseline:
    """The page bodies that one save has borrowed from the cache.

    `before` has those of the previous save, and `after` those that this save keeps for the next. The rest are dropped
    when the save ends.
    """

    def __init__(self, before: dict[PageId, Buffer], cache: "SaveCache | None" = None) -> None:
        """With no cache, it keeps nothing."""
        self._cache = cache
        self.is_small = cache is not None and cache.compression == "small"
        self.before = before
        self.after: dict[PageId, Buffer] = {}
        self._lock = threading.Lock()
        self._count(sum(map(len, before.values())))

    def __del__(self) -> None:
        self.leave_the_budget()

    @property
    def room(self) -> int:
        """How many bytes more it may keep."""
        return self._cache.room_for_saves() if self._cache else 0

    def get(self, page_id: PageId) -> Buffer | None:
        body = self.before.get(page_id)
        return self.after.get(page_id) if body is None else body

    def take(self, page_id: PageId) -> Buffer | None:
        """Remove a body, so that the caller may overwrite it."""
        with self._lock:
            body = self.before.pop(page_id, None)
            self._count(-len(body or b""))
        return body

    def keep(self, page_id: PageId, body: Buffer) -> bool:
        """Keep a body for the next save. Return False if it is kept already, or there is no room."""
        with self._lock:
            self._count(-len(self.before.pop(page_id, b"")))
            if page_id in self.after or self._cache is None or not self._cache.lend(id(self), len(body)):
                return False
            self.after[page_id] = body
            return True

    def give_way(self) -> None:
        """Free all bodies, and the cache that they came from, and keep no more in this save."""
        self.before, self.after = {}, {}
        if self._cache:
            self._cache.give_way()
        self.leave_the_budget()

    def leave_the_budget(self) -> None:
        """Its bodies count against the cache no longer, and it takes no more."""
        if self._cache:
            self._cache.lent.pop(id(self), None)
        self._cache = None

    def _count(self, size: int) -> None:
        if size and self._cache:
            self._cache.lent[id(self)] = self._cache.lent.get(id(self), 0) + size


class SaveCache:
    """The baselines of a store's runs, within one budget. The runs that saved longest ago lose theirs first."""

    def __init__(self, capacity: int | None, compression: Compression) -> None:
        self.compression = compression
        self.capacity = min(memory_limit() // 8, _MOST_BY_DEFAULT) if capacity is None else capacity
        self.recent = RecentPages(self.capacity)  # For reads, which have the room that saves leave.
        now_and_after_fork(self, SaveCache._reset)

    def _reset(self) -> None:
        self._runs: dict[object, tuple[Any, int]] = {}
        self._used = 0
        self.lent: dict[int, int] = {}  # the bytes that each save under way holds
        self._lock = threading.RLock()  # A signal handler may save.

    def check_out(self, name: str) -> Baseline:
        """Take the run's bodies out of the cache for one save. `check_in` puts back those that the save kept."""
        self.recent.resize((self.capacity - self._used) // 2)  # The baseline may need to grow.
        return Baseline(self.take(name) or {}, self)

    def room_for_saves(self) -> int:
        """What the saves under way may still take, at the cost of the runs that are not saving."""
        return self.capacity - self.recent.nbytes - sum(self.lent.copy().values())

    def lend(self, borrower: int, size: int) -> bool:
        """Count `size` bytes more for a save under way, if there is room."""
        with self._lock:
            if (room := self.room_for_saves() - size) < 0:
                return False
            self.lent[borrower] = self.lent.get(borrower, 0) + size
            self._shrink_to(room)
            return True

    def check_in(self, name: str, baseline: Baseline, *, partial: bool = False) -> None:
        """`partial` is for a save that did not visit the whole state, whose other pages are still current."""
        bodies = baseline.before | baseline.after if partial else baseline.after
        baseline.leave_the_budget()
        self.put(name, bodies, sum(map(len, bodies.values())))

    def take(self, key: object) -> Any:
        """Remove and return what was put under the key, if it is still there."""
        with self._lock:
            content, size = self._runs.pop(key, (None, 0))
            self._used -= size
        return content

    def put(self, key: object, content: object, size: int) -> None:
        with self._lock:
            self._used += size - self._runs.pop(key, (None, 0))[1]
            self._runs[key] = content, size
            room = max(self.capacity - sum(self.lent.copy().values()), 0)
            self._shrink_to(room)
            self.recent.resize(room - self._used)

    def _shrink_to(self, size: int) -> None:
        while self._used > size:
            self._used -= self._runs.pop(next(iter(self._runs)))[1]

    def clear(self) -> None:
        with self._lock:
            self._runs, self._used = {}, 0
            self.recent.resize(0)
            self.recent.resize(self.capacity)

    def give_way(self) -> None:
        """Memory ran short: drop everything, and from now on keep at most half as much as was held."""
        if held := self._used + self.recent.nbytes + sum(self.lent.copy().values()):
            self.capacity = min(self.capacity, held // 2)
        self.clear()

    def yielding(
        self, action: Callable[[], Result], need: str = "a save needs up to 256 MiB beyond the state"
    ) -> Result:
        """Run `action`. If it runs out of memory, give way and run it once more. `need` goes into the error."""
        with suppress(MemoryError):  # Outside the handler, the failed attempt's memory is free again.
            return action()
        self.give_way()
        try:
            return action()
        except MemoryError:
            raise LimitError(
                "there is too little memory for this save, even without the cache; nothing was committed. "
                f"Raise the job's limit: {need}"
            ) from None


class BaselineReader(PageReader):
    """Takes pages from a baseline, where their hash shows that they are sound and have no links."""

    def __init__(self, source: FormSource, baseline: Baseline) -> None:
        super().__init__(source)
        self._baseline = baseline

    def read_many(self, wanted: Sequence[PageId], *, large: bool = False) -> list[Page]:
        bodies = zip(wanted, map(self._baseline.get, wanted), strict=True)
        pages = {key: Page(body) for key, body in bodies if isinstance(body, bytes) and page_id(body) == key}
        missing = [key for key in wanted if key not in pages]
        pages.update(zip(missing, super().read_many(missing, large=large), strict=True))
        return [pages[key] for key in wanted]
