"""AdaDecay, AlphaDecay and Tikhonov decay, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oracle
import ouidecay_jax as od
from support import normal, plain_params


@pytest.mark.parametrize("alpha", [4.0, -1.0])
def test_ada_decay(alpha):
    params, grads = plain_params(), jax.tree.map(jnp.sin, plain_params())
    tx = od.add_ada_decay(0.3, alpha=alpha)
    updates, _ = tx.update(grads, tx.init(params), params)
    for name, layer in params.items():
        g = np.asarray(grads[name]["kernel"], np.float64)
        z = (abs(g) - abs(g).mean()) / abs(g).std()
        expected = g + 0.3 * 2 / (1 + np.exp(-alpha * z)) * layer["kernel"]
        np.testing.assert_allclose(updates[name]["kernel"], expected, atol=1e-5)
        np.testing.assert_array_equal(updates[name]["bias"], grads[name]["bias"])


def test_ada_decay_is_fixed_decay_where_gradients_are_all_alike():
    params = {"kernel": jnp.ones((7, 11))}
    tx = od.add_ada_decay(0.5)
    updates, _ = tx.update({"kernel": jnp.full((7, 11), 0.3)}, tx.init(params), params)
    np.testing.assert_allclose(updates["kernel"], 0.8, atol=1e-3)


def tail_index(kernel):
    x = np.sort(np.linalg.svd(np.float64(kernel), compute_uv=False).ravel() ** 2)
    i = len(x) // 2
    return 1 + (len(x) - i) / np.log(x[i:] / x[i]).sum()


def test_alpha_decay():
    kernels = {
        "square": normal(51, 51),
        "tall": normal(200, 50),
        "conv": normal(3, 3, 8, 16),
        "narrow": normal(49, 300),
        "stack": normal(2, 60, 70) ** np.array([1, 3])[:, None, None],
    }
    params = {name: {"kernel": jnp.float32(kernel)} for name, kernel in kernels.items()}
    tx = od.add_alpha_decay(0.1, interval=2, scale_range=(0.5, 2), stacks={"stack": 0})
    update, zeros = jax.jit(tx.update), optax.tree.zeros_like(params)
    updates, state = update(zeros, tx.init(params), params)

    slices = {f"stack/{i}": kernel for i, kernel in enumerate(kernels.pop("stack"))}
    signal = {name: tail_index(k) for name, k in (kernels | slices).items() if name != "narrow"}
    expected = oracle.rescale(signal, 0.5, 2) | {"narrow": 1}
    assert od.multipliers(state) == pytest.approx(expected, abs=1e-3)
    decayed = 0.1 * expected["conv"] * kernels["conv"]
    np.testing.assert_allclose(updates["conv"]["kernel"], decayed, rtol=1e-3)
    assert od.metrics(state)["signal/square"] == pytest.approx(signal["square"], rel=1e-3)
    for refresh_count in (2, 2, 3):
        _, state = update(zeros, state, params)
        assert state.refreshes == refresh_count


def test_alpha_decay_refuses_a_model_that_is_too_narrow():
    params, tx = plain_params(), od.add_alpha_decay(0.1)
    with pytest.raises(ValueError, match="50 or more singular values"):
        tx.update(params, tx.init(params), params)


@pytest.mark.parametrize(
    "gamma", [np.eye(5), np.diag(np.sqrt([0, 1, 2, 3, 9])), np.diff(np.eye(5), axis=0)]
)
def test_tikhonov_reaches_the_closed_form(gamma):
    x, y = normal(40, 5), normal(40, seed=1)
    tx = optax.chain(od.add_tikhonov_decay(0.3, lambda w: gamma @ w), optax.sgd(0.2))

    def step(carry, _):
        w, state = carry
        updates, state = tx.update(x.T @ (x @ w - y) / 40, state, w)
        return (w + updates, state), None

    (w, _), _ = jax.lax.scan(step, (jnp.zeros(5), tx.init(jnp.zeros(5))), length=300)
    expected = np.linalg.solve(x.T @ x / 40 + 0.3 * gamma.T @ gamma, x.T @ y / 40)
    np.testing.assert_allclose(w, expected, atol=1e-5)
