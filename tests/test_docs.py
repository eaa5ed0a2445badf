"""The manual's examples run, and its links lead somewhere."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(examples(page)))
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


def test_links_lead_to_files():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^)#]+\.[a-z]+)[)#]", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_engine_pages_example(durable_location):
    output = subprocess.check_output([sys.executable, ROOT / "docs/examples/engine_pages.py", durable_location])
    assert output.splitlines() == [b"restored the same map: True", b"verified: True"]


def test_links_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]*)#([\w-]+)\)", page.read_text())]
    assert links
    assert [link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))] == []


def test_the_tour_names_code_that_exists():
    stops = re.findall(r"^\| `(\S+\.py)`: `([\w.]+)`", (ROOT / "docs/development.md").read_text(), re.MULTILINE)
    assert len(stops) > 10
    for file, name in stops:
        assert pkgutil.resolve_name(f"pagestore.{file.removesuffix('.py').replace('/', '.')}:{name}")
