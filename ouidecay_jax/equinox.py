"""OUIDecay for Equinox, and for any other library whose models are pytrees."""

from collections.abc import Callable
from typing import Any

import jax

from ouidecay_jax._activations.axes import BatchAxis
from ouidecay_jax._activations.recorder import ActivationRecorder, Intermediates, OutputAxes, Valid
from ouidecay_jax._activations.selection import Selection

__all__ = ["capture"]


def capture[Result](
    forward: Callable[..., Result],
    *,
    layers: Selection | None = None,
    exclude: Selection = (),
    valid: Valid = None,
    batch_axis: BatchAxis = "auto",
    output_axes: OutputAxes = None,
) -> Callable[..., tuple[Result, Intermediates]]:
    """Makes a forward pass over a batch also return the `intermediates` that OUIDecay reads.

    An Equinox model takes one sample, so `forward` holds the `jax.vmap`. The model can be any
    pytree, so this also serves Haliax, Haiku and plain JAX. It does not import Equinox.

    Args:
        forward: a function `(model, *inputs)`. The paths in `model` name the layers.
        layers: as in `ouidecay_jax.linen.capture`.
        exclude: as in `ouidecay_jax.linen.capture`.
        valid: as in `ouidecay_jax.linen.capture`.
        batch_axis: as in `ouidecay_jax.linen.capture`.
        output_axes: as in `ouidecay_jax.linen.capture`.

    Returns:
        A function with the arguments of `forward` that returns `(its result, intermediates)`.

    Raises:
        TypeError: if `forward` is a model rather than a function of one.
        ValueError: when the returned function is traced, as in `ouidecay_jax.linen.capture`.

    Examples:
        >>> import equinox as eqx
        >>> import numpy as np
        >>> model = eqx.nn.MLP(3, 2, width_size=8, depth=3, key=jax.random.key(0))
        >>> forward = capture(lambda model, x: jax.vmap(model)(x))
        >>> y, intermediates = forward(model, np.ones((4, 3)))
        >>> list(intermediates)
        ['layers/1', 'layers/2']
    """
    if not callable(forward) or any(isinstance(x, jax.Array) for x in jax.tree.leaves(forward)):
        raise TypeError(
            f"`capture` takes a function of the model and a batch, not a {type(forward).__name__}. "
            "Write `capture(lambda model, x: jax.vmap(model)(x))(model, x)`."
        )
    recorder = ActivationRecorder(layers, exclude, valid, batch_axis, output_axes)

    def run(model: Any, _: None, inputs: Any) -> Result:
        return forward(model, *inputs[0], **inputs[1])

    def captured_forward(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Result, Intermediates]:
        return recorder.record(run, model, None, (args, kwargs))

    return captured_forward
