import numpy as np
import pytest

import oracle
import ouidecay_jax as od
from support import normal


def test_samples_reach_every_part_of_a_feature_map():
    picked = od.sample(np.eye(64).reshape(1, 8, 8, 64).repeat(1024, 0)).codes[0].sum(0)
    assert picked.min() >= 5
    assert picked.max() <= 32


def test_padded_samples_are_not_counted():
    values = normal(12, 5)
    values[7:] = np.nan
    actual = od.layer_oui({"a": od.sample(values, np.arange(12) < 7)})["a"]
    assert actual == pytest.approx(oracle.oui(values[:7]))


def test_padded_tokens_are_never_read():
    real = normal(9, 1, 5).repeat(6, 1)
    valid = np.arange(6) >= np.arange(9)[:, None] % 6
    padded = np.where(valid[..., None], real, np.nan)
    assert od.layer_oui({"a": od.sample(padded, valid)})["a"] == pytest.approx(oracle.oui(real))
