"""AdaDecay: decay for each weight, from the size of its gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ouidecay_jax._decay import (
    add_decay,
    check_number,
    promote_to_float32,
    schedule_decay,
)
from ouidecay_jax._tree import Layout, Mask, Parameter, check_mask


def add_ada_decay(
    weight_decay: optax.ScalarOrSchedule, *, alpha: float = 4.0, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Adds `weight_decay * 2 * sigmoid(alpha * z) * w`, with `z` the standardised `abs(g)`.

    `g` is the incoming update, and is standardised within its tensor. So that it is the gradient,
    put this first in the chain, as the OUIDecay paper's runs do.

    Args:
        weight_decay: the base decay, a number or a schedule.
        alpha: if positive, weights with large gradients decay more; if negative, less.
        mask: which leaves to decay, as in optax. By default, no biases or scales.

    Returns:
        A transformation whose only state is its step count.

    Raises:
        ValueError: if `weight_decay` is negative, or it or `alpha` is not finite.

    Examples:
        >>> tx, params = add_ada_decay(0.5), {"kernel": jnp.ones((1, 2))}
        >>> tx.update({"kernel": jnp.zeros((1, 2))}, tx.init(params), params)[0]["kernel"].tolist()
        [[0.5, 0.5]]

    References:
        Nakamura and Hong, "Adaptive Weight Decay for Deep Neural Networks", 2019.
    """
    check_number("alpha", alpha, minimum=-math.inf)
    check_mask(mask)

    def apply(updates: Any, params: Any, decay: Any) -> Any:
        def compute_coefficient(_: Parameter, gradient: jax.Array) -> jax.Array:
            size = promote_to_float32(jnp.abs(gradient))
            size -= size.max()  # Or the rounding of their mean would set equal sizes apart.
            standardised = (size - size.mean()) / (size.std() + 1e-12)
            return decay * 2 * jax.nn.sigmoid(alpha * standardised)

        return add_decay(updates, params, Layout(params, mask), compute_coefficient)

    return schedule_decay(weight_decay, apply)
