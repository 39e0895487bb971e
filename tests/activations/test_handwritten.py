"""Arrays and samples that a user sows or passes."""

import jax
import numpy as np
import pytest

import oracle
import ouidecay_jax as od
from support import assert_multipliers, normal, watched_multipliers

CONVOLUTIONS = {name: {"weight": normal(5, 3, 3, 3), "bias": normal(5, 1, 1)} for name in "abc"}


def build_feature_maps(side):
    return {name: normal(8, side, side, 5, seed=i) + i / 2 for i, name in enumerate("abc")}


def move_channels_first(maps):
    return {name: np.moveaxis(values, -1, 1) for name, values in maps.items()}


def test_channels_first_values_are_recognized():
    maps = build_feature_maps(6)
    assert_multipliers(watched_multipliers(CONVOLUTIONS, move_channels_first(maps)), maps)


def test_channels_that_equal_the_side_name_unit_axis():
    maps = build_feature_maps(5)
    with pytest.raises(ValueError, match="unit_axis=1"):
        watched_multipliers(CONVOLUTIONS, move_channels_first(maps))
    samples = jax.tree.map(lambda x: od.sample(x, unit_axis=1), move_channels_first(maps))
    assert_multipliers(watched_multipliers(CONVOLUTIONS, samples), maps)


def test_sample_takes_a_time_major_array():
    values, valid = normal(8, 5, 4), np.arange(5) <= np.arange(8)[:, None]
    actual = od.layer_oui({"a": od.sample(values.swapaxes(0, 1), valid, batch_axis=1)})
    assert actual == pytest.approx({"a": oracle.layer_oui(values, valid)})


def test_micro_batches_may_precede_a_stack_of_another_length():
    values, sample = normal(2, 3, 8, 4), jax.vmap(jax.vmap(od.sample))
    params = {"a": {"kernel": normal(3, 4, 4)}}
    actual = watched_multipliers(params, {"a": sample(values)}, stacks={"a": 0})
    assert_multipliers(actual, {f"a/{i}": values[:, i].reshape(16, 4) for i in range(3)})
    with pytest.raises(ValueError, match="several leading axes"):
        watched_multipliers(params, {"a": sample(normal(3, 3, 8, 4))}, stacks={"a": 0})
