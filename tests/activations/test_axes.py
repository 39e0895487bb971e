"""`capture` derives each layer's batch and unit axes. The models are plain functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle
import ouidecay_jax as od
from ouidecay_jax.equinox import capture
from support import applied_decay, measure_oui, normal, on_virtual_devices

SIZE = 6  # Of every axis, so that no shape reveals an axis's role.
X = normal(SIZE, SIZE, SIZE)
VALID = np.arange(SIZE) < np.array([6, 1, 3, 0, 5, 2])[:, None]


def build_params(**ranks):
    return {
        name: {"kernel": normal(*[SIZE] * rank, seed=index + 1)}
        for index, (name, rank) in enumerate(ranks.items())
    }


def project(subscripts):
    return lambda params, x: jnp.einsum(subscripts, x, params["a"]["kernel"])


@pytest.mark.parametrize("output", ["bcf", "cbf", "cfb", "bfc", "fbc", "fcb"])
def test_identical_samples_give_zero_in_any_output_order(output):
    forward, params = project(f"bd,cdf->{output}"), build_params(a=3)
    identical = np.tile(normal(SIZE), (SIZE, 1))
    assert measure_oui(forward, params, identical) == {"a": 0}
    expected = oracle.oui(np.einsum("bd,cdf->bcf", X[0], params["a"]["kernel"]))
    assert measure_oui(forward, params, X[0]) == pytest.approx({"a": expected})


@pytest.mark.parametrize("output", ["btf", "tbf", "bft", "ftb"])
@pytest.mark.parametrize("valid", [None, VALID], ids=["all", "padded"])
def test_a_sequence_is_read_alike_in_any_output_order(output, valid):
    params = build_params(a=2)
    expected = oracle.layer_oui(X @ params["a"]["kernel"], valid)
    actual = measure_oui(project(f"btd,df->{output}"), params, X, valid=valid)
    assert actual == pytest.approx({"a": expected})


@pytest.mark.parametrize("valid", [None, VALID], ids=["all", "padded"])
def test_a_fused_projection_gets_the_mean_of_its_parts(valid):
    params = build_params(a=4)
    parts = np.einsum("btd,cndh->cbtnh", X, params["a"]["kernel"])
    expected = np.mean([oracle.layer_oui(part, valid) for part in parts])
    actual = measure_oui(project("btd,cndh->cbtnh"), params, X, valid=valid)
    assert actual == pytest.approx({"a": expected})


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["batch-major", "time-major"])
def test_flattened_tokens_are_split_into_samples_again(order):
    def forward(params, x):
        return x.transpose(order).reshape(-1, SIZE) @ params["a"]["kernel"]

    params = build_params(a=2)
    expected = oracle.layer_oui(X @ params["a"]["kernel"], VALID)
    assert measure_oui(forward, params, X, valid=VALID) == pytest.approx({"a": expected})


def attend_over_axis_0(params, x):
    query = x @ params["a"]["kernel"]
    mixed = jnp.einsum("bts,sbd->tbd", jnp.einsum("tbd,sbd->bts", query, x), x)
    return mixed @ params["b"]["kernel"]


def pool_axis_0(params, x):
    return jnp.tanh(x @ params["a"]["kernel"]).mean(0) @ params["b"]["kernel"]


def recur_over_axis_0(params, x):
    def step(state, inputs):
        return jnp.tanh(inputs + state @ params["b"]["kernel"]), None

    return jax.lax.scan(step, jnp.zeros((SIZE, SIZE)), x @ params["a"]["kernel"])[0]


@pytest.mark.parametrize("forward", [attend_over_axis_0, pool_axis_0, recur_over_axis_0])
def test_a_time_major_input_is_recognized_by_what_the_model_mixes(forward):
    params = build_params(a=2, b=2)
    expected = oracle.layer_oui(X.swapaxes(0, 1) @ params["a"]["kernel"], VALID)
    assert measure_oui(forward, params, X, valid=VALID.T)["a"] == pytest.approx(expected)


def test_batch_axis_settles_a_model_that_mixes_nothing():
    forward, params = project("tbd,df->tbf"), build_params(a=2)
    expected = oracle.layer_oui(X.swapaxes(0, 1) @ params["a"]["kernel"])
    assert measure_oui(forward, params, X, batch_axis=1) == pytest.approx({"a": expected})


def mix_samples(params, x):
    rows = x.reshape(-1, SIZE)
    return (rows @ rows.T @ rows).reshape(x.shape) @ params["a"]["kernel"]


def test_a_model_that_mixes_every_axis_names_batch_axis():
    params = build_params(a=2)
    with pytest.raises(ValueError, match="batch_axis=0"):
        measure_oui(mix_samples, params, X)
    expected = oracle.layer_oui(mix_samples(params, X))
    assert measure_oui(mix_samples, params, X, batch_axis=0) == pytest.approx({"a": expected})


def test_the_only_axis_besides_the_features_is_the_batch_even_if_mixed():
    params = build_params(a=2)
    expected = oracle.oui(mix_samples(params, X[0]))
    assert measure_oui(mix_samples, params, X[0]) == pytest.approx({"a": expected})


@pytest.mark.parametrize("hop_count", [1, 2])
def test_the_nodes_of_a_graph_are_its_samples(hop_count):
    def forward(params, nodes, adjacency):
        first = hidden = nodes @ params["a"]["kernel"]
        for _ in range(hop_count):
            hidden = adjacency @ hidden
        return {"a": first, "b": hidden @ params["b"]["kernel"]}

    params = build_params(a=2, b=2)
    expected = {name: oracle.oui(y) for name, y in forward(params, X[0], X[1]).items()}
    assert measure_oui(forward, params, X[0], X[1]) == pytest.approx(expected)


def test_a_recurrent_cell_counts_only_the_real_steps():
    def forward(params, x):
        def step(total, inputs):
            return total + inputs @ params["a"]["kernel"], None

        return jax.lax.scan(step, jnp.zeros((SIZE, SIZE)), x.swapaxes(0, 1))[0]

    params = build_params(a=2)
    expected = oracle.oui((X @ params["a"]["kernel"])[VALID])
    assert measure_oui(forward, params, X, valid=VALID) == pytest.approx({"a": expected})


def test_micro_batches_inside_the_model_form_one_batch():
    def forward(params, x):
        return jax.lax.map(lambda part: part @ params["a"]["kernel"], x.reshape(2, 3, SIZE))

    params, valid = build_params(a=2), VALID[:, 1]
    expected = oracle.oui((X[0] @ params["a"]["kernel"])[valid])
    assert measure_oui(forward, params, X[0], valid=valid) == pytest.approx({"a": expected})


def apply_stack(params, x):
    def step(x, kernel):
        return (y := x @ kernel), y

    return jax.lax.scan(step, x, params["a"]["kernel"])[1]


def test_micro_batches_around_a_stack_of_the_same_length():
    params = build_params(a=3)
    intermediates = jax.lax.map(lambda x: capture(apply_stack)(params, x)[1], X)
    expected = oracle.multipliers_of(dict(enumerate(apply_stack(params, X.reshape(-1, SIZE)))))
    decay, _ = applied_decay(params, intermediates, stacks={"a": 0})
    np.testing.assert_allclose(decay["a"]["kernel"][:, 0, 0], list(expected.values()), atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 3), (6,)], ids=["stored nested", "reshaped"])
def test_nested_scans_over_a_stack(shape):
    def forward(params, x):
        def apply_group(x, kernels):
            outputs = apply_stack({"a": {"kernel": kernels}}, x)
            return outputs[-1], outputs

        return jax.lax.scan(apply_group, x, params["a"]["kernel"].reshape(2, 3, SIZE, SIZE))[1]

    params = {"a": {"kernel": normal(*shape, SIZE, SIZE, seed=1)}}
    outputs, intermediates = capture(forward)(params, X[0])
    expected = oracle.multipliers_of(dict(enumerate(outputs.reshape(6, SIZE, SIZE))))
    decay, _ = applied_decay(params, intermediates, stacks={"a": tuple(range(len(shape)))})
    actual = decay["a"]["kernel"][..., 0, 0].ravel()
    np.testing.assert_allclose(actual, list(expected.values()), atol=1e-4)


def test_a_sample_whose_axes_were_moved_is_refused():
    forward = functools.partial(capture(project("bd,df->bf")), build_params(a=2))
    with pytest.raises(ValueError, match="along axis 0"):
        od.layer_oui(jax.vmap(forward, out_axes=1)(X)[1])


def test_single_samples_under_an_outer_vmap_form_one_batch():
    params = build_params(a=2)
    _, intermediates = jax.vmap(functools.partial(capture(project("d,df->f")), params))(X[0])
    expected = oracle.oui(X[0] @ params["a"]["kernel"])
    assert od.layer_oui(intermediates) == pytest.approx({"a": expected})


def test_routed_experts_name_output_axes():
    def forward(params, x):
        rows = x[jnp.argsort(x[:, 0])]
        return jax.lax.ragged_dot(rows, params["a"]["kernel"], jnp.ones(SIZE, jnp.int32))

    params = build_params(a=3)
    with pytest.raises(ValueError, match=r"output_axes=\{'a': \(batch_axis, unit_axis\)\}"):
        measure_oui(forward, params, X[0], batch_axis=0)
    actual = measure_oui(forward, params, X[0], output_axes={"a": (0, 1)})
    assert actual == pytest.approx({"a": oracle.oui(forward(params, X[0]))})


def test_a_layer_over_constants_is_not_watched():
    def forward(params, x):
        positions = jnp.eye(SIZE) @ params["b"]["kernel"]
        return (x + positions) @ params["a"]["kernel"]

    assert list(measure_oui(forward, build_params(a=2, b=2), X)) == ["a"]


@on_virtual_devices
@pytest.mark.parametrize(
    "spec", [(None, "model"), (None, None, "model"), (None, None, None, "model"), ("model",)]
)
def test_explicit_sharding_of_any_kernel_axis(spec):
    def forward(params, x):
        sharding = jax.P(spec[0], "data", None, *(*spec, None, None, None)[1:4:2])
        return [
            jnp.einsum("btd,cndh->cbtnh", x, layer["kernel"], out_sharding=sharding)
            for layer in params.values()
        ]

    def step(params, x):
        intermediates = capture(forward, valid=VALID)(params, x)[1]
        return tx.update(params, tx.init(params), params, intermediates=intermediates)[1].signal

    params, tx = build_params(a=4, b=4), od.add_oui_decay(0.1, interval=1)
    expected = [
        np.mean([oracle.layer_oui(p, VALID) for p in np.einsum("btd,cndh->cbtnh", X, w["kernel"])])
        for w in params.values()
    ]
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        sharded = jax.device_put(params, jax.P(*spec)), jax.device_put(X, jax.P("data"))
        np.testing.assert_allclose(jax.jit(step)(*sharded), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_axis": -1}, "`batch_axis` must be"),
        ({"batch_axis": 3}, "`batch_axis` is 3"),
        ({"output_axes": (0, 1)}, "`output_axes` must map"),
        ({"output_axes": {"typo": (0, 1)}}, "'typo' matches no layer"),
        ({"output_axes": {"a": (2, -1)}}, "two different axes"),
        ({"valid": VALID[:, :2]}, "`valid` has shape"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        measure_oui(project("btd,df->btf"), build_params(a=2), X, **options)
