"""AlphaDecay: the tail of each kernel's spectrum as the signal that shares out the decay."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ouidecay_jax._allocation import LayerMeasurement, allocate_decay, build_rescale_rule
from ouidecay_jax._decay import promote_to_float32
from ouidecay_jax._devices import compute_replicated
from ouidecay_jax._tree import Layout, Mask, Parameter, Stacks

_MIN_SINGULAR_VALUE_COUNT = 50


def add_alpha_decay(
    weight_decay: optax.ScalarOrSchedule,
    *,
    interval: int = 500,
    scale_range: tuple[float, float] = (0.67, 5.0),
    mask: Mask = None,
    stacks: Stacks = None,
) -> optax.GradientTransformationExtraArgs:
    """Like `add_oui_decay`, with each kernel's spectral tail index in place of its OUI.

    With the `N` squared singular values `x` ascending, `i = N // 2` and `k = N - i`, the index is
    `1 + k / sum(log(x[i:] / x[i]))`. A kernel with more than two axes pools the matrices on its
    last two. Embeddings, and kernels with `N < 50`, keep the base decay. It reads the weights
    alone, so `update` needs no `intermediates`, and the first step already sets multipliers.

    Args:
        weight_decay: the base decay, a number or a schedule.
        interval: optimizer steps between refreshes.
        scale_range: the multipliers of the lowest and the highest tail index.
        mask: which leaves to decay, as in optax. By default, no biases or scales.
        stacks: `{path: axis}` for modules whose parameters stack layers, as `scan` makes them.

    Returns:
        A transformation whose state is a `DecayState`.

    Raises:
        ValueError: if an argument is out of range, or when a step is traced with under two
            kernels of 50 singular values.

    Examples:
        >>> import ouidecay_jax as od
        >>> noise = jax.random.normal(jax.random.key(0), (64, 64))
        >>> params = {"heavy_tailed": noise**3, "normal": noise}
        >>> tx = od.add_alpha_decay(0.1, scale_range=(1.0, 5.0))
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> sorted(round(float(value)) for value in od.multipliers(state).values())
        [1, 5]

    References:
        He et al., "AlphaDecay", 2025.
    """
    rule = build_rescale_rule(scale_range)
    return allocate_decay(
        weight_decay,
        _observe,
        rule,
        interval=interval,
        window=1,
        mask=mask,
        stacks=stacks,
        refresh_first_step=True,
    )


def _observe(layout: Layout, params: Any, extra_args: dict[str, Any]) -> LayerMeasurement:
    kernels = [
        (parameter, weights)
        for parameter, weights in zip(layout.parameters, jax.tree.leaves(params), strict=True)
        if _has_spectrum(parameter)
    ]
    layer_indices = [
        [index] for parameter, _ in kernels for index in layout.get_layer_indices(parameter)
    ]
    if len(layer_indices) < 2:
        raise ValueError(
            "AlphaDecay compares layers, so it needs at least two decayed kernels with "
            f"{_MIN_SINGULAR_VALUE_COUNT} or more singular values, but has {len(layer_indices)}. "
            "Widen the model, or declare its scanned layers with `stacks`."
        )
    parameters, weights = zip(*kernels, strict=True)

    def measure(weights: tuple[jax.Array, ...]) -> jax.Array:
        return jnp.concatenate(list(map(_compute_tail_indices, parameters, weights)))

    return LayerMeasurement(layer_indices, lambda: compute_replicated(measure, weights))


def _has_spectrum(parameter: Parameter) -> bool:
    shape = [size for axis, size in enumerate(parameter.shape) if axis not in parameter.stack_axes]
    return (
        parameter.decayed
        and parameter.matrix
        and parameter.path[-1:] != ("embedding",)
        and math.prod(shape[:-2]) * min(shape[-2:]) >= _MIN_SINGULAR_VALUE_COUNT
    )


def _compute_tail_indices(parameter: Parameter, weights: jax.Array) -> jax.Array:
    """The Hill estimator, for each slice of a stack."""
    singular = jnp.linalg.svdvals(parameter.move_stack_axes_first(promote_to_float32(weights)))
    spectrum = jnp.sort(singular.reshape(math.prod(parameter.stack_shape), -1) ** 2)
    tail = spectrum[:, spectrum.shape[1] // 2 :]
    return (1 + tail.shape[1] / jnp.log(tail / tail[:, :1]).sum(1)).astype(jnp.float32)
