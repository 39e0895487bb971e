"""On four virtual devices, and in two processes."""

import functools
import json
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import oracle
import ouidecay_jax as od
from support import KEY, MLP, activations, normal, on_virtual_devices, plain_params, train_step

pytestmark = on_virtual_devices

X = normal(16, 4)
MEAN = functools.partial(jax.lax.pmean, axis_name="data")


def mesh(kind=AxisType.Auto, shape=(4, 1)):
    return jax.make_mesh(shape, ("data", "model"), (kind, kind))


def start(x=X, **options):
    tx, params = od.adamw(0.01, 0.1, interval=1, **options), MLP().init(KEY, x)["params"]
    return tx, params, tx.init(params)


def on_one_device(x=X):
    tx, params, state = start(x)
    return jax.jit(train_step(MLP(), tx))(params, state, x)


def assert_replicas_match(state, x=X):
    expected = on_one_device(x)[1][1].multiplier
    shards = state[1].multiplier.addressable_shards
    assert len(shards) == 4
    for shard in shards:
        np.testing.assert_allclose(np.ravel(shard.data), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("x", [X, normal(16, 3, 4)], ids=["vectors", "sequences"])
def test_a_sharded_batch_under_jit(kind, x):
    tx, params, state = start(x)
    with jax.set_mesh(mesh(kind)):
        params, state = jax.device_put((params, state), P())
        _, state = jax.jit(train_step(MLP(), tx))(params, state, jax.device_put(x, P("data")))
    assert_replicas_match(state, x)


def test_sharded_parameters():
    (tx, params, _), devices = start(), mesh(shape=(2, 2))

    def place(w):
        spec = P(None, "model") if w.ndim == 2 and w.shape[1] % 2 == 0 else P()
        return jax.device_put(w, NamedSharding(devices, spec))

    params, x = jax.tree.map(place, params), jax.device_put(X, NamedSharding(devices, P("data")))
    params, state = jax.jit(train_step(MLP(), tx))(params, tx.init(params), x)
    assert_replicas_match(state)
    chex.assert_trees_all_close(params, on_one_device()[0], atol=1e-5)


def under_shard_map(step, params, state, check_vma=True):
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    return jax.jit(jax.shard_map(step, mesh=mesh(), **specs))(params, state, X)


def under_pmap(step, params, state):
    return jax.pmap(step, "data", in_axes=(None, None, 0))(params, state, X.reshape(4, 4, 4))


MAPS = [under_shard_map, functools.partial(under_shard_map, check_vma=False), under_pmap]


@pytest.mark.parametrize("mapped", MAPS)
def test_mapped_steps_count_the_whole_batch(mapped):
    tx, params, state = start(axis_name="data")
    _, state = mapped(train_step(MLP(), tx, MEAN), params, state)
    assert_replicas_match(state)
    assert od.metrics(state) == pytest.approx(od.metrics(on_one_device()[1]))


@pytest.mark.parametrize("mapped", MAPS)
@pytest.mark.parametrize("axis_name", [None, "model", "typo"])
def test_a_forgotten_or_wrong_axis_name_is_an_error(mapped, axis_name):
    tx, params, state = start(axis_name=axis_name)
    with pytest.raises(ValueError, match="axis_name"):
        mapped(train_step(MLP(), tx, MEAN), params, state)


def test_independent_runs_under_pmap():
    tx, params, state = start(axis_name=())
    _, state = under_pmap(train_step(MLP(), tx), params, state)
    np.testing.assert_allclose(state[1].multiplier[2], on_one_device(X[8:12])[1][1].multiplier)


def test_one_sample_on_each_device_is_a_batch():
    params, intermediates = plain_params(), activations(batch=4)
    tx = od.add_oui_decay(0.1, interval=1, axis_name="data")

    def update(intermediates):
        return tx.update(params, tx.init(params), params, intermediates=intermediates)[1]

    state = jax.jit(jax.shard_map(update, mesh=mesh(), in_specs=P("data"), out_specs=P()))(
        intermediates
    )
    assert od.multipliers(state) == pytest.approx(oracle.multipliers_of(intermediates), abs=1e-4)


WORKER = """
import json, sys
import jax, numpy as np
import ouidecay_jax as od

jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
whole = json.loads(sys.argv[3])
own = {name: np.split(np.float32(whole[name]), 2)[jax.process_index()] for name in whole}
intermediates = jax.make_array_from_process_local_data(rows, own)
params, tx = {name: np.ones((2, 2)) for name in intermediates}, od.add_oui_decay(0.1, interval=1)
update = jax.jit(lambda values: tx.update(params, tx.init(params), params, intermediates=values))
_, state = update(intermediates)
print(json.dumps({name: float(value) for name, value in od.multipliers(state).items()}))
"""


def test_two_processes_agree_with_the_whole_batch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    intermediates = json.dumps({name: values.tolist() for name, values in activations().items()})
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, i, intermediates], stdout=subprocess.PIPE
        )
        for i in "01"
    ]
    for worker in workers:
        actual = json.loads(worker.communicate(timeout=120)[0].splitlines()[-1])
        assert actual == pytest.approx(oracle.multipliers_of(activations()), abs=1e-4)
