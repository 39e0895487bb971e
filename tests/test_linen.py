import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training import train_state

import oracle
import ouidecay_jax as od
from ouidecay_jax.linen import TrainState, capture
from support import (
    KEY,
    MLP,
    applied_decay,
    assert_multipliers,
    gradients,
    normal,
    outputs_by_module,
    train_step,
    watched_multipliers,
)

X = normal(16, 8)
HIDDEN = ["Dense_1", "Dense_2", "Dense_3"]
SHIFTED = nn.initializers.normal(1.0)


def watched(model, x=X, **options):
    return list(capture(model.apply, **options)(model.init(KEY, x), x)[1])


def test_capture_changes_no_output_and_reads_the_hidden_layers():
    model = MLP()
    variables = model.init(KEY, X)
    y, intermediates = capture(model.apply)(variables, X)
    np.testing.assert_array_equal(y, model.apply(variables, X))
    outputs = outputs_by_module(model, variables, X)
    expected = {name: outputs[name] for name in HIDDEN}
    assert_multipliers(watched_multipliers(variables["params"], intermediates), expected)
    assert_multipliers(watched_multipliers(variables, intermediates), expected)
    assert od.layer_oui(intermediates) == pytest.approx(
        {n: oracle.oui(a) for n, a in expected.items()}
    )


def test_layers_can_be_chosen():
    assert watched(MLP((4, 4, 4))) == ["Dense_0", "Dense_1", "Dense_2"]
    assert watched(MLP(), layers=["Dense_0", "*4"]) == ["Dense_0", "Dense_4"]
    assert watched(MLP(), layers=lambda path: path < "Dense_2") == ["Dense_0", "Dense_1"]
    assert watched(MLP(), exclude="Dense_2") == ["Dense_1", "Dense_3"]
    with pytest.raises(ValueError, match=r"'Conv_\*' matches no layer"):
        watched(MLP(), layers="Conv_*")


def test_flax_s_own_tree_counts_the_modules_with_kernels():
    model = nn.Sequential([nn.Dense(6), nn.LayerNorm(), nn.Dense(7, bias_init=SHIFTED)])
    variables = model.init(KEY, X)
    _, state = model.apply(variables, X, capture_intermediates=True)
    outputs = outputs_by_module(model, variables, X)
    expected = {name: outputs[name] for name in ("layers_0", "layers_2")}
    assert_multipliers(watched_multipliers(variables["params"], state), expected)


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False)(nn.Dense(8)(x)))
        self.sow("intermediates", "mine", x.sum())
        return x


@pytest.mark.parametrize("mutable", ["batch_stats", ["batch_stats", "intermediates"], True])
def test_capture_returns_what_apply_returns(mutable):
    variables = Stateful().init(KEY, X)
    options = {"mutable": mutable, "rngs": {"dropout": KEY}}
    result, _ = capture(Stateful().apply)(variables, X, **options)
    chex.assert_trees_all_equal(result, Stateful().apply(variables, X, **options))


KINDS = {
    "1-D": (functools.partial(nn.Conv, 5, (3,)), (9, 6, 2)),
    "3-D": (functools.partial(nn.Conv, 5, (2, 2, 2)), (9, 3, 3, 3, 2)),
    "depthwise": (functools.partial(nn.Conv, 4, (3, 3), feature_group_count=4), (4, 5, 5, 4)),
    "transposed": (functools.partial(nn.ConvTranspose, 5, (2, 2), (2, 2)), (9, 2, 2, 2)),
    "local": (functools.partial(nn.ConvLocal, 5, (2,), padding="VALID"), (9, 6, 2)),
    "general": (functools.partial(nn.DenseGeneral, (3, 5), (-2, -1)), (3, 3, 5)),
    "einsum": (functools.partial(nn.Einsum, (5, 5), "btc,cd->btd"), (9, 4, 5)),
    "partitioned": (
        functools.partial(nn.Dense, 5, kernel_init=nn.with_partitioning(SHIFTED, (None, "model"))),
        (9, 4),
    ),
}


