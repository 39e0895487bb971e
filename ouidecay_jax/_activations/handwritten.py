"""Converts a value that a user sowed or passed into the record that `capture` makes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ouidecay_jax._activations.intermediates import Value
from ouidecay_jax._activations.sampling import LayerSource, Sample, sample
from ouidecay_jax._activations.stacks import format_stacks_hint
from ouidecay_jax._tree import Parameter, Path, format_path


def convert_handwritten(
    path: Path, value: Value, parameters: list[Parameter], declared: tuple[int, ...] | None
) -> Sample:
    """Samples `value`, and gives it the source that its path and `stacks` imply.

    Args:
        path: the path of `value` in `intermediates`.
        value: an array, or a `Sample` without a source.
        parameters: the parameters at or below `path`; none if they are unknown.
        declared: the axes that `stacks` gives to `path`, or `None` if it has no entry.
    """
    name, rank = format_path(path), len(declared or ())
    shape = value.codes.shape if isinstance(value, Sample) else value.shape
    if declared is None and (candidates := _find_possible_stack_axes(value, shape, parameters)):
        raise ValueError(
            f"{name!r} looks like a stack of layers, since its values of shape {shape} begin with "
            f"an axis that its parameters have too. {format_stacks_hint(name, candidates)} If it "
            f"is a single layer, say so with `stacks={{{name!r}: None}}`, and if its batch is not "
            "on axis 0, pass `od.sample(values, batch_axis=...)`."
        )
    stack_shape = parameters[0].stack_shape if parameters and declared else shape[:rank]
    if isinstance(value, Sample):
        codes = _move_stack_last(name, jnp.asarray(value.codes), stack_shape)
    elif shape[:rank] != stack_shape or len(shape) < rank + 2:
        raise ValueError(_format_stack_mismatch(name, shape, stack_shape))
    else:
        unit_axis = -1 if declared else _derive_unit_axis(name, shape, parameters)
        encode: Callable[[Any], jax.Array] = lambda x: sample(x, unit_axis=unit_axis).codes  # noqa: E731
        for _ in range(rank):
            encode = jax.vmap(encode)
        codes = encode(value)
    stack_axes = parameters[0].stack_axes if parameters and declared else declared or ()
    return Sample(
        codes, LayerSource(path, (), tuple(zip(stack_axes, stack_shape, strict=True)), ())
    )


def _move_stack_last(name: str, codes: jax.Array, stack_shape: tuple[int, ...]) -> jax.Array:
    """Time steps may follow the stack's axes, and micro-batches may precede them."""
    leading, rank = codes.shape[:-3], len(stack_shape)
    if not rank:
        return codes
    starts = [i for i in range(len(leading)) if leading[i : i + rank] == stack_shape]
    if not starts or codes.shape[-3] != 1:
        raise ValueError(_format_stack_mismatch(name, codes.shape, stack_shape))
    if len(starts) > 1:
        raise ValueError(
            f"{name!r} is a stack of {stack_shape} layers, and several leading axes of its sample, "
            f"of shape {codes.shape}, have that size. Use `capture`, which records the stack's "
            "axis, or sow arrays of shape (layers, batch, ..., units)."
        )
    stack = range(starts[0], starts[0] + rank)
    return jnp.moveaxis(codes, stack, range(len(leading) - rank, len(leading)))


def _format_stack_mismatch(name: str, shape: tuple[int, ...], stack_shape: tuple[int, ...]) -> str:
    return (
        f"{name!r} is a stack of {stack_shape} layers, but its values of shape {shape} do not "
        "begin with them. Stack the values in front, in the order of the axes in `stacks`: "
        "`variable_axes={'intermediates': 0, ...}`."
    )


def _find_possible_stack_axes(
    value: Value, shape: tuple[int, ...], parameters: list[Parameter]
) -> list[tuple[int, ...]]:
    """Shapes alone cannot always tell a stack from a convolution, so doubt is an error."""
    if not parameters or len(shape) < (4 if isinstance(value, Sample) else 3):
        return []
    rank = max(len(p.shape) for p in parameters)
    if rank < 3 or any(len(p.shape) < 2 for p in parameters):
        return []
    # A lone kernel of a 2-D convolution often has as many inputs as the batch has samples.
    is_convolution = len(parameters) == 1 and rank > 3 and rank == len(shape)
    return [
        (axis,)
        for axis in range(1 if is_convolution else rank - 1)
        if all(p.shape[axis : axis + 1] == shape[:1] for p in parameters)
    ]


def _derive_unit_axis(name: str, shape: tuple[int, ...], parameters: list[Parameter]) -> int:
    """The last axis, or axis 1 after a convolution whose weight has its output channels first."""
    matrices = [parameter for parameter in parameters if parameter.matrix]
    if len(matrices) != 1 or len(shape) < 3 or len(shape) != len(matrices[0].shape):
        return -1
    path, weight_shape = matrices[0].path, matrices[0].shape
    is_channels_first = shape[1] == weight_shape[0]
    is_channels_last = shape[-1] == weight_shape[0] or (
        path[-1] != "weight" and shape[-1] == weight_shape[-1]
    )
    if is_channels_first and is_channels_last and path[-1] == "weight":
        raise ValueError(
            f"The values of {name!r} have shape {shape}, so its {shape[1]} channels could be on "
            "axis 1 or on the last axis. Pass `od.sample(values, unit_axis=1)` or `unit_axis=-1`."
        )
    return 1 if is_channels_first and not is_channels_last else -1
