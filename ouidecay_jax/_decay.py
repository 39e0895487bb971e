"""What every kind of decay shares: its checks, its schedule, and adding it to the updates."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ouidecay_jax._tree import Layout, Parameter


def check_number(name: str, value: Any, *, minimum: float, integer: bool = False) -> None:
    """Checks a scalar setting. Of a traced one, only the type can be known."""
    kind = jnp.integer if integer else jnp.number
    if (
        not isinstance(value, numbers.Real | np.ndarray | jax.Array)
        or getattr(value, "ndim", 0) != 0
        or not jnp.issubdtype(jnp.result_type(value), kind)
    ):
        raise TypeError(
            f"`{name}` must be {'an integer' if integer else 'a number'}: got {value!r}."
        )
    if not isinstance(value, jax.core.Tracer) and not minimum <= float(value) < math.inf:
        raise ValueError(f"`{name}` must be finite and at least {minimum}: got {value}.")


def check_weight_decay(weight_decay: optax.ScalarOrSchedule) -> None:
    if callable(weight_decay):
        check_number("weight_decay(0)", weight_decay(jnp.zeros((), jnp.int32)), minimum=0)
    else:
        check_number("weight_decay", weight_decay, minimum=0)


def evaluate_schedule(setting: optax.ScalarOrSchedule, steps_done: jax.Array) -> ArrayLike:
    return setting(steps_done) if callable(setting) else setting


def require_params(params: Any) -> None:
    if params is None:
        raise ValueError("Weight decay needs `params`: call `tx.update(grads, state, params)`.")


def add_decay(
    updates: Any,
    params: Any,
    layout: Layout,
    coefficient: Callable[[Parameter, jax.Array], ArrayLike],
) -> Any:
    """Adds `coefficient(parameter, update) * weights` to each decayed leaf of `updates`."""
    structure: Any
    weights, structure = jax.tree.flatten(params)
    return structure.unflatten(
        update
        if update is None or not parameter.decayed
        else _add_product(update, coefficient(parameter, update), weight)
        for parameter, update, weight in zip(
            layout.parameters, structure.flatten_up_to(updates), weights, strict=True
        )
    )


def add_layer_decay(updates: Any, params: Any, layout: Layout, decays: jax.Array) -> Any:
    """Adds decay to `updates`. `decays` has an entry for each of `layout.layer_indices`."""

    def select_decay(parameter: Parameter, _: jax.Array) -> jax.Array:
        indices = layout.get_layer_indices(parameter)
        if not parameter.stack_axes:
            # With the index opaque to it, XLA compiles one update for all layers of a shape.
            index = jax.lax.optimization_barrier(np.uint32(indices[0]))
            return jax.lax.dynamic_index_in_dim(decays, index, keepdims=False)
        rank = len(parameter.stack_axes)
        leading = indices.reshape(parameter.stack_shape + (1,) * (len(parameter.shape) - rank))
        return decays[np.moveaxis(leading, range(rank), parameter.stack_axes)]

    return add_decay(updates, params, layout, select_decay)


def promote_to_float32(values: ArrayLike) -> jax.Array:
    return jnp.asarray(values, jnp.promote_types(jnp.result_type(values), jnp.float32))


def _add_product(update: jax.Array, coefficient: ArrayLike, weight: jax.Array) -> jax.Array:
    weight = promote_to_float32(weight)  # A decay of 1e-5 has few digits left in float16.
    product = jnp.asarray(coefficient, weight.dtype) * weight
    return update + product.astype(jnp.result_type(update))


class ScheduleState(NamedTuple):
    steps_done: jax.Array


def schedule_decay(
    weight_decay: optax.ScalarOrSchedule, apply: Callable[[Any, Any, ArrayLike], Any]
) -> optax.GradientTransformationExtraArgs:
    """A decay whose only state is the step count: `apply(updates, params, base decay)`."""
    check_weight_decay(weight_decay)

    def init_fn(params: Any) -> ScheduleState:
        return ScheduleState(jnp.zeros((), jnp.int32))

    def update_fn(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        require_params(params)
        updates = apply(updates, params, evaluate_schedule(weight_decay, state.steps_done))
        return updates, ScheduleState(jnp.asarray(optax.safe_increment(state.steps_done)))

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
