"""What automatic decay measures: each layer's weights and gradient, and the held-out loss."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ouidecay_jax._compat import uses_argument
from ouidecay_jax._decay import add_decay, promote_to_float32
from ouidecay_jax._devices import AxisName, compute_replicated, resolve_batch_axes
from ouidecay_jax._tree import Layout, is_masked

LOG_STEP = 0.03


class Signals:
    """One step's checked inputs. Each method traces its measurement where it is called."""

    def __init__(
        self, params: optax.Params, layout: Layout, extra_args: dict[str, Any], axis_name: AxisName
    ) -> None:
        self.params, self.layout = params, layout
        self._value, self._held_out_fn = _check_losses(extra_args, params)
        if extra_args.get("grad") is None:
            raise ValueError("`add_auto_decay` needs the gradient: pass `grad=` to `tx.update`.")
        self._axes: tuple[Hashable, ...] = resolve_batch_axes(axis_name, self._value)
        self._structure: Any
        self._weights, self._structure = jax.tree.flatten(params)
        gradients = self._structure.flatten_up_to(extra_args["grad"])
        self._gradients = [
            jnp.zeros_like(weight) if gradient is None else gradient
            for weight, gradient in zip(self._weights, gradients, strict=True)
        ]

    def select_active_weights(self) -> optax.Params:
        """`params`, with zero for each weight that has no gradient."""
        return self._structure.unflatten(
            jnp.where(gradient != 0, weight, 0)
            for weight, gradient in zip(self._weights, self._gradients, strict=True)
        )

    def measure_window_step(self) -> tuple[jax.Array, jax.Array]:
        """Each layer's absolute derivative of the loss by its log weight scale, and the loss."""
        sensitivity = abs(self._sum_by_layer(lambda weight, gradient: jnp.real(weight * gradient)))
        return jax.lax.pmean((sensitivity, self._value), self._axes)

    def measure_norm(self) -> jax.Array:
        return jnp.sqrt(self._sum_by_layer(lambda weight, _: abs(weight) ** 2))

    def measure_active_fraction(self) -> jax.Array:
        """The fraction of each layer's weights that have a gradient."""
        weight_counts = np.zeros(len(self.layout.layer_indices), np.float32)
        for parameter in self.layout.parameters:
            if parameter.decayed:
                indices = self.layout.get_layer_indices(parameter)
                weight_counts[indices] += np.prod(parameter.shape) / len(indices)
        return self._sum_by_layer(lambda _, gradient: gradient != 0) / weight_counts

    def measure_held_out_losses(self) -> jax.Array:
        """The loss with the decayed weights scaled by `exp(-LOG_STEP)`, 1 and `exp(LOG_STEP)`."""

        def evaluate(change: jax.Array) -> jax.Array:
            scaled = add_decay(self.params, self.params, self.layout, lambda *_: change)
            return jax.lax.pmean(jnp.asarray(self._held_out_fn(scaled), jnp.float32), self._axes)

        return jax.lax.map(evaluate, np.expm1(np.array([-1, 0, 1], np.float32) * LOG_STEP))

    def _sum_by_layer(self, function: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        total = functools.partial(_sum_by_layer, self.layout, function)
        return compute_replicated(total, self._weights, self._gradients)


def _sum_by_layer(
    layout: Layout,
    function: Callable[[jax.Array, jax.Array], jax.Array],
    weights: list[jax.Array],
    gradients: list[jax.Array],
) -> jax.Array:
    """Sums the elementwise `function(weight, gradient)` over each layer."""
    indices, sums = [], []
    for parameter, weight, gradient in zip(layout.parameters, weights, gradients, strict=True):
        if parameter.decayed:
            values = parameter.move_stack_axes_first(function(promote_to_float32(weight), gradient))
            own_axes = range(len(parameter.stack_axes), values.ndim)
            indices.append(layout.get_layer_indices(parameter))
            sums.append(values.astype(jnp.float32).sum(own_axes).ravel())
    return jax.ops.segment_sum(
        jnp.concatenate(sums), np.concatenate(indices), len(layout.layer_indices)
    )


def _check_losses(extra_args: dict[str, Any], params: Any) -> tuple[jax.Array, Any]:
    value, held_out_fn = extra_args.get("value"), extra_args.get("held_out_fn")
    if value is None or not callable(held_out_fn):
        raise ValueError(
            "Automatic decay needs `value`, the batch's loss, and `held_out_fn`, a function from "
            "`params` to the loss on held-out samples. Pass both to `tx.update`. If you do, a "
            "wrapper has dropped them: write `MultiSteps(optax.chain(clip, tx))`, not the reverse."
        )
    # Jitted, so that the refresh reuses this trace; wrapped, so that no later step does.
    jitted = jax.jit(lambda weights: held_out_fn(weights))
    try:
        traced = jitted.trace(params)
    except Exception as error:
        if any(map(is_masked, jax.tree.leaves(params, is_masked))):
            error.add_note(
                "Under `optax.partition` or `optax.masked`, `held_out_fn` receives "
                "`optax.MaskedNode()` for the parameters of other optimizers. Fill them in from "
                "the step's `params`."
            )
        raise
    for name, actual in (("value", value), ("held_out_fn", traced.out_info)):
        if isinstance(actual, tuple | list | dict) or np.shape(actual) != ():
            raise ValueError(f"`{name}` must give one number, the mean loss: got {actual}.")
    if not uses_argument(traced):
        raise ValueError(
            "`held_out_fn` does not use its argument. Compute the loss from the parameters that "
            "it is given, not from those of the enclosing step."
        )
    return jnp.asarray(value, jnp.float32), jitted
