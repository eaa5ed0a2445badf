"""Reads the pages of a value in two passes: nodes become recipes, and recipes become objects."""

import collections
import fractions
import functools
import importlib
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
from blake3 import blake3

from tests.formats.reader.predicted import numbers

unpack = msgspec.msgpack.decode

SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def named(name):
    module, _, qualified = name.partition(":")
    return functools.reduce(getattr, qualified.split("."), importlib.import_module(module))


CONVERTERS = {
    "python.int": lambda data: int.from_bytes(data, "little", signed=True),
    "python.str": lambda data: data.decode(errors="surrogatepass"),
    "python.complex": lambda parts: complex(*parts),
    "python.Fraction": lambda parts: fractions.Fraction(*parts),
    "python.deque": lambda parts: collections.deque(parts[1], parts[0]),
    "python.name": named,
    "python.ellipsis": lambda _: ...,
    "python.ByRank": lambda state: state[0],
}


class Recipe(NamedTuple):
    """A value that is not built yet, because it may hold references."""

    kind: str
    parts: Any


def dtype_of(stored):
    if isinstance(stored, str):
        return np.dtype(stored)
    if isinstance(stored, list):
        return np.dtype((dtype_of(stored[0]), tuple(stored[1])))
    names, formats, offsets = zip(*stored["fields"], strict=True)
    layout = {"names": names, "formats": [*map(dtype_of, formats)], "offsets": offsets, "itemsize": stored["itemsize"]}
    return np.dtype(layout, align=stored["aligned"])


def array_of(data, dtype, shape, fortran=False):
    order = "F" if fortran else "C"
    return np.frombuffer(data, dtype_of(dtype)).reshape(shape, order=order).copy(order)


def split(values, lengths):
    values = iter(values)
    return [list(islice(values, length)) for length in lengths]


def node_page(pages, page_id):
    body, links = pages.read(page_id)
    return unpack(body[4 * len(links) :]), links


def load(pages, page_id, count=1):
    """The values of a root page."""
    return Root(pages, page_id).values(count)


