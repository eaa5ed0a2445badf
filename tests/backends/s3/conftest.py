import pytest

from pagestore.backends.objects import catalog, compaction, packs, transaction
from pagestore.support import backoff
from tests.backends.s3.fake import FakeBucket


@pytest.fixture
def bucket():
    return FakeBucket()


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(backoff, "sleep", lambda seconds: None)


@pytest.fixture
def small_packs(monkeypatch):
    """Limits so low that a few pages make a large commit, leave the index, and fill a block."""
    for module in (packs, transaction, compaction):
        monkeypatch.setattr(module, "PACK_BYTES", 8192)
    monkeypatch.setattr(transaction, "_INLINE_COMMIT_BYTES", 512)
    monkeypatch.setattr(compaction, "_ENTRIES_WORTH_SHARING", 1)
    monkeypatch.setattr(compaction, "_SHARED_TIERS", 1)
    monkeypatch.setattr(catalog, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(catalog, "_SMALLEST_TIER_BYTES", 0)
