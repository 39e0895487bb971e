"""OUIDecay inside optax's wrappers and JAX's transforms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oracle
import ouidecay_jax as od
from support import (
    KEY,
    MLP,
    activations,
    assert_multipliers,
    normal,
    plain_params,
    run,
    train_step,
)


def adamw(**options):
    return od.adamw(0.01, 0.1, interval=2, window=1, **options)


def around(scale):
    decay = od.add_oui_decay(0.1, interval=2, window=1)
    return optax.chain(scale, decay, optax.scale_by_learning_rate(0.01))


def injected(**options):
    return optax.inject_hyperparams(od.adamw, **options)


WRAPPED = {
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(1.0), adamw()),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(1.0)), ("adamw", adamw())),
    "apply_if_finite": lambda: optax.apply_if_finite(adamw(), 3),
    "masked": lambda: optax.masked(adamw(), od.default_mask),
    "injected": lambda: injected()(0.01, 0.1, interval=2, window=1),
    "injected mask": lambda: injected(static_args="mask")(
        0.01, 0.1, interval=2, window=1, mask=od.default_mask
    ),
    "lion": lambda: around(optax.scale_by_lion()),
    "muon": lambda: around(optax.chain(optax.contrib.muon(1.0), optax.scale(-1))),
}


@pytest.mark.parametrize("make", WRAPPED.values(), ids=WRAPPED)
def test_each_layer_s_decay_reaches_the_updates_through_wrappers(make):
    tx = make()
    params, state = run(tx, plain_params(), 4)
    assert_multipliers(od.multipliers(state), activations(3))

    # With the gradient and the state held fixed, only the decay depends on the weights.
    grads = jax.tree.map(jnp.cos, params)
    update = jax.jit(lambda w: tx.update(grads, state, w, intermediates=activations())[0])
    difference = optax.tree.sub(update(optax.tree.scale(2, params)), update(params))
    for name, multiplier in oracle.multipliers_of(activations(3)).items():
        expected = -0.01 * 0.1 * multiplier * params[name]["kernel"]
        np.testing.assert_allclose(difference[name]["kernel"], expected, atol=1e-6)


def test_an_injected_decay_can_be_changed():
    tx = injected()(0.01, 0.1, interval=2)
    params, state = run(tx, plain_params(), 2)
    state.hyperparams["weight_decay"] = jnp.float32(0.5)
    scalars = od.metrics(run(tx, params, 1, state)[1])
    assert scalars["decay/a"] == pytest.approx(0.5 * 5)


def test_an_injected_mask_function_names_the_fix():
    with pytest.raises((TypeError, ValueError), match="static_args"):
        run(injected()(0.01, 0.1, mask=od.default_mask), plain_params(), 1)


def test_multi_steps_counts_optimizer_steps_and_reads_the_last_micro_batch():
    _, state = run(optax.MultiSteps(adamw(), 3), plain_params(), 8)
    assert od.metrics(state)["ouidecay/step"] == 2
    assert_multipliers(od.multipliers(state), activations(5))


def test_a_wrapper_that_drops_intermediates_is_an_error():
    tx = optax.chain(optax.clip(1.0), optax.MultiSteps(adamw(), 2))
    with pytest.raises(ValueError, match=r"MultiSteps\(optax.chain"):
        run(tx, plain_params(), 1)


def test_a_step_that_apply_if_finite_rejects_is_not_counted():
    params, tx = plain_params(), optax.apply_if_finite(adamw(), 3)
    broken = jax.tree.map(lambda w: w * np.nan, params)
    _, state = tx.update(broken, tx.init(params), params, intermediates=activations())
    assert od.metrics(state)["ouidecay/step"] == 0


def test_a_frozen_layer_neither_shrinks_nor_competes():
    labels = {"a": "frozen", "b": "trained", "c": "trained"}
    tx = optax.partition({"frozen": optax.set_to_zero(), "trained": adamw()}, labels)
    params, state = run(tx, plain_params(), 4)
    chex.assert_trees_all_equal(params["a"], plain_params()["a"])
    assert od.multipliers(state) == pytest.approx({"b": 5, "c": 0.67})


def test_a_mask_can_decay_biases_and_spare_a_layer():
    params = plain_params()
    tx = od.add_oui_decay(1.0, interval=1, mask=lambda _: {"a": False, "b": True, "c": True})
    zeros = optax.tree.zeros_like(params)
    updates, _ = tx.update(zeros, tx.init(params), params, intermediates=activations())
    for name, factor in {"a": 0, "b": 5, "c": 0.67}.items():
        expected = optax.tree.scale(factor, params[name])
        chex.assert_trees_all_close(updates[name], expected, atol=1e-5)


def test_tree_get_and_map_params():
    tx = adamw()
    params, state = run(tx, plain_params(), 3)
    assert optax.tree.get(state, "count") == 3
    zeroed = optax.tree.map_params(tx, jnp.zeros_like, state)
    assert od.metrics(zeroed) == od.metrics(state)
    chex.assert_trees_all_equal(optax.tree.get(zeroed, "mu"), optax.tree.zeros_like(params))


@pytest.mark.parametrize("tx", [adamw(), od.auto_adamw(0.01, total_steps=50)], ids=["oui", "auto"])
def test_map_params_gives_every_leaf_a_sharding_in_the_state_s_own_structure(tx):
    state = tx.init(plain_params())
    labels = optax.tree.map_params(
        tx,
        lambda _, label: label,
        state,
        jax.tree.map(lambda _: "like a parameter", plain_params()),
        transform_non_params=lambda _: "replicated",
    )
    assert jax.tree.structure(labels) == jax.tree.structure(state)
    assert set(jax.tree.leaves(labels[1])) == {"replicated"}
    assert set(jax.tree.leaves(labels[0].mu)) == {"like a parameter"}
    other_layers = tx.init({"x": plain_params()["a"]})
    assert jax.tree.structure(labels[1]) != jax.tree.structure(other_layers[1])


def test_a_whole_run_inside_scan():
    model, tx, batches = MLP(), adamw(), normal(6, 16, 4)
    params = model.init(KEY, batches[0])["params"]
    step = jax.jit(train_step(model, tx))
    looped = start = (params, tx.init(params))
    for x in batches:
        looped = step(*looped, x)

    def body(carry, x):
        carry = step(*carry, x)
        return carry, od.multipliers(carry[1])

    scanned, history = jax.lax.scan(body, start, batches)
    chex.assert_trees_all_close(scanned, looped, atol=1e-5)
    assert history["Dense_1"][-1] == pytest.approx(od.multipliers(looped[1])["Dense_1"])


def test_vmap_over_seeds_and_weight_decay():
    model, batches = MLP(), normal(4, 16, 4)

    def train(seed, weight_decay):
        tx = od.adamw(0.01, weight_decay, interval=2)
        params = model.init(jax.random.key(seed), batches[0])["params"]
        step = train_step(model, tx)
        return jax.lax.scan(lambda c, x: (step(*c, x), None), (params, tx.init(params)), batches)[0]

    seeds, decays = jnp.arange(2), jnp.array([0.1, 2.0])
    together, alone = jax.jit(jax.vmap(train))(seeds, decays), jax.jit(train)
    for index in range(2):
        one = optax.tree.cast_like(jax.tree.map(lambda x, i=index: x[i], together), together)
        chex.assert_trees_all_close(one, alone(seeds[index], decays[index]), atol=1e-5)
    assert od.multipliers(together[1])["Dense_1"].shape == (2,)
    with pytest.raises(ValueError, match="several runs"):
        od.metrics(together[1])


def test_float16_keeps_a_small_decay():
    params = optax.tree.full_like(plain_params(jnp.float16), 1000)
    tx = od.add_oui_decay(1e-8, interval=1)
    zeros = optax.tree.zeros_like(params)
    updates, _ = tx.update(zeros, tx.init(params), params, intermediates=activations())
    expected = 1e-5 * oracle.multipliers_of(activations())["a"]
    assert float(updates["a"]["kernel"][0, 0]) == pytest.approx(expected, rel=0.01)
