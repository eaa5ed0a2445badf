import dataclasses
import json

import numpy as np
import pytest
from click.testing import CliRunner

import pagestore
from pagestore.cli import main


class Command:
    """Runs a verb on one store in this process, and checks its exit status."""

    def __init__(self, location):
        self.location = location

    def __call__(self, verb, *arguments, status=0):
        result = CliRunner().invoke(main, [verb, self.location, *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, verb, *arguments):
        return json.loads(self(verb, *arguments, "--json").stdout, parse_constant=pytest.fail)

    def steps(self, run="base"):
        with pagestore.open(self.location) as store:
            return [checkpoint.step for checkpoint in store.run(run).checkpoints()]


def fill(location):
    """Six steps of "base", with values of a class that is forgotten afterwards."""

    @dataclasses.dataclass
    class Order:
        id: int
        price: float

    pagestore.register(Order, name="shop:Order")
    state = {"u": np.zeros((100, 100)), "orders": {}}
    with pagestore.open(location) as store:
        run = store.run("base", environment=pagestore.Environment("shop", "1.2", (pagestore.Plugin("tax", "3"),)))
        run.resume(lambda: state, params={"rate": 0.5})
        for step in range(1, 6):
            state["u"][step] = step
            state["orders"][step] = Order(step, 1.5)
            with run.commit(step, time=step / 2) as commit:
                commit.save(state, meta={"last": Order(step, float("inf"))})
                commit.append(Order(step, 2.5))
                commit.decide(f"ticket-{step}", Order(step, 3.5))
                commit.decide(step, "by number")
                commit.emit(Order(step, 4.5))
                commit.retain("books", [step])
    del pagestore.values.names.registered_classes["shop:Order"]
    return Command(location)


@pytest.fixture
def anywhere(durable_location):
    return fill(durable_location)


@pytest.fixture
def local(new_location):
    return fill(new_location("lmdb"))


@pytest.fixture
def no_store(durable_location):
    return Command(durable_location)
