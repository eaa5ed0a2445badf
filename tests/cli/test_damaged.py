"""The verbs that look, on a store with one bad page: the right answer or a clear error, and never a wrong answer."""

import re

import pytest
from click.testing import CliRunner

import pagestore
from pagestore.cli import main
from pagestore.store import backend_of
from tests.damage import corrupt_page, delete_page, reached_pages

LOOKS = [
    ("ls",),
    ("log", "base"),
    ("show", "base", "--depth", "4"),
    ("diff", "base@4", "base@5"),
    ("journal", "base"),
    ("decisions", "base"),
    ("decisions", "base", "ticket-2"),
    ("outbox", "base"),
    ("du",),
]


def about_history(output):
    """Without what is said of the store's size, which harming and mending it changes."""
    return re.sub(r"The store takes .*|(?s:STORE  .*)", "", output)


@pytest.mark.parametrize("harm", [delete_page, corrupt_page])
def test_a_look_is_right_or_names_the_damage(local, harm, tmp_path):
    def look(verb, *arguments):
        return CliRunner().invoke(main, [verb, local.location, *arguments], catch_exceptions=False)

    looks = [*LOOKS, ("report", str(tmp_path / "report.html"))]
    sound = {words: local(*words).stdout for words in looks}
    refused = set()
    with pagestore.open(local.location) as store:
        for page_id in reached_pages(store):
            with backend_of(store).source().view() as view:
                form = bytes(view.form(bytes.fromhex(page_id)))
            harm(store, page_id)
            for words in looks:
                result = look(*words)
                if result.exit_code == 0:
                    assert about_history(result.stdout) == about_history(sound[words])
                else:
                    assert result.exit_code == 1, result.output
                    assert "verify" in result.stderr
                    assert len(result.stderr.splitlines()) <= 2
                    refused.add(words)
            with backend_of(store)._database.write() as table:
                table.put_forms({bytes.fromhex(page_id): form})
    assert refused >= set(LOOKS) - {("ls",), ("du",)}
    local("verify")
