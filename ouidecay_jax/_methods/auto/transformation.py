"""Automatic decay as an optax transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ouidecay_jax._decay import add_layer_decay, check_number, evaluate_schedule
from ouidecay_jax._devices import AxisName
from ouidecay_jax._methods.auto.controller import Controller, Output
from ouidecay_jax._methods.auto.pretrained import Pretrained, check_pretrained
from ouidecay_jax._methods.auto.signals import Signals
from ouidecay_jax._methods.auto.state import AutoDecayState, init_auto_state
from ouidecay_jax._scheduler import Method, record_decay, run_scheduler
from ouidecay_jax._state import build_layout, reuse_donated_buffer
from ouidecay_jax._tree import Layout, Mask, Stacks, check_mask

_REFRESH_COUNT = 40
_WINDOW = 5
_RATE_POWER = 0.25


def add_auto_decay(
    learning_rate: optax.ScalarOrSchedule,
    *,
    total_steps: int,
    pretrained: Pretrained = None,
    mask: Mask = None,
    axis_name: AxisName = None,
    stacks: Stacks = None,
) -> optax.GradientTransformationExtraArgs:
    """Decoupled weight decay that sets itself. It goes just before the learning rate.

    Forty times a run it reads the loss on samples that are never trained on. The decay rises as
    that loss exceeds the training loss, and faster if smaller weights would lower it. Layers
    whose scale hardly moves the loss get more. It leaves a normalized layer at least half of its
    initial norm, any other a quarter, and a pretrained one all of it. A weight with no gradient is
    not decayed.

    `update` requires three keywords:

    - `value`: the loss of this step's batch.
    - `grad`: its gradient, averaged over devices. `auto_adamw` passes this itself.
    - `held_out_fn`: from `params` to the same loss on about 128 such samples. Compute it as in
      training: with the batch's own statistics, and with one fixed key for dropout.

    Args:
        learning_rate: the number or schedule by which the chain then scales the updates.
        total_steps: the optimizer steps of the whole run.
        pretrained: which weights are already trained: `True`, `False`, or a selection given like
            `mask`. By default, the first step detects it from the weights.
        mask: which leaves to decay, as in optax. By default, no biases or scales.
        axis_name: under `pmap` or `shard_map`, the axis or axes that split the batch.
        stacks: `{path: axis}` for modules whose parameters stack layers, as `scan` makes them.

    Returns:
        A transformation whose state is an `AutoDecayState`.

    Raises:
        TypeError: if `total_steps` is no integer.
        ValueError: if `total_steps` is below 5, or when a step is traced without those keywords.

    Examples:
        >>> tx, params = add_auto_decay(0.1, total_steps=5), {"kernel": jnp.ones((1, 1))}
        >>> state, held_out_fn = tx.init(params), lambda p: 1 + p["kernel"].sum() ** 2
        >>> extra = {"value": 2.0, "grad": params, "held_out_fn": held_out_fn}
        >>> for _ in range(5):
        ...     _, state = tx.update(params, state, params, **extra)
        >>> float(state.controller.held_out_loss)
        2.0
    """
    check_number("total_steps", total_steps, minimum=_WINDOW, integer=True)
    if not callable(learning_rate):
        check_number("learning_rate", learning_rate, minimum=0)
    check_mask(mask)
    check_pretrained(pretrained)

    def init_fn(params: optax.Params) -> AutoDecayState:
        return init_auto_state(Layout(params, mask, stacks), total_steps, pretrained is not None)

    def update_fn(
        updates: optax.Updates, state: AutoDecayState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, AutoDecayState]:
        layout = build_layout(params, state.decay, mask, stacks)
        signals = Signals(params, layout, extra_args, axis_name)
        step = state.decay.steps_done
        interval = jnp.maximum(total_steps // _REFRESH_COUNT, _WINDOW)
        rate = jnp.asarray(evaluate_schedule(learning_rate, step), jnp.float32)
        peak_rate = jnp.maximum(state.peak_rate, rate)
        divisor = jnp.where(peak_rate > 0, peak_rate, 1)
        relative_rate = rate / divisor
        final_rate = jnp.float32(evaluate_schedule(learning_rate, jnp.int32(total_steps - 1)))
        controller = Controller(
            signals,
            pretrained,
            step,
            total_steps,
            interval,
            peak_rate,
            relative_rate,
            final_rate / divisor,
        )
        decay_state, output, train_loss_sum = run_scheduler(
            Method(
                signals.measure_window_step,
                controller.control,
                controller.start,
                is_control_expensive=True,
            ),
            state.decay,
            Output(state.level, state.decay.multiplier, state.controller),
            interval=interval,
            window=_WINDOW,
            extra_sums=state.train_loss_sum,
            is_first_step=~state.controller.started,
        )
        shrinkage = output.level / jnp.float32(total_steps)
        base_decay = _compute_base_decay(shrinkage, relative_rate, peak_rate)
        controller_state = output.state._replace(
            started=jnp.ones((), bool),
            total_steps=reuse_donated_buffer(state.controller.total_steps, jnp.int32(total_steps)),
            pending_shrinkage=output.state.pending_shrinkage + rate * base_decay,
        )
        decay_state = record_decay(decay_state, base_decay, output.multiplier)
        updates = add_layer_decay(
            updates, signals.select_active_weights(), layout, base_decay * output.multiplier
        )
        return updates, AutoDecayState(
            decay_state, output.level, train_loss_sum, peak_rate, controller_state
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)  # type: ignore[arg-type]


def _compute_base_decay(
    shrinkage: jax.Array, relative_rate: jax.Array, peak_rate: jax.Array
) -> jax.Array:
    """The decay that shrinks the weights by `shrinkage` a step at the peak rate, and less below."""
    effective_learning_rate = peak_rate * jnp.maximum(relative_rate, 1e-3) ** _RATE_POWER
    return shrinkage / jnp.where(peak_rate > 0, effective_learning_rate, jnp.inf)
