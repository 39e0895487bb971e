"""Models that others wrote, and a library other than Flax."""

import functools

import equinox as eqx
import flaxmodels
import jax
import jax.numpy as jnp
import jax_resnet
import numpy as np
import optax
import pytest

import ouidecay_jax as od
from ouidecay_jax.linen import capture
from support import KEY, applied_decay, assert_multipliers, normal, outputs_by_module

MODELS = {
    "jax-resnet": lambda: jax_resnet.ResNet18(n_classes=4, hidden_sizes=(8, 8, 16, 16)),
    "flaxmodels": lambda: flaxmodels.ResNet18(output="logits", pretrained=None, num_classes=4),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_it_trains_unedited(make):
    model, x, labels = make(), normal(8, 32, 32, 3), np.arange(8) % 4
    variables = jax.jit(model.init)(jax.random.key(0, impl="rbg"), x)
    params, tx = variables["params"], od.adamw(1e-4, 0.05, interval=1)

    @jax.jit
    def step(params, state, x):
        def loss(params):
            apply = functools.partial(capture(model.apply), mutable=["batch_stats"])
            (logits, _), intermediates = apply({**variables, "params": params}, x)
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, labels
            ).mean(), intermediates

        (value, intermediates), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = tx.update(grads, state, params, intermediates=intermediates)
        return optax.apply_updates(params, updates), state, value

    outputs = jax.jit(lambda v: outputs_by_module(model, v, x, mutable=True))(variables)
    params, state, first = step(params, tx.init(params), x)
    watched = [key.removeprefix("oui/") for key in od.metrics(state) if key.startswith("oui/")]
    assert len(watched) >= 19
    actual = {name: od.multipliers(state)[name] for name in watched}
    assert_multipliers(actual, {name: outputs[name] for name in watched})
    for _ in range(3):
        params, state, last = step(params, state, x)
    assert last < first


def test_equinox_through_a_dict():
    model, x = eqx.nn.MLP(4, 2, 16, 3, key=KEY), normal(16, 4)
    tx = od.adamw(0.01, 0.1, interval=1)

    def loss(model):
        intermediates, y = {}, x
        for index, layer in enumerate(model.layers[:-1]):
            intermediates[f"layers/{index}"] = jax.vmap(layer)(y)
            y = jax.nn.relu(intermediates[f"layers/{index}"])
        return jnp.mean(jax.vmap(model.layers[-1])(y) ** 2), intermediates

    grads, intermediates = eqx.filter_grad(loss, has_aux=True)(model)
    params = eqx.filter(model, eqx.is_array)
    updates, state = eqx.filter_jit(tx.update)(
        grads, tx.init(params), params, intermediates=intermediates
    )
    assert_multipliers({name: od.multipliers(state)[name] for name in intermediates}, intermediates)
    assert loss(eqx.apply_updates(model, updates))[0] < loss(model)[0]


def test_channels_first_values_are_refused():
    params = {name: eqx.nn.Conv2d(3, 5, 3, key=KEY) for name in "ab"}
    with pytest.raises(ValueError, match="moveaxis"):
        applied_decay(params, {name: normal(8, 5, 6, 6) for name in "ab"})
