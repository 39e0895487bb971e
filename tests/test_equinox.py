import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle
import ouidecay_jax as od
from ouidecay_jax.equinox import capture
from support import KEY, applied_decay, measure_oui, normal

eqx = pytest.importorskip("equinox")


def apply_to_batch(model, *inputs):
    return jax.vmap(model)(*inputs)


def randomize(build_model):
    """Fills a model with NumPy's random numbers, since JAX's take seconds to compile."""
    generator = np.random.default_rng(0)

    def fill(leaf):
        is_array = isinstance(leaf, jax.ShapeDtypeStruct)
        return jnp.asarray(generator.normal(size=leaf.shape), leaf.dtype) if is_array else leaf

    return jax.tree.map(fill, eqx.filter_eval_shape(build_model))


def test_each_matrix_is_decayed_by_its_own_oui():
    model, x = randomize(lambda: eqx.nn.MLP(4, 2, 16, 4, key=KEY)), normal(16, 4)
    outputs, hidden = {}, x
    for index, layer in enumerate(model.layers):
        outputs[index] = hidden @ layer.weight.T + layer.bias
        hidden = np.maximum(outputs[index], 0)
    y, intermediates = eqx.filter_jit(capture(apply_to_batch))(model, x)
    np.testing.assert_allclose(y, outputs[4], rtol=1e-4)
    decay, _ = applied_decay(eqx.filter(model, eqx.is_array), intermediates)
    expected = {0: 1, 4: 1} | oracle.multipliers_of({index: outputs[index] for index in (1, 2, 3)})
    for index, layer in enumerate(decay.layers):
        np.testing.assert_allclose(layer.weight, expected[index], atol=1e-4)
        np.testing.assert_array_equal(layer.bias, 0)


def test_a_convolution_whose_channels_equal_the_side():
    model, x = (
        randomize(lambda: {"conv": eqx.nn.Conv2d(5, 5, 3, 1, 1, key=KEY)}),
        normal(5, 5, 5, 5),
    )
    expected = oracle.layer_oui(np.moveaxis(jax.vmap(model["conv"])(x), 1, -1))
    actual = measure_oui(lambda model, x: jax.vmap(model["conv"])(x), model, x)
    assert actual == pytest.approx({"conv": expected})


def test_a_convolution_with_one_channel():
    model, x = randomize(lambda: eqx.nn.Conv1d(2, 1, 3, key=KEY)), normal(9, 2, 5)
    expected = oracle.layer_oui(jax.vmap(model)(x).swapaxes(1, 2))
    assert measure_oui(apply_to_batch, model, x) == pytest.approx({"weight": expected})


def test_attention_which_maps_its_projections_over_tokens():
    model, x = randomize(lambda: eqx.nn.MultiheadAttention(2, 6, key=KEY)), normal(6, 6, 6)
    valid = np.arange(6) <= np.arange(6)[:, None]
    actual = measure_oui(apply_to_batch, model, x, x, x, layers="*", valid=valid)
    assert actual["key_proj"] == pytest.approx(oracle.layer_oui(x @ model.key_proj.weight.T, valid))
    assert actual["output_proj"] == pytest.approx(oracle.layer_oui(jax.vmap(model)(x, x, x), valid))


def test_an_embedding_is_the_first_layer():
    def build_model():
        layers = [eqx.nn.Linear(4, 4, key=KEY) for _ in range(4)]
        return eqx.nn.Sequential([eqx.nn.Embedding(8, 4, key=KEY), *layers])

    actual = measure_oui(apply_to_batch, randomize(build_model), np.arange(8))
    assert list(actual) == ["layers/1", "layers/2", "layers/3"]


class Attention(eqx.Module):
    key: jax.Array
    value: jax.Array


def test_an_attribute_named_value_is_not_a_box():
    params = {"attn": Attention(normal(4, 4), normal(4, 4))}
    outputs = Attention(normal(16, 4), normal(16, 4) + 1)
    for intermediates in (
        {"attn": outputs},
        {"attn/key": outputs.key, "attn/value": outputs.value},
    ):
        decay, state = applied_decay(params, intermediates)
        assert (decay["attn"].key.mean(), decay["attn"].value.mean()) == pytest.approx((5, 0.67))
    # The names, and so the order of the state's vectors, are those of stored states.
    assert list(od.multipliers(state)) == ["attn", "attn/key"]


def test_a_model_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match=r"jax\.vmap\(model\)"):
        capture(randomize(lambda: eqx.nn.Linear(2, 2, key=KEY)))
