"""Tikhonov regularisation: decay through a linear operator."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from ouidecay_jax._decay import promote_to_float32, schedule_decay


def add_tikhonov_decay(
    weight_decay: optax.ScalarOrSchedule, operator: Callable[[optax.Params], Any]
) -> optax.GradientTransformationExtraArgs:
    """Adds the gradient of `weight_decay / 2 * ‖operator(params)‖²`.

    Args:
        weight_decay: a number or a schedule.
        operator: a linear map from `params` to any tree of arrays. To give a weight or a layer
            the emphasis `gamma`, multiply it by `sqrt(gamma)`.

    Returns:
        A transformation whose only state is its step count.

    Raises:
        TypeError: if `operator` is not callable.
        ValueError: if `weight_decay` is negative or not finite.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = add_tikhonov_decay(0.5, lambda p: 2 * p["w"]), {"w": jnp.ones(1)}
        >>> tx.update({"w": jnp.zeros(1)}, tx.init(params), params)[0]["w"].tolist()
        [2.0]
    """
    if not callable(operator):
        raise TypeError(
            "`operator` must be a linear function of the parameters. `optax.inject_hyperparams` "
            "takes it for a schedule: give that `static_args=('operator',)`."
        )

    def apply(updates: Any, params: Any, decay: Any) -> Any:
        def compute_penalty(weights: Any) -> jax.Array:
            return decay / 2 * optax.tree.norm(operator(weights), squared=True)

        wide = jax.tree.map(promote_to_float32, params)
        return jax.tree.map(
            lambda update, penalty_gradient: (
                None if update is None else update + penalty_gradient.conj().astype(update.dtype)
            ),
            updates,
            jax.grad(compute_penalty)(wide),
            is_leaf=lambda update: update is None,
        )

    return schedule_decay(weight_decay, apply)
