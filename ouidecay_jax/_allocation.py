"""The controller that turns a per-layer signal into multipliers on a given base decay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ouidecay_jax._decay import (
    add_layer_decay,
    check_number,
    check_weight_decay,
    evaluate_schedule,
)
from ouidecay_jax._scheduler import Method, record_decay, run_scheduler
from ouidecay_jax._state import DecayState, build_layout, init_decay_state, reuse_donated_buffer
from ouidecay_jax._tree import Layout, Mask, Stacks, check_mask

Rule = Callable[[jax.Array], ArrayLike]


class LayerMeasurement(NamedTuple):
    """The layers that a signal compares.

    Attributes:
        layer_indices: for each of them, the indices in the state's vectors that it governs.
        measure: returns a value for each of them. It runs only on the steps of a window.
    """

    layer_indices: list[list[int]]
    measure: Callable[[], jax.Array]


class _Allocation(NamedTuple):
    signal: jax.Array
    multiplier: jax.Array


def rescale(signal: ArrayLike, scale_range: tuple[float, float] = (0.67, 5.0)) -> jax.Array:
    """Maps the lowest signal to `s1`, the highest to `s2`, and the rest linearly between.

    Args:
        signal: a vector with each watched layer's signal.
        scale_range: `(s1, s2)`.

    Returns:
        Each layer's multiplier. Layers that all have the same signal all get `s1`.

    Examples:
        >>> rescale(jnp.array([0.25, 0.5, 0.75]), (1.0, 3.0)).tolist()
        [1.0, 2.0, 3.0]

    References:
        Fernández-Hernández et al., "OUIDecay", arXiv:2605.10161, Eq. 6.
    """
    low, high = scale_range
    signal = jnp.asarray(signal)
    signal_range = signal.max() - signal.min()
    # Equal signals can round apart by more than the paper's 1e-8, which would stretch the
    # rounding error over the whole range.
    tolerance = 8 * jnp.finfo(jnp.result_type(signal, float)).eps * jnp.abs(signal).max()
    normalized_signal = jnp.where(
        signal_range <= tolerance, 0, (signal - signal.min()) / (signal_range + 1e-8)
    )
    return jnp.clip(low + (high - low) * normalized_signal, low, high)


def build_rescale_rule(scale_range: tuple[float, float]) -> Rule:
    if not isinstance(scale_range, tuple | list | np.ndarray | jax.Array) or len(scale_range) != 2:
        raise TypeError(f"`scale_range` must be a pair (s1, s2): got {scale_range!r}.")
    low, high = scale_range
    check_number("scale_range[0]", low, minimum=0)
    check_number("scale_range[1]", high, minimum=0 if isinstance(low, jax.core.Tracer) else low)
    return lambda signal: rescale(signal, (low, high))


def allocate_decay(
    weight_decay: optax.ScalarOrSchedule,
    observe: Callable[[Layout, optax.Params, dict[str, Any]], LayerMeasurement],
    rule: Rule,
    *,
    interval: int,
    window: int,
    mask: Mask,
    stacks: Stacks,
    refresh_first_step: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Decay that `rule` allocates by the signal of `observe(layout, params, extra_args)`."""
    check_weight_decay(weight_decay)
    check_number("interval", interval, minimum=1, integer=True)
    check_number("window", window, minimum=1, integer=True)
    check_mask(mask)

    def init_fn(params: optax.Params) -> DecayState:
        first_decay = evaluate_schedule(weight_decay, jnp.zeros((), jnp.int32))
        return init_decay_state(Layout(params, mask, stacks), first_decay)

    def update_fn(
        updates: optax.Updates, state: DecayState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, DecayState]:
        layout = build_layout(params, state, mask, stacks)
        measurement = observe(layout, params, extra_args)
        source_indices = np.full(len(layout.layer_indices), -1)
        for source_index, indices in enumerate(measurement.layer_indices):
            source_indices[indices] = source_index

        base_decay = evaluate_schedule(weight_decay, state.steps_done)
        state, allocation, _ = run_scheduler(
            _build_method(measurement, source_indices, rule),
            state,
            _Allocation(state.signal, state.multiplier),
            interval=interval,
            window=window,
            force_refresh=refresh_first_step and state.steps_done == 0,
        )
        state = record_decay(state, base_decay, allocation.multiplier)._replace(
            signal=allocation.signal,
            watched=reuse_donated_buffer(state.watched, jnp.asarray(source_indices >= 0)),
        )
        # In float64, where enabled, a multiplier of 1 leaves every digit of the base decay.
        decays = jnp.asarray(base_decay, float) * state.multiplier.astype(float)
        return add_layer_decay(updates, params, layout, decays), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)  # type: ignore[arg-type]


def _build_method(
    measurement: LayerMeasurement, source_indices: np.ndarray, rule: Rule
) -> Method[_Allocation]:
    """`source_indices` gives each layer's entry in the measurement, or -1 if it is unwatched."""

    def expand_to_layers(values: jax.Array, default: float) -> jax.Array:
        return jnp.where(source_indices >= 0, values.astype(jnp.float32)[source_indices], default)

    def control(previous: _Allocation, mean: jax.Array, _: Any) -> tuple[_Allocation, jax.Array]:
        signal = mean[np.array([indices[0] for indices in measurement.layer_indices])]
        multiplier = jnp.asarray(rule(signal))
        if multiplier.shape != signal.shape:
            raise ValueError(
                f"`rule` must return a multiplier for each of the {len(signal)} watched layers, "
                f"but returned shape {multiplier.shape}."
            )
        is_valid = jnp.all(jnp.isfinite(signal) & jnp.isfinite(multiplier) & (multiplier >= 0))
        proposed = _Allocation(mean, expand_to_layers(multiplier, 1))
        return optax.tree.where(is_valid, proposed, previous), is_valid

    return Method(lambda: (expand_to_layers(measurement.measure(), 0), ()), control)
