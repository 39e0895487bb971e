"""Activations to OUI: the pure functions."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def check_batch(size: int, owner: str) -> None:
    if size < 2:
        raise ValueError(
            f"{owner} has a batch of {size}, but OUI measures how units split a batch, which takes "
            "at least 2 samples. Put the batch on axis 0, and drop a last batch that is too small."
        )


def oui_from_counts(active: jax.Array, batch: jax.Array | int) -> jax.Array:
    """Eq. 4, from the number of samples that activate each unit: `(..., units)` to `(...)`."""
    batch = jnp.asarray(batch, jnp.int32)
    minority = jnp.minimum(active, jnp.expand_dims(batch, range(batch.ndim, active.ndim)) - active)
    most = active.shape[-1] * (batch // 2).astype(jnp.float32)
    share = minority.astype(jnp.float32).sum(-1) / jnp.maximum(most, 1)
    # XLA divides by multiplying with a reciprocal, which can land just above 1.
    return jnp.minimum(share, 1)


def _get_patterns(preactivations: ArrayLike) -> jax.Array:
    values = jnp.atleast_1d(preactivations)
    check_batch(len(values), "`preactivations`")
    if values.size == 0:
        raise ValueError(f"`preactivations` of shape {values.shape} has no units to measure.")
    return (values > 0).reshape(len(values), -1)


@jax.jit
def oui(preactivations: ArrayLike) -> jax.Array:
    """How evenly a layer's units split a batch: 0 if none does, 1 if each halves it.

    With `s_j` of the `B` samples above zero at unit `j`, it is
    `mean_j min(s_j, B - s_j) / floor(B / 2)`.

    Args:
        preactivations: axis 0 is the batch; every other element is a unit.

    Returns:
        A float32 scalar in [0, 1].

    Examples:
        >>> float(oui(jnp.array([[1.0, 2.0], [-1.0, 3.0]])))
        0.5

    References:
        Fernández-Hernández et al., "OUIDecay", arXiv:2605.10161, Eq. 4.
    """
    patterns = _get_patterns(preactivations)
    return oui_from_counts(patterns.sum(0, dtype=jnp.int32), len(patterns))


@jax.jit
def pairwise_oui(preactivations: ArrayLike) -> jax.Array:
    """The original OUI: how far apart the activation patterns of two samples lie.

    For `d` units it is the mean, over pairs of samples, of
    `min(Hamming distance, floor(d / 2)) / floor(d / 2)`. Its cost is quadratic in the batch.

    Args:
        preactivations: axis 0 is the batch; every other element is a unit.

    Returns:
        A float32 scalar in [0, 1].

    Examples:
        >>> float(pairwise_oui(jnp.array([[1.0, 2.0], [-1.0, 3.0]])))
        1.0
    """
    patterns = _get_patterns(preactivations)
    batch, units = patterns.shape
    if units < 2:
        raise ValueError("Pairwise OUI needs at least 2 units, as it divides by half their number.")
    # A GPU has no int8 product for most shapes. Sums of signs are exact in float32 up to 2**24.
    signs = jnp.where(patterns, 1, -1).astype(jnp.float32)
    agreement = (signs @ signs.T).astype(jnp.int32)
    distance = jnp.minimum((units - agreement) // 2, units // 2)
    return jnp.minimum(
        distance.astype(jnp.float32).sum() / (batch * (batch - 1.0)) / (units // 2), 1
    )
