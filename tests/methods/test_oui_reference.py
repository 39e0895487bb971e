"""Agreement with the runs of the paper's authors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import traverse_util

import ouidecay_jax as od
from support import reference


class TraceNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        for index, (channels, stride) in enumerate([(8, 1), (12, 2), (16, 2)]):
            layer = nn.Conv(channels, (3, 3), stride, 1, name=f"conv{index}")
            x = layer(x)
            if index:
                layer.sow("intermediates", "preactivation", x[:, 0, 0])
            x = nn.relu(x)
        x = x.mean((1, 2))
        for index, width in enumerate([32, 24]):
            layer = nn.Dense(width, name=f"dense{index}")
            x = layer(x)
            layer.sow("intermediates", "preactivation", x)
            x = nn.relu(x)
        return nn.Dense(4, name="head")(x)


@pytest.mark.parametrize("name", ["adam", "adamw"])
# The traces are float64. Adam magnifies float32's rounding of the smallest gradients.
@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-5), (False, 1e-4)])
def test_sixty_steps_end_at_the_traced_weights(name, x64, tolerance):
    trace = reference(f"trace_{name}.npz")

    def weights(prefix):
        flat = {k.removeprefix(prefix): trace[k] for k in trace if k.startswith(prefix)}
        return traverse_util.unflatten_dict(flat, sep="/")

    tx = getattr(od, name)(3e-3, float(trace["weight_decay"]), b1=0.95, b2=0.95, interval=10)

    @jax.jit
    def step(params, state, images, labels):
        def loss(params):
            logits, sown = TraceNetwork().apply({"params": params}, images, mutable="intermediates")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), sown

        grads, sown = jax.grad(loss, has_aux=True)(params)
        updates, state = tx.update(grads, state, params, intermediates=sown)
        return optax.apply_updates(params, updates), state

    with jax.enable_x64(x64):
        params = jax.tree.map(jnp.asarray, weights("initial/"))
        state = tx.init(params)
        for t in range(60):
            params, state = step(params, state, trace["images"][t % 4], trace["labels"][t % 4])
    gaps = jax.tree.map(lambda a, b: np.abs(np.asarray(a) - b).max(), params, weights("final/"))
    assert max(jax.tree.leaves(gaps)) < tolerance
    decays = [od.metrics(state)[f"decay/{layer}"] for layer in trace["layers"]]
    np.testing.assert_allclose(decays, trace["decay"][-1], rtol=1e-4)


def test_rescale_gives_the_logged_decays():
    logs = reference("published_schedules.npz")
    models = {key.split("/")[0] for key in logs}
    assert len(models) == 4
    for model in models:
        scale_range = tuple(logs[f"{model}/scale_range"])
        actual = jax.vmap(od.rescale, (0, None))(logs[f"{model}/oui"], scale_range)
        decays = actual * logs[f"{model}/weight_decay"]
        np.testing.assert_allclose(decays, logs[f"{model}/decay"], rtol=1e-4)
