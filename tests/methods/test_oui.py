"""The algorithm, and the errors for bad input."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import ouidecay_jax as od
from support import (
    KEY,
    LAYERS,
    MLP,
    activations,
    applied_decay,
    assert_multipliers,
    normal,
    plain_params,
    run,
    train_step,
    watched_multipliers,
)

CASES = {
    "odd batch": (lambda t: activations(t, 7), 4, 2),
    "batch of two": (lambda t: activations(t, 2), 3, 1),
    "exact zeros": (lambda t: jax.tree.map(np.round, activations(t)), 4, 3),
    "bfloat16 past 256": (
        lambda t: jax.tree.map(lambda a: jnp.asarray(a, jnp.bfloat16), activations(t, 1031)),
        3,
        2,
    ),
    "equal": (lambda t: dict.fromkeys(LAYERS, normal(9, 5, seed=t)), 2, 2),
    "window past interval": (activations, 3, 7),
    "every step": (activations, 1, 5),
    "feature maps": (
        lambda t: {n: normal(9, 3, 5, 4, seed=(t, i)) + i / 3 for i, n in enumerate(LAYERS)},
        4,
        2,
    ),
}


@pytest.mark.parametrize(("make", "interval", "window"), CASES.values(), ids=CASES)
def test_every_step_agrees_with_numpy(make, interval, window):
    params, grads = plain_params(), jax.tree.map(jnp.cos, plain_params())
    tx = od.add_oui_decay(0.1, interval=interval, window=window)
    update, state = jax.jit(tx.update), tx.init(params)
    intermediates = [make(step) for step in range(13)]
    for now, expected in zip(
        intermediates, oracle.multipliers_by_step(intermediates, interval, window), strict=True
    ):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            updates, state = update(grads, state, params, intermediates=now)
        assert od.multipliers(state) == pytest.approx(expected, abs=1e-4)
        for name in LAYERS:
            decayed = grads[name]["kernel"] + 0.1 * expected[name] * params[name]["kernel"]
            np.testing.assert_allclose(updates[name]["kernel"], decayed, atol=1e-5)
            np.testing.assert_array_equal(updates[name]["bias"], grads[name]["bias"])


def test_equal_oui_at_different_widths_is_a_tie():
    column = np.where(np.arange(14) < 3, 1.0, -1.0)[:, None]
    intermediates = {
        name: column.repeat(width, 1) for name, width in zip(LAYERS, (3, 7, 49), strict=True)
    }
    assert list(watched_multipliers(plain_params(), intermediates).values()) == pytest.approx(
        [0.67] * 3
    )


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(1, 6), st.floats(0, 2), st.floats(0, 4), st.integers(0, 99))
def test_multipliers_stay_in_range_and_hold_still(interval, window, low, width, seed):
    params = plain_params()
    tx = od.add_oui_decay(0.1, interval=interval, window=window, scale_range=(low, low + width))
    update, state = jax.jit(tx.update), tx.init(params)
    for step in range(1, 11):
        before = od.multipliers(state)
        _, state = update(params, state, params, intermediates=activations(seed + step))
        after = od.multipliers(state)
        if step % interval:
            assert after == before
        else:
            assert all(low - 1e-6 <= value <= low + width + 1e-6 for value in after.values())


def coupled(optimizer):
    return optax.chain(optax.add_decayed_weights(0.1, od.default_mask), optimizer)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("adamw", {"b1": 0.8}, optax.adamw(0.01, 0.8, weight_decay=0.1, mask=od.default_mask)),
        ("adam", {"nesterov": True}, coupled(optax.nadam(0.01))),
        ("sgd", {"momentum": 0.9}, coupled(optax.sgd(0.01, 0.9))),
    ],
)
def test_a_range_of_one_is_optax(name, options, expected):
    tx = getattr(od, name)(0.01, 0.1, interval=2, scale_range=(1, 1), **options)
    actual = run(tx, plain_params(), 8)[0]
    chex.assert_trees_all_close(actual, run(expected, plain_params(), 8)[0], atol=1e-6)


def test_a_constant_schedule_is_the_number():
    number = run(od.adamw(0.01, 0.1, interval=2), plain_params(), 6)
    schedule = run(od.adamw(0.01, optax.constant_schedule(0.1), interval=2), plain_params(), 6)
    chex.assert_trees_all_equal(number, schedule)


def test_a_schedule_counts_as_in_optax():
    schedule = optax.linear_schedule(0.0, 1.0, 4)
    ours = run(od.adamw(0.1, schedule, scale_range=(1, 1), interval=1), plain_params(), 6)[0]
    theirs = optax.adamw(0.1, weight_decay=schedule, mask=od.default_mask)
    chex.assert_trees_all_close(ours, run(theirs, plain_params(), 6)[0], atol=1e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_non_finite_window_is_skipped_and_counted(poison):
    params, tx = plain_params(), od.add_oui_decay(0.1, interval=3, window=2)
    update, state, history = jax.jit(tx.update), tx.init(params), []
    for step in range(1, 10):
        intermediates = activations(step)
        if step == 5:
            intermediates["b"][3, 2] = poison
        _, state = update(params, state, params, intermediates=intermediates)
        history.append(od.multipliers(state))
    assert history[5] == history[2] != history[8]
    scalars = od.metrics(state)
    assert (scalars["ouidecay/refreshes"], scalars["ouidecay/skipped_refreshes"]) == (2, 1)


def test_a_rule_replaces_the_linear_one():
    actual = watched_multipliers(plain_params(), activations(), rule=lambda oui: 10 * oui)
    assert actual == pytest.approx({n: 10 * oracle.oui(a) for n, a in activations().items()})


def test_an_unwatched_kernel_keeps_the_base_decay():
    intermediates = activations()
    del intermediates["a"]
    decay, _ = applied_decay(plain_params(), intermediates)
    assert [float(decay[n]["kernel"].mean()) for n in LAYERS] == pytest.approx([1, 5, 0.67])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda tree: {"params": tree},
        lambda tree: list(tree.values()),
        lambda tree: tuple(tree.values()),
        lambda tree: {f"net/~/{name}": value for name, value in tree.items()},
    ],
)
def test_paths_follow_any_kind_of_tree(arrange):
    actual = watched_multipliers(arrange(plain_params()), arrange(activations()))
    expected = oracle.multipliers_of(activations())
    assert list(actual.values()) == pytest.approx(list(expected.values()), abs=1e-4)


def test_bare_matrices_are_layers():
    params = {name: layer["kernel"] for name, layer in plain_params().items()}
    assert_multipliers(watched_multipliers(params, activations()), activations())


def test_one_compilation_one_cond_and_no_host_transfer():
    model, x, tx = MLP(), jnp.asarray(normal(8, 4)), od.adamw(0.01, 0.1, interval=3)
    params = model.init(KEY, x)["params"]
    state = tx.init(params)
    step = jax.jit(chex.assert_max_traces(train_step(model, tx), n=1))
    with jax.transfer_guard("disallow"):
        for _ in range(7):
            params, state = step(params, state, x)
    assert od.metrics(state)["ouidecay/refreshes"] == 2
    program = step.lower(params, state, x).as_text()
    assert program.count("stablehlo.case") == 1
    assert "callback" not in program


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("weight_decay", [-0.1, np.nan, np.inf, "0.1", None, [0.1], lambda step: -1.0]),
        ("interval", [0, -1, 2.5, True, None]),
        ("window", [0, 1.5]),
        ("scale_range", [(2, 1), (-1, 1), (1,), 3, (1, np.inf), (np.nan, 1)]),
        ("mask", [True]),
        ("rule", [3]),
    ],
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=name):
            od.adamw(0.01, **{"weight_decay": 0.1, name: value})


@pytest.mark.parametrize(
    ("intermediates", "options", "message"),
    [
        (None, {}, "no `intermediates`"),
        ({}, {}, "`intermediates` is empty"),
        ({"intermediates": {}}, {}, "`intermediates` is empty"),
        (normal(4, 4), {}, "whole model"),
        ({**activations(), "typo": normal(4, 4)}, {}, "'typo', which matches no parameter"),
        ({**activations(), "a": normal(4)}, {}, "shape .4,. for 'a'"),
        ({**activations(), "a": "text"}, {}, "str"),
        ({"a": normal(4, 4)}, {}, "at least two watched layers"),
        (activations(batch=1), {}, "batch of 1"),
        (activations(), {"mask": {"a": True}}, "`mask` has no entry for"),
        (activations(), {"mask": lambda _: False}, "No parameter would be decayed"),
        (activations(), {"stacks": {"nowhere": 0}}, "'nowhere'"),
        (activations(), {"rule": lambda oui: oui[:1]}, "`rule` must return"),
    ],
)
def test_bad_input_is_named(intermediates, options, message):
    params, tx = plain_params(), od.add_oui_decay(0.1, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        tx.update(params, tx.init(params), params, intermediates=intermediates)


def test_params_are_required_and_must_match_the_state():
    params, tx = plain_params(), od.add_oui_decay(0.1)
    with pytest.raises(ValueError, match="needs `params`"):
        tx.update(params, tx.init(params), intermediates=activations())
    other = {"z": params["a"], "b": params["b"], "c": params["c"]}
    with pytest.raises(ValueError, match="disagree on the layer 'a'"):
        tx.update(params, tx.init(other), params, intermediates=activations())
