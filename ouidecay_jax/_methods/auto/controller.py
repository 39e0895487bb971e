"""From the losses, sensitivities and norms to each layer's level of decay."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ouidecay_jax._methods.auto import limits
from ouidecay_jax._methods.auto.pretrained import Pretrained, find_pretrained_layers
from ouidecay_jax._methods.auto.signals import LOG_STEP, Signals
from ouidecay_jax._methods.auto.state import ControllerState

_EXCESS_GAIN = 400.0
_INVARIANT_PRIOR, _INVARIANT_GAIN, _SHARPNESS = 8.0, 40.0, 8.0
# As a decay at the peak learning rate. At a low rate, nothing regrows what the prior removes.
_MAX_PRIOR_DECAY = 10.0


class Output(NamedTuple):
    """The fields of `AutoDecayState` that the controller sets."""

    level: jax.Array
    multiplier: jax.Array
    state: ControllerState


@dataclasses.dataclass(frozen=True)
class Controller:
    """The controller, bound to one step's inputs."""

    signals: Signals
    pretrained: Pretrained
    step: jax.Array
    total_steps: int
    interval: jax.Array
    peak_rate: jax.Array
    relative_rate: jax.Array
    final_relative_rate: jax.Array

    def start(self, output: Output) -> Output:
        norm = self.signals.measure_norm()
        selected = find_pretrained_layers(self.pretrained, self.signals.params, self.signals.layout)
        state = output.state._replace(pretrained=selected, initial_norm=norm, norm=norm)
        # A migrated state's level was set without limits.
        return Output(jnp.zeros_like(output.level), output.multiplier, state)

    def control(
        self, output: Output, sensitivity: jax.Array, train_loss: jax.Array
    ) -> tuple[Output, jax.Array]:
        previous = output.state
        held_out_losses = self.signals.measure_held_out_losses()
        is_valid = jnp.isfinite(held_out_losses.sum() + train_loss + sensitivity.sum())
        state = _record_losses(previous, train_loss, held_out_losses[1])
        scale_invariance = _estimate_scale_invariance(sensitivity)

        # Past `total_steps`, the same level is spread over the steps so far.
        horizon = jnp.maximum(self.total_steps, self.step + 1).astype(jnp.float32)
        prior = jnp.minimum(_INVARIANT_PRIOR, _MAX_PRIOR_DECAY * self.peak_rate * horizon)
        levels = _compute_levels(held_out_losses, state.gap, scale_invariance, prior)
        # A skipped refresh keeps the levels, but the limits still apply to them.
        levels = jnp.where(
            is_valid, levels * self.total_steps / horizon, output.level * output.multiplier
        )

        norm = self.signals.measure_norm()
        shrinkage = previous.pending_shrinkage * output.multiplier
        headroom = self._compute_headroom(previous, norm, shrinkage, scale_invariance)
        levels = jnp.minimum(levels, headroom * self.total_steps / self.interval)
        levels = levels.astype(jnp.float32)
        level = levels.mean()
        multiplier = jnp.where(level > 0, levels / jnp.where(level > 0, level, 1), 1)
        state = optax.tree.where(is_valid, state, previous)._replace(
            norm=norm,
            shrinkage=previous.shrinkage + shrinkage,
            pending_shrinkage=jnp.zeros_like(previous.pending_shrinkage),
        )
        return Output(level, multiplier, state), is_valid

    def _compute_headroom(
        self,
        previous: ControllerState,
        norm: jax.Array,
        shrinkage: jax.Array,
        scale_invariance: jax.Array,
    ) -> jax.Array:
        """The most log-shrinkage that each layer may receive before the next refresh."""
        active_fraction = self.signals.measure_active_fraction()
        is_normalized = scale_invariance > limits.NORMALIZED_THRESHOLD
        floor = limits.compute_floor(
            previous.pretrained, is_normalized, self.relative_rate, self.final_relative_rate
        )
        to_floor = limits.compute_floor_headroom(
            norm, previous.initial_norm, active_fraction, floor
        )
        growth = limits.estimate_growth(norm, previous.norm, active_fraction, shrinkage)
        decline = limits.compute_max_decline(scale_invariance, self.relative_rate, self.step)
        headroom = jnp.minimum(
            to_floor, jnp.where(is_normalized, growth + self.interval * decline, jnp.inf)
        )
        # Cap the log-shrinkage at 1 per `interval`, so that feedback can still correct it.
        return jnp.where(active_fraction > 0, jnp.minimum(jnp.nan_to_num(headroom), 1), 0)


def _record_losses(
    state: ControllerState, train_loss: jax.Array, held_out_loss: jax.Array
) -> ControllerState:
    # Overfitting starts from nothing, so a ratio that was always there is a difference of scale,
    # as when `value` is divided by the number of accumulated micro-batches.
    ratio = jnp.where(train_loss > 0, held_out_loss / train_loss, 1)
    loss_scale = jnp.clip(ratio, 1, state.loss_scale)
    difference = held_out_loss - loss_scale * train_loss
    gap = jnp.where(difference > 0, jnp.minimum(difference / abs(held_out_loss), 1), 0)
    return state._replace(
        train_loss=train_loss, held_out_loss=held_out_loss, loss_scale=loss_scale, gap=gap
    )


def _estimate_scale_invariance(sensitivity: jax.Array) -> jax.Array:
    """Near 1 where the loss ignores a layer's scale. Relative, so clipping does not change it."""
    maximum = sensitivity.max()
    return jnp.where(maximum > 0, jnp.exp(-_SHARPNESS * sensitivity / maximum), 0)


def _compute_levels(
    held_out_losses: jax.Array, gap: jax.Array, scale_invariance: jax.Array, prior: jax.Array
) -> jax.Array:
    """Each layer's level. `held_out_losses` are at smaller, present and larger weights."""
    smaller, present, larger = held_out_losses
    slope = (larger - smaller) / (2 * LOG_STEP)
    curvature = (larger - 2 * present + smaller) / LOG_STEP**2
    # Newton's estimate of how far the log weight scale lies above its optimum.
    excess = jnp.where(slope > 0, slope / jnp.maximum(curvature, 2 * slope), 0)
    # With no gap, an excess is sampling noise, and acting on it would underfit.
    return _EXCESS_GAIN * gap * excess + scale_invariance * (prior + _INVARIANT_GAIN * gap)
