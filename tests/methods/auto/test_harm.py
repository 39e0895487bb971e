"""`auto_adamw` against `optax.adamw` at 0.05, by the trained model in evaluation mode."""

import chex
import numpy as np
import optax
import pytest

from scenarios import SCENARIOS, load_digits, run_scenario

pytest.importorskip("sklearn")

SEEDS = range(4)


def check_stop_gradient(initial, final):
    chex.assert_trees_all_equal(final["hidden_0"], initial["hidden_0"])


def check_embedding(initial, final):
    before, after = initial["embed"]["embedding"], final["embed"]["embedding"]
    # The first pixel of a digit is always blank, so its other tokens never occur.
    np.testing.assert_array_equal(after[:, 1:9], before[:, 1:9])
    assert np.all(np.linalg.norm(after, axis=-1) > 0.25 * np.linalg.norm(before, axis=-1))


def check_experts(initial, final):
    np.testing.assert_array_equal(final["experts"][:, 2:], initial["experts"][:, 2:])
    assert np.linalg.norm(final["experts"][:, :2]) > 0.5 * np.linalg.norm(initial["experts"][:, :2])


def check_pretrained(initial, final):
    for layer in ("hidden_0", "hidden_1", "hidden_2"):
        before, after = initial[layer]["kernel"], final[layer]["kernel"]
        assert np.linalg.norm(after) > 0.99 * np.linalg.norm(before)
        assert np.vdot(before, after) > 0.9 * np.vdot(before, before)


WEIGHT_CHECKS = {
    "stop_gradient": check_stop_gradient,
    "rare_embedding_rows": check_embedding,
    "unused_experts": check_experts,
    "fine_tuning": check_pretrained,
    "fine_tuning_batch_norm": check_pretrained,
    "new_head": check_pretrained,
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_auto_adamw_does_no_harm(name):
    baseline, actual = run_scenario(SCENARIOS[name], load_digits(), SEEDS)
    # Rounding differs between CPUs, and moves a seed's ratio by up to 40% at a constant rate. So
    # this fails if the mean ratio lies significantly above 1.05, or in any case above 1.3.
    log_ratios = np.log(actual.losses[:, -1] / baseline.losses[:, -1])
    standard_error = log_ratios.std(ddof=1) / np.sqrt(len(SEEDS))
    assert log_ratios.mean() < min(np.log(1.05) + 2 * standard_error, np.log(1.3))
    assert (actual.accuracies - baseline.accuracies).mean(0).min() > -0.05
    is_pretrained = bool(SCENARIOS[name].pretraining_steps) and name != "lora"
    np.testing.assert_array_equal(optax.tree.get(actual.opt_state, "pretrained"), is_pretrained)
    if check_weights := WEIGHT_CHECKS.get(name):
        check_weights(actual.initial_variables["params"], actual.variables["params"])
