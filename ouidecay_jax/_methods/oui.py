"""OUI as the signal that shares out the decay."""

from typing import Any

import optax

from ouidecay_jax._activations.matching import match_activations
from ouidecay_jax._allocation import LayerMeasurement, Rule, allocate_decay, build_rescale_rule
from ouidecay_jax._devices import AxisName
from ouidecay_jax._tree import Layout, Mask, Stacks


def add_oui_decay(
    weight_decay: optax.ScalarOrSchedule,
    *,
    interval: int = 500,
    scale_range: tuple[float, float] = (0.67, 5.0),
    window: int = 5,
    mask: Mask = None,
    axis_name: AxisName = None,
    stacks: Stacks = None,
    rule: Rule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Weight decay that each layer's OUI re-weights. It replaces `optax.add_decayed_weights`.

    Adds `weight_decay * multiplier * w` to each update. Multipliers start at 1. Every `interval`
    steps the layer with the lowest OUI gets `s1`, that with the highest `s2`, and the rest lie
    linearly between. `update` requires the keyword `intermediates`.

    Args:
        weight_decay: the base decay, a number or a schedule.
        interval: optimizer steps between refreshes.
        scale_range: `(s1, s2)`.
        window: a refresh uses the mean OUI of this many steps.
        mask: which leaves to decay, as in optax. By default, no biases or scales.
        axis_name: under `pmap` or `shard_map`, the axis or axes that split the batch.
        stacks: `{path: axis}` for modules whose parameters stack layers, as `scan` makes them.
        rule: replaces the linear rule and `scale_range`. Maps the vector of the watched layers'
            OUI, in the order of their names, to their multipliers.

    Returns:
        A transformation whose state is a `DecayState`.

    Raises:
        TypeError: if an argument has the wrong type.
        ValueError: if an argument is out of range, or when a step is traced with `intermediates`
            that are missing or name under two decayed layers.

    Examples:
        >>> import jax.numpy as jnp
        >>> import ouidecay_jax as od
        >>> params = {"a": {"kernel": jnp.ones((2, 2))}, "b": {"kernel": jnp.ones((2, 2))}}
        >>> outputs = {"a": jnp.array([[1.0], [-1.0]]), "b": jnp.array([[1.0], [2.0]])}
        >>> tx = od.add_oui_decay(0.1, interval=1, scale_range=(1.0, 5.0))
        >>> _, state = tx.update(params, tx.init(params), params, intermediates=outputs)
        >>> {layer: float(value) for layer, value in od.multipliers(state).items()}
        {'a': 5.0, 'b': 1.0}

    References:
        Fernández-Hernández et al., "OUIDecay", arXiv:2605.10161, Algorithm 1.
    """
    if rule is not None and not callable(rule):
        raise TypeError(
            "`rule` must be a function from OUI values to multipliers. `optax.inject_hyperparams` "
            "takes it for a schedule: give that `static_args=('rule',)`."
        )

    def observe(layout: Layout, params: Any, extra_args: dict[str, Any]) -> LayerMeasurement:
        return LayerMeasurement(
            *match_activations(layout, extra_args.get("intermediates"), axis_name)
        )

    linear = build_rescale_rule(scale_range)
    return allocate_decay(
        weight_decay,
        observe,
        rule or linear,
        interval=interval,
        window=window,
        mask=mask,
        stacks=stacks,
    )
