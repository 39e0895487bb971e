"""For each JAX primitive, which axes of its operands become which axes of its results."""

from collections.abc import Callable
from typing import Any, NamedTuple

Shape = tuple[int, ...]

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
# They take a weight and data, and hide what they compute.
OPAQUE_CALLS = frozenset(
    {"pallas_call", "ffi_call", "pure_callback", "custom_partitioning", "call_hi_primitive"}
)
SUMS = frozenset({"add", "sub", "add_any"})
# Linear in the one operand that depends on the model's inputs.
LINEAR = frozenset(
    {"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "pad", "rev", "reduce_sum"}
    | {"mul", "div", "neg", "convert_element_type", "reduce_precision", "copy", "name"}
    | {"sharding_constraint", "reshard", "pvary", "psum", "psum_invariant", "stop_gradient"}
)
_CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})


class AxisMap(NamedTuple):
    """How an operation treats the axes of its operands.

    Attributes:
        links: `(operand, operand axis, result axis)`. The two sizes may differ.
        contracted: `(operand, axis)` for each axis that a product sums over.
        mixed: `(operand, axis)` for each other axis along which elements affect one another.
    """

    links: list[tuple[int, int, int]]
    contracted: tuple[tuple[int, int], ...] = ()
    mixed: tuple[tuple[int, int], ...] = ()


def map_axes(name: str, params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    """The axis map of the primitive `name`, from operands of `shapes` to a result's shape."""
    if rule := _RULES.get(name):
        return rule(params, shapes, result)
    if name.startswith("scatter"):
        return _map_scatter(params, shapes, result)
    if name.startswith(("reduce", "arg")) and (
        axes := params.get("axes", params.get("dimensions"))
    ):
        return _drop_axes(axes, shapes)
    links = _align_axes(shapes, result)
    if name in _CUMULATIVE:
        return AxisMap(links, mixed=((0, params["axis"]),))
    if name.startswith("reduce_window"):
        window = params["window_dimensions"]
        return AxisMap(links, mixed=tuple((0, a) for a, size in enumerate(window) if size > 1))
    # After these, an index along the axis no longer identifies a sample or a token.
    reordered = {
        "sort": (params.get("dimension"),),
        "top_k": (params.get("axis", len(result) - 1),),
        "rev": params.get("dimensions"),
    }.get(name) or ()
    return AxisMap([link for link in links if link[1] not in reordered])


def _align_axes(shapes: list[Shape], result: Shape) -> list[tuple[int, int, int]]:
    """The default: operands of the result's rank keep their axes, and others their leading ones."""
    links = []
    for operand, shape in enumerate(shapes):
        count = len(shape) if len(shape) == len(result) else _count_equal(shape, result)
        links += [(operand, axis, axis) for axis in range(count)]
    return links


def _count_equal(first: Shape, second: Shape) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _exclude_axes(rank: int, *excluded: Any) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in excluded)]


def _link(operand: int, axes: Any, result_axes: Any) -> list[tuple[int, int, int]]:
    return [(operand, a, b) for a, b in zip(axes, result_axes, strict=False)]


def _drop_axes(axes: Any, shapes: list[Shape]) -> AxisMap:
    rank = len(shapes[0])
    return AxisMap(_link(0, _exclude_axes(rank, axes), range(rank)))


def _map_stack(params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    kept = _exclude_axes(len(result), [params["axis"]])
    return AxisMap([link for i in range(len(shapes)) for link in _link(i, range(len(kept)), kept)])


def _map_reshape(params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    """Links the axes that stay as they are. `reshape_spans` follows the others."""
    order = params.get("dimensions") or range(len(shapes[0]))
    shape = tuple(shapes[0][axis] for axis in order)
    leading = _count_equal(shape, result)
    trailing = _count_equal(shape[leading:][::-1], result[leading:][::-1])
    links = _link(0, order[:leading], range(leading))
    return AxisMap(links + _link(0, order[::-1][:trailing], range(len(result))[::-1]))


def _map_dot(params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    contracted, batch = params["dimension_numbers"]
    links, start = [], len(batch[0])
    for operand in (0, 1):
        free = _exclude_axes(len(shapes[operand]), contracted[operand], batch[operand])
        links += _link(operand, batch[operand], range(len(result)))
        links += _link(operand, free, range(start, len(result)))
        start += len(free)
    return AxisMap(links, tuple((i, axis) for i in (0, 1) for axis in contracted[i]))


def _map_ragged_dot(params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    """The rows are not linked: each group of them meets another expert's units."""
    contracted, _ = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    links = [(1, len(shapes[1]) - 1, len(result) - 1)]
    return AxisMap(links, tuple((i, axis) for i in (0, 1) for axis in contracted[i]))


def _map_convolution(params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    (batch, channel, *space), (unit, kernel_channel, *_), output = params["dimension_numbers"]
    links = [(0, batch, output[0]), (1, unit, output[1]), *_link(0, space, output[2:])]
    return AxisMap(links, ((0, channel), (1, kernel_channel)), tuple((0, axis) for axis in space))


def _map_gather(params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    numbers = params["dimension_numbers"]
    index_axes = _exclude_axes(len(result), numbers.offset_dims)
    sliced = _exclude_axes(
        len(shapes[0]), numbers.collapsed_slice_dims, numbers.operand_batching_dims
    )
    batched = [index_axes[axis] for axis in numbers.start_indices_batching_dims]
    return AxisMap(
        _link(0, sliced, numbers.offset_dims)
        + _link(0, numbers.operand_batching_dims, batched)
        + _link(1, range(len(index_axes)), index_axes)
    )


def _map_scatter(params: dict[str, Any], shapes: list[Shape], result: Shape) -> AxisMap:
    numbers, axes = params["dimension_numbers"], range(len(result))
    windows = _exclude_axes(len(axes), numbers.inserted_window_dims, numbers.operand_batching_dims)
    index_axes = _exclude_axes(len(shapes[2]), numbers.update_window_dims)
    batched = [index_axes[axis] for axis in numbers.scatter_indices_batching_dims]
    return AxisMap(
        _link(0, axes, axes)
        + _link(2, numbers.update_window_dims, windows)
        + _link(2, batched, numbers.operand_batching_dims)
    )


_RULES: dict[str, Callable[[dict[str, Any], list[Shape], Shape], AxisMap]] = {
    "broadcast_in_dim": lambda params, shapes, _: AxisMap(
        _link(0, range(len(shapes[0])), params["broadcast_dimensions"])
    ),
    "conv_general_dilated": _map_convolution,
    "dot_general": _map_dot,
    "gather": _map_gather,
    "ragged_dot_general": _map_ragged_dot,
    "reshape": _map_reshape,
    "squeeze": lambda params, shapes, _: _drop_axes(params["dimensions"], shapes),
    "stack": _map_stack,
    "transpose": lambda params, _, result: AxisMap(
        _link(0, params["permutation"], range(len(result)))
    ),
    "unstack": lambda params, shapes, _: _drop_axes([params["axis"]], shapes),
}
