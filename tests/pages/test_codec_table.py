"""A codec is added by one row in the table."""

import numpy as np

import pagestore
from pagestore.pages.codecs import CODECS, Codec


def test_a_new_row_is_used_for_saving_and_loading(monkeypatch):
    secret = np.random.default_rng(0).integers(0, 256, 1 << 18, np.uint8).view(np.int64)
    known = Codec("known by heart", lambda *_: secret.tobytes(), encode=lambda body, width: [])
    monkeypatch.setitem(CODECS, 99, known)
    with pagestore.open("memory://", compression="small") as store:
        store.run("a").save(secret)
        assert store.usage().stored_bytes < secret.nbytes / 10
        assert np.array_equal(store.run("a").load(), secret)
