"""JAX's arrays and keys come back with their dtypes, weak types and devices."""

import os
from typing import NamedTuple

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import pagestore
from pagestore import EnvironmentMismatchError, UnsupportedValueError
from pagestore.values import stand_ins


@pytest.fixture
def run():
    with pagestore.open("memory://") as store:
        yield store.run("r")


def facts(array):
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    cells = np.asarray(jax.random.key_data(array) if is_key else array)
    return type(array), jax.typeof(array), array.sharding, array.committed, cells.tobytes()


def assert_same(expected, actual):
    assert jax.tree.structure(expected) == jax.tree.structure(actual)
    assert list(map(facts, jax.tree.leaves(expected))) == list(map(facts, jax.tree.leaves(actual)))


def test_arrays_and_keys_of_every_kind(run):
    sharding = NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec("x", None))
    state = {
        "dtypes": [jnp.arange(3).astype(each) for each in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, complex, bool)],
        "weak": [jnp.asarray(2.0), jnp.full(3, 1)],
        "long": jnp.arange(20_000.0),
        "empty": jnp.zeros((0, 2)),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg")), jax.random.PRNGKey(3)],
        "placed": jax.device_put([jnp.asarray(1.0), jax.random.key(4)], jax.devices()[1]),
        "sharded": jax.device_put(jnp.ones((4, 2)), sharding),
    }
    checkpoint = run.save(state)
    assert_same(state, checkpoint.load())
    assert pagestore.state_hash(checkpoint.load()) == checkpoint.state_hash
    assert run.save([jnp.float32, jnp.dtype(jnp.bfloat16)]).load() == [jnp.float32, jnp.dtype(jnp.bfloat16)]


def test_memory_that_jax_shares_is_no_part_of_the_state():
    array = jnp.arange(5.0)
    copy = np.array(array)
    copy.flags.writeable = False
    assert pagestore.state_hash([array, np.asarray(array)]) == pagestore.state_hash([array, copy])


class Moments(NamedTuple):
    count: jax.Array
    mean: dict


@jax.jit(donate_argnums=0)
def train(state):
    key, noise = jax.random.split(state["key"])
    inputs = jax.random.normal(noise, (4, 3), jnp.bfloat16)
    gradient = jax.grad(lambda weights: jnp.sum((inputs @ weights["w"]) ** 2))(state["weights"])
    mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state["moments"].mean, gradient)
    weights = jax.tree.map(lambda old, step: old - state["rate"] * step, state["weights"], mean)
    moments = Moments(state["moments"].count + 1, mean)
    return {"key": key, "moments": moments, "rate": state["rate"] * 0.9, "weights": weights}


def start():
    weights, mean = ({"w": jnp.full((3, 2), each, jnp.bfloat16)} for each in (1, 0))
    moments = Moments(jnp.zeros((), jnp.int32), mean)
    return {"key": jax.random.key(0), "moments": moments, "rate": jnp.asarray(0.1), "weights": weights}


def test_training_goes_on_exactly_from_a_checkpoint(run):
    state = start()
    for step in range(4):
        run.save(state := train(state), step)
    assert_same(state, train(train(run.checkpoint(1).load())))
    train(state)
    with pytest.raises(UnsupportedValueError, match=r"state\['key'\] .* donated"):
        run.save(state)


def test_a_slice(run):
    array = jnp.arange(60_000).reshape(300, 200).astype(jnp.bfloat16)
    run.save({"u": array})
    for key in np.s_[3], np.s_[5, -1], np.s_[::-2, 4]:
        assert_same(array[key], run.load(path=("u", key)))


def test_what_would_change_is_an_error(run):
    with jax.enable_x64():
        run.save(jnp.ones(2, jnp.float64))
        assert run.load().dtype == np.float64
    with pytest.raises(EnvironmentMismatchError, match="jax_enable_x64"):
        run.load()
    with pytest.raises(UnsupportedValueError, match="tracer"):
        jax.jit(run.save)(1.0)

    on_a_tpu = np.ones(2, np.float32), False, ("tpu", "device", 0)
    run.save(stand_ins.stand_in_handler("converted", "jax.Array", ()).build(on_a_tpu))
    with pytest.raises(EnvironmentMismatchError, match="tpu"):
        run.load()
    with jax.default_device(jax.devices()[0]):
        assert run.load().tolist() == [1, 1]
