"""What optax expects of any optimizer, for each of ours."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import ouidecay_jax as od
from support import activations, normal, on_virtual_devices

EPS = 1e-4  # optax refuses one that float16 cannot hold.


def before_adam(decay, **options):
    def optimizer(learning_rate, weight_decay):
        return optax.chain(decay(weight_decay, **options), optax.adam(learning_rate, eps=EPS))

    return optimizer


def auto(learning_rate, weight_decay):
    return od.auto_adamw(learning_rate, total_steps=200, eps=EPS)


OPTIMIZERS = {
    "adamw": functools.partial(od.adamw, interval=2, eps=EPS),
    "adam": functools.partial(od.adam, interval=2, eps=EPS),
    "sgd": functools.partial(od.sgd, interval=2, momentum=0.9),
    "ada": before_adam(od.add_ada_decay),
    "alpha": before_adam(od.add_alpha_decay, interval=2),
    "tikhonov": before_adam(od.add_tikhonov_decay, operator=lambda params: params),
    "auto": auto,
}
pytestmark = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def weights(seed=0, dtype=jnp.float32):
    return {
        name: {"kernel": jnp.asarray(normal(3, 17, 17, seed=(seed, i)), dtype)}
        for i, name in enumerate("abc")
    }


def loss(params):
    return optax.tree.norm(optax.tree.sub(params, weights(1)), squared=True) / 2


def update(tx, params, state, **others):
    value, grads = jax.value_and_grad(loss)(params)
    extra = {"intermediates": activations(), "value": value, "held_out_fn": loss, **others}
    return tx.update(grads, state, params, **extra)


def steps(tx, params, count):
    def step(carry, _):
        updates, state = update(tx, *carry)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=count)[0]


def test_it_minimises_a_parabola(make):
    assert loss(steps(make(0.05, 1e-3), weights(), 200)[0]) < 0.01 * loss(weights())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_types_and_shapes_never_change(make, dtype):
    tx, params = make(0.01, 0.1), weights(dtype=dtype)
    state = tx.init(params)
    updates, after = jax.eval_shape(functools.partial(update, tx), params, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((state, after)))


def test_it_is_pure_and_ignores_other_keywords(make):
    tx, params = make(0.01, 0.1), weights()
    state = steps(tx, params, 1)[1]
    fresh = make(0.01, 0.1)  # It has never seen `init`.
    jitted = jax.jit(functools.partial(update, fresh, unheard_of=1))(params, state)
    chex.assert_trees_all_close(update(tx, params, state), jitted, atol=1e-6)


def test_hyperparameters_can_be_injected(make):
    injected = optax.inject_hyperparams(make)(learning_rate=0.01, weight_decay=0.1)
    expected = steps(make(0.01, 0.1), weights(), 5)[0]
    chex.assert_trees_all_close(steps(injected, weights(), 5)[0], expected, atol=1e-5)


def test_accumulated_steps_equal_whole_ones(make):
    accumulated = steps(optax.MultiSteps(make(0.01, 0.1), 2), weights(), 10)[0]
    chex.assert_trees_all_close(accumulated, steps(make(0.01, 0.1), weights(), 5)[0], atol=1e-5)


def test_the_state_can_be_donated_and_mapped(make):
    tx, params = make(0.01, 0.1), weights()
    state = optax.tree.map_params(tx, jnp.zeros_like, tx.init(params))
    expected = update(tx, params, tx.init(params))[0]
    actual, _ = jax.jit(functools.partial(update, tx), donate_argnums=1)(params, state)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    chex.assert_trees_all_close(actual, expected, atol=1e-6)


@on_virtual_devices
@pytest.mark.parametrize("spec", [jax.P(None, "x", "y"), jax.P(("x", "y"))])
def test_explicit_sharding_changes_nothing(make, spec):
    tx = make(0.01, 0.1)
    params = {name: {"kernel": normal(4, 16, 16, seed=i)} for i, name in enumerate("abc")}

    def compute_loss(params):
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(params))

    @jax.jit
    def train(params):
        def step(carry, _):
            value, grads = jax.value_and_grad(compute_loss)(carry[0])
            extra = {"intermediates": activations(), "value": value, "held_out_fn": compute_loss}
            updates, state = tx.update(grads, carry[1], carry[0], **extra)
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), length=6)[0]

    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)):
        actual = jax.device_get(train(jax.device_put(params, spec)))
    chex.assert_trees_all_close(actual, train(params), rtol=1e-3, atol=1e-4)
