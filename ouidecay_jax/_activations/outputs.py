"""Follows a layer's product to its pre-activations: past the bias and any adapter."""

from typing import Any

from ouidecay_jax import _compat
from ouidecay_jax._activations import primitives
from ouidecay_jax._activations.spans import AxisSpans
from ouidecay_jax._activations.values import (
    LayerCall,
    Output,
    Value,
)
from ouidecay_jax._tree import Path


def advance_calls(
    equation: Any,
    operands: list[Value],
    calls: list[list[tuple[LayerCall, AxisSpans]]],
    output: Output,
) -> tuple[tuple[LayerCall, AxisSpans], ...]:
    """Follows calls through a linear operation, and moves their outputs where it is theirs."""
    name = equation.primitive.name
    index = next(index for index, each in enumerate(calls) if each)
    own = calls[index]
    other = operands[1 - index] if len(operands) == 2 else None
    if other is not None and other.is_data:
        return _add_calls(calls[0], calls[1], output) if name in primitives.SUMS else ()
    if other is not None and other.weight:
        if other.matrices and sum(map(bool, other.weight.spans)) > 1:
            return ()  # A table of positions is not a bias.
        # Another module's parameter ends the layer, unless it is added at once: the bias that
        # goes with a shared kernel has another path.
        modules = {parameter.module for parameter in other.weight.parameters}
        own = [
            (call, spans)
            for call, spans in own
            if modules & _get_modules(call)
            or (name == "add" and call.output.variable is equation.invars[index])
        ]
    is_bias = name in primitives.SUMS and other is not None and other.weight is not None
    for call, spans in own:
        is_reordered = name == "transpose" and _compat.is_in_einsum(equation)
        if (is_bias and not call.has_bias) or (
            is_reordered and call.output.variable is equation.invars[0]
        ):
            call.output = output._replace(spans=spans)
            call.has_bias |= is_bias
    return tuple(own)


def _add_calls(
    first: list[tuple[LayerCall, AxisSpans]],
    second: list[tuple[LayerCall, AxisSpans]],
    output: Output,
) -> tuple[tuple[LayerCall, AxisSpans], ...]:
    """The calls in a sum of two layers' outputs. An adapter joins the layer that it adapts."""
    if not first or not second:
        return ()
    for (base, spans), (up, _) in ((first[0], second[0]), (second[0], first[0])):
        for down, _ in up.data.calls:
            if down.data.origin is base.data.origin and down is not base:
                base.parameters += down.parameters + up.parameters
                down.is_adapter = up.is_adapter = True
                base.output = output._replace(spans=spans)
                return ((base, spans),)
    # The two products of a recurrent cell share the bias that follows.
    return (*first, *second) if _get_modules(first[0][0]) & _get_modules(second[0][0]) else ()


def _get_modules(call: LayerCall) -> set[Path]:
    return {parameter.module for parameter in call.parameters}
