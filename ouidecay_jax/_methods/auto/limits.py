"""Limits how far and how fast automatic decay may lower each layer's norm."""

import jax
import jax.numpy as jnp

# Above this scale invariance a layer counts as normalized: the loss hardly shows its norm, so
# held-out feedback cannot stop a collapse.
NORMALIZED_THRESHOLD = 0.1

_NORMALIZED_FLOOR, _UNNORMALIZED_FLOOR = 0.5, 0.25
# BatchNorm's running statistics lag the weights by 100 steps at Flax's default momentum. They
# take twice that to forget their initial values, and their error compounds over the layers.
_STATISTICS_WARMUP_STEPS = 200
_MAX_TOTAL_DECLINE_PER_STEP = 3e-3
_MIN_LAYER_COUNT = 3
_TINY = 1e-30


def compute_floor(
    pretrained: jax.Array,
    is_normalized: jax.Array,
    relative_rate: jax.Array,
    final_relative_rate: jax.Array,
) -> jax.Array:
    """The fraction of its initial norm that each layer keeps. The rates are over the peak rate.

    A layer's effective learning rate is `learning_rate / norm**2`. For a normalized layer that
    stays below its first peak at every step, and for any other at the end of the run.
    """
    normalized = jnp.maximum(jnp.sqrt(relative_rate), _NORMALIZED_FLOOR)
    lowest_rate = jnp.clip(final_relative_rate, 0, relative_rate)
    unnormalized = jnp.maximum(jnp.sqrt(lowest_rate), _UNNORMALIZED_FLOOR)
    return jnp.where(pretrained, 1, jnp.where(is_normalized, normalized, unnormalized))


def compute_floor_headroom(
    norm: jax.Array, initial_norm: jax.Array, active_fraction: jax.Array, floor: jax.Array
) -> jax.Array:
    """The log-shrinkage that takes each layer's weights that have a gradient to `floor`."""
    active_squares = norm**2 - (1 - active_fraction) * initial_norm**2
    floor_squares = active_fraction * (floor * initial_norm) ** 2
    return jnp.log(jnp.maximum(active_squares / (floor_squares + _TINY), 1)) / 2


def estimate_growth(
    norm: jax.Array, previous_norm: jax.Array, active_fraction: jax.Array, shrinkage: jax.Array
) -> jax.Array:
    """How much the log norm of each layer's active weights would have risen without `shrinkage`."""
    change = jnp.log((norm + _TINY) / (previous_norm + _TINY))
    return jnp.maximum(change / (active_fraction + _TINY) + shrinkage, 0)


def compute_max_decline(
    scale_invariance: jax.Array, relative_rate: jax.Array, step: jax.Array
) -> jax.Array:
    """How much a normalized layer's log norm may fall in one step.

    It vanishes with the learning rate, so that running statistics are current when a run ends.
    """
    layer_count = jnp.maximum(scale_invariance.sum(), _MIN_LAYER_COUNT)
    decline = _MAX_TOTAL_DECLINE_PER_STEP / layer_count * jnp.sqrt(relative_rate)
    return jnp.where(step < _STATISTICS_WARMUP_STEPS, 0, decline)
