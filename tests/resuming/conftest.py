import os
import pickle
import random

import numpy as np
import pytest

import pagestore


@pytest.fixture
def launch(tmp_path):
    def launch(job, *arguments):
        """What `job(store, *arguments)` returns or raises."""
        if (child := os.fork()) == 0:
            try:
                random.seed()
                np.random.seed()
                try:
                    outcome = job(pagestore.open(tmp_path / "store"), *arguments)
                except Exception as error:
                    outcome = error
                (tmp_path / "outcome").write_bytes(pickle.dumps(outcome))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        outcome = pickle.loads((tmp_path / "outcome").read_bytes())
        (tmp_path / "outcome").unlink()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return launch
