"""The verbs that look, on a store with one bad page: the right answer or a clear error, and never a wrong answer."""

import pytest
from click.testing import CliRunner

import pagestore
from pagestore.cli import main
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


@pytest.mark.parametrize("harm", [delete_page, corrupt_page])
def test_a_look_is_right_or_names_the_damage(local, harm, tmp_path):
    def look(verb, *arguments):
        return CliRunner().invoke(main, [verb, local.location, *arguments], catch_exceptions=False)

    looks = [*LOOKS, ("report", str(tmp_path / "report.html"))]
    sound = {words: local(*words).stdout for words in looks}
    refused = set()
    with pagestore.open(local.location) as store:
        for page_id in reached_pages(store):
            with store.backend.source().view() as view:
                form = bytes(view.form(bytes.fromhex(page_id)))
            harm(store, page_id)
            for words in looks:
                result = look(*words)
                if result.exit_code == 0:
                    assert result.stdout == sound[words]
                else:
                    assert result.exit_code == 1, result.output
                    assert "verify" in result.stderr
                    assert len(result.stderr.splitlines()) <= 2
                    refused.add(words)
            with store.backend._database.write() as table:
                table.put_forms({bytes.fromhex(page_id): form})
    assert refused >= set(LOOKS) - {("ls",), ("du",)}
    local("verify")
