"""`check` passes a model that resumes exactly, and names the step, the path and the cause for one that does not."""

import random
import subprocess
import sys

import pytest

import pagestore

TICKS = [0]


class Game:
    """Like an engine that pickles as its constructor's arguments."""

    def __init__(self, size):
        self.size, self.moves = size, 0

    def __getstate__(self):
        return self.size

    def __setstate__(self, size):
        self.__init__(size)


class Tidy:
    made = 0

    def __init__(self):
        self.total, self._cache = 0, {}

    def __getstate__(self):
        return {"total": self.total, "_cache": {}}


def tidy_step(state):
    Tidy.made += 1
    state._cache[state.total] = True
    state.total += Tidy.made + random.random()


def global_step(state):
    TICKS[0] += 1
    return {"t": TICKS[0]}


def set_step(state):
    state["order"] = "".join(state["names"])


def game_step(state):
    state["game"].moves += 1


def test_a_model_with_a_counter_a_cache_and_global_draws_resumes_exactly():
    assert pagestore.check(Tidy, tidy_step).ok
    assert Tidy.made == 0


@pytest.mark.parametrize(
    ("init", "step", "path", "cause"),
    [
        (dict, global_step, ("t",), "test_check.TICKS"),
        (lambda: {"names": set("abcdefghij")}, set_step, ("order",), "the order of a set (such as state['names'])"),
        (lambda: {"game": Game(3)}, game_step, ("game", "moves"), "Game saves itself through its own hooks"),
    ],
)
def test_it_names_the_step_the_path_and_the_cause(init, step, path, cause):
    report = pagestore.check(init, step)
    assert (report.ok, report.step, [each.path for each in report.differences]) == (False, 2, [path])
    assert cause in str(report)


def test_a_scripts_own_global(tmp_path):
    (tmp_path / "model.py").write_text(
        "import pagestore\n"
        "count = 0\n"
        "class Model:\n"
        "    def step(self):\n"
        "        global count\n"
        "        self.seen = count = count + 1\n"
        "print(pagestore.check(Model, Model.step))\n"
    )
    said = subprocess.check_output([sys.executable, tmp_path / "model.py"], text=True)
    assert "state['seen']: 2 -> 1" in said
    assert "__main__.count" in said


def test_a_model_that_fails_by_itself_is_an_error():
    with pytest.raises(pagestore.UsageError, match=r"(?s)fails at step 1.*ZeroDivisionError"):
        pagestore.check(int, lambda state: 1 / state)
