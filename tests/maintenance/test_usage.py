"""Sizes, and the report that draws them."""

from html.parser import HTMLParser

import numpy as np

from pagestore.maintenance.report_costs import measure_costs
from pagestore.pages.backend import no_progress
from pagestore.store import backend_of

MIB = 1 << 20


def noise(seed, size=MIB):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text.append(data)


def test_shared_pages_are_nobodys_own(store):
    run = store.run("a")
    run.save({"fixed": noise(0), "moving": noise(1)})
    run.save({"fixed": noise(0), "moving": noise(2)})
    run.fork("b", 0).save({"fixed": noise(0), "moving": noise(3)})
    run.tag("t", 1)
    usage = store.usage()
    rows = [(r.name, r.logical_bytes // MIB, r.stored_bytes // MIB, r.own_bytes // MIB) for r in usage.runs]
    assert rows == [("a", 4, 3, 0), ("b", 4, 3, 1), ("t", 2, 2, 0)]
    assert (usage.checkpoints, usage.logical_bytes // MIB, usage.stored_bytes // MIB) == (3, 6, 4)


def test_every_stored_byte_is_charged_to_one_part(local_store):
    run, twice = local_store.run("a"), noise(9)
    for step in range(3):
        run.save({"fields": {"fixed": noise(0), "moving": noise(step + 1)}, "x": twice, "y": twice, "n": step})
    run.fork("b", 1).append("event")
    costs = measure_costs(backend_of(local_store), no_progress)
    assert {part: count // MIB for part, count in costs.stored.items() if count >= MIB} == {
        "state['fields']['moving']": 3,
        "state['fields']['fixed']": 1,
        "state['x']": 1,
    }
    assert costs.stored.total() == local_store.usage().stored_bytes
    assert [[count // MIB for _, count in branch.growth] for branch in costs.branches] == [[3, 4, 5], [3, 4]]


def test_forks_follow_their_origins_even_in_a_cycle(local_store):
    local_store.run("a").save(0)
    local_store.run("a").fork("b").fork("c")
    local_store.delete_run("a")
    local_store.run("b").fork("a")
    branches = measure_costs(backend_of(local_store), no_progress).branches
    assert [(branch.listing.name, branch.depth) for branch in branches] == [("a", 0), ("b", 1), ("c", 2)]


def test_names_stay_text_in_a_page_that_loads_nothing(local_store, tmp_path):
    name = "</title></svg><script>x()</script>\"'><img src=x onerror=x()>"
    run = local_store.run(name)
    run.save({"<iframe>\ud800": noise(0)})
    run.fork(name + "2").tag(name)
    local_store.report(tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"script", "img", "iframe", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert name in page.text
    assert any("<iframe>" in text for text in page.text)


def test_a_store_without_checkpoints_has_a_report(local_store, tmp_path):
    local_store.report(tmp_path / "page.html")
    local_store.run("events").append(1)
    local_store.report(tmp_path / "page.html")
    assert {"events", "There is no checkpoint yet."} <= set(Page(tmp_path / "page.html").text)
