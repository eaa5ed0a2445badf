"""The part of a load that cannot be done in bulk, done in the order that pickle would do it.

Hooks, constructors and `__hash__` expect their arguments to be complete, except on a cycle. So wherever references are
involved, such a call becomes a task. A task whose value does not exist yet takes that value's place, and whatever holds
it becomes a task too. When all else is built, a walk from the top runs each task after the tasks beneath it.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, count
from typing import Any

from pagestore.errors import FormatError
from pagestore.trees.drafts import Array
from pagestore.values.addresses import addresses
from pagestore.values.bulk import deal, flatten, number_types

_UNSET: Any = object()
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
_ARGUMENT_DEPTH = 4
_MANY_PARTS, _MOST_PARTS = 64, 1 << 20


class Task:
    """`create` makes the value from the parts in `head`, and `fill` completes it from those in `rest`."""

    __slots__ = ("adopt", "blank", "create", "fill", "forced_at", "head", "rest", "started", "value")

    def __init__(
        self,
        create: Callable[[list[Any]], Any] | None,
        head: Sequence[Any],
        fill: Callable[[Any, list[Any]], object] | None = None,
        rest: Sequence[Any] = (),
    ) -> None:
        self.create, self.head, self.fill, self.rest = create, head, fill, rest
        self.value = _UNSET
        self.started = False
        self.forced_at: int | None = None
        # For a value that can stand as a blank on a cycle, and take on what `create` makes afterwards.
        self.blank: Callable[[], Any] | None = None
        self.adopt: Callable[[Any, Any], object] | None = None


class Tasks:
    """The tasks of one load, and the walk that runs them."""

    def __init__(self, before_each: Callable[[], None]) -> None:
        self.count = 0  # rises whenever something is left incomplete
        self.walkable: set[type] = set(_CONTAINERS)  # the classes whose instances may lead to a task
        self.without_dicts: set[type] = set()  # those whose instances may have been given attributes but no dict yet
        self._before_each = before_each
        self._started = 0
        self._worth_a_search = _MANY_PARTS  # rises with each search that is wasted, so that there are few of those
        self._ruled_out: list[Array] = []
        self._by_value: dict[int, Task] = {}
        self._unfinished: dict[Task, None] = {}

    def add(self, task: Task, value: Any = _UNSET) -> Any:
        """Note a task. Returns what to put in its value's place: the value if that exists already, or else the task."""
        self.count += 1
        self._unfinished[task] = None
        if value is _UNSET:
            return task
        task.value, self._by_value[id(value)] = value, task
        self.walkable.add(type(value))
        return value

    def rule_out(self, objects: Array) -> None:
        """The objects at these addresses lead to no task."""
        self._ruled_out.append(objects)

    def stand_for(self, waiting: Task, value: Any) -> None:
        """`waiting` has taken the place of an entry, which has now been read as a value or as a task."""
        waiting.head = [value]
        if type(value) is not Task:
            waiting.value, waiting.create = value, None

    def run_if_possible(self, values: list[Any]) -> list[Any]:
        """The values, with each task that needs only what exists already replaced by its result."""

        def result(value: Any) -> Any:
            if type(value) is Task and value.value is _UNSET and value.head and value.forced_at is None:
                value.forced_at = 0
                if Task not in map(type, map(result, value.head)):
                    self._unfinished.pop(value, None)
                    value.started = True
                    self._create(value)
                value.forced_at = None
            return value.value if type(value) is Task and value.value is not _UNSET else value

        return list(map(result, values))

    def container(
        self, cls: Any, keys: Any, items: Sequence[Any], blank: Any = None, hashed_later: bool = False
    ) -> Any:
        """One container, which is completed later if it holds a task, or keys that cannot be hashed yet."""
        if not hashed_later and Task not in map(type, items):
            parts = items if keys is None else zip(keys, items, strict=True)
            if blank is None:
                return cls(parts)
            _add(blank, parts)
            return blank
        if cls in (tuple, frozenset):
            return self.add(Task(cls, items))
        value = cls() if blank is None else blank
        if keys is None:
            return self.add(Task(None, (), _add, items), value)
        if not hashed_later:  # On a cycle, a hash may need an instance's plain attributes before the rest are there.
            value.update(pair for pair in zip(keys, items, strict=True) if type(pair[1]) is not Task)
        return self.add(Task(None, (), partial(_fill_dict, len(keys)), [*keys, *items]), value)

    def finish(self, roots: list[Any]) -> list[Any]:
        """Run all tasks, and return the roots with each task among them replaced by its value."""
        if self._unfinished:
            seen: set[int] = set()
            self._walk(roots, seen)
            # Those that only weak references lead to.
            self._walk(list(self._unfinished), seen)
            self._by_value = {}
        return resolved(roots) if self.count else roots

    def _walk(self, roots: list[Any], seen: set[int]) -> None:
        """Depth first, on a stack of its own, since a chain can be of any length."""
        walkable, by_value, stack = self.walkable, self._by_value, [iter(roots)]
        while stack and (self._unfinished or any(type(root) is Task and root.value is _UNSET for root in roots)):
            for value in stack[-1]:
                cls = type(value)
                if cls is Task:
                    if not value.started:
                        stack.append(self._run(value))
                        break
                    if value.value is _UNSET:
                        stack.append(self._force(value))
                        break
                elif cls in walkable and id(value) not in seen:
                    seen.add(id(value))
                    task = by_value.get(id(value))
                    if task and not task.started:
                        stack.append(self._run(task))
                        break
                    if cls in _CONTAINERS and len(value) >= _MANY_PARTS and self._is_ruled_out(value):
                        continue
                    if cls in self.without_dicts and cls.__dictoffset__:
                        object.__getattribute__(value, "__dict__")  # Only a dict shows the attributes in their order.
                    if self._may_lead_to_tasks(parts := _parts(value), seen):
                        stack.append(iter(parts))
                        break
            else:
                stack.pop()

    def _is_ruled_out(self, value: Any) -> bool:
        return any(id(value) in objects for objects in self._ruled_out)

    def _may_lead_to_tasks(self, parts: list[Any], seen: set[int]) -> bool:
        """Whether the walk must enter these parts. Many are searched a level at a time, which is far quicker."""
        if len(parts) < self._worth_a_search:
            return Task in (kinds := set(map(type, parts))) or not self.walkable.isdisjoint(kinds)
        found: set[int] = set()
        for depth in count():
            types, tags = number_types(parts)
            if Task in types:
                self._worth_a_search *= 4
                return True
            if not any(wanted := [cls in self.walkable for cls in types]):
                break
            level = flatten(compress(deal(parts, tags, len(types), wanted), wanted))
            met = addresses(level)
            # Plain containers seldom go deep, and telling which were met before would cost more than looking again.
            if (
                depth >= _ARGUMENT_DEPTH
                or len(level) > _MOST_PARTS
                or not _CONTAINERS.issuperset(compress(types, wanted))
            ):
                by_id = dict(zip(met.tolist(), level, strict=True))
                new = by_id.keys() - seen - found
                found |= new
                level = list(map(by_id.__getitem__, new))
                met = addresses(level)
            if not self._by_value.keys().isdisjoint(met.tolist()):
                self._worth_a_search *= 4
                return True
            parts = gc.get_referents(*level)
        seen |= found
        return False

    def _run(self, task: Task) -> Iterator[Any]:
        """Run a task. It yields the parts that the walk must visit first, and goes on after each has been."""
        task.started = True
        self._started += 1
        yield from task.head
        self._create(task)
        yield from task.rest
        self._fill(task)
        self._unfinished.pop(task, None)

    def _force(self, task: Task) -> Iterator[Any]:
        """A cycle has led back to a value from inside its own arguments, so it must be made from them as they are."""
        if task.forced_at is not None and task.blank:
            task.value = task.blank()
        elif task.forced_at != self._started:  # With nothing started since the last try, this one would be no better.
            task.forced_at = self._started
            yield from self._prepare(task.head, _ARGUMENT_DEPTH)
            self._create(task)

    def _prepare(self, parts: Iterable[Any], depth: int) -> Iterator[Any]:
        """Complete those containers among the arguments that the walk is still inside of, where that is possible."""
        for part in parts:
            yield part
            if depth and type(part) in _CONTAINERS:
                task = self._by_value.get(id(part))
                yield from self._prepare(task.rest if task and task.fill else _parts(part), depth - 1)
                if task and all(type(inner) is not Task or inner.value is not _UNSET for inner in task.rest):
                    self._fill(task)

    def _create(self, task: Task) -> None:
        if task.create is not None:
            create, task.create = task.create, None
            self._before_each()
            value = create(resolved(task.head))
            if task.adopt and task.value is not _UNSET:
                task.adopt(task.value, value)
            else:
                task.value = value

    def _fill(self, task: Task) -> None:
        if task.fill is not None:
            fill, task.fill = task.fill, None
            self._before_each()
            fill(task.value, resolved(task.rest))


def resolved(parts: Iterable[Any]) -> list[Any]:
    """The parts, with each task replaced by its value."""
    return [_value_of(part) if type(part) is Task else part for part in parts]


def _value_of(task: Task) -> Any:
    if task.value is _UNSET:
        raise FormatError("a stored value is among its own constructor's arguments")
    return task.value


def _parts(value: Any) -> list[Any]:
    """What a value directly holds. The list is a copy, since a hook may change the value during the walk."""
    if type(value) is dict:
        return [*value, *value.values()]
    return list(value) if type(value) in _CONTAINERS else gc.get_referents(value)


def _add(container: Any, parts: Iterable[Any]) -> None:
    if type(container) is list:
        container.extend(parts)
    else:
        container.update(parts)


def _fill_dict(size: int, mapping: dict[Any, Any], parts: list[Any]) -> None:
    """The stored keys go in their stored order, before any that a hook has added in the meantime."""
    earlier = mapping.copy()
    mapping.clear()
    mapping.update(zip(parts[:size], parts[size:], strict=True))
    for key, value in earlier.items():
        mapping.setdefault(key, value)
