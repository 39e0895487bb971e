import chex
import jax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P

import ouidecay_jax as od
from nnx_support import build_nnx_mlp, nnx_train_step
from ouidecay_jax.linen import TrainState
from support import KEY, MLP, ROOT, gradients, normal, on_virtual_devices, plain_params, run

BATCHES = normal(9, 16, 8)
TX = od.adamw(0.01, 0.1, interval=4, window=3)


def through_orbax(tree, template, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory, template)


def through_msgpack(tree, template, directory):
    return serialization.from_bytes(template, serialization.to_bytes(tree))


def fresh():
    params = MLP().init(KEY, BATCHES[0])["params"]
    return TrainState.create(apply_fn=None, params=params, tx=TX)


@jax.jit
def linen_step(state, x):
    grads, intermediates = gradients(MLP(), state.params, x)
    return state.apply_gradients(grads=grads, intermediates=intermediates)


def trained(state, batches):
    for x in batches:
        state = linen_step(state, x)
    return state


@pytest.mark.parametrize("through", [through_orbax, through_msgpack])
def test_linen_resumes_bit_for_bit_from_any_step(through, tmp_path):
    whole = trained(fresh(), BATCHES)
    for stop in range(1, 7):
        restored = through(trained(fresh(), BATCHES[:stop]), fresh(), tmp_path / str(stop))
        chex.assert_trees_all_equal(trained(restored, BATCHES[stop:]), whole)


@pytest.mark.parametrize("through", [through_orbax, through_msgpack])
def test_nnx_resumes_bit_for_bit_from_inside_a_window(through, tmp_path):
    def pair():
        model = build_nnx_mlp()
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    step, first, second = nnx.jit(nnx_train_step), pair(), pair()
    for x in BATCHES[:6]:
        step(*first, x)
    state = nnx.state(second)
    saved = through(nnx.to_pure_dict(nnx.state(first)), nnx.to_pure_dict(state), tmp_path / "run")
    nnx.replace_by_pure_dict(state, saved)
    nnx.update(second, state)
    for x in BATCHES[6:]:
        step(*first, x)
        step(*second, x)
    chex.assert_trees_all_equal(nnx.state(second), nnx.state(first))
    assert od.metrics(second[1])["ouidecay/refreshes"] == 2


@on_virtual_devices
def test_a_run_resumes_on_another_number_of_devices(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    template = jax.device_put(fresh(), jax.NamedSharding(mesh, P()))
    restored = through_orbax(trained(fresh(), BATCHES[:6]), template, tmp_path / "run")
    rest = [jax.device_put(x, jax.NamedSharding(mesh, P("data"))) for x in BATCHES[6:]]
    chex.assert_trees_all_close(trained(restored, rest), trained(fresh(), BATCHES), atol=1e-5)


def test_a_stored_checkpoint_of_format_1_opens_and_continues():
    """It holds `run(TX, plain_params(), 6)`: after one refresh, and inside the next window."""
    stored = (ROOT / "tests/stored/state-format-1.msgpack").read_bytes()
    params, state = serialization.from_bytes((plain_params(), TX.init(plain_params())), stored)
    assert state[1].window_steps == 1
    resumed = run(TX, params, 3, state, start=6)
    chex.assert_trees_all_close(resumed, run(TX, plain_params(), 9), atol=1e-5)


def test_migration_keeps_the_entries_of_the_layers_that_are_still_decayed():
    stored = serialization.msgpack_restore(
        (ROOT / "tests/stored/state-format-1.msgpack").read_bytes()
    )
    params, stored_state = stored["0"], stored["1"]
    mask = {**od.default_mask(params), "b": False}
    tx = od.adamw(0.01, 0.1, interval=4, window=3, mask=mask)
    state = od.migrate_state(stored_state, tx, params)
    a, _, c = stored_state["1"]["multiplier"]
    assert od.multipliers(state) == {"a": a, "c": c}

    misaligned = state[1]._replace(multiplier=stored_state["1"]["multiplier"])
    with pytest.raises(ValueError, match="migrate_state"):
        run(tx, params, 1, (state[0], misaligned, state[2]))
