import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import oracle
import ouidecay_jax as od
from nnx_support import X, build_nnx_mlp, nnx_train_step
from ouidecay_jax.nnx import capture
from support import KEY, MLP, assert_multipliers, normal, train_step


def optimizer_for(model, wrt=nnx.Param, **options):
    return nnx.Optimizer(model, od.adamw(0.01, 0.1, **{"interval": 1, **options}), wrt=wrt)


@pytest.mark.parametrize("jit", [nnx.jit, lambda function: function])
def test_it_trains_as_linen_does(jit):
    params, tx = MLP().init(KEY, X)["params"], od.adamw(0.01, 0.1, interval=2)
    state, model = tx.init(params), build_nnx_mlp()
    optimizer = optimizer_for(model, interval=2)
    linen_step, nnx_step = jax.jit(train_step(MLP(), tx)), jit(nnx_train_step)
    for _ in range(4):
        params, state = linen_step(params, state, X)
        nnx_step(model, optimizer)
    assert od.metrics(optimizer) == pytest.approx(od.metrics(state))
    chex.assert_trees_all_close(nnx.to_pure_dict(nnx.state(model)), params, atol=1e-5)


def test_one_compilation_and_the_model_is_left_as_it_was():
    model = build_nnx_mlp()
    before, optimizer = nnx.graphdef(model), optimizer_for(model)
    capture(model)(X)
    jitted = nnx.jit(chex.assert_max_traces(nnx_train_step, n=1))
    for _ in range(3):
        jitted(model, optimizer)
    assert nnx.graphdef(model) == before
    assert type(model.Dense_1) is nnx.Linear


def stateful():
    rngs = nnx.Rngs(0)
    layers = [
        (nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        for _ in range(4)
    ]
    return nnx.Sequential(*(layer for group in layers for layer in group))


def test_batch_norm_and_dropout_advance_as_usual():
    ours, plain = stateful(), stateful()
    captured = nnx.jit(lambda model: capture(model)(X)[0])
    outputs = [captured(ours) for _ in range(2)]
    chex.assert_trees_all_close(outputs, [plain(X) for _ in range(2)], atol=1e-5)
    assert not np.allclose(*outputs)
    chex.assert_trees_all_close(*(nnx.state(m, nnx.BatchStat) for m in (ours, plain)), atol=1e-6)


def test_layers_frozen_by_wrt_neither_shrink_nor_compete():
    model = build_nnx_mlp()
    optimizer = optimizer_for(model, nnx.All(nnx.Param, nnx.Not(nnx.PathContains("Dense_1"))))
    nnx.jit(nnx_train_step)(model, optimizer)
    np.testing.assert_array_equal(model.Dense_1.kernel[...], build_nnx_mlp().Dense_1.kernel[...])
    actual = od.multipliers(optimizer)
    assert "Dense_1" not in actual
    assert sorted([actual["Dense_2"], actual["Dense_3"]]) == pytest.approx([0.67, 5])


def test_flax_s_own_capture_is_accepted():
    model = build_nnx_mlp()
    optimizer = optimizer_for(model)
    _, intermediates = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(X)
    optimizer.update(model, optax.tree.zeros_like(nnx.state(model)), intermediates=intermediates)
    expected, x = {}, X
    for name in (f"Dense_{index}" for index in range(5)):
        expected[name] = getattr(build_nnx_mlp(), name)(x)
        x = nnx.relu(expected[name])
    assert_multipliers(od.multipliers(optimizer), expected)


class Stack(nnx.Module):
    def __init__(self, wrap=lambda function: function):
        def make(key):
            return nnx.Linear(8, 8, bias_init=nn.initializers.normal(1.0), rngs=nnx.Rngs(key))

        self.blocks, self.wrap = nnx.vmap(make)(jax.random.split(KEY, 5)), wrap

    def __call__(self, x):
        body = self.wrap(lambda x, layer: jnp.tanh(layer(x)))
        return nnx.scan(body, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)


@pytest.mark.parametrize("wrap", [lambda function: function, nnx.remat, nnx.jit])
def test_each_slice_of_a_stack_has_its_own_multiplier(wrap):
    model, expected, x = Stack(wrap), {}, X
    for index in range(5):
        expected[f"blocks/{index}"] = y = x @ model.blocks.kernel[index] + model.blocks.bias[index]
        x = np.tanh(y)
    optimizer = optimizer_for(model, stacks={"blocks": 0})
    nnx.jit(nnx_train_step)(model, optimizer)
    assert_multipliers(od.multipliers(optimizer), expected)
    with pytest.raises(ValueError, match=r"stacks=\{'blocks': 0\}"):
        nnx_train_step(model, optimizer_for(model))


def test_attention_and_convolutions():
    rngs, x = nnx.Rngs(0), normal(9, 5, 8)
    conv = nnx.Conv(8, 8, 3, rngs=rngs)
    attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
    actual = od.layer_oui(capture(nnx.Sequential(conv, attention), layers="*")(x)[1])
    assert len(actual) == 5
    assert actual["layers/0"] == pytest.approx(oracle.layer_oui(conv(x)))
    assert actual["layers/1/key"] == pytest.approx(oracle.layer_oui(attention.key(conv(x))))


def test_a_linen_model_is_sent_to_the_other_capture():
    with pytest.raises(TypeError, match=r"linen\.capture"):
        capture(MLP().apply)
