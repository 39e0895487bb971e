import numpy as np

import ouidecay_jax as od


def test_b_is_a_bias_only_beside_a_w():
    names = ["w1", "b1", "lora_a", "lora_b", "b", "out_bias", "scale"]
    mask = od.default_mask(dict.fromkeys(names, np.ones((2, 2))))
    assert {name for name in mask if mask[name]} == {"w1", "lora_a", "lora_b", "b"}
