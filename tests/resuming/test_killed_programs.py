"""Random programs, killed at random points, equal their uninterrupted runs."""

import subprocess
import sys

import pytest

from tests.resuming import programs

FORMS = "as_a_loop", "with_the_driver", "counting_from_zero", "saving_and_then_logging", "several_runs", "writing_ahead"


@pytest.mark.parametrize("form", FORMS)
def test_no_state_differs_and_no_record_is_lost_or_doubled(tmp_path, form):
    seeds = [str(seed) for seed in range(12 if form in FORMS[:2] else 6)]
    ended = subprocess.run([sys.executable, programs.__file__, tmp_path, form, *seeds], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) >= 2 * len(seeds)
