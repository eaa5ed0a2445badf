"""The short form of each scenario of `tools.stress`. A scenario raises on any fault, and returns what it exercised."""

import pytest
from click.testing import CliRunner

from tools.stress.__main__ import main
from tools.stress.crowd import run_crowd, run_threads
from tools.stress.disk import run_disk
from tools.stress.fuzz import DECODERS, run_fuzz
from tools.stress.kills import run_kills
from tools.stress.machine import run_machine
from tools.stress.outages import run_outages
from tools.stress.pages import run_pages
from tools.stress.programme import Item, run_programme
from tools.stress.sites import fake_site
from tools.stress.solver import run_solver

pytestmark = pytest.mark.usefixtures("small_stores")


@pytest.mark.parametrize(
    ("backend", "count"), [("memory", 1), ("lmdb", 2), ("fake-s3", 2), ("folder", 1), ("minio", 1)]
)
def test_the_store_agrees_with_a_plain_model(new_site, count):
    counts = run_machine(new_site, 1, count)
    assert counts["examples"] == count
    assert counts["collections"] and counts["patch forms"] and counts["predicted forms"]


@pytest.mark.parametrize(("backend", "count"), [("lmdb", 21), ("folder", 7), ("minio", 7)])
def test_no_acknowledged_commit_is_lost_to_a_kill(new_site, count):
    counts = run_kills(new_site, 0, count)
    assert counts["kills"] == count
    assert counts["acknowledged"]


@pytest.mark.parametrize("backend", ["lmdb", "minio"])
def test_a_crowd_loses_nothing(new_site):
    counts = run_crowd(new_site, 0, 2)
    assert counts["commits"] and counts["collections"]


@pytest.mark.parametrize("backend", ["lmdb"])
def test_threads_lose_nothing_beside_compaction(new_site):
    counts = run_threads(new_site, 0, 1.5)
    assert counts["commits"] and counts["copies in"]


@pytest.mark.parametrize("backend", ["lmdb"])
def test_a_solver_under_a_standing_policy_keeps_its_steps_through_kills(new_site):
    counts = run_solver(new_site, 0, 120)
    assert counts["saves"] == 120
    assert counts["kills"] > 2


@pytest.mark.parametrize(("backend", "count"), [("lmdb", 6), ("fake-s3", 2), ("folder", 1)])
def test_damage_is_named_and_never_spreads(new_site, count):
    counts = run_pages(new_site, 0, count)
    assert counts["harms"] == 3 * count
    assert counts["failed reads"]


@pytest.mark.parametrize("backend", ["lmdb"])
def test_a_full_disk_loses_nothing(new_site):
    assert run_disk(new_site, 0, 4)["refused commits"] == 4


def test_the_caller_is_told_the_truth_about_an_s3_error():
    counts = run_outages(fake_site, 0, 20)
    assert counts["done"] and counts["failed"]


def test_decoders_answer_or_refuse():
    counts = run_fuzz(fake_site, 0, 25)
    assert all(counts[f"{name} refused"] for name in DECODERS)


def test_the_command_prints_its_counts_and_refuses_an_unfit_backend():
    assert "1 refused commits" in CliRunner().invoke(main, ["disk", "--count", "1"]).output
    assert CliRunner().invoke(main, ["kills", "--backend", "memory"]).exit_code == 2


def test_the_programme_goes_on_after_a_failure():
    failed, passed = run_programme([Item("kills", "memory", 1), Item("disk", "lmdb", 10)], seed=0, scale=0.1, jobs=1)
    assert not failed.passed and "kills runs on" in failed.text
    assert passed.passed and "1 refused commits" in passed.text
