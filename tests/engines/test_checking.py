from types import SimpleNamespace

from pagestore.checking.contents import LiveContents


def test_describing_a_chain_of_objects_takes_no_quadratic_memory():
    chain = None
    for number in range(2000):
        chain = SimpleNamespace(number=number, rest=chain)
    values = LiveContents.of(chain).values
    assert values["rest", "number"] == "1998"
    assert sum(map(len, values)) < 20_000
