"""The state of automatic decay."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ouidecay_jax._state import DecayState, init_decay_state
from ouidecay_jax._tree import Layout

# The value of `loss_scale` before the first valid refresh.
UNMEASURED_LOSS_SCALE = np.finfo(np.float32).max


class ControllerState(NamedTuple):
    """What automatic decay measured and did. Vectors follow `sorted(layers)`.

    Attributes:
        started: whether `initial_norm` and `pretrained` are set. The first step sets them.
        total_steps: the argument of that name.
        pretrained: which layers keep all of their initial norm.
        pretrained_is_explicit: whether that came from the argument, and not from detection.
        initial_norm: each layer's norm at the first step.
        norm: each layer's norm at the latest refresh.
        shrinkage: each layer's sum of learning rate times decay, up to that refresh.
        pending_shrinkage: the sum of learning rate times base decay since then.
        train_loss: the mean of `value` over the latest window.
        held_out_loss: the result of `held_out_fn` at the latest refresh.
        loss_scale: the lowest ratio of those two so far, and at least 1.
        gap: the fraction by which `train_loss * loss_scale` lies below `held_out_loss`.
    """

    started: jax.Array
    total_steps: jax.Array
    pretrained: jax.Array
    pretrained_is_explicit: jax.Array
    initial_norm: jax.Array
    norm: jax.Array
    shrinkage: jax.Array
    pending_shrinkage: jax.Array
    train_loss: jax.Array
    held_out_loss: jax.Array
    loss_scale: jax.Array
    gap: jax.Array


class AutoDecayState(NamedTuple):
    """The state of `add_auto_decay`.

    Attributes:
        decay: the counters, and the mean decay with each layer's multiplier on it. Its window
            sums each layer's sensitivity.
        level: the log-shrinkage of the mean decay over `total_steps` at the peak learning rate.
        train_loss_sum: the training loss, summed over the steps of this window.
        peak_rate: the highest learning rate so far.
        controller: the losses, norms and shrinkage behind the decay.
    """

    decay: DecayState
    level: jax.Array
    train_loss_sum: jax.Array
    peak_rate: jax.Array
    controller: ControllerState


def init_auto_state(layout: Layout, total_steps: int, is_explicit: bool) -> AutoDecayState:
    layer_count = len(layout.layer_indices)
    create_scalar = functools.partial(jnp.zeros, (), jnp.float32)
    create_vector = functools.partial(jnp.zeros, layer_count, jnp.float32)
    controller = ControllerState(
        started=jnp.zeros((), bool),
        total_steps=jnp.array(total_steps, jnp.int32),
        pretrained=jnp.zeros(layer_count, bool),
        pretrained_is_explicit=jnp.array(is_explicit),
        initial_norm=create_vector(),
        norm=create_vector(),
        shrinkage=create_vector(),
        pending_shrinkage=create_scalar(),
        train_loss=create_scalar(),
        held_out_loss=create_scalar(),
        loss_scale=jnp.array(UNMEASURED_LOSS_SCALE),
        gap=create_scalar(),
    )
    return AutoDecayState(
        init_decay_state(layout, 0.0), create_scalar(), create_scalar(), create_scalar(), controller
    )
