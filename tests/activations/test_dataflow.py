"""`capture` finds each layer's pre-activations and parameters. The models are plain functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle
from ouidecay_jax.equinox import capture
from support import applied_decay, measure_oui, normal, on_virtual_devices

X = normal(16, 4)
LAYER = {"kernel": normal(4, 4, seed=1), "bias": normal(4, seed=2)}
PREACTIVATIONS = X @ LAYER["kernel"] + LAYER["bias"]


def apply_dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def test_each_matrix_of_one_module_is_read_before_its_activation():
    def forward(params, x):
        first = x @ params["w1"] + params["b1"]
        return first, jax.nn.relu(first) @ params["w2"] + params["b2"]

    params = {"w1": LAYER["kernel"], "b1": LAYER["bias"], "w2": X[:4], "b2": X[4]}
    expected = dict(zip(["w1", "w2"], map(oracle.oui, forward(params, X)), strict=True))
    assert measure_oui(forward, params, X) == pytest.approx(expected)


def test_the_bias_of_a_following_normalization_is_not_the_layer_s():
    def forward(params, x):
        return (x @ params["a"]["kernel"] - 1) * 2 + params["norm"]["bias"]

    params = {"a": {"kernel": LAYER["kernel"]}, "norm": {"bias": np.float32([9, 9, 9, 9])}}
    assert measure_oui(forward, params, X) == pytest.approx({"a": oracle.oui(X @ LAYER["kernel"])})


def test_a_residual_block_is_not_taken_for_an_adapter():
    def forward(params, x):
        hidden = x @ params["a"]
        return hidden + hidden @ params["b"] @ params["c"]

    assert list(measure_oui(forward, dict.fromkeys("abc", LAYER["kernel"]), X)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "apply_adapted",
    [
        lambda w, x: apply_dense(w["base"], x) + 2 * (x @ w["down"] @ w["up"]),
        lambda w, x: x @ (w["base"]["kernel"] + 2 * w["down"] @ w["up"]) + w["base"]["bias"],
    ],
    ids=["parallel", "merged"],
)
def test_an_adapter_follows_the_adapted_output(apply_adapted):
    def forward(params, x):
        return {name: apply_adapted(layer, x) for name, layer in params.items()}

    params = {
        name: {"base": LAYER, "down": normal(4, 2, seed=seed), "up": seed * normal(2, 4)}
        for seed, name in enumerate("abc")
    }
    outputs, intermediates = capture(forward)(params, X)
    decay, _ = applied_decay(params, intermediates)
    for name, expected in oracle.multipliers_of(outputs).items():
        for matrix in (decay[name]["base"]["kernel"], decay[name]["down"], decay[name]["up"]):
            np.testing.assert_allclose(matrix, expected, atol=1e-4)


@jax.custom_vjp
def multiply(x, kernel):
    return x @ kernel


multiply.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


def test_a_product_with_a_custom_gradient_is_read_and_differentiated():
    def forward(params, x):
        return (multiply(x, params["a"]["kernel"]) + params["a"]["bias"]).sum()

    params = {"a": LAYER}
    assert measure_oui(forward, params, X) == pytest.approx({"a": oracle.oui(PREACTIVATIONS)})
    grads, _ = jax.grad(capture(forward), has_aux=True)(params, X)
    np.testing.assert_allclose(grads["a"]["kernel"], X.T @ np.ones((16, 4)), atol=1e-5)


@on_virtual_devices
def test_a_product_inside_shard_map_is_read():
    def forward(params, x):
        mesh = jax.sharding.Mesh(jax.devices(), "data")
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
        return jax.shard_map(apply_dense, mesh=mesh, **specs)(params["a"], x)

    assert measure_oui(forward, {"a": LAYER}, X) == pytest.approx({"a": oracle.oui(PREACTIVATIONS)})


def test_a_kernel_that_the_data_modulates_is_read():
    def forward(params, x):
        return jnp.einsum("bd,bdf->bf", x, params["a"]["kernel"] * x[:, :, None])

    expected = oracle.oui(X**2 @ LAYER["kernel"])
    assert measure_oui(forward, {"a": LAYER}, X) == pytest.approx({"a": expected})


@pytest.mark.parametrize(
    ("apply_unreadable", "message"),
    [
        (lambda layer, x: jax.lax.cond(True, apply_dense, lambda _, x: x, layer, x), "`cond`"),
        (lambda layer, x: (x[:, None] * layer["kernel"]).max(1), "no matrix product"),
        (lambda layer, x: apply_dense(layer, x * 1j), "complex"),
        (lambda layer, x: jax.pure_callback(np.matmul, x, x, layer["kernel"]), "output_axes"),
    ],
)
def test_an_unreadable_layer_is_an_error_until_it_is_excluded(apply_unreadable, message):
    def forward(params, x):
        return apply_dense(params["a"], x), apply_unreadable(params["b"], x)

    params = {"a": LAYER, "b": LAYER}
    with pytest.raises((TypeError, ValueError), match=f"{message}.*exclude='b'"):
        measure_oui(forward, params, X)
    assert list(measure_oui(forward, params, X, exclude="b")) == ["a"]


def test_captured_samples_can_be_nested_like_the_parameters():
    def forward(params, x):
        return {"tower": apply_dense(params["dense"], x)}

    params = {"left": {"dense": LAYER}, "right": {"dense": LAYER}}
    results = {name: capture(forward)(params[name], X + (name == "left")) for name in params}
    decay, _ = applied_decay(params, {name: result[1] for name, result in results.items()})
    expected = oracle.multipliers_of({name: result[0]["tower"] for name, result in results.items()})
    assert {name: decay[name]["dense"]["kernel"].mean() for name in params} == pytest.approx(
        expected
    )


def test_the_backward_pass_of_a_model_that_differentiates_itself_is_not_read():
    def forward(params, x):
        return jax.grad(lambda x: jnp.tanh(apply_dense(params["a"], x)).sum())(x)

    assert measure_oui(forward, {"a": LAYER}, X) == pytest.approx({"a": oracle.oui(PREACTIVATIONS)})


def test_python_objects_pass_through():
    def forward(params, x, label, *, repeats):
        return apply_dense(params["a"], x), label * repeats

    (_, text), _ = capture(forward)({"a": LAYER}, X, "ab", repeats=2)
    assert text == "abab"
