"""Checks that a layer's values and parameters agree on whether it is a stack of layers."""

from ouidecay_jax._activations.intermediates import Value
from ouidecay_jax._activations.sampling import Sample
from ouidecay_jax._tree import Parameter, Path, format_path


def check_stack(
    path: Path, value: Value, parameters: list[Parameter], declared: tuple[int, ...] | None
) -> None:
    """Raises unless `value` and the layer's `parameters` fit the axes that `stacks` declares."""
    name = format_path(path)
    shape = value.codes.shape if isinstance(value, Sample) else value.shape
    if isinstance(value, Sample) and value.captured:
        candidate_axes = value.stack_axes
        if declared is None and candidate_axes:
            raise ValueError(
                f"{name!r} is a stack of layers. {_format_stacks_hint(name, candidate_axes)}"
            )
        kernel = next((p for p in parameters if p.path == (*path, "kernel")), None)
        if kernel and kernel.stack_axes not in (candidate_axes or [()]):
            hint = (
                _format_stacks_hint(name, candidate_axes)
                if candidate_axes
                else "It is a single layer."
            )
            raise ValueError(
                f"`stacks` gives {name!r} the axes {kernel.stack_axes}, which do not fit its "
                f"kernel. {hint}"
            )
    elif declared is None and (candidate_axes := _possible_stack_axes(value, shape, parameters)):
        raise ValueError(
            f"{name!r} looks like a stack of layers, since its values of shape {shape} begin with "
            f"an axis that its parameters have too. {_format_stacks_hint(name, candidate_axes)} "
            f"If it is a single layer, say so with `stacks={{{name!r}: None}}`."
        )
    if declared:
        lengths = parameters[0].stack_shape
        own_axes = 3 if isinstance(value, Sample) else 2
        if shape[: len(lengths)] != lengths or len(shape) < len(lengths) + own_axes:
            raise ValueError(
                f"{name!r} is a stack of {lengths} layers, but its values of shape {shape} do not "
                "begin with them. Stack the values in front, in the order of the axes in `stacks`: "
                "`variable_axes={'intermediates': 0, ...}`."
            )


def _possible_stack_axes(
    value: Value, shape: tuple[int, ...], parameters: list[Parameter]
) -> tuple[tuple[int, ...], ...]:
    """Shapes alone cannot always tell a stack from a convolution, so doubt is an error."""
    if len(shape) < (4 if isinstance(value, Sample) else 3):
        return ()
    rank = max(len(p.shape) for p in parameters)
    if rank < 3 or any(len(p.shape) < 2 for p in parameters):
        return ()
    # A lone kernel of a 2-D convolution often has as many inputs as the batch has samples.
    plain_convolution = len(parameters) == 1 and rank > 3 and rank == len(shape)
    return tuple(
        (axis,)
        for axis in range(1 if plain_convolution else rank - 1)
        if all(p.shape[axis : axis + 1] == shape[:1] for p in parameters)
    )


def _format_stacks_hint(name: str, candidate_axes: tuple[tuple[int, ...], ...]) -> str:
    choices = " or ".join(
        f"`stacks={{{name!r}: {axes[0] if len(axes) == 1 else axes}}}`" for axes in candidate_axes
    )
    return (
        f"Each slice needs its own multiplier: build the optimizer with {choices}, naming the axis "
        "along which the parameters are stacked. The path of an enclosing module covers all in it."
    )
