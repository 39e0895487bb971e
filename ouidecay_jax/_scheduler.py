"""The window and the refresh under `lax.cond`, for every method that adapts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ouidecay_jax._state import DecayState, reuse_donated_buffer


class Method[Output](NamedTuple):
    """A signal and a controller. Their functions run only on the steps that need them.

    Attributes:
        measure: returns this step's signal: a float32 vector with an entry for each layer, and a
            tree of any further values to average over the window.
        control: maps the controller's previous output and the window's means of those two to its
            next output, and to whether the window was valid.
        start: initializes the controller's output, on the step for which `is_first_step` holds.
        is_control_expensive: whether `control` needs a `cond` of its own. If not, it runs on each
            step of a window, and only its last result is kept.
    """

    measure: Callable[[], tuple[jax.Array, Any]]
    control: Callable[[Output, jax.Array, Any], tuple[Output, jax.Array]]
    start: Callable[[Output], Output] | None = None
    is_control_expensive: bool = False


class _Carry(NamedTuple):
    """Only this passes through the `cond`, since each of its results is a copy on every step."""

    refreshes: jax.Array
    skipped_refreshes: jax.Array
    window_steps: jax.Array
    sums: tuple[jax.Array, Any]
    output: Any


def run_scheduler[Output](
    method: Method[Output],
    state: DecayState,
    output: Output,
    *,
    interval: ArrayLike,
    window: ArrayLike,
    extra_sums: Any = (),
    is_first_step: ArrayLike = False,
    force_refresh: ArrayLike = False,
) -> tuple[DecayState, Output, Any]:
    """Takes one step: measures in the last `window` steps of an `interval`, then refreshes.

    Args:
        method: the signal and the controller.
        state: holds the step count, the counters and the window's sum of the per-layer signal.
        output: the controller's previous output.
        interval: the steps between refreshes.
        window: the steps that a refresh averages.
        extra_sums: the window's sums of the further values that `method.measure` returns.
        is_first_step: whether to empty the window and call `method.start` first.
        force_refresh: whether to refresh on this step, whatever its position in the interval.

    Returns:
        The new `state`, `output` and `extra_sums`.
    """
    remaining_steps = interval - 1 - state.steps_done % interval
    is_refresh = (remaining_steps == 0) | force_refresh
    is_in_window = (remaining_steps < window) | force_refresh

    def start(carry: _Carry) -> _Carry:
        assert method.start is not None
        return _clear_window(carry)._replace(output=method.start(carry.output))

    def refresh(carry: _Carry) -> _Carry:
        step_count = carry.window_steps.astype(jnp.float32)
        means = jax.tree.map(lambda total: total / step_count, carry.sums)
        output, is_valid = method.control(carry.output, *means)
        return _clear_window(carry)._replace(
            refreshes=carry.refreshes + is_valid.astype(jnp.int32),
            skipped_refreshes=carry.skipped_refreshes + (~is_valid).astype(jnp.int32),
            output=output,
        )

    def measure(carry: _Carry) -> _Carry:
        sums = optax.tree.add(carry.sums, method.measure())
        carry = carry._replace(window_steps=carry.window_steps + 1, sums=sums)
        if method.is_control_expensive:
            return _run_if(is_refresh, refresh, carry)
        return optax.tree.where(is_refresh, refresh(carry), carry)

    def start_and_measure(carry: _Carry) -> _Carry:
        return _run_if(is_in_window, measure, _run_if(is_first_step, start, carry))

    sums = (state.window_sum, extra_sums)
    carry = _Carry(state.refreshes, state.skipped_refreshes, state.window_steps, sums, output)
    # An ordinary step evaluates one predicate: on a GPU, each is a transfer to the host.
    if method.start is None:
        carry = _run_if(is_in_window, measure, carry)
    else:
        carry = _run_if(is_in_window | is_first_step, start_and_measure, carry)
    state = state._replace(
        steps_done=jnp.asarray(optax.safe_increment(state.steps_done)),
        refreshes=carry.refreshes,
        skipped_refreshes=carry.skipped_refreshes,
        window_steps=carry.window_steps,
        window_sum=carry.sums[0],
    )
    return state, carry.output, carry.sums[1]


def record_decay(state: DecayState, base_decay: ArrayLike, multiplier: jax.Array) -> DecayState:
    """Stores this step's decay for the reports."""
    base_decay = reuse_donated_buffer(state.base_decay, jnp.asarray(base_decay, jnp.float32))
    return state._replace(base_decay=base_decay, multiplier=multiplier)


def _run_if(condition: ArrayLike, function: Callable[[_Carry], _Carry], carry: _Carry) -> _Carry:
    return jax.lax.cond(condition, function, lambda carry: carry, carry)


def _clear_window(carry: _Carry) -> _Carry:
    step_count, sums = optax.tree.zeros_like((carry.window_steps, carry.sums))
    return carry._replace(window_steps=step_count, sums=sums)
