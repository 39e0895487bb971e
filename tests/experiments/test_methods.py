import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oracle
import ouidecay_jax as od
from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.methods import METHODS, Context, Method
from ouidecay_jax.experiments.optimizers import OPTIMIZERS, BaseOptimizer
from support import KEY, activations, plain_params, run
from tiny_runs import train_tiny


def make_context(key=KEY, total_steps=100, **settings):
    return Context(Recipe(**settings), total_steps, 0.01, 0.05, key)


def test_the_controls_permute_ouidecay_s_multipliers():
    def compute_multipliers(method, key=KEY):
        optimizer = METHODS[method].build_optimizer(make_context(key, interval=1))
        return list(od.multipliers(run(optimizer, plain_params(), 1)[1]).values())

    expected = list(oracle.multipliers_of(activations()).values())
    assert expected == sorted(expected, reverse=True)
    assert compute_multipliers("ouidecay") == pytest.approx(expected, abs=1e-4)
    assert compute_multipliers("reversed") == pytest.approx(expected[::-1], abs=1e-4)
    shuffles = [compute_multipliers("shuffled", jax.random.key(seed)) for seed in range(3)]
    assert all(sorted(each) == pytest.approx(expected[::-1], abs=1e-4) for each in shuffles)
    assert len({tuple(each) for each in shuffles}) > 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("adamw", optax.adamw(0.01, weight_decay=0.05, mask=od.default_mask)),
        ("adam", optax.chain(optax.add_decayed_weights(0.05, od.default_mask), optax.adam(0.01))),
    ],
)
def test_fixed_decay_is_optax_s(name, expected):
    actual = METHODS["fixed"].build_optimizer(make_context(optimizer=name))
    results = [jax.device_get(run(each, plain_params(), 3)[0]) for each in (actual, expected)]
    np.testing.assert_equal(*results)


def test_the_schedule_that_the_benchmark_assumes_for_auto_is_the_library_s():
    context, params = make_context(total_steps=400), plain_params()
    optimizer = METHODS["auto"].build_optimizer(context)
    interval, window = METHODS["auto"].get_schedule(context)

    def update(state, _):
        keywords = {"value": 1.0, "held_out_fn": optax.tree.norm}
        state = optimizer.update(params, state, params, **keywords)[1]
        window_sum = jnp.abs(optax.tree.get(state, "window_sum")).sum()
        return state, (optax.tree.get(state, "refreshes"), window_sum > 0)

    refreshes, is_measuring = jax.lax.scan(update, optimizer.init(params), length=interval)[1]
    assert refreshes.tolist() == [0] * (interval - 1) + [1]
    assert is_measuring[:-1].tolist() == [False] * (interval - window) + [True] * (window - 1)


@pytest.mark.usefixtures("skip_checkpoints")
def test_one_registry_entry_adds_a_method_or_a_base_optimizer(tmp_path, monkeypatch):
    method = Method(lambda context: context.combine_with_base(optax.scale(-1)))
    monkeypatch.setitem(METHODS, "ascent", method)
    monkeypatch.setitem(OPTIMIZERS, "sgd", BaseOptimizer(lambda recipe: optax.trace(0.9)))
    history = train_tiny(tmp_path, method="ascent", optimizer="sgd", epochs=2, depth=1)
    assert history[1]["train_loss"] > history[0]["train_loss"]
