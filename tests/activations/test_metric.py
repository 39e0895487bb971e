import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import oracle
import ouidecay_jax as od
from support import normal

batches = hnp.arrays(
    np.float32,
    st.sampled_from([(2, 3), (7, 4), (8, 2, 3)]),
    elements=st.integers(-4, 4).map(lambda n: n / 2),
)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_literal_values(self):
        values = np.array([[1.0, 1, 0], [-1, 1, 0], [1, 1, 0], [-1, -1, 0]])
        assert self.variant(od.oui)(values) == pytest.approx((1 + 0.5 + 0) / 3)
        assert self.variant(od.rescale)(jnp.array([0.2, 0.4])).tolist() == pytest.approx([0.67, 5])


@given(batches, st.randoms(use_true_random=False), st.floats(1e-3, 1e3))
def test_bounded_and_blind_to_order_and_scale(values, random, scale):
    actual = od.oui(values)
    assert 0 <= actual <= 1
    assert actual == pytest.approx(oracle.oui(values), abs=1e-6)
    assert od.oui(values[random.sample(range(len(values)), len(values))]) == actual
    assert od.oui(values * np.float32(scale)) == actual


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8])
def test_counts_exactly_in_narrow_types(dtype):
    values = jnp.asarray(3 * normal(5001, 3) + 1, dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = od.oui(values)
    assert actual.dtype == jnp.float32
    assert actual == pytest.approx(oracle.oui(values), abs=1e-6)


@given(batches)
def test_pairwise_is_the_mean_over_pairs(values):
    patterns = values.reshape(len(values), -1) > 0
    half = patterns.shape[1] // 2
    pairs = itertools.combinations(patterns, 2)
    expected = np.mean([min((a != b).sum(), half) / half for a, b in pairs])
    assert od.pairwise_oui(values) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("metric", [od.oui, od.pairwise_oui])
def test_one_sample_is_refused(metric):
    with pytest.raises(ValueError, match="batch"):
        metric(jnp.ones((1, 4)))