class Root:
    def __init__(self, pages, page_id):
        self.pages, wires = pages, None
        record, self.links = node_page(pages, page_id)
        if record[0][0] == 22:
            pages.nodes_met.add(22)
            page_id, *trees = (self.links[link] for link in record[0][1:])
            labelled, labels = (numbers(pages.content(tree), 4) for tree in trees)
            entry_of = {label: entry for entry, label in enumerate(labels)}
            wires = b"".join(entry_of[label].to_bytes(4, "little") for label in labelled)
            record, self.links = node_page(pages, page_id)
        self.top, _, _, self.about, *graph = record
        tables, stored_wires, _ = graph[0] if graph else ([], b"", True)
        assert wires is None or blake3(wires).digest() == stored_wires
        self.wires = numbers(wires or stored_wires, 4)
        self.entries, self.built, self.unfilled = [], {}, []
        for _, _, size, node in tables:
            self.entries += self.column(node, 1)[0].parts if size > 512 else self.column(node, size)

    def values(self, count):
        values = [self.build(recipe) for recipe in self.column(self.top, count)]
        while self.unfilled:
            self.unfilled.pop()()
        return values

    def column(self, node, count, links=None, first_wire=0):
        links = self.links if links is None else links
        self.pages.nodes_met.add(node[0])

        def data(stored):
            return stored if isinstance(stored, bytes) else self.pages.content(links[stored])

        def listed(stored):
            return unpack(data(stored))

        def inner(child, length=count):
            return self.column(child, length, links, first_wire)

        def collection(link, start=0, wire_counts=None):
            items = []
            for at, (leaf, size) in enumerate(self.pages.leaves(links[link])):
                child, its_links = node_page(self.pages, leaf)
                items += self.column(child, size, its_links, first_wire + start + sum((wire_counts or [])[:at]))
            return items

        wiring = ()
        if node[0] == 21:
            _, *wiring, node = node
        match node:
            case [0, elements]:
                found = listed(elements)
            case [1, rows]:
                found = [inner(row, 1)[0] for row in rows]
            case [2, tags, children]:
                tags = listed(tags)
                columns = [iter(inner(child, tags.count(tag))) for tag, child in enumerate(children)]
                found = [next(columns[tag]) for tag in tags]
            case [3, kind, lengths, items]:
                found = [Recipe(kind, part) for part in split(inner(items, sum(listed(lengths))), listed(lengths))]
            case [4, lengths, keys, values]:
                pairs = zip(*(inner(child, sum(listed(lengths))) for child in (keys, values)), strict=True)
                found = [Recipe("dict", part) for part in split(pairs, listed(lengths))]
            case [5, keys, children]:
                rows = list(zip(*map(inner, children), strict=True))
                found = [
                    Recipe("dict", [*zip(keys, row, strict=True)]) if keys else Recipe("tuple", row) for row in rows
                ]
            case [6, dtype, fortran, shapes, cells]:
                shapes = listed(shapes)
                parts = split(data(cells), [prod(shape) * dtype_of(dtype).itemsize for shape in shapes])
                found = [array_of(bytes(it), dtype, shape, fortran) for it, shape in zip(parts, shapes, strict=True)]
            case [7, dtype, cells]:
                found = list(array_of(data(cells), dtype, -1))
            case [8, kind, [name, _], contents]:
                found = [Recipe(kind, (named(name), each)) for each in inner(contents)]
            case [9, name, states]:
                found = [Recipe("converted", (name, state)) for state in inner(states)]
            case [13, dtype, fortran, shape, link]:
                found = [array_of(data(link), dtype, shape, fortran)]
            case [14, kind, link]:
                found = [data(link).decode(errors="surrogatepass") if kind == "str" else data(link)]
            case [15, kind, _, link]:
                found = [Recipe(kind, collection(link, *wiring))]
            case [16, _, keys, values]:
                found = [Recipe("dict", [*zip(collection(keys, *wiring), collection(values, *wiring), strict=True)])]
            case [17, link]:
                child, its_links = node_page(self.pages, links[link])
                found = self.column(child, count, its_links, first_wire)
            case [18, start, same]:
                found = [Recipe("entry", self.wires[first_wire + start + at * (not same)]) for at in range(count)]
            case [19, dtype, layouts, hosts]:
                pairs = zip(inner(hosts), listed(layouts), strict=True)
                found = [Recipe("view", (host, dtype_of(dtype), *layout)) for host, layout in pairs]
            case [20, axes, writeable, arrays]:
                found = [Recipe("arranged", (array, axes, writeable)) for array in inner(arrays)]
            case [23, dtype, shape, boxes, tiles]:
                found = [np.empty(shape, dtype_of(dtype))]
                for (start, size), tile in zip(listed(boxes), tiles, strict=True):
                    box = tuple(slice(at, at + length) for at, length in zip(start, size, strict=True))
                    found[0][box] = array_of(data(tile), dtype, size)
            case [30, _, link, index, each_has]:
                roots = self.pages.read(links[link])[1]
                found = [[load(self.pages, root, each_has)[index] for root in roots]]
        assert len(found) == count
        return found

    def build(self, recipe):
        if not isinstance(recipe, Recipe):
            return recipe
        build = self.build
        match recipe:
            case "entry", number:
                if number not in self.built:
                    self.built[number] = self._entry(self.entries[number])
                return self.built[number]
            case "dict", pairs:
                return {build(key): build(value) for key, value in pairs}
            case kind, items if kind in SEQUENCES:
                return SEQUENCES[kind](map(build, items))
            case "converted", (name, state):
                return CONVERTERS[name](build(state))
            case "view", (host, dtype, offset, shape, strides):
                return np.ndarray(shape, dtype, build(host), offset, strides)
            case "arranged", (array, axes, writeable):
                array = build(array) if axes is None else build(array).transpose(axes)
                array.flags.writeable = writeable
                return array
            case kind, (cls, contents):
                return _instance(kind, cls, build(contents))

    def _entry(self, recipe):
        """What can be part of a cycle starts blank, and is filled at the end."""
        match recipe:
            case Recipe("list" | "dict" as kind):
                blank = [] if kind == "list" else {}
                self.unfilled.append(lambda: (blank.extend if kind == "list" else blank.update)(self.build(recipe)))
            case Recipe("object" | "dataclass", (cls, attributes)):
                blank = object.__new__(cls)
                self.unfilled.append(lambda: vars(blank).update(self.build(attributes)))
            case _:
                return self.build(recipe)
        return blank


def _instance(kind, cls, contents):
    match kind, contents:
        case "object" | "dataclass", attributes:
            vars(instance := object.__new__(cls)).update(attributes)
        case "namedtuple", items:
            instance = cls(*items)
        case "enum", name:
            instance = cls[name]
        case "subclass", (plain, attributes):
            vars(instance := cls(plain)).update(attributes)
        case "hooked", (None, (), state, None, None, None, _):
            (instance := object.__new__(cls)).__setstate__(state)
        case "reduced", (function, arguments, None, None, None, None, _):
            instance = function(*arguments)
        case _:
            raise ValueError(f"this reader does not know the {kind} instance {contents}")
    return instance
