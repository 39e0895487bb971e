"""Small networks, data and checks that many tests share."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import traverse_util

import oracle
import ouidecay_jax as od
from ouidecay_jax.linen import capture

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
LAYERS = ("a", "b", "c")
on_virtual_devices = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU")


def reference(name):
    path = ROOT.parent / "shared" / "reference" / name
    if not path.exists():
        pytest.skip(f"{name} is not at hand")
    return np.load(path)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def plain_params(dtype=jnp.float32):
    return {
        name: {
            "kernel": jnp.asarray(normal(4, 4, seed=i), dtype),
            "bias": jnp.asarray(normal(4, seed=i), dtype),
        }
        for i, name in enumerate(LAYERS)
    }


def activations(seed=0, batch=16):
    """Three layers whose OUI clearly differ."""
    return {name: normal(batch, 8, seed=(seed, i)) + 0.5 * i for i, name in enumerate(LAYERS)}


def run(tx, params, steps, state=None, start=0):
    """Steps on made-up gradients and activations, which depend on the step alone."""

    @jax.jit
    def step(params, state, intermediates, scale):
        grads = jax.tree.map(lambda w: jnp.sin(w * scale).astype(w.dtype), params)
        updates, state = tx.update(grads, state, params, intermediates=intermediates)
        return optax.apply_updates(params, updates), state

    state = tx.init(params) if state is None else state
    for index in range(start, start + steps):
        params, state = step(params, state, activations(index), index + 1.0)
    return params, state


def applied_decay(params, intermediates, **options):
    """The multiplier that reaches each element of each parameter, in a step that refreshes."""
    tx = od.add_oui_decay(1.0, interval=1, **options)
    ones = jax.tree.map(jnp.ones_like, params)
    zeros = jax.tree.map(jnp.zeros_like, params)
    return jax.jit(tx.update)(zeros, tx.init(params), ones, intermediates=intermediates)


def watched_multipliers(params, intermediates, **options):
    scalars = od.metrics(applied_decay(params, intermediates, **options)[1])
    return {key[4:]: scalars[f"multiplier/{key[4:]}"] for key in scalars if key.startswith("oui/")}


def assert_multipliers(actual, activations):
    assert dict(actual) == pytest.approx(oracle.multipliers_of(activations), abs=1e-4)


def outputs_by_module(model, variables, *args, **kwargs):
    """What each module returned from its first call, by Flax's own means."""
    _, state = model.apply(variables, *args, capture_intermediates=True, **kwargs)
    flat = traverse_util.flatten_dict(state["intermediates"], sep="/")
    return {key.removesuffix("/__call__"): calls[0] for key, calls in flat.items()}


class MLP(nn.Module):
    widths: tuple = (12, 16, 8, 12, 3)

    @nn.compact
    def __call__(self, x):
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width, bias_init=nn.initializers.normal(0.3))(x))
        return nn.Dense(self.widths[-1])(x)


def gradients(model, params, x):
    def loss(params):
        y, intermediates = capture(model.apply)({"params": params}, x)
        return jnp.mean((y - 1) ** 2), intermediates

    return jax.grad(loss, has_aux=True)(params)


def train_step(model, tx, reduce=lambda grads: grads):
    def step(params, state, x):
        grads, intermediates = gradients(model, params, x)
        updates, state = tx.update(reduce(grads), state, params, intermediates=intermediates)
        return optax.apply_updates(params, updates), state

    return step