@pytest.mark.parametrize(("layer", "shape"), KINDS.values(), ids=KINDS)
def test_each_kind_of_layer(layer, shape):
    model, x = nn.Sequential([layer(bias_init=SHIFTED) for _ in range(3)]), normal(*shape)
    variables = jax.jit(model.init)(KEY, x)
    outputs = outputs_by_module(model, variables, x)
    expected = oracle.multipliers_of({name: outputs[name] for name in variables["params"]})
    decay, _ = applied_decay(variables["params"], capture(model.apply)(variables, x)[1])
    for name, applied in nn.unbox(decay).items():
        np.testing.assert_allclose(applied["kernel"], expected[name], atol=1e-4)
        np.testing.assert_array_equal(applied["bias"], 0)


class Attending(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Dense(8)(nn.Embed(11, 8)(tokens))
        mask = nn.make_attention_mask(tokens > 0, tokens > 0)
        x = nn.MultiHeadDotProductAttention(2, name="attention")(x, mask=mask)
        return nn.Dense(3)(x.mean(1))


def test_attention_projections_are_watched_and_embeddings_keep_the_base_decay():
    tokens = np.random.default_rng(0).integers(1, 11, (16, 5))
    variables = Attending().init(KEY, tokens)
    outputs = outputs_by_module(Attending(), variables, tokens)
    projections = [f"attention/{name}" for name in ("query", "key", "value", "out")]
    _, intermediates = capture(Attending().apply)(variables, tokens)
    actual = watched_multipliers(variables["params"], intermediates)
    assert_multipliers(actual, {name: outputs[name] for name in projections})
    decay, _ = applied_decay(variables["params"], intermediates)
    np.testing.assert_array_equal(decay["Embed_0"]["embedding"], 1)
    np.testing.assert_array_equal(decay["attention"]["query"]["bias"], 0)


def test_padding_stays_out_of_the_counts():
    tokens = np.random.default_rng(0).integers(1, 11, (16, 5))
    padded = np.pad(tokens, ((0, 4), (0, 3)))
    variables = Attending().init(KEY, tokens)
    expected = od.layer_oui(capture(Attending().apply)(variables, tokens)[1])
    actual = od.layer_oui(capture(Attending().apply, valid=padded > 0)(variables, padded)[1])
    chex.assert_trees_all_close(actual, expected)
    with pytest.raises(ValueError, match="`valid` has shape"):
        capture(Attending().apply, valid=tokens > 0)(variables, padded)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.tanh(nn.Dense(8, bias_init=SHIFTED)(x)), None


class Deep(nn.Module):
    block: type = Block

    @nn.compact
    def __call__(self, x):
        for index in range(5):
            x, _ = self.block(name=f"block{index}")(x)
        return x


@pytest.mark.parametrize("transform", [nn.remat, nn.jit, lambda block: nn.jit(nn.remat(block))])
def test_lifted_transforms_change_nothing(transform):
    params, model = Deep().init(KEY, X)["params"], Deep(transform(Block))
    model.apply({"params": params}, X)  # Fills `nn.jit`'s cache with a trace that reads nothing.
    expected = od.layer_oui(gradients(Deep(), params, X)[1])
    for _ in range(2):
        with jax.checking_leaks():
            actual = od.layer_oui(jax.jit(functools.partial(gradients, model))(params, X)[1])
        chex.assert_trees_all_close(actual, expected)


@pytest.mark.parametrize("mutable", [False, True])
def test_a_model_that_is_jitted_whole_can_be_captured_again(mutable):
    model = nn.jit(MLP)()
    variables = model.init(KEY, X)
    for _ in range(2):
        assert list(capture(model.apply)(variables, X, mutable=mutable)[1]) == HIDDEN


class Scanned(nn.Module):
    axis: int = 0
    passes_intermediates: bool = True
    block: type = Block

    @nn.compact
    def __call__(self, x):
        axes = {"params": self.axis} | ({"intermediates": 0} if self.passes_intermediates else {})
        stack = nn.scan(self.block, variable_axes=axes, split_rngs={"params": True}, length=8)
        return stack(name="blocks")(x, None)[0]


def slices_by_hand(params, x, axis):
    layer, values = jax.device_get(params["blocks"]["Dense_0"]), {}
    for index in range(8):
        y = x @ np.take(layer["kernel"], index, axis) + np.take(layer["bias"], index, axis)
        values[f"blocks/Dense_0/{index}"], x = y, np.tanh(y)
    return values


@pytest.mark.parametrize(("axis", "block"), [(0, Block), (1, Block), (0, nn.remat(Block))])
def test_each_slice_of_a_stack_has_its_own_multiplier(axis, block):
    model, x = Scanned(axis, block=block), X[:8]  # Depth, width and batch are all 8.
    params = model.init(KEY, x)["params"]
    decay, state = applied_decay(params, gradients(model, params, x)[1], stacks={"blocks": axis})
    expected = oracle.multipliers_of(slices_by_hand(params, x, axis))
    assert od.multipliers(state) == pytest.approx(expected, abs=1e-4)
    kernel = np.moveaxis(decay["blocks"]["Dense_0"]["kernel"], axis, -1)
    np.testing.assert_allclose(kernel, np.tile(list(expected.values()), (8, 8, 1)), atol=1e-4)
    np.testing.assert_array_equal(decay["blocks"]["Dense_0"]["bias"], 0)


def test_an_undeclared_stack_spells_out_its_declaration():
    params = Scanned().init(KEY, X)["params"]
    with pytest.raises(ValueError, match=r"stacks=\{'blocks/Dense_0': 0\}"):
        applied_decay(params, gradients(Scanned(), params, X)[1])


def test_a_scan_that_drops_the_collection_names_the_entry():
    with pytest.raises(ValueError, match="`'intermediates': 0` to the `variable_axes`"):
        watched(Scanned(passes_intermediates=False))


class SowingBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        layer = nn.Dense(8, bias_init=SHIFTED)
        y = layer(x)
        layer.sow("intermediates", "preactivation", y)
        return nn.tanh(y), None


def test_a_stack_that_sows_for_itself():
    model = Scanned(block=SowingBlock)
    params = model.init(KEY, X)["params"]
    _, sown = model.apply({"params": params}, X, mutable="intermediates")
    actual = watched_multipliers(params, sown, stacks={"blocks": 0})
    assert_multipliers(actual, slices_by_hand(params, X, 0))
    with pytest.raises(ValueError, match="looks like a stack"):
        applied_decay(params, sown)


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        shared = nn.Dense(8, bias_init=SHIFTED, name="shared")
        first = shared(x)
        second = shared(first)
        return first, second, nn.Dense(8)(second)


def test_a_module_called_twice_gets_the_mean_of_its_calls():
    (first, second, _), intermediates = capture(Twice().apply)(Twice().init(KEY, X), X)
    expected = (oracle.oui(first) + oracle.oui(second)) / 2
    assert od.layer_oui(intermediates)["shared"] == pytest.approx(expected)


def test_a_layer_under_weight_norm_is_an_error_until_it_is_excluded():
    model = nn.Sequential([nn.Dense(4), nn.WeightNorm(nn.Dense(4)), nn.Dense(4)])
    with pytest.raises(ValueError, match="exclude="):
        watched(model)
    assert watched(model, exclude="layers_1") == ["layers_0", "layers_2"]


def test_train_state_takes_the_same_steps():
    model, tx = MLP(), od.adamw(0.01, 0.1, interval=2)
    params = model.init(KEY, X)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    plain, plain_step = (params, tx.init(params)), jax.jit(train_step(model, tx))

    @jax.jit
    @chex.assert_max_traces(n=2)  # Flax starts `step` as a Python integer.
    def step(state):
        grads, intermediates = gradients(model, state.params, X)
        return state.apply_gradients(grads=grads, intermediates=intermediates)

    for _ in range(4):
        state, plain = step(state), plain_step(*plain, X)
    chex.assert_trees_all_close((state.params, state.opt_state), plain, atol=1e-6)
    assert od.metrics(state)["ouidecay/refreshes"] == 2


def test_flax_s_train_state_is_an_error_that_names_ours():
    params = MLP().init(KEY, X)["params"]
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=od.adamw(0.01, 0.1))
    with pytest.raises(ValueError, match=r"ouidecay_jax\.linen\.TrainState"):
        state.apply_gradients(grads=params)


def test_our_train_state_takes_plain_optimizers_too():
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.sgd(1.0))
    assert state.apply_gradients(grads={"w": jnp.ones(2)}).params["w"].tolist() == [0, 0]
