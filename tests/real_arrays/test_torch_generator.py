"""PyTorch's generators go on exactly in a resumed run, and apart in forks."""

import pytest

import pagestore
from pagestore.engines import Driver

torch = pytest.importorskip("torch")


def draws():
    return torch.rand(2).tolist() + torch.randn(1).tolist()


@pytest.fixture
def run():
    with pagestore.open("memory://", trust=["torch"]) as store:
        run = store.run("r")
        run.resume(dict)
        draws()
        run.save({"own": torch.Generator().manual_seed(1)})
        yield run


def test_resume_puts_the_global_generator_back_and_load_does_not(run):
    expected = draws()
    run.load()
    assert draws() != expected
    run.store.run("r").resume(dict)
    assert draws() == expected


def test_forks_get_the_streams_that_they_ask_for(run):
    def numbers(name, reseed=None):
        run.resume(dict)
        state, _ = run.fork(name, reseed=reseed).resume(dict)
        return draws()[0], torch.rand(1, generator=state["own"]).item()

    parents = draws()[0]
    a, b, seven, again, eight = numbers("a"), numbers("b"), numbers("7", 7), numbers("again", 7), numbers("8", 8)
    assert (a[1], seven) == (b[1], again)
    assert len({parents, *a, b[0], *seven, *eight}) == 8


def test_the_driver_recovers_the_draws_of_steps_and_sources(run):
    def record(name, crash_at=None):
        def step(seen, context):
            if context.step == crash_at:
                raise InterruptedError
            return [*seen, context.input("noise", draws), draws()]

        torch.manual_seed(3)
        return Driver(list, step, every_steps=4).record(run.store.run(name), 8)

    with pytest.raises(InterruptedError):
        record("crashed", crash_at=7)
    assert record("crashed") == record("straight")
